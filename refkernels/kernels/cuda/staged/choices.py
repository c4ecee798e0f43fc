"""The staged family's names, and the blueprint that each stands for."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from refkernels.errors import MatmulError
from refkernels.hardware import Hardware
from refkernels.kernels.cuda.decode_first.smaller import with_smaller_decoded
from refkernels.kernels.cuda.staged import layouts
from refkernels.kernels.cuda.staged.blueprint import Staged, base_name
from refkernels.kernels.cuda.staged.inference import complete_blueprint
from refkernels.kernels.routine import Route, Routine, Strategy
from refkernels.kernels.tiles.leaves import LEAVES
from refkernels.kernels.tiles.streams import LOADERS, aligned_run
from refkernels.problem import VECTOR_BYTES, Factor, Problem

FLOOR = "floor"


class Preset(NamedTuple):
    """What a name of the staged family stands for."""

    blueprint: Staged
    multi_rows: bool = False
    """Whether each warp takes twice the rows."""
    snug: bool = False
    """Whether the block shrinks to fit a small product."""


def _presets() -> Iterator[tuple[str, Preset]]:
    for leaf, loader in product(LEAVES, LOADERS):
        if leaf == "block_scaled" or (leaf, loader) == ("wgmma", "async_cooperative"):
            continue
        base, small = base_name(leaf, loader), Staged(leaf=leaf, loader=loader, tile="min")
        if leaf == "register":
            yield f"{base}_max_tile_size", Preset(replace(small, tile="max"))
            yield f"{base}_min_tile_size", Preset(small)
        else:
            yield base, Preset(small)
            yield f"{base}_multi_rows", Preset(small, multi_rows=True)


def _pipelined(problem: Problem) -> Preset:
    """The planner's own choice: mma, with three stages if the floats can come asynchronously."""
    aligned = all(f.quantized or _comes_in_vectors(f) for f in (problem.x, problem.w))
    loader, stages = ("async_cyclic", 3) if aligned else ("sync_cyclic", 2)
    return Preset(Staged(leaf="mma", loader=loader, stages=stages, decode="stage"), snug=True)


def block_scaled_leaf(problem: Problem, hardware: Hardware) -> Route:
    """What the name "block_scaled" comes to for operands that TMA cannot read."""
    aligned = all(map(_comes_in_vectors, (problem.x, problem.w)))
    loader = "async_cyclic" if aligned else "sync_cyclic"
    preset = Preset(Staged(leaf="block_scaled", loader=loader, stages=2))
    return _route("block_scaled", preset, problem, hardware)


def _route(name: str, preset: Preset, problem: Problem, hardware: Hardware) -> Route:
    asked, multi_rows, snug = preset
    design = complete_blueprint(asked, problem, hardware, multi_rows=multi_rows, snug=snug)
    steps = (layouts.generate(design, hardware),)
    if name == FLOOR:
        return Route(FLOOR, steps)
    return Route(design.blueprint, steps, title=f"{name}, as {design.blueprint}")


def _comes_in_vectors(factor: Factor) -> bool:
    return aligned_run(factor) * factor.values.bits == 8 * VECTOR_BYTES


_PRESETS = dict(_presets())
_FITTED = {
    FLOOR: lambda problem: Preset(Staged(), snug=True),
    "staged": _pipelined,
}


class StagedRoutine(Routine[Hardware]):
    name, blueprint = "staged", Staged
    takes_semirings = True

    @property
    def names(self) -> tuple[str, ...]:
        return *_FITTED, *_PRESETS

    def known_as(self, name: str) -> str | None:
        if name.endswith("_forced"):
            raise MatmulError(f"{name!r} is a forced blueprint's name; pass the Staged itself")
        return super().known_as(name) or super().known_as(f"{name}_max_tile_size")

    def route(self, problem: Problem, hardware: Hardware, strategy: Strategy) -> Route:
        if isinstance(strategy, Staged):
            return _route(strategy.name, Preset(strategy), problem, hardware)
        name = str(strategy)
        if name == self.name and problem.x.quantized:  # or every block would decode both again
            return with_smaller_decoded(self, problem, hardware, name)._replace(strategy=name)
        return _route(name, _PRESETS.get(name) or _FITTED[name](problem), problem, hardware)
