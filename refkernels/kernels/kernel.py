"""A generated kernel, ready to launch on any device."""

from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib.resources import files

from refkernels.compiler import Binary, compile_source


@dataclass(frozen=True, eq=False)
class Kernel:
    """A source and its launch. It compiles when `ptx` or `cubin` is first read."""

    name: str
    arch: str
    source: str = field(repr=False)
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_mem: int
    notes: tuple[str, ...] = field(repr=False)
    """What the layouts proved, as lines for a printed plan."""

    @property
    def ptx(self) -> str:
        return self._binary.ptx

    @property
    def cubin(self) -> bytes:
        return self._binary.cubin

    @cached_property
    def _binary(self) -> Binary:
        return compile_source(self.source, self.arch)


@cache
def shipped(name: str) -> str:
    """One of this folder's CUDA files, marked so that errors and faults name its own lines."""
    return f'#line 1 "{name}"\n' + files("refkernels.kernels").joinpath(name).read_text("utf-8")
