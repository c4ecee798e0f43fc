"""Layouts applied to real arrays."""
