"""The steps of a plan: generated kernels, and cuBLAS products. They name the buffers they use."""

from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

from layoutalg import Layout
from layoutalg.caching import cached_property
from refkernels.codegen.digits import Index
from refkernels.compile.nvrtc import Binary, compile_source
from refkernels.errors import Declined
from refkernels.kernels.scheduler import Schedule
from refkernels.problem import ceil_div

MAX_BLOCKS = (2**31 - 1, 65535)
ITEM_THREADS = 256


class WeightPath(NamedTuple):
    """How a kernel brings each weight to the tensor cores, for `layoutalg.viz.explore` to show.

    The dims "line" and "k" are the weights that one warp multiplies in one step.
    """

    instruction: str
    tile: tuple[int, int]
    """The lines and k after which the path repeats."""
    weights: Index
    """Dims such as "warp", then "line" and "k", to flat indices into `tile`, each of them once."""
    shared: Index
    """Those of the same dims that matter, to nibbles. Another dim counts the ring's stages."""
    fragments: Index
    """`(tile, mma, lane, value)` to flat indices into `[line, k]`, with `atom`'s lane and value."""
    atom: Layout
    start: int = 0
    """The byte of shared memory that `shared` counts from."""


@dataclass(frozen=True, eq=False)
class Program:
    """Generated source code for one architecture: CUDA for a GPU, or C for a CPU."""

    name: str
    arch: str
    source: str = field(repr=False)
    notes: tuple[str, ...] = field(default=(), repr=False, kw_only=True)
    """What the layouts proved, as lines for a printed plan."""


@dataclass(frozen=True, eq=False)
class Kernel(Program):
    """A CUDA source and its launch. It compiles when `ptx` or `cubin` is first read."""

    grid: tuple[int, ...]
    block: tuple[int, ...]
    args: tuple[Any, ...]
    """Each the name of a buffer, a NumPy scalar, or the description of a tensor map."""
    shared_mem: int = 0
    schedule: Schedule | None = field(default=None, repr=False)
    """How its tiles are dealt out, if its blocks are persistent."""
    weight_path: WeightPath | None = field(default=None, repr=False)
    dependent: bool = field(default=False, repr=False)
    """Whether it may start while the kernel before it runs. See `include/dependent.cuh`."""

    def __post_init__(self) -> None:
        if any(blocks > most for blocks, most in zip(self.grid, MAX_BLOCKS, strict=False)):
            raise Declined(f"{self.name} takes a grid of {self.grid}, and the most is {MAX_BLOCKS}")

    @property
    def ptx(self) -> str:
        return self._binary.ptx

    @property
    def cubin(self) -> bytes:
        return self._binary.cubin

    @cached_property
    def _binary(self) -> Binary:
        return compile_source(self.source, self.arch)

    def __str__(self) -> str:
        shared = f", {self.shared_mem} shared bytes" if self.shared_mem else ""
        launch = f"{' x '.join(map(str, self.grid + self.block))} threads{shared}"
        return "\n  ".join([f"{self.name} for {self.arch}: {launch}", *self.notes])


class Strided(NamedTuple):
    """Matrices as cuBLAS takes them. One of `strides` is 1."""

    buffer: str
    dtype: str
    strides: tuple[int, int]
    batch_stride: int


class Gemm(NamedTuple):
    """`y = alpha * x @ w.T` with float32 sums, where y is row-major."""

    x: Strided
    w: Strided
    y: Strided
    alpha: str | None
    """The buffer that holds it, or None for 1."""
    matrices: int
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        scaled = ", times the tensor scale in float32" if self.alpha else ""
        return f"cuBLAS: {self.x.dtype} to {self.y.dtype}{scaled}"


@cache
def shipped(path: str) -> str:
    """A file under this package, marked so that errors and faults name its own lines."""
    file = files("refkernels.kernels").joinpath(path)
    return f'#line 1 "{file.name}"\n' + file.read_text("utf-8")


def source_of(path: str, prelude: object, *headers: str) -> str:
    """A kernel's whole source: the headers, its generated prelude, then its own file."""
    included = map(shipped, ("include/ptx.cuh", "include/nvfp4.cuh", *headers))
    return "".join([*included, str(prelude), shipped(path)])


def over_items(
    name: str, path: str, prelude: object, arch: str, items: int, *args: object
) -> Kernel:
    """A kernel with a thread for each item, which finds its elements through `matrix.cuh`."""
    source = source_of(path, prelude, "include/matrix.cuh")
    return Kernel(name, arch, source, (ceil_div(items, ITEM_THREADS),), (ITEM_THREADS,), args)
