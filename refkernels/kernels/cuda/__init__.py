"""The GPU kernels, one folder each. Their shared headers are in `kernels/include`."""
