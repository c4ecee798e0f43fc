"""What `strategy=` takes: a route's name, or a blueprint that fixes a kernel's choices."""

from dataclasses import dataclass, fields
from itertools import product
from typing import ClassVar, Self

from refkernels.errors import MatmulError

NAMES = ("few_rows", "many_rows", "decode_first", "floor")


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


Strategy = str | FewRows | ManyRows
SPLITS = FewRows._every()
TILINGS = ManyRows._every()
