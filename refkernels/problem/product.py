"""A call's operands without their data, and `numpy.matmul`'s rules for them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from layoutalg import Layout, is_injective, to_strides
from layoutalg.errors import integers
from layoutalg.quant.blocks import in_rows, in_tiles
from layoutalg.scheme import NVFP4, Scheme, is_named
from layoutalg.tile_order import check_tile
from refkernels.errors import MatmulError
from refkernels.problem.contraction import Contraction, read_pattern
from refkernels.problem.operands import VECTOR_BYTES
from refkernels.problem.semirings import SEMIRINGS, SUM_PRODUCT

FLOATS = tuple(map(np.dtype, (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)))
IDS = np.dtype(np.int32)


class Dense(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes."""
    dtype: np.dtype[Any]
    alignment: int

    @property
    def T(self) -> "Dense":
        """With the last two dims swapped."""
        return self._replace(shape=_swap_last(self.shape), strides=_swap_last(self.strides))


class Quantized(NamedTuple):
    shape: tuple[int, ...]
    axis: int
    layout: Layout
    scale_layout: Layout
    divides: bool
    packed: Dense
    scales: Dense
    tensor_scale: Dense
    scheme: Scheme = NVFP4

    @property
    def T(self) -> "Quantized":
        """With the last two dims swapped."""
        return self._replace(
            shape=_swap_last(self.shape),
            axis=_swap_last(tuple(range(len(self.shape))))[self.axis],
            layout=self.layout.T,
            scale_layout=self.scale_layout.T,
            tensor_scale=self.tensor_scale.T,
        )


def _swap_last(dims: tuple[int, ...]) -> tuple[int, ...]:
    return dims[:-2] + dims[-2:][::-1]


def placeholder(
    shape: Sequence[int], dtype: Any, *, tile: Sequence[int] | None = None
) -> Dense | Quantized:
    """An operand with a `.T` and no data, for `plan`.

    `dtype` is a float type or int32 for a row-major array, or a scheme such as "nvfp4" for a tensor
    whose blocks run along the last dim, in tiles of `tile` or else in rows order.
    """
    extents = integers(shape, "an extent", least=0)
    if not is_named(dtype):
        if tile is not None:
            raise MatmulError(f"only a scheme such as 'nvfp4' has a tile, not {dtype!r}")
        item = IDS if dtype in ("int32", np.int32) else float_type(dtype, "dtype")
        return Dense(
            extents, to_strides(Layout.row_major(extents), item.itemsize), item, VECTOR_BYTES
        )
    if len(extents) < (1 if tile is None else 2):
        raise MatmulError(f"shape {extents} has too few dims for {'tile order' if tile else dtype}")
    scheme = Scheme.named(str(dtype))
    order = (
        in_rows(extents, scheme) if tile is None else in_tiles(extents, check_tile(tile), scheme)
    )
    buffer, number = (
        Dense((), (), np.dtype(item), VECTOR_BYTES) for item in (np.uint8, np.float32)
    )
    layouts = order.layout, order.scale_layout
    return Quantized(extents, len(extents) - 1, *layouts, False, buffer, buffer, number, scheme)


def float_type(given: DTypeLike, name: str) -> np.dtype[Any]:
    with suppress(TypeError):
        if np.dtype(given) in FLOATS:
            return np.dtype(given)
    raise MatmulError(f"{name} must be float16, bfloat16, float32 or float64, not {given!r}")


class Grouping(NamedTuple):
    """The operands that send rows to experts. One of the first two is given."""

    experts: Dense | None
    offsets: Dense | None
    mix: Dense | None


@dataclass(frozen=True)
class Product:
    """`a @ b + bias`, checked, with the shape and dtype of its result."""

    a: Dense | Quantized
    b: Dense | Quantized
    bias: Dense | None
    out: Dense | None
    accumulate: bool
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    names: tuple[str, str]
    semiring: str = SUM_PRODUCT
    contraction: Contraction | None = None
    """How the tensors are matrices, if not by `numpy.matmul`'s rules."""
    grouping: Grouping | None = None
    activations: str | None = None
    """The type to which a kernel may round x, if any."""

    @property
    def k(self) -> int:
        return self.contraction.depth if self.contraction else self.a.shape[-1]

    @property
    def streamed(self) -> str | None:
        """The operand that the CPU decodes in strips: a quantized matrix with blocks along k."""
        for name, operand in (("b", self.b), ("a", self.a)):
            matrix = not self.contraction and len(operand.shape) > 1
            along_k = contracted_dim(operand, left=name == "a")
            if matrix and isinstance(operand, Quantized) and operand.axis == along_k:
                return name
        return None

    def __str__(self) -> str:
        a, b = (
            f"{x.scheme if isinstance(x, Quantized) else x.dtype}{list(x.shape)}"
            for x in (self.a, self.b)
        )
        text = f"{a} @ {b}{' + bias' if self.bias else ''} -> {self.dtype}{list(self.shape)}"
        text += f" as {self.contraction.pattern!r}" if self.contraction else ""
        if self.grouping:
            given = self.grouping._asdict().items()
            text += " by " + " and ".join(f"{name}{list(x.shape)}" for name, x in given if x)
        return text if self.semiring == SUM_PRODUCT else f"{text} under {self.semiring}"


