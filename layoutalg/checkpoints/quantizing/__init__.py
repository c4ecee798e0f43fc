"""Quantizing a whole model: its layers, and their tensor scales."""
