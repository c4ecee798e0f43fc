"""A GPU, through CuPy, the driver and cuBLAS."""
