"""Quantized values: number codecs, `QuantizedTensor` and the quantizer."""
