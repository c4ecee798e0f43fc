"""Pictures of layouts and of quantized tensors, and an explorer. See docs/pictures.md."""

from layoutalg.viz.explorer import explore
from layoutalg.viz.layouts import grid, side_by_side
from layoutalg.viz.losses import code_use, error_map
from layoutalg.viz.packing import tile, value
from layoutalg.viz.svg import Picture
from layoutalg.viz.threads import banks, fragment

__all__ = [
    "Picture",
    "banks",
    "code_use",
    "error_map",
    "explore",
    "fragment",
    "grid",
    "side_by_side",
    "tile",
    "value",
]
