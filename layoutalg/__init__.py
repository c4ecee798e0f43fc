"""A shape, stride and tiling algebra, and quantized tensors that are addressed through it."""

import importlib
from types import ModuleType

from layoutalg import access, atoms, spaces, storage, tile_order, witness
from layoutalg.algebra import coalesce, compose
from layoutalg.arrays import from_array, relayout, to_strides
from layoutalg.checkpoints.checkpoint import load
from layoutalg.checkpoints.saving import save
from layoutalg.codegen import c_function
from layoutalg.cute import from_cute, to_cute
from layoutalg.errors import CheckpointError, LayoutError, QuantizationError
from layoutalg.inverses import complement, left_inverse, right_inverse
from layoutalg.layout import Layout, assemble, fragments
from layoutalg.properties import (
    coordinate_at,
    is_contiguous,
    is_injective,
    same_addresses,
    widest_vector,
)
from layoutalg.quant import codecs
from layoutalg.quant.parts import concatenate
from layoutalg.quant.placement import DeviceError
from layoutalg.quant.quantizer import quantize
from layoutalg.quant.report import error_report
from layoutalg.quant.tensor import QuantizedTensor
from layoutalg.scheme import Scheme
from layoutalg.swizzle import Swizzle, Swizzled
from layoutalg.tiling import blocked_product, divide, product, raked_product, tile_by
from layoutalg.views import broadcast, merge, recast, reshape, split

__all__ = [
    "CheckpointError",
    "DeviceError",
    "Layout",
    "LayoutError",
    "QuantizationError",
    "QuantizedTensor",
    "Scheme",
    "Swizzle",
    "Swizzled",
    "access",
    "assemble",
    "atoms",
    "blocked_product",
    "broadcast",
    "c_function",
    "coalesce",
    "codecs",
    "complement",
    "compose",
    "concatenate",
    "coordinate_at",
    "divide",
    "error_report",
    "fragments",
    "from_array",
    "from_cute",
    "is_contiguous",
    "is_injective",
    "left_inverse",
    "load",
    "merge",
    "product",
    "quantize",
    "raked_product",
    "recast",
    "relayout",
    "reshape",
    "right_inverse",
    "same_addresses",
    "save",
    "spaces",
    "split",
    "storage",
    "tile_by",
    "tile_order",
    "to_cute",
    "to_strides",
    "widest_vector",
    "witness",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("strategies", "viz"):  # they load on first use, and the first needs Hypothesis
        return importlib.import_module(f"layoutalg.{name}")
    raise AttributeError(f"module 'layoutalg' has no attribute {name!r}")
