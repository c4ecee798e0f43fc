"""The few-rows kernel's layouts: who moves which value, and where it lies. See `few_rows.cu`.

A warp multiplies 32 lines of weights by up to 32 rows of x, 128 k at each step.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from layoutalg import Layout, atoms
from layoutalg.layout import bounds
from refkernels.codegen.digits import LANES, Digits, Index
from refkernels.codegen.prelude import Prelude
from refkernels.hardware import Hardware
from refkernels.kernels.as_stored import (
    DECODED,
    LINE16,
    LINE_DIGITS,
    MMA,
    SLOT,
    STEP,
    STEP_DIGITS,
    STEP_K,
    Stored,
    under_one_scale,
    weight_fragments,
)
from refkernels.kernels.steps import Kernel, source_of
from refkernels.problem import BITS, vector_width

WARPS = 8
STAGES = 4
BLOCKS_PER_SM = 2
WARP_LINES = 32
SECTOR_STEPS = 4
"""The steps whose scales fill one 32-byte sector of a line."""


@dataclass(frozen=True)
class Shape:
    """How one product is dealt out."""

    rows: int
    """Rows of x in a slice: 8, 16 or 32."""
    warps_k: int
    """Warps of a block that share the k of the same lines."""
    cluster: int
    """Blocks that share it."""
    steps: int
    slices: int
    groups: int

    @property
    def lines(self) -> int:
        return WARPS // self.warps_k * WARP_LINES

    @property
    def blocks(self) -> int:
        return self.slices * self.groups * self.cluster

    @property
    def scale_steps(self) -> int:
        """The steps whose scales are copied at once."""
        return min(self.steps & -self.steps, SECTOR_STEPS)

    @cached_property
    def digits(self) -> Digits:
        warps_n = WARPS // self.warps_k
        return Digits(
            slice=self.slices,  # a run of `rows` rows of x
            row=self.rows,  # a row of a slice. It is also "holder share row_lo", and "octet row8"
            holder=warps_n,  # the warp that copies a row
            share=self.rows // warps_n // 2,  # a pair of the rows that it copies
            row_lo=2,  # a row of that pair
            octet=self.rows // 8,  # the eight rows that one mma takes
            row8=8,  # a row of an octet
            group=self.groups,  # the lines that one cluster owns
            warp_n=warps_n,  # a warp's lines in a group
            line=WARP_LINES,  # a line of a warp. It is also "tile" and `LINE16`
            tile=2,  # the 16 lines that one mma takes
            rank=self.cluster,  # a block's share of k, by its place in the cluster
            warp_k=self.warps_k,  # a warp's share of that
            step=self.steps,  # 128 k of that. It is also "batch in_batch", and see the rings
            batch=self.steps // self.scale_steps,  # the steps whose scales are copied at once
            in_batch=self.scale_steps,  # a step of a batch
            lap=self.steps,  # a time round the weights' ring
            stage=STAGES,  # a step's place in that ring
            scale_lap=self.steps,  # a time round the scales' ring
            scale_stage=2 * SECTOR_STEPS // self.scale_steps,  # a batch's place in that ring
            x_lap=self.steps,  # a time round x's ring
            x_stage=2,  # a step's place in that ring
            lane=LANES,
            **LINE_DIGITS,
            **STEP_DIGITS,
        )


_GRID = {"cluster": "slice group", "rank": "rank"}
_WARP = "warp_k warp_n"
_LINE = f"tile {LINE16}"


def _x_fragments(d: Digits) -> Index:
    """The x that a lane gives to mma as B, as flat indices into a step's `[row, k]`."""
    by_mma = d.index(f"octet row8 {STEP_K}", octet="octet", mma=MMA, slot=SLOT, n="row8")
    by_lane = by_mma.deal("slot n", Index.of(atoms.MMA_M16N8K16_B, "lane value"))
    registers = f"{MMA} lane pair_lo half"
    return by_lane.deal(
        "mma lane value", d.index(registers, word="block word", lane="lane", value=DECODED)
    )


def _weight_ring(shape: Shape) -> Index:
    ring = shape.digits.buffer(f"{_WARP} stage line {STEP_K}", broadcast="lap")
    return ring.index(warp=_WARP, step="lap stage", line="line", k=STEP_K)