def contracted_dim(operand: Any, *, left: bool) -> int:
    return max(len(operand.shape) - (1 if left else 2), 0)


def check_product(
    a: Dense | Quantized,
    b: Dense | Quantized,
    bias: Dense | None,
    out: Dense | None,
    out_dtype: np.dtype[Any] | None,
    accumulate: bool,
    names: tuple[str, str],
    semiring: str = SUM_PRODUCT,
    pattern: str | None = None,
) -> Product:
    if not isinstance(semiring, str) or semiring not in SEMIRINGS:
        raise MatmulError(f"the semiring must be one of {list(SEMIRINGS)}, not {semiring!r}")
    if bias and (semiring != SUM_PRODUCT or pattern is not None):
        raise MatmulError("a bias belongs to linear, which takes no semiring and no pattern")
    check_floats(dict(zip((*names, "bias", "out"), (a, b, bias, out), strict=True)))
    contraction = None if pattern is None else read_pattern(pattern, a.shape, b.shape)
    shape = contraction.y.shape if contraction else _result_shape(a, b)
    if bias and bias.shape != shape[-1:]:
        raise MatmulError(f"the bias has shape {bias.shape}, and the output needs {shape[-1:]}")
    if accumulate and not out:
        raise MatmulError("accumulate=True adds to out, so it needs out=")
    dtype = result_type(a, b, out, out_dtype, shape)
    return Product(a, b, bias, out, accumulate, shape, dtype, names, semiring, contraction)


def check_floats(operands: Mapping[str, Dense | Quantized | None]) -> None:
    for name, operand in operands.items():
        if isinstance(operand, Dense) and operand.dtype not in FLOATS:
            raise MatmulError(
                f"{name} is {operand.dtype}, and products take float16, bfloat16, float32 or "
                f"float64; cast it, for example with {name}.astype(numpy.float16)"
            )


def result_type(
    a: Dense | Quantized,
    b: Dense | Quantized,
    out: Dense | None,
    out_dtype: np.dtype[Any] | None,
    shape: tuple[int, ...],
) -> np.dtype[Any]:
    """Find the result's dtype, and check that `out` can hold a result of this shape."""
    if out:
        if out.shape != shape:
            raise MatmulError(f"out has shape {out.shape}, and the product has shape {shape}")
        if not is_injective(Layout.from_physical(out.shape, out.strides)):
            raise MatmulError("some elements of out share memory, as those of a broadcast array do")
        if out_dtype is not None and out_dtype != out.dtype:
            raise MatmulError(f"out is {out.dtype}, but out_dtype is {out_dtype}; give only one")
        return out.dtype
    if out_dtype is not None:
        return out_dtype
    floats = {operand.dtype for operand in (a, b) if isinstance(operand, Dense)}
    return floats.pop() if len(floats) == 1 else np.dtype(np.float32)


def _result_shape(a: Dense | Quantized, b: Dense | Quantized) -> tuple[int, ...]:
    if not a.shape or not b.shape:
        raise MatmulError(f"cannot multiply shapes {a.shape} and {b.shape}: an operand has no dim")
    k, other = a.shape[-1], b.shape[contracted_dim(b, left=False)]
    if k != other:
        flipped = isinstance(b, Quantized) and b.shape[-1] == k
        hint = "; for an [n, k] weight q, use matmul(x, q.T) or linear(x, q)" if flipped else ""
        raise MatmulError(
            f"cannot multiply shapes {a.shape} and {b.shape}: k is {k} on the left and {other} on "
            f"the right{hint}"
        )
    try:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise MatmulError(f"the batch dims of {a.shape} and {b.shape} do not broadcast") from None
    return (*batch, *a.shape[-2:-1], *(b.shape[-1:] if len(b.shape) > 1 else ()))
