"""Tiles over named axes: a CUDA header, and the layouts that are generated for it."""
