"""Each tool's way of storing quantized weights. A weight is `[..., n, k]`, with blocks along k."""
