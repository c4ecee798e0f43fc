"""The CPU's kernels, in C. `table.py` lists them."""
