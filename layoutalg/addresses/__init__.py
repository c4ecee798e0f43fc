"""The offsets that a layout reaches through its swizzles. `Swizzled` is built on these."""
