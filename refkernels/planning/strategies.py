"""What `strategy=` takes: a route's name, or a blueprint that fixes a kernel's choices."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from itertools import product
from typing import ClassVar, NamedTuple, Self

from refkernels.errors import MatmulError
from refkernels.kernels.blueprint import LEAVES, LOADERS, Staged, base_name


class Preset(NamedTuple):
    """What a name of the staged family stands for."""

    blueprint: Staged
    multi_rows: bool = False
    """Whether each warp takes twice the rows."""


def _presets() -> Iterator[tuple[str, Preset]]:
    for leaf, loader in product(LEAVES[:-1], LOADERS):
        base, small = base_name(leaf, loader), Staged(leaf=leaf, loader=loader, tile="min")
        if leaf == "register":
            yield f"{base}_max_tile_size", Preset(replace(small, tile="max"))
            yield f"{base}_min_tile_size", Preset(small)
        else:
            yield base, Preset(small)
            yield f"{base}_multi_rows", Preset(small, multi_rows=True)


PRESETS = dict(_presets())
NAMES = ("few_rows", "many_rows", "decode_first", "floor", "staged", "block_scaled", *PRESETS)
ALIASES = {name.removesuffix("_max_tile_size"): name for name in PRESETS if "_max_" in name}


def strategy_names() -> tuple[str, ...]:
    """The names that `strategy=` takes, beside "autotune"."""
    return NAMES


@dataclass(frozen=True)
class Blueprint:
    name: ClassVar[str]
    _CHOICES: ClassVar[dict[str, tuple[int, ...]]]

    def __post_init__(self) -> None:
        for field in fields(self):
            value, allowed = getattr(self, field.name), self._CHOICES[field.name]
            if type(value) is not int or value not in allowed:
                raise MatmulError(
                    f"{field.name} must be one of the integers {allowed}, not {value!r}"
                )

    @classmethod
    def _every(cls) -> tuple[Self, ...]:
        choices = cls._CHOICES
        return tuple(
            cls(**dict(zip(choices, each, strict=True))) for each in product(*choices.values())
        )


@dataclass(frozen=True, kw_only=True)
class FewRows(Blueprint):
    """The few-rows kernel, with each sum over k split `warps * blocks` ways.

    `warps` (1, 2, 4 or 8) are warps of one block. `blocks` (1, 2 or 4) are the blocks of a cluster,
    and more than one needs sm_90 or later.
    """

    name = "few_rows"
    _CHOICES: ClassVar = {"blocks": (1, 2, 4), "warps": (1, 2, 4, 8)}
    warps: int = 1
    blocks: int = 1


@dataclass(frozen=True, kw_only=True)
class ManyRows(Blueprint):
    """Hopper's many-rows kernel, on tiles of `rows` (64 or 128) by `lines` (128 or 256).

    `blocks` (1, 2 or 4) are the blocks of a cluster that split each sum over k.
    """

    name = "many_rows"
    _CHOICES: ClassVar = {"blocks": (1, 2, 4), "lines": (256, 128), "rows": (128, 64)}
    rows: int = 128
    lines: int = 256
    blocks: int = 1


Strategy = str | FewRows | ManyRows | Staged
SPLITS = FewRows._every()
TILINGS = ManyRows._every()
