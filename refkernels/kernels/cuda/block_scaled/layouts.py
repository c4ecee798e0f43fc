"""The block-scaled kernel's layouts. See `block_scaled.cu`.

A block multiplies 128 lines of one operand, the instruction's A, by `rows` lines of the other, B.
A pair of stages holds A's and B's codes for 128 k, then those for the next 128, then all scales.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from layoutalg import Layout, LayoutError, Swizzle, atoms, widest_vector
from layoutalg.caching import cached_property
from layoutalg.display import count_of
from layoutalg.operations.views import resize
from layoutalg.scheme import BLOCK
from refkernels.codegen.boxes import parameter_type, state_boxes
from refkernels.codegen.digits import LANES, Digits, Index, count_conflicts, prove
from refkernels.codegen.matrices import batch_coordinates
from refkernels.codegen.scope import Scope
from refkernels.codegen.tensor_maps import TensorMap
from refkernels.errors import Declined
from refkernels.hardware import Hardware
from refkernels.kernels.cuda.staged.layouts import state_product
from refkernels.kernels.scheduler import COUNTERS, PARTIALS, Schedule
from refkernels.kernels.steps import Kernel, source_of
from refkernels.kernels.tiles.header import INCLUDES, Header
from refkernels.kernels.tiles.leaves import arch_for, leaf_of, rows_for_ldmatrix
from refkernels.kernels.tiles.stages import Ring
from refkernels.kernels.tiles.tiling import Axis, Tiling
from refkernels.problem import VECTOR_BYTES, Factor, Operand, Problem, ceil_div, vector_width

LINES = 128
STEP = VECTOR_BYTES * BLOCK
"""The k whose scales are the shortest row that TMA moves."""

_DEPTH = STEP // 2
_LEAF = leaf_of("block_scaled")
_SWIZZLE = atoms.SWIZZLE_64B
_WARPS = {128: (4, 2), 64: (4, 2), 32: (4, 1), 16: (2, 1)}
"""By rows, the warps that share A and B. Each has at least 1024 sums, to outweigh its waiting."""
_MAX_STAGES = 8
_MBARRIER_BYTES = 16
_HEADERS = *INCLUDES, "include/pipeline.cuh", "include/scheduler.cuh"


@dataclass(frozen=True)
class Shape:
    """A block's tile. With `weights_are_a`, w has its `LINES` and x its `rows`."""

    rows: int
    weights_are_a: bool

    @cached_property
    def tiling(self) -> Tiling:
        """Over the axis of A's lines, that of B's lines, and K."""
        names, warps = "NM" if self.weights_are_a else "MN", _WARPS[self.rows]
        lines = map(Axis, names, (LINES, self.rows), warps)
        return Tiling("block_scaled", (*lines, Axis("K", _DEPTH)))

    @property
    def consumers(self) -> int:
        return self.tiling.threads // LANES

    @property
    def tile(self) -> tuple[int, int]:
        """Its lines of x and of w."""
        return (self.rows, LINES) if self.weights_are_a else (LINES, self.rows)

    @property
    def stage_bytes(self) -> int:
        return (LINES + self.rows) * _DEPTH // 2

    @property
    def pair_bytes(self) -> int:
        """Whole periods of the swizzle, which TMA applies to addresses."""
        used = 2 * self.stage_bytes + (LINES + self.rows) * VECTOR_BYTES
        return ceil_div(used, _SWIZZLE.period) * _SWIZZLE.period

    def stages(self, hardware: Hardware) -> int:
        pairs = hardware.shared_per_block // (self.pair_bytes + 2 * _MBARRIER_BYTES)
        return min(2 * pairs, _MAX_STAGES)


def _state_read(struct: Scope, name: str, reads: Index, swizzle: Swizzle | None = None) -> None:
    """Define `name`, once ldmatrix's rows are proved whole vectors with no bank conflict."""
    prove(widest_vector(reads.layout) == VECTOR_BYTES, f"{name} is not aligned vectors", reads)
    conflicts = count_conflicts(reads.only("thread", "value").layout[:LANES], 8, swizzle)
    prove(conflicts == 0, f"{name} has {conflicts} bank conflicts", reads)
    struct.function(name, reads, swizzle)


def _state_codes(
    struct: Scope, factor: Factor, outer: list[str], shape: Shape, side: int
) -> TensorMap:
    lines, row_bytes = shape.tiling.axes[side].tile, _DEPTH // 2
    struct.constants(LINES=lines, CODE_BYTES=lines * row_bytes)
    halves = Layout([[(2, shape.stage_bytes)]], base=side * LINES * row_bytes)
    struct.function("codes_to", Index.of(halves, "half"))
    rows = rows_for_ldmatrix(_LEAF.operands[side], transposed=False)
    axes = shape.tiling.axes[side], shape.tiling.axes[2]
    reads = shape.tiling.deal(rows, _LEAF, "AB"[side], *axes)  # a box lands row-major
    _state_read(struct, "codes_from", reads.in_bytes(4), _SWIZZLE)
    return state_boxes(
        struct, "codes_corner", factor.values, outer, (lines, _DEPTH), swizzle=row_bytes
    )


