"""A product in device memory, described with no data. Plans and sources are functions of it."""

from dataclasses import dataclass, replace
from math import gcd, prod

from layoutalg import Layout, Scheme, scheme, widest_vector
from layoutalg.caching import cached_property
from refkernels.problem.semirings import SUM_PRODUCT

BITS = scheme.BITS | {"float16": 16, "bfloat16": 16, "float32": 32, "float64": 64, "int32": 32}
HALVES = ("float16", "bfloat16")
VECTOR_BYTES = 16
"""The widest access that a thread can make."""
_EXACT_IN = {"ue4m3": HALVES, "ue8m0": ("bfloat16",), "f32": (), None: HALVES}
_UNBATCHED = Layout([])


@dataclass(frozen=True)
class Operand:
    """Matrices in the buffer called `buffer`. The layouts count values from its pointer."""

    buffer: str
    layout: Layout
    dtype: str
    alignment: int = VECTOR_BYTES
    """The largest power of two, up to `VECTOR_BYTES`, that divides that pointer."""
    batch: Layout = _UNBATCHED
    """Where each matrix starts."""

    @classmethod
    def dense(
        cls, buffer: str, batch: tuple[int, ...], shape: tuple[int, ...], dtype: str
    ) -> "Operand":
        """Row-major matrices, one after another."""
        whole = Layout.row_major(batch + shape)
        return cls(buffer, Layout(whole.dims[-2:]), dtype, batch=Layout(whole.dims[:-2]))

    @property
    def bits(self) -> int:
        return BITS[self.dtype]

    @cached_property
    def dense_bytes(self) -> int:
        return self.batch.size * self.layout.size * self.bits // 8

    @property
    def T(self) -> "Operand":
        return replace(self, layout=self.layout.T)


@dataclass(frozen=True)
class Factor:
    """Floats, or codes with a layout that gives each value's scales. Padding is included."""

    values: Operand
    scales: Operand | None = None
    tensor_scale: Operand | None = None
    divides: bool = False
    block_dim: int | None = None
    """The dim of the matrix along which blocks run, if either."""
    scheme: Scheme | None = None

    @property
    def quantized(self) -> bool:
        return self.scales is not None

    @property
    def tensor_scale_varies_along_k(self) -> bool:
        return self.tensor_scale is not None and varies(Layout(self.tensor_scale.layout.dims[1:]))

    @property
    def exact_in(self) -> tuple[str, ...]:
        """The 16-bit types that hold every value, or every code times its block scale."""
        if self.scheme is None:
            return tuple(dtype for dtype in HALVES if dtype == self.values.dtype)
        return _EXACT_IN[self.scheme.block_scale]

    @property
    def buffers(self) -> tuple[str, ...]:
        """Three kernel arguments. Floats repeat their own, since the other two go unread."""
        return tuple(
            (part or self.values).buffer for part in (self.values, self.scales, self.tensor_scale)
        )

    @property
    def T(self) -> "Factor":
        dim = None if self.block_dim is None else 1 - self.block_dim
        scales, tensor_scale = (part and part.T for part in (self.scales, self.tensor_scale))
        return Factor(self.values.T, scales, tensor_scale, self.divides, dim, self.scheme)


@dataclass(frozen=True)
class Routing:
    """The expert that each row of a grouped problem meets.

    Such a row is a pair: number `token * top_k + slot`.
    """

    ids: Operand
    """One int32 for each pair. With `by_offsets`, each expert's first pair, and then the end."""
    by_offsets: bool
    experts: int
    top_k: int
    mix: Operand | None = None
    """`[tokens, top_k]`: the weights under which a token's pairs are added."""
    mixed: Operand | None = None
    """`[tokens, n]`: that sum. The problem's own y is then scratch."""


@dataclass(frozen=True)
class Problem:
    """`y[m, n] = x[m, k] @ w[n, k].T + bias[m, n]`, for each matrix of a batch.

    If only one factor is quantized, it is `w`. With a `routing`, x and y are one matrix, and the
    batch of w and of the bias counts experts.
    """

    x: Factor
    w: Factor
    y: Operand
    bias: Operand | None
    accumulate: bool
    k: int
    semiring: str = SUM_PRODUCT
    routing: Routing | None = None
    activations: str | None = None
    """The type to which a kernel may round x, if any."""

    @property
    def batch(self) -> tuple[int, ...]:
        return self.y.batch.shape

    @property
    def stack(self) -> tuple[int, ...]:
        """The batch of w and of the bias."""
        return (self.routing.experts,) if self.routing else self.batch

    @property
    def matrices(self) -> int:
        return prod(self.batch)

    @property
    def m(self) -> int:
        return self.y.layout.shape[0]

    @property
    def n(self) -> int:
        return self.y.layout.shape[1]


def vector_width(operand: Operand, run: int) -> int:
    """The most values, out of an aligned `run` along the last dim, that one access can take."""
    aligned = min(operand.alignment, VECTOR_BYTES) * 8 // operand.bits
    starts = [stride for dim in operand.batch.dims for extent, stride in dim if extent > 1]
    return gcd(widest_vector(operand.layout), aligned, run, *starts)


def varies(layout: Layout) -> bool:
    """Whether the layout has more than one offset."""
    return any(extent > 1 and stride for dim in layout.dims for extent, stride in dim)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
