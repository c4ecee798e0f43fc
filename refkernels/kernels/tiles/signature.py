"""What a `TileKernel` is told when it is made, checked before any of it enters generated code."""

import re
from collections.abc import Mapping
from functools import cache
from math import prod
from typing import Any

import numpy as np

from layoutalg import Layout, LayoutError, c_function
from refkernels.errors import MatmulError
from refkernels.kernels.steps import source_of
from refkernels.kernels.tiles.header import FILES, INCLUDES
from refkernels.kernels.tiles.leaves import LEAVES

SHARED_LOADERS = ("sync_cyclic", "async_cyclic", "tma", "decode")
MAX_AXES = 8
MAX_STAGES = 8
MAX_OPERANDS = 16
MAX_SIZE = 1024
_AXIS = re.compile(r"[A-Z][A-Za-z0-9]{0,31}")
_GATHERED = re.compile(r"(?<!\S)\[(\w+)\](?!\S)")
_OPERAND = re.compile(r"[a-z][A-Za-z0-9_]{0,31}")
_DEFINED = re.compile(
    r"^(?:template <.*?> )?(?:struct(?: alignas\S+)?|using|enum class|#define"
    r"|(?:constexpr|__device__) \w+) (\w+)",
    re.MULTILINE,
)


class Signature:
    """A `TileKernel`'s arguments. An operand's leading axes that have no tile are batch axes."""

    def __init__(self, name: str, out: str, leaf: str | None, stages: int, **dicts: Any) -> None:
        """`dicts` are its `tile`, `operands`, `warps` and `shared`."""
        tile, operands, warps, shared = (_as_dict(*item) for item in dicts.items())
        if not (0 < len(tile) <= MAX_AXES and 0 < len(operands) <= MAX_OPERANDS):
            raise MatmulError(
                f"a kernel has 1 to {MAX_AXES} tiled axes and 1 to {MAX_OPERANDS} operands"
            )
        self.name, self.out, self.leaf, self.stages = name, out, leaf, check_stages(stages)
        self.tile, self.warps = _sizes("tile", tile), _sizes("warps", warps)
        self.operands = {operand: _parse_axes(operand, axes) for operand, axes in operands.items()}
        self.shared: dict[str, str] = shared
        self.gathered: dict[str, str] = {
            operand: found[1]
            for operand in operands
            if (found := _GATHERED.search(operands[operand]))
        }
        """The axis in brackets, along which an operand is gathered and has its own extent."""
        _check_kernel_name(name, taken=[*operands, *tile])
        if len(set(map(type_name, operands))) < len(operands):
            raise MatmulError(
                f"the operands {list(operands)} need names that differ in more than '_'"
            )
        check_choice("leaf", leaf, (None, *LEAVES))
        check_choice("out", out, tuple(operands))
        _check_axes(self)
        for operand, loader in shared.items():
            check_choice("a shared operand", operand, tuple(operands))
            check_choice(f"{operand}'s loader", loader, SHARED_LOADERS)

    def tiled(self, operand: str) -> list[str]:
        """The axes of an operand that have a tile."""
        return [axis for axis in self.operands[operand] if axis in self.tile]

    def wide(self, operand: str) -> list[str]:
        """The axes that an operand's tile spans. Each of the others only picks a matrix."""
        gathered = self.gathered.get(operand)
        return [axis for axis in self.tiled(operand) if self.tile[axis] > 1 or axis == gathered]


def type_name(operand: str) -> str:
    """An operand's C++ type: `x` has an `XTensor`, and `kv_new` a `KvNewTensor`."""
    return "".join(word[:1].upper() + word[1:] for word in operand.split("_")) + "Tensor"


def check_choice(name: str, value: object, allowed: tuple[str | None, ...]) -> None:
    if not isinstance(value, str | None) or value not in allowed:
        raise MatmulError(f"{name} must be one of {allowed}, not {value!r}")


def check_stages(stages: Any) -> int:
    if not (_is_integer(stages) and 1 <= stages <= MAX_STAGES):
        raise MatmulError(f"stages must be from 1 to {MAX_STAGES}, not {stages!r}")
    return int(stages)


def is_size(size: Any) -> bool:
    """Whether it is a power of two up to `MAX_SIZE`."""
    return _is_integer(size) and 0 < size <= MAX_SIZE and size & size - 1 == 0


def _check_kernel_name(name: Any, taken: list[str]) -> None:
    try:
        c_function(Layout([]), name)
    except LayoutError as error:
        raise MatmulError(f"the kernel's name {error}") from None
    if name in taken:
        raise MatmulError(f"{name!r} is an operand or an axis; give the kernel another name")
    if re.search(rf"^ *(template <.*> )?__device__ [^(=]*\b{name}\(", _header(), re.MULTILINE):
        raise MatmulError(f"the tile header has a function {name!r}; give the kernel another name")


def _parse_axes(operand: Any, listed: Any) -> tuple[str, ...]:
    if not isinstance(operand, str) or not _OPERAND.fullmatch(operand):
        raise MatmulError(
            f"an operand's name is a small letter and then letters, digits or '_', not {operand!r}"
        )
    axes = tuple(_GATHERED.sub(r"\1", listed, count=1).split()) if isinstance(listed, str) else ()
    if not 0 < len(set(axes)) == len(axes) <= MAX_AXES:
        raise MatmulError(
            f"{operand} needs 1 to {MAX_AXES} different axes, as in 'M K', not {listed!r}"
        )
    for axis in axes:
        if not _AXIS.fullmatch(axis):
            raise MatmulError(
                "an axis's name is a capital and then letters or digits, and one axis of an "
                f"operand may be in brackets; {operand} has {axis!r}"
            )
        if axis in _header_names() or axis.endswith("Tensor"):
            raise MatmulError(f"the tile header uses the name {axis!r}; give the axis another")
    return axes


def _check_axes(signature: Signature) -> None:
    tile, gathered, out = signature.tile, signature.gathered, signature.operands[signature.out]
    for axis in tile:
        having = [operand for operand, axes in signature.operands.items() if axis in axes]
        if not having:
            raise MatmulError(f"tile names the axis {axis!r}, which no operand has")
        if all(gathered.get(operand) == axis for operand in having):
            raise MatmulError(f"some operand must have {axis} without brackets, to give its extent")
    for operand, axes in signature.operands.items():
        tiled = signature.tiled(operand)
        for axis in axes:
            is_batch = axis in out and axes.index(axis) < len(axes) - len(tiled)
            if axis not in tile and not (is_batch and tiled and axis != gathered.get(operand)):
                raise MatmulError(
                    f"{operand}'s axis {axis} has no tile; only leading axes that "
                    f"{signature.out} has too may go without, as batch axes"
                )
        if len(wide := signature.wide(operand)) > 2:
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


def _as_dict(what: str, given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping | None):
        raise MatmulError(f"{what} must be a dict, not {given!r}")
    return dict(given or {})


def _sizes(what: str, given: Mapping[str, Any]) -> dict[str, int]:
    for axis, size in given.items():
        if not is_size(size):
            raise MatmulError(
                f"{what}[{axis!r}] must be a power of two up to {MAX_SIZE}, not {size!r}"
            )
    return {axis: int(size) for axis, size in given.items()}


@cache
def _header() -> str:
    return source_of("tiles/launch.cuh", "", *INCLUDES, *FILES)


@cache
def _header_names() -> set[str]:
    generated = "Leaf", "Sum", "LEAF", "HALF", "THREADS", "SCRATCH", "NULL"
    return {*_DEFINED.findall(_header()), *generated}
