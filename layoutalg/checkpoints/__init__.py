"""Checkpoint files: finding, reading and writing them in each convention."""
