"""Layouts from layouts: composition, inverses, tilings and views."""
