"""The staged kernel: one algorithm whose leaf, loaders and sizes come from a blueprint."""
