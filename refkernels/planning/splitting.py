"""Chooses how the few-rows kernel splits k."""

from dataclasses import dataclass
from math import log2

from refkernels.errors import MatmulError
from refkernels.kernels import few_rows
from refkernels.kernels.few_rows import SECTOR_STEPS, STEP, WARP_LINES, WARPS, Shape
from refkernels.problem import Hardware, Problem

WARP_SPLITS = (1, 2, 4, 8)
BLOCK_SPLITS = (1, 2, 4)


@dataclass(frozen=True, kw_only=True)
class FewRows:
    """A strategy: the few-rows kernel, with each sum over k split `warps * blocks` ways.

    `warps` (1, 2, 4 or 8) are warps of one block. `blocks` (1, 2 or 4) are the blocks of a cluster,
    and more than one needs sm_90 or later.
    """

    warps: int = 1
    blocks: int = 1

    def __post_init__(self) -> None:
        for name, value, allowed in (
            ("warps", self.warps, WARP_SPLITS),
            ("blocks", self.blocks, BLOCK_SPLITS),
        ):
            if type(value) is not int or value not in allowed:
                raise MatmulError(f"{name} must be one of the integers {allowed}, not {value!r}")


SPLITS = tuple(FewRows(warps=w, blocks=b) for b in BLOCK_SPLITS for w in WARP_SPLITS)


def shape_for(problem: Problem, split: FewRows, hardware: Hardware) -> Shape:
    """The kernel's shape under this split, or an error that says why the card cannot run it."""
    if split.blocks > 1 and not hardware.has_clusters:
        raise MatmulError(f"{split} needs clusters, and {hardware.arch} has none")
    steps = _ceil(problem.k, STEP * split.warps * split.blocks)
    # Scales come a sector at a time if the steps allow it, which is worth a few idle steps.
    steps += next(-steps % n for n in (SECTOR_STEPS, 2, 1) if -steps % n <= steps / 8)
    groups = _ceil(problem.n, WARPS // split.warps * WARP_LINES)
    # Each warp copies two to eight rows of x at a step: whole lanes, and at most 16 registers.
    options = [rows for rows in (8, 16, 32) if 2 <= rows * split.warps // WARPS <= 8]
    shapes = [
        Shape(rows, split.warps, split.blocks, steps, _ceil(problem.m, rows), groups)
        for rows in options
    ]
    fitting = [
        shape for shape in shapes if few_rows.shared_bytes(shape) <= hardware.shared_per_block
    ]
    if not fitting:
        raise MatmulError(
            f"{split} needs {few_rows.shared_bytes(shapes[0])} bytes of shared memory, "
            f"and a block of {hardware.arch} has {hardware.shared_per_block}"
        )
    return next((shape for shape in fitting if shape.slices == 1), fitting[-1])


def candidates(problem: Problem, hardware: Hardware) -> dict[FewRows, Shape]:
    """Every split that the card can run."""
    found = {}
    for split in SPLITS:
        try:
            found[split] = shape_for(problem, split, hardware)
        except MatmulError:
            continue
    return found


def choose(problem: Problem, hardware: Hardware) -> FewRows:
    """The split with the least estimated time."""
    shapes = candidates(problem, hardware)
    return min(shapes, key=lambda split: _estimate(shapes[split], problem.m, hardware))


def resident_blocks(shape: Shape, hardware: Hardware) -> int:
    """The blocks that one multiprocessor runs at once."""
    return min(hardware.blocks_that_fit(few_rows.shared_bytes(shape)), few_rows.BLOCKS_PER_SM)


def _estimate(shape: Shape, m: int, hardware: Hardware) -> float:
    """The busiest multiprocessor's time in block steps. The weights are reasoned, not measured."""
    x_per_weight_byte = 2 * min(m, shape.rows) / (shape.lines * 9 / 16)
    step = 1 + x_per_weight_byte / 4 + shape.rows / 64 + (SECTOR_STEPS / shape.scale_steps - 1) / 32
    start_and_finish = 2 + log2(shape.cluster) / 2

    def time_on(multiprocessors: int) -> float:
        blocks = _ceil(shape.blocks, max(multiprocessors, 1))
        alone = 1.2 if blocks == 1 else 1  # with no second block, nothing hides a barrier
        waves = _ceil(blocks, resident_blocks(shape, hardware))
        return blocks * shape.steps * step * alone + waves * start_and_finish

    # A cluster stays inside one group of multiprocessors, so on some cards large ones leave a few
    # unused. Split the difference.
    fewest = hardware.multiprocessors * (9 if shape.cluster > 2 else 10) // 10
    return (time_on(hardware.multiprocessors) + time_on(fewest)) / 2


def _ceil(a: int, b: int) -> int:
    return -(-a // b)
