"""One small handler for each instruction. Each module lists its own in `DECODERS`."""