def _scale_ring(shape: Shape, block: str, **dims: str) -> Index:
    """Eight lines of 32 bytes would wrap round the banks, so the upper four are moved aside."""
    if block and shape.scale_steps == SECTOR_STEPS:
        order = f"{_WARP} line_hi scale_stage tile strip line_lo in_batch quad block"
        pad = {"line_hi": 16}
    else:
        order, pad = f"{_WARP} scale_stage {_LINE} in_batch quad {block}", {}
    ring = shape.digits.buffer(order, pad=pad, broadcast=f"scale_lap {under_one_scale(block)}")
    return ring.index(warp=_WARP, line=_LINE, **dims)


def _x_buffers(shape: Shape, idle: str = "", **dims: str) -> Index:
    """Each word's x in decoded order. Odd rows lie in the banks that even rows leave free."""
    order = f"row_lo x_stage warp_k holder share block quad word {DECODED}"
    ring = shape.digits.buffer(order, pad={"row_lo": 8}, broadcast=f"x_lap {idle}")
    return ring.index(step="x_lap x_stage", **dims)


def _partials(shape: Shape, **dims: str) -> Index:
    return shape.digits.buffer("warp_k row warp_n line", pad={"row": 4}).index(row="row", **dims)


def _shared_regions(shape: Shape) -> tuple[int, int, int]:
    """Where the scales and x start in shared memory, and its size. The weights come first."""

    def size(index: Index, dtype: str) -> int:
        return -(-(bounds(index.layout)[1] + 1) * BITS[dtype] // 1024) * 128

    scales = size(_weight_ring(shape), "e2m1")
    x = scales + size(_scale_ring(shape, "block", step="scale_stage in_batch", k=STEP_K), "ue4m3")
    end = x + size(
        _x_buffers(shape, "warp_n", warp=_WARP, row="holder share row_lo", k=STEP_K), "float16"
    )
    return scales, x, max(end, size(_partials(shape, warp=_WARP, line="line"), "float32"))


def shared_bytes(shape: Shape) -> int:
    """The dynamic shared memory of one block."""
    return _shared_regions(shape)[-1]


def _state_weights(out: Prelude, stored: Stored, shape: Shape) -> int:
    d = shape.digits
    lines, k = "group warp_n line", f"rank warp_k step {STEP_K}"
    width = vector_width(stored.weights, STEP)
    stored_as = d.buffer(f"{lines} {k}", broadcast="slice")
    source = stored_as.index(**_GRID, warp=_WARP, step="step", line="line", k=STEP_K)
    copies = source.cyclic("line k", width)
    out.constants(WEIGHT_COPIES=copies.extent("i"), WEIGHT_BYTES=width // 2)
    out.in_global("weights", stored.weights, (d.size(lines), d.size(k)), copies)
    ring = _weight_ring(shape)
    out.in_shared("weights_to", ring.cyclic("line k", width), 4)
    held = weight_fragments(d, "block word half pair_hi pair_lo")
    out.in_shared("weights_from", ring.deal("line k", held), 4)
    return width // 2


def _state_scales(out: Prelude, stored: Stored, shape: Shape, start: int) -> int:
    d, block = shape.digits, stored.lane_scales
    batch = f"in_batch quad {block}"
    lines, k = "group warp_n line", f"rank warp_k batch {batch}"
    width = vector_width(stored.scales, d.size(batch))
    stored_as = d.buffer(f"{lines} {k}", broadcast="slice")
    source = stored_as.index(**_GRID, warp=_WARP, batch="batch", line="line", k=batch)
    copies = source.cyclic("line k", width)
    out.constants(SCALE_STEPS=shape.scale_steps, SCALE_COPIES=copies.extent("i"), SCALE_BYTES=width)
    out.in_global("scales", stored.scales, (d.size(lines), d.size(k)), copies)
    out.in_shared(
        "scales_to",
        _scale_ring(shape, block, batch="scale_lap scale_stage", k=batch).cyclic("line k", width),
        8,
        start=start,
    )
    ring = _scale_ring(shape, block, step="scale_lap scale_stage in_batch", k=STEP_K)
    out.in_shared("scales_from", ring.deal("line k", weight_fragments(d, block)), 8, start=start)
    return width


def _state_x(out: Prelude, stored: Stored, shape: Shape, start: int) -> int:
    d = shape.digits
    rows, k = "slice holder share row_lo", f"rank warp_k step {STEP_K}"
    copier = {"warp": "warp_k holder", "i": "share", "lane": "row_lo block quad word"}
    width = vector_width(stored.x, 8)
    stored_as = d.buffer(f"{rows} {k}", broadcast="group")
    words = stored_as.index(**_GRID, step="step", **copier, k="half pair_hi pair_lo")
    loads = words.deal("k", Index.of(Layout.row_major((8 // width, width)), "piece value"))
    out.constants(
        X_COPIES=loads.extent("i"), X_BYTES=2 * width, K_IS_RAGGED=d.size(k) > stored.problem.k
    )
    out.in_global("x", stored.x, (d.size(rows), d.size(k)), loads, runtime_rows=True)
    out.in_shared("x_to", _x_buffers(shape, **copier, value=DECODED), 16, start=start)
    buffers = _x_buffers(shape, "warp_n", warp=_WARP, row="holder share row_lo", k=STEP_K)
    out.in_shared("x_from", buffers.deal("row k", _x_fragments(d)), 16, start=start)
    return 2 * width


def _state_output(out: Prelude, stored: Stored, shape: Shape) -> None:
    d = shape.digits
    by_mma = d.index(f"octet row8 {_LINE}", tile="tile", octet="octet", m=LINE16, n="row8")
    held = by_mma.deal("m n", Index.of(atoms.MMA_M16N8_C[..., None], "lane i value"))
    out.in_shared(
        "partial_to", _partials(shape, warp=_WARP, line="line").deal("row line", held), 32
    )

    # Each block of the cluster adds up an equal share of the cluster's [row, line] outputs.
    turns = shape.rows * shape.lines // (shape.cluster * LANES)
    warps = min(turns, WARPS)
    share = Layout.row_major((shape.cluster, turns // warps, warps, LANES, 1))
    adders = Index.of(share, "rank i warp lane value")
    out.constants(ADDING_WARPS=warps, OUTPUTS=turns // warps)
    parts = _partials(shape, part="warp_k", line="warp_n line")
    out.in_shared("partial_from", parts.deal("row line", adders), 32)
    rows, lines = "slice row", "group warp_n line"
    tiles = {"cluster": "slice group", "row": "row", "line": "warp_n line"}
    outputs = d.index(f"{rows} {lines}", **tiles).deal("row line", adders)
    out.in_global("y", stored.problem.y, (d.size(rows), d.size(lines)), outputs, runtime_rows=True)

    # A turn of the adders spans whole rows, so a thread keeps to one line. Were it not so, the
    # lines would not be covered once `i` is left out, and the proof would fail.
    line = (
        d.buffer(lines, broadcast="slice row").index(**tiles).deal("row line", adders).without("i")
    )
    stored.state_lines(out, d.size(lines), line)


def generate(stored: Stored, shape: Shape, hardware: Hardware) -> Kernel:
    """Prove this product's layouts, and write its source."""
    scales_start, x_start, shared_mem = _shared_regions(shape)
    out = Prelude()
    out.cluster(shape.cluster)
    out.constants(WARPS=WARPS, WARPS_K=shape.warps_k)
    out.constants(BLOCKS_PER_SM=BLOCKS_PER_SM, OCTETS=shape.rows // 8)
    out.constants(STEPS=shape.steps, STAGES=STAGES)
    weight_bytes = _state_weights(out, stored, shape)
    scale_bytes = _state_scales(out, stored, shape, scales_start)
    x_bytes = _state_x(out, stored, shape, x_start)
    _state_output(out, stored, shape)
    problem = stored.problem
    inputs = {"x": stored.x, "weights": stored.weights, "scales": stored.scales}
    for name, operand in {**inputs, "tensor_scale": stored.tensor_scale, "y": problem.y}.items():
        out.batch_start(name, operand, problem.batch)
    warp_k = shape.steps * STEP
    slices = f"; m={problem.m} runs in {shape.slices} slices" if shape.slices > 1 else ""
    return Kernel(
        name="few_rows",
        arch=hardware.arch,
        source=source_of("few_rows/few_rows.cu", out),
        grid=(shape.blocks, problem.matrices) if problem.batch else (shape.blocks,),
        block=(WARPS * LANES,),
        args=(
            *(operand.buffer for operand in inputs.values()),
            *stored.output_buffers,
            np.uint32(problem.m),
        ),
        shared_mem=shared_mem,
        notes=(
            "mma.m16n8k16 on the weights as stored",
            f"a block: {shape.lines} lines, {shape.rows} rows, {warp_k} k a warp{slices}",
            out.sector_note("weights", "scales"),
            f"bytes in one load: weights {weight_bytes}, scales {scale_bytes}, x {x_bytes}",
        ),
    )
