"""Arithmetic on tuples of `(extent, stride)` fragments. `Layout` is built on it."""
