"""What a `TileKernel` is told when it is made, checked before any of it enters generated code."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from math import prod
from typing import Any

import numpy as np

from layoutalg import Layout, LayoutError, c_function
from refkernels.errors import MatmulError
from refkernels.kernels.steps import shipped
from refkernels.kernels.tiles.header import FILES, INCLUDES
from refkernels.kernels.tiles.leaves import LEAVES
from refkernels.kernels.tiles.stages import MAX_STAGES

SHARED_LOADERS = ("sync_cyclic", "async_cyclic", "tma", "decode")
MAX_AXES = 8
MAX_OPERANDS = 16
MAX_TILE = 1024
_AXIS = re.compile(r"[A-Z][A-Za-z0-9]{0,31}")
_OPERAND = re.compile(r"[a-z][A-Za-z0-9_]{0,31}")
_DEFINED = re.compile(
    r"^(?:template <.*?> )?(?:struct|using|enum class|#define|constexpr \w+) (\w+)", re.MULTILINE
)


@dataclass(frozen=True)
class Signature:
    name: str
    tile: dict[str, int]
    operands: dict[str, tuple[str, ...]]
    """Each operand's axes. Leading ones that have no tile are batch axes."""
    out: str
    warps: dict[str, int]
    leaf: str | None
    shared: dict[str, str]
    stages: int

    def tiled(self, operand: str) -> list[str]:
        """The axes of an operand that have a tile."""
        return [axis for axis in self.operands[operand] if axis in self.tile]


def type_name(operand: str) -> str:
    """The start of an operand's C++ type: `x` has an `XTensor`, and `kv_new` a `KvNewTensor`."""
    return "".join(word[:1].upper() + word[1:] for word in operand.split("_"))


def check_signature(
    name: Any, tile: Any, operands: Any, out: Any, warps: Any, leaf: Any, shared: Any, stages: Any
) -> Signature:
    for what, given in {
        "tile": tile,
        "operands": operands,
        "warps": warps,
        "shared": shared,
    }.items():
        if not isinstance(given, Mapping):
            raise MatmulError(f"{what} must be a dict, not {given!r}")
    _check_kernel_name(name)
    if leaf is not None and leaf not in LEAVES:
        raise MatmulError(f"leaf must be one of {LEAVES}, not {leaf!r}")
    if not (_is_integer(stages) and 1 <= stages <= MAX_STAGES):
        raise MatmulError(f"stages must be from 1 to {MAX_STAGES}, not {stages!r}")
    if not (0 < len(tile) <= MAX_AXES and 0 < len(operands) <= MAX_OPERANDS):
        raise MatmulError(
            f"a kernel has 1 to {MAX_AXES} tiled axes and 1 to {MAX_OPERANDS} operands"
        )
    axes = {operand: _parse_axes(operand, listed) for operand, listed in operands.items()}
    if len(set(map(type_name, axes))) < len(axes):
        raise MatmulError(f"the operands {list(axes)} need names that differ in more than '_'")
    if not isinstance(out, str) or out not in axes:
        raise MatmulError(f"out must name one of the operands {list(axes)}, not {out!r}")
    signature = Signature(
        name,
        _sizes("tile", tile),
        axes,
        out,
        _sizes("warps", warps),
        leaf,
        dict(shared),
        int(stages),
    )
    _check_axes(signature)
    for operand, loader in shared.items():
        if operand not in axes:
            raise MatmulError(f"shared names {operand!r}, and the operands are {list(axes)}")
        if loader not in SHARED_LOADERS:
            raise MatmulError(f"{operand}'s loader must be one of {SHARED_LOADERS}, not {loader!r}")
    return signature


def _check_kernel_name(name: Any) -> None:
    try:
        c_function(Layout([]), name)
    except LayoutError as error:
        raise MatmulError(f"the kernel's name {error}") from None
    if re.search(rf"^ *(template <.*> )?__device__ [^(=]*\b{name}\(", _header(), re.MULTILINE):
        raise MatmulError(f"the tile header has a function {name!r}; give the kernel another name")


def _parse_axes(operand: Any, listed: Any) -> tuple[str, ...]:
    if not isinstance(operand, str) or not _OPERAND.fullmatch(operand):
        raise MatmulError(
            f"an operand's name is a small letter and then letters, digits or '_', not {operand!r}"
        )
    axes = tuple(listed.split()) if isinstance(listed, str) else ()
    if not 0 < len(set(axes)) == len(axes) <= MAX_AXES:
        raise MatmulError(
            f"{operand} needs 1 to {MAX_AXES} different axes, as in 'M K', not {listed!r}"
        )
    for axis in axes:
        if not _AXIS.fullmatch(axis):
            raise MatmulError(
                f"an axis's name is a capital and then letters or digits, not {axis!r}"
            )
        if axis in _header_names() or axis.endswith("Tensor"):
            raise MatmulError(f"the tile header uses the name {axis!r}; give the axis another")
    return axes


def _check_axes(signature: Signature) -> None:
    tile, out = signature.tile, signature.operands[signature.out]
    for axis in tile:
        if not any(axis in axes for axes in signature.operands.values()):
            raise MatmulError(f"tile names the axis {axis!r}, which no operand has")
    for operand, axes in signature.operands.items():
        tiled = signature.tiled(operand)
        for axis in axes:
            is_batch = axis in out and axes.index(axis) < len(axes) - len(tiled)
            if axis not in tile and not (is_batch and tiled):
                raise MatmulError(
                    f"{operand}'s axis {axis} has no tile; only leading axes that "
                    f"{signature.out} has too may go without, as batch axes"
                )
        if len(wide := [axis for axis in tiled if tile[axis] > 1]) > 2:
            raise MatmulError(
                f"a tile has two axes, so all but two of {operand}'s {wide} need a tile of 1"
            )
    for axis, count in signature.warps.items():
        if axis not in signature.tiled(signature.out) or count > tile[axis]:
            raise MatmulError(
                f"warps share out the values of {signature.out}'s tile, "
                f"so {axis!r} cannot have {count}"
            )
    if prod(signature.warps.values()) > 32:
        raise MatmulError(f"a block has at most 32 warps, not {prod(signature.warps.values())}")


def _is_integer(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _sizes(what: str, given: Mapping[str, Any]) -> dict[str, int]:
    for axis, size in given.items():
        if not (_is_integer(size) and 0 < size <= MAX_TILE and size & size - 1 == 0):
            raise MatmulError(
                f"{what}[{axis!r}] must be a power of two up to {MAX_TILE}, not {size!r}"
            )
    return {axis: int(size) for axis, size in given.items()}


@cache
def _header() -> str:
    paths = "include/ptx.cuh", "include/nvfp4.cuh", *INCLUDES, *FILES, "tiles/launch.cuh"
    return "".join(map(shipped, paths))


@cache
def _header_names() -> set[str]:
    generated = "Leaf", "Sum", "LEAF", "HALF", "THREADS", "SCRATCH", "NULL"
    return {*_DEFINED.findall(_header()), *generated}
