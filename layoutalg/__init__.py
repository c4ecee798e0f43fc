"""A shape, stride and tiling algebra, and NVFP4 tensors that are addressed through it."""

from layoutalg import atoms, storage, tile_order
from layoutalg.algebra import coalesce, compose
from layoutalg.errors import LayoutError, QuantizationError
from layoutalg.layout import Layout, assemble, fragments
from layoutalg.properties import is_contiguous, is_injective, same_addresses
from layoutalg.quant import codecs
from layoutalg.quant.placement import DeviceError
from layoutalg.quant.quantizer import quantize
from layoutalg.quant.tensor import QuantizedTensor

__all__ = [
    "DeviceError",
    "Layout",
    "LayoutError",
    "QuantizationError",
    "QuantizedTensor",
    "assemble",
    "atoms",
    "coalesce",
    "codecs",
    "compose",
    "fragments",
    "is_contiguous",
    "is_injective",
    "quantize",
    "same_addresses",
    "storage",
    "tile_order",
]
