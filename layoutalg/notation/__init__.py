"""Layouts as other tools write them."""
