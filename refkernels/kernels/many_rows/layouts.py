"""The many-rows kernel's layouts, and those of the pass that arranges x for it. See `many_rows.cu`.

A block multiplies 128 or 256 lines by 64 or 128 rows, 128 k at each step.
"""

from dataclasses import dataclass
from functools import cached_property
from math import gcd

import numpy as np

from layoutalg import Layout, LayoutError, Swizzled, atoms, recast, split
from layoutalg.scheme import BLOCK, WORD
from refkernels.codegen.digits import LANES, Digits, Index
from refkernels.codegen.prelude import Prelude
from refkernels.codegen.tensor_maps import TensorMap, tensor_map
from refkernels.errors import Declined
from refkernels.hardware import Hardware
from refkernels.kernels.as_stored import (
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
from refkernels.problem import VECTOR_BYTES, Operand, ceil_div, vector_width

ARRANGED = "arranged_x"
"""The scratch buffer that holds x in the order of the decoder."""
THREADS = 384

_RING_BYTES = 200 * 1024
_MAX_STAGES = 8
_BAND = 8
_SLAB = 64
"""The k in a row of the 128-byte swizzle."""
_LINE = f"consumer tile warp {LINE16}"
_CONSUMER_WARP = "consumer warp"
_TILE = "band group in_band"


@dataclass(frozen=True)
class Shape:
    """How one product is dealt out."""

    rows: int
    lines: int
    cluster: int
    steps: int
    slices: int
    groups: int

    @property
    def tiles(self) -> int:
        return self.slices * self.groups

    @property
    def stage_bytes(self) -> tuple[int, int, int]:
        """Of x, the weights and their scales."""
        return self.rows * STEP * 2, self.lines * STEP // 2, self.lines * STEP // BLOCK

    @property
    def stages(self) -> int:
        return min(_RING_BYTES // sum(self.stage_bytes), _MAX_STAGES)

    def start(self, region: int) -> int:
        """Where the ring of x, of the weights or of the scales starts, or then the mbarriers."""
        return self.stages * sum(self.stage_bytes[:region])

    @cached_property
    def digits(self) -> Digits:
        in_band = gcd(self.slices, _BAND)
        return Digits(
            band=self.slices // in_band,  # tiles that run together, and so share weights
            in_band=in_band,  # a tile's rows in its band
            row=self.rows,  # a row of a tile
            share=self.cluster,  # the rows that one rank finishes
            octet=self.rows // 8 // self.cluster,  # eight rows of a share
            row_lo=2,  # which of the two rows that a thread has in an octet
            group=self.groups,  # a tile's lines
            consumer=2,  # a warpgroup's lines among those
            tile=self.lines // 128,  # the 64 lines that one wgmma takes
            warp=4,  # a warp's 16 of those
            rank=self.cluster,  # a block's share of k, by its place in the cluster
            step=self.steps,  # 128 k of that
            stage=self.stages,  # a step's place in the ring
            lane=LANES,
            **LINE_DIGITS,
            **STEP_DIGITS,
        )


def arranged_x(stored: Stored) -> Operand:
    problem = stored.problem
    return Operand.dense(
        ARRANGED, (), (problem.m, ceil_div(problem.k, STEP) * STEP), stored.x.dtype
    )


def _arrange(stored: Stored, hardware: Hardware) -> Kernel:
    """A thread gathers the same word of four quads, and writes out each pair of all four."""
    target, m = arranged_x(stored), stored.problem.m
    d = Digits(
        rows=ceil_div(m, 64),  # the 64 rows of a block
        octet=8,  # the eight of those that a warp takes
        row8=8,  # a row of an octet
        step=target.layout.shape[1] // STEP,
        **STEP_DIGITS,
    )
    threads = {"cluster": "rows step", "warp": "octet", "lane": "row8 block word"}
    covered = d.size("rows octet row8"), d.size(f"step {STEP_K}")
    width, out = vector_width(stored.x, WORD), Prelude()
    words = d.index(
        f"rows octet row8 step {STEP_K}", **threads, quad="quad", k="half pair_hi pair_lo"
    )
    loads = words.deal("k", Index.of(Layout.row_major((WORD // width, width)), "piece value"))
    out.constants(X_BYTES=2 * width)
    out.in_global("x", stored.x, covered, loads, runtime_rows=True)
    stores = d.index(
        f"rows octet row8 step {MMA} {SLOT}", **threads, pair="pair_hi pair_lo", value="quad half"
    )
    out.in_global("arranged", target, covered, stores, runtime_rows=True)
    grid, args = (d.size("rows step"),), (stored.x.buffer, ARRANGED, np.uint32(m))
    return Kernel(
        "arrange_x", hardware.arch, source_of("many_rows/arrange_x.cu", out), grid, (256,), args
    )


def _origins(d: Digits, *coordinates: str) -> list[Index]:
    """Where a block's box of a step starts, along each coordinate."""
    place = {"cluster": _TILE, "rank": "rank", "step": "step"}
    digits = " ".join(place.values()).split()
    others = (" ".join(x for x in digits if x not in order.split()) for order in coordinates)
    return [
        d.buffer(order, broadcast=rest).index(**place)
        for order, rest in zip(coordinates, others, strict=True)
    ]


def _state_x(out: Prelude, stored: Stored, shape: Shape) -> TensorMap:
    d, box = shape.digits, (STEP // _SLAB, shape.rows, _SLAB)
    slabs = split(arranged_x(stored).layout, 1, (-1, _SLAB)).permute(1, 0, 2)
    swizzle = atoms.SWIZZLE_128B
    boxes = tensor_map(ARRANGED, slabs, 2, box, swizzle=swizzle.period // 8)
    out.corner("x", boxes, _origins(d, "rank step block", "band in_band row", ""))

    # wgmma swizzles by itself, so a descriptor takes its offsets from the layout underneath.
    stage = Swizzled(Layout.row_major((shape.stages, *box)), swizzle, value_bits=16).layout
    by_mma = Index.of(stage, "stage slab row k").deal(
        "slab k", d.index(f"{MMA} {SLOT}", mma=MMA, slot=SLOT)
    )
    out.place("x_to", by_mma.only("stage"), 16)
    out.place("x_within_stage", by_mma.only("mma"), 16, start=None)
    out.constants(X_OCTET_BYTES=2 * by_mma.only("row").layout.offset(8))
    return boxes


def _state_weights(out: Prelude, stored: Stored, shape: Shape) -> TensorMap:
    d, start = shape.digits, shape.start(1)
    if stored.weights.alignment < VECTOR_BYTES:
        raise Declined("TMA needs the codes at an address that is a multiple of 16")
    try:
        words = recast(stored.weights.layout, 4, 32)
    except LayoutError as error:
        raise Declined(str(error)) from None
    boxes = tensor_map(stored.weights.buffer, words, 4, (shape.lines, STEP // WORD))
    out.corner("weights", boxes, _origins(d, f"group {_LINE}", "rank step quad block word"))
    ring = d.index(
        f"stage {_LINE} {STEP_K}",
        warp=_CONSUMER_WARP,
        stage="stage",
        line=f"tile {LINE16}",
        k=STEP_K,
    )
    out.place("weights_to", ring.only("stage"), 4, start=start)
    held = weight_fragments(d, "block word half pair_hi pair_lo")
    out.in_shared("weights_from", ring.deal("line k", held), 4, start=start)
    return boxes


def _state_scales(out: Prelude, stored: Stored, shape: Shape) -> int:
    """A step has at most 8 scales a line, too few for TMA, so the producer's lanes copy them."""
    d, start, step = shape.digits, shape.start(2), f"quad {stored.lane_scales}"
    width = vector_width(stored.scales, d.size(step))
    if width < 4:
        raise Declined(
            f"a line's scales come {width} bytes at a time, and cp.async needs 4; use tile order"
        )
    turns = shape.lines * d.size(step) // (4 * LANES * width)
    copiers = Index.of(Layout.row_major((turns, 4, LANES, width)), "i warp lane value")
    lines, k, tile = f"group {_LINE}", f"rank step {step}", {"line": _LINE, "k": step}
    stored_as = d.buffer(f"{lines} {k}", broadcast="band in_band")
    source = stored_as.index(cluster=_TILE, rank="rank", step="step", **tile)
    out.constants(SCALE_COPIES=turns, SCALE_BYTES=width)
    out.in_global(
        "scales", stored.scales, (d.size(lines), d.size(k)), source.deal("line k", copiers)
    )
    order = f"stage {_LINE} {step}"
    out.in_shared(
        "scales_to", d.index(order, stage="stage", **tile).deal("line k", copiers), 8, start=start
    )
    by_code = d.buffer(order, broadcast=under_one_scale(stored.lane_scales))
    ring = by_code.index(warp=_CONSUMER_WARP, stage="stage", line=f"tile {LINE16}", k=STEP_K)
    out.in_shared(
        "scales_from", ring.deal("line k", weight_fragments(d, stored.lane_scales)), 8, start=start
    )
    return width


def _state_output(out: Prelude, stored: Stored, shape: Shape) -> None:
    d = shape.digits
    rows, lines = "band in_band row", f"group {_LINE}"
    accumulator = Index.of(atoms.wgmma_accumulator(shape.rows), "thread sum")
    registers = d.index(
        "consumer warp lane share octet strip row_lo",
        rank="share", warp=_CONSUMER_WARP, lane="lane",
        octet="octet", strip="strip", row="row_lo", value="",
    )  # fmt: skip

    def outputs(order: str, broadcast: str = "") -> Index:
        tile = d.buffer(order, broadcast=broadcast).index(
            cluster=_TILE, consumer="consumer", tile="tile", m=f"warp {LINE16}", n="row"
        )
        return tile.deal("m n", accumulator).deal("consumer thread sum", registers)

    out.in_global(
        "y",
        stored.problem.y,
        (d.size(rows), d.size(lines)),
        outputs(f"{rows} {lines}"),
        runtime_rows=True,
    )
    stored.state_lines(out, d.size(lines), outputs(lines, rows).without("octet", "row"))
    partials = "tile share octet consumer warp lane strip row_lo"
    mine = {"warp": _CONSUMER_WARP, "lane": "lane", "tile": "tile"}
    out.in_shared(
        "partial_to", d.index(partials, **mine, octet="share octet", value="strip row_lo"), 32
    )
    out.in_shared(
        "partial_from",
        d.index(partials, rank="share", **mine, octet="octet", value="strip row_lo"),
        32,
    )


def generate(stored: Stored, shape: Shape, hardware: Hardware) -> tuple[Kernel, Kernel]:
    """Prove this product's layouts, and write the sources of both passes."""
    out = Prelude()
    out.cluster(shape.cluster)
    out.constants(ROWS=shape.rows, TILES=shape.lines // 128, STEPS=shape.steps, STAGES=shape.stages)
    out.constants(BULK_BYTES=sum(shape.stage_bytes[:2]))
    x, weights = _state_x(out, stored, shape), _state_weights(out, stored, shape)
    scale_bytes = _state_scales(out, stored, shape)
    _state_output(out, stored, shape)
    mbarriers = Index.of(Layout.row_major((2, shape.stages)), "kind stage")
    out.place("mbarrier", mbarriers, 64, start=shape.start(3))
    # Blocks are persistent, except in a cluster, whose partial sums overwrite the rings.
    clusters = shape.tiles if shape.cluster > 1 else min(shape.tiles, hardware.multiprocessors)
    counts = np.uint32(stored.problem.m), np.uint32(shape.tiles)
    return _arrange(stored, hardware), Kernel(
        name="many_rows",
        arch="sm_90a",
        source=source_of("many_rows/many_rows.cu", out, "include/hopper.cuh"),
        grid=(clusters * shape.cluster,),
        block=(THREADS,),
        args=(x, weights, stored.scales.buffer, *stored.output_buffers, *counts),
        shared_mem=shape.start(3) + 8 * mbarriers.layout.size,
        notes=(
            f"wgmma.m64n{shape.rows}k16 on the weights as stored; {shape.stages} stages",
            f"weights by TMA in boxes of {weights.box} words, scales {scale_bytes} bytes at a time",
        ),
    )
