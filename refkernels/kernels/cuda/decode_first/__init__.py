"""Dequantize, then cuBLAS."""
