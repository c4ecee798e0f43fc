"""The kernels that quantize, dequantize and copy."""