def _state_scales(
    struct: Scope, factor: Factor, k: int, outer: list[str], shape: Shape, side: int
) -> TensorMap | str:
    """Scales come by TMA if their lines start on 16 bytes. Else the producer's lanes copy them."""
    lines, (down, across) = shape.tiling.axes[side].tile, _WARPS[shape.rows]
    start = 2 * shape.stage_bytes + side * LINES * VECTOR_BYTES
    struct.constants(SCALES_START=start, SCALE_BYTES=lines * VECTOR_BYTES)
    of_warp = shape.tiling.axes[side].share
    at_once = min(of_warp, LANES)
    d = Digits(
        m=down,  # a warp's share of A
        n=across,  # and of B
        group=of_warp // at_once,  # the lines that one ldmatrix takes
        line=at_once,
        spare=LANES // at_once,  # lanes that have no line of their own
        block=STEP // BLOCK,
    )
    stored = d.buffer(f"{'mn'[side]} group line block", broadcast=f"{'nm'[side]} spare")
    reads = stored.index(thread="m n spare line", group="group", value="block")
    _state_read(struct, "scales_from", reads)

    by_value = cast(Operand, factor.scales)
    scales = replace(by_value, layout=by_value.layout[:, ::BLOCK])
    with suppress(Declined, LayoutError):
        # The map ends at k, so that whatever the padding holds is multiplied by zero.
        used = resize(scales.layout, (scales.layout.shape[0], ceil_div(k, BLOCK)))
        box = lines, VECTOR_BYTES
        return state_boxes(struct, "scales_corner", replace(scales, layout=used), outer, box)

    width = vector_width(scales, 8)
    if width < 4:
        raise Declined(
            f"a line's scales come {count_of(width, 'byte')} at a time, and cp.async needs 4; "
            "use tile order"
        )
    turns = lines * VECTOR_BYTES // (LANES * width)
    copies = Index.of(Layout.row_major((turns, LANES, width)), "turn lane value")
    struct.constants(COPY_BYTES=width)
    struct.function("scales_to", copies)
    for dim, name in enumerate(("scale_line", "scale_block")):
        struct.function(name, copies.coordinate((lines, VECTOR_BYTES), dim))
    return scales.buffer


def generate(problem: Problem, shape: Shape, schedule: Schedule, hardware: Hardware) -> Kernel:
    out, stages = Header("block_scaled", Ring(shape.tiling, {}, 1)), shape.stages(hardware)
    outer = batch_coordinates(problem.batch, "p.outer[0]")
    output = state_product(out, problem)
    for name, axis, step in zip("ABK", shape.tiling.axes, _LEAF.shape, strict=True):
        out.constant("unsigned", f"{name}_STEPS", axis.share // step)
    operands: list[TensorMap | str] = []
    by_tma = []
    for name, factor in (("X", problem.x), ("W", problem.w)):
        side = int((name == "X") == shape.weights_are_a)
        with out.struct(name) as struct:
            struct.text(f"using Matrix = {name}Tensor::Matrix;")
            codes = _state_codes(struct, factor, outer, shape, side)
            scales = _state_scales(struct, factor, problem.k, outer, shape, side)
            by_tma.append(isinstance(scales, TensorMap))
            struct.constants(SCALES_BY_TMA=by_tma[-1])
        out.text(f"#define {name}_SCALES {parameter_type(by_tma=by_tma[-1])}")
        out.text(f"using {'AB'[side]} = {name};")
        operands += codes, scales, factor.buffers[2]
    mbarriers = stages // 2 * shape.pair_bytes
    out.constants(STAGES=stages, PAIR_BYTES=shape.pair_bytes, MBARRIERS=mbarriers)
    out.constants(CONSUMERS=shape.consumers, LANES_COPY=not all(by_tma))
    # With no split the scratch is never touched, and y stands in for it.
    scratch = (PARTIALS, COUNTERS) if schedule.ways > 1 else (problem.y.buffer,) * 2
    counts = map(np.uint32, (schedule.tiles, schedule.ways))
    return Kernel(
        name="block_scaled",
        arch=arch_for(shape.tiling.leaf, hardware),
        source=source_of("cuda/block_scaled/block_scaled.cu", out, *_HEADERS),
        grid=schedule.grid,
        block=((shape.consumers + 1) * LANES,),
        args=(np.uint32(problem.m), *operands, *output, *scratch, *counts),
        shared_mem=mbarriers + stages * _MBARRIER_BYTES,
        notes=(
            f"block-scaled mma.m16n8k64 on both operands as stored; {stages} stages",
            "a tile: {} rows, {} lines; ".format(*shape.tile)
            + f"A is the {'right' if shape.weights_are_a else 'left'} operand",
            f"codes by TMA, scales by {'TMA' if all(by_tma) else 'cp.async'}",
            str(schedule),
        ),
        schedule=schedule,
    )
