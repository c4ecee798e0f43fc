"""The CPU's kernels, in C: one for a few rows and one for many, on three instruction sets."""
