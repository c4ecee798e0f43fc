"""A shape, stride and tiling algebra, and quantized tensors that are addressed through it."""

import importlib
from types import ModuleType

from layoutalg import access, atoms, spaces, storage, tile_order, witness
from layoutalg.checkpoints.read.checkpoint import load
from layoutalg.checkpoints.write.save import save
from layoutalg.data.arrays import from_array, relayout, to_strides
from layoutalg.errors import CheckpointError, LayoutError, QuantizationError
from layoutalg.layout import Layout, assemble, fragments
from layoutalg.notation.c import c_function
from layoutalg.notation.cute import from_cute, to_cute
from layoutalg.notation.triton import from_triton, to_triton
from layoutalg.operations.composition import (
    blocked_product,
    compose,
    divide,
    product,
    raked_product,
    tile_by,
)
from layoutalg.operations.inverses import complement, left_inverse, right_inverse
from layoutalg.operations.views import broadcast, coalesce, merge, recast, reshape, split
from layoutalg.proofs.properties import (
    coordinate_at,
    is_contiguous,
    is_injective,
    same_addresses,
    widest_vector,
)
from layoutalg.quant import codecs
from layoutalg.quant.hessian import Hessian
from layoutalg.quant.parts import concatenate, stack
from layoutalg.quant.placement import DeviceError
from layoutalg.quant.quantizer import quantize
from layoutalg.quant.report import error_report
from layoutalg.quant.tensor import QuantizedTensor
from layoutalg.recovery.packers import infer
from layoutalg.recovery.tables import from_offsets
from layoutalg.scheme import Scheme
from layoutalg.swizzle import Swizzle, Swizzled

__all__ = [
    "CheckpointError",
    "DeviceError",
    "Hessian",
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
    "from_offsets",
    "from_triton",
    "infer",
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
    "stack",
    "storage",
    "tile_by",
    "tile_order",
    "to_cute",
    "to_strides",
    "to_triton",
    "widest_vector",
    "witness",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("strategies", "viz"):  # they load on first use, and the first needs Hypothesis
        return importlib.import_module(f"layoutalg.{name}")
    raise AttributeError(f"module 'layoutalg' has no attribute {name!r}")
