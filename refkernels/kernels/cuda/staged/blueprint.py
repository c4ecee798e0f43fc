"""`Staged`: every choice that the staged kernel leaves open."""

from dataclasses import dataclass, fields
from typing import Any

from layoutalg import Swizzle
from refkernels.errors import MatmulError
from refkernels.kernels.routine import Blueprint
from refkernels.kernels.tiles.leaves import LEAVES
from refkernels.kernels.tiles.signature import MAX_SIZE, check_choice, check_stages, is_size
from refkernels.kernels.tiles.streams import LOADERS

ORDERS = ("row_major", "column_major")

_LOADER_NAMES = dict(
    zip(LOADERS, ("cyclic", "barrier_cyclic", "barrier_cooperative", "tma"), strict=True)
)
_OWN_NAMES = {"register": "matmul_simple_unit", "interleaved": "matmul_interleaved"}


@dataclass(frozen=True, kw_only=True, repr=False)
class Staged(Blueprint):
    """A blueprint of the staged kernel. What is given is used as given, and the rest is inferred.

    Sizes are `(m, n, k)`, in powers of two. A plan's `strategy` has every choice filled in.

    >>> Staged(leaf="mma", loader="async_cyclic", stages=3).name
    'matmul_simple_barrier_cyclic_mma_forced'
    """

    leaf: str = "register"
    """The innermost step: "register", "interleaved", "cmma", "mma", "wgmma" or "block_scaled"."""
    tile: tuple[int, ...] | str = "max"
    """The values that lie together in a stage. "min" and "max" infer a small or a large one."""
    partition: tuple[int, ...] | None = None
    """The tiles of one worker: a warp, but a thread under register and a warpgroup under wgmma."""
    stage: tuple[int, ...] | None = None
    """The `(m, n)` workers of a block."""
    stages: int | None = None
    """The steps along k that shared memory holds at once."""
    loader: tuple[str, ...] | str = "sync_cyclic"
    """"sync_cyclic", "async_cyclic", "async_cooperative" or "tma", or one for each operand."""
    tiling_order: tuple[str | None, ...] | str | None = None
    """How a stage orders tiles: "row_major" or "column_major", or one for each operand."""
    swizzle: bool | Swizzle | None = None
    """True takes the one with the fewest bank conflicts."""
    decode: str | None = None
    """Where a quantized operand becomes floats: on its way into the "stage", or in the "leaf"."""

    def __post_init__(self) -> None:
        def keep(name: str, value: Any) -> None:
            object.__setattr__(self, name, value)

        check_choice("leaf", self.leaf, LEAVES)
        left, right = _pair("loader", self.loader, LOADERS)
        keep("loader", left if left == right else (left, right))
        check_choice("decode", self.decode, (None, "stage", "leaf"))
        if isinstance(self.tile, str):
            check_choice("tile", self.tile, ("min", "max"))
        else:
            keep("tile", _sizes("tile", self.tile, 3))
        for name, count in (("partition", 3), ("stage", 2)):
            if getattr(self, name) is not None:
                keep(name, _sizes(name, getattr(self, name), count))
        if self.stages is not None:
            keep("stages", check_stages(self.stages))
        orders = _pair("tiling_order", self.tiling_order, (None, *ORDERS))
        keep("tiling_order", orders if any(orders) else None)
        if not isinstance(self.swizzle, bool | Swizzle | None):
            raise MatmulError(f"swizzle must be True, False or a Swizzle, not {self.swizzle!r}")

    @property
    def name(self) -> str:
        """The name that a plan prints, which follows from the leaf and the loader."""
        return f"{base_name(self.leaf, self.loader)}_forced"

    def __repr__(self) -> str:
        given = ((field.name, getattr(self, field.name)) for field in fields(self))
        return f"Staged({', '.join(f'{n}={value!r}' for n, value in given if value is not None)})"


def base_name(leaf: str, loader: tuple[str, ...] | str) -> str:
    if loader == "sync_cyclic" and leaf in _OWN_NAMES:
        return _OWN_NAMES[leaf]
    loads = "_and_".join(_LOADER_NAMES[each] for each in dict.fromkeys(by_side(loader)))
    return f"matmul_simple_{loads}_{'unit' if leaf == 'register' else leaf}"


def by_side(choice: Any) -> tuple[Any, Any]:
    """The left operand's and the right operand's, from a pair or from one for both."""
    is_pair = isinstance(choice, tuple | list) and len(choice) == 2
    return (choice[0], choice[1]) if is_pair else (choice, choice)


def _pair(name: str, given: object, allowed: tuple[str | None, ...]) -> tuple[Any, Any]:
    for each in by_side(given):
        check_choice(name, each, allowed)
    return by_side(given)


def _sizes(name: str, given: Any, count: int) -> tuple[int, ...]:
    sizes = given if isinstance(given, tuple | list) else ()
    if len(sizes) != count or not all(map(is_size, sizes)):
        raise MatmulError(f"{name} must be {count} powers of two up to {MAX_SIZE}, not {given!r}")
    return tuple(map(int, sizes))
