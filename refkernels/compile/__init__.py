"""Source to binary: NVRTC for CUDA, the C compiler for the CPU, and their cache on disk."""
