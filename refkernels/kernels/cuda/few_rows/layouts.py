"""The few-rows kernel's layouts: who moves which value, and where it lies. See `few_rows.cu`.

A warp multiplies 32 lines of weights by up to 32 rows of x, 128 k at each step.
"""

from dataclasses import dataclass
from functools import cache

from layoutalg import Layout, atoms
from layoutalg.caching import cached_property
from layoutalg.layout import bounds
from refkernels.codegen.digits import LANES, Digits, Index
from refkernels.codegen.prelude import Prelude
from refkernels.kernels.cuda.as_stored import (
    DECODED,
    LINE16,
    LINE_DIGITS,
    MMA,
    SLOT,
    STEP,
    STEP_DIGITS,
    STEP_K,
    Stored,
    in_each_row,
    under_one_scale,
    weight_fragments,
    weight_path,
)
from refkernels.kernels.steps import WeightPath
from refkernels.problem import BITS, VECTOR_BYTES, vector_width

WARPS = 8
STAGES = 4
BLOCKS_PER_SM = 2
WARP_LINES = 32
_THREADS = WARPS * LANES
_BANK_BYTES = 128
"""One pass over all the banks."""


@dataclass(frozen=True)
class Shape:
    """What a block does, and so all that is compiled in."""

    rows: int
    """Rows of x in a slice: 8, 16, 24 or 32."""
    warps_k: int
    """Warps of a block that share the k of the same lines."""
    batch: int
    """The steps whose scales are copied at once."""
    lane_scales: str
    """As in `Stored`."""
    cluster: int = 1
    """Blocks that share that k."""
    steps: int = STAGES
    groups: int = 1

    @property
    def lines(self) -> int:
        return WARPS // self.warps_k * WARP_LINES

    @property
    def depth(self) -> int:
        """The k that a cluster takes at one step."""
        return STEP * self.warps_k * self.cluster

    @property
    def x_rows(self) -> int:
        """The rows that x has room for, so that every thread copies whole vectors of one row."""
        return max(1 << (self.rows - 1).bit_length(), 16 // self.warps_k)

    @property
    def x_copies(self) -> int:
        """The vectors of x that a thread copies at a step."""
        return self.x_rows * self.warps_k * STEP // (8 * _THREADS)

    @property
    def adding_warps(self) -> int:
        """The warps that have a share of the tile's outputs."""
        return min(self.rows * self.lines // (self.cluster * LANES), WARPS)

    @property
    def shared_bytes(self) -> int:
        """The dynamic shared memory of one block."""
        return _shared_regions(self.rows, self.warps_k, self.batch, self.lane_scales)[-1]

    @cached_property
    def digits(self) -> Digits:
        return Digits(
            row=self.rows,  # a row of a slice. It is also "octet row8"
            octet=self.rows // 8,  # the eight rows that one mma takes
            row8=8,  # a row of an octet
            x_row=self.x_rows,  # a row of x's buffers. It is also "row_hi row_lo"
            row_hi=self.x_rows // 2,
            row_lo=2,
            copy=self.x_copies,  # which of a thread's vectors of that row
            copier=_THREADS // self.x_rows,  # which of the threads that copy the row
            group=self.groups,  # the lines of one tile
            warp_n=WARPS // self.warps_k,  # a warp's lines in a group
            line=WARP_LINES,  # a line of a warp. It is also "tile" and `LINE16`
            tile=2,  # the 16 lines that one mma takes
            rank=self.cluster,  # a block's share of k, by its place in the cluster
            step=self.steps,  # 128 k for each warp. It is also "batch in_batch"
            batch=self.steps // self.batch,  # the steps whose scales are copied at once
            in_batch=self.batch,  # a step of a batch
            warp_k=self.warps_k,  # a warp's 128 k of a step
            quad_hi=2,  # with `quad_lo`, `quad`
            quad_lo=2,
            lap=self.steps,  # a time round one of the rings
            stage=STAGES,  # a step's place in the weights' ring
            # A batch's place in the scales' ring, which is longer if whole batches must fit.
            scale_stage=STAGES if self.batch == 1 else 2 * STAGES // self.batch,
            x_stage=2,  # a step's place in x's ring
            lane=LANES,
            **LINE_DIGITS,
            **STEP_DIGITS,
        )


_WORKER = {"cluster": "group", "rank": "rank"}
_WARP = "warp_k warp_n"
_LINE = f"tile {LINE16}"
_LINES = "group warp_n line"
_K = f"rank step warp_k {STEP_K}"
_WORD = "half pair_hi pair_lo"
_STEP_WEIGHTS = f"warp_n tile strip warp_k line_hi line_lo {STEP_K}"
"""A step's weights in tile order, which is how the block copies and keeps them."""


def _x_fragments(d: Digits) -> Index:
    """The x that a lane gives to mma as B, as flat indices into a warp's `[row, k]` of a step."""
    by_mma = d.index(f"octet row8 {STEP_K}", octet="octet", mma=MMA, slot=SLOT, n="row8")
    by_lane = by_mma.deal("slot n", Index.of(atoms.MMA_M16N8K16_B, "lane value"))
    registers = f"{MMA} lane pair_lo half"
    return by_lane.deal(
        "mma lane value", d.index(registers, word="block word", lane="lane", value=DECODED)
    )


def _x_copiers(d: Digits) -> Index:
    """The vectors that a thread copies, as flat indices into a step's `[row, vector]`.

    It keeps to one row, so that gathering costs it one index for a whole tile.
    """
    by_thread = d.index("x_row copy copier", i="copy", thread="x_row copier")
    return by_thread.deal("thread", Index.of(Layout.row_major((WARPS, LANES)), "warp lane"))


def _over_threads(tile: Index, dims: str, width: int) -> Index:
    """Deal a tile to a block's threads in turn, or to as many warps as it gives work."""
    turns = tile.only(*dims.split()).layout.size // (LANES * width)
    warps = min(turns, WARPS)
    threads = Layout.row_major((turns // warps, warps, LANES, width))
    return tile.deal(dims, Index.of(threads, "i warp lane value"))


def _weight_ring(shape: Shape, **dims: str) -> Index:
    ring = shape.digits.buffer(f"stage {_STEP_WEIGHTS}", broadcast="lap")
    return ring.index(turn="lap stage", **dims)


def _scale_ring(shape: Shape, **dims: str) -> Index:
    """Eight lines of over 16 bytes would wrap round the banks, so each 16 lie in another part."""
    d, block = shape.digits, shape.lane_scales
    lines, run = f"scale_stage warp_n {_LINE}", f"in_batch warp_k quad {block}"
    width = min(d.size(run), VECTOR_BYTES)
    parts = Digits(part=d.size(run) // width, line=d.size(lines), byte=width)
    apart = parts.buffer("part line byte", pad={"part": _BANK_BYTES // parts.size("part")})
    plain = d.buffer(f"{lines} {run}", broadcast=f"lap {under_one_scale(block)}")
    return plain.index(**dims).over(apart.index(line="line", k="part byte").layout)


def _scales_read(shape: Shape) -> Index:
    return _scale_ring(shape, warp=_WARP, turn="lap scale_stage in_batch", line=_LINE, k=STEP_K)


def _x_ring(shape: Shape, **dims: str) -> Index:
    """Each word's x in decoded order. The pads spread a pair of rows' quads over all the banks."""
    order = f"row_lo quad_hi x_stage warp_k row_hi quad_lo block word {DECODED}"
    ring = shape.digits.buffer(order, pad={"quad_hi": 16, "row_lo": 40}, broadcast="lap warp_n")
    return ring.index(turn="lap x_stage", row="row_hi row_lo", **dims)


def _x_read(shape: Shape) -> Index:
    return _x_ring(shape, warp=_WARP, k=f"quad_hi quad_lo block word {_WORD}")


def _partials(shape: Shape, **dims: str) -> Index:
    return shape.digits.buffer("warp_k row warp_n line", pad={"row": 4}).index(row="row", **dims)


@cache
def _shared_regions(rows: int, warps_k: int, batch: int, lane_scales: str) -> tuple[int, int, int]:
    """Where the scales and x start in shared memory, and its size. The weights come first."""

    def size(index: Index, dtype: str) -> int:
        return -(-(bounds(index.layout)[1] + 1) * BITS[dtype] // (8 * _BANK_BYTES)) * _BANK_BYTES

    shape = Shape(rows, warps_k, batch, lane_scales)
    scales = size(_weight_ring(shape, all=_STEP_WEIGHTS), "e2m1")
    x = scales + size(_scales_read(shape), "ue4m3")
    end = x + size(_x_read(shape), "float16")
    return scales, x, max(end, size(_partials(shape, warp=_WARP, line="line"), "float32"))


def _state_weights(out: Prelude, stored: Stored, shape: Shape) -> int:
    d, width = shape.digits, vector_width(stored.weights, STEP)
    runs = Layout.row_major((WARPS, WARP_LINES * STEP // (LANES * width), LANES, width))
    copiers = Index.of(runs, "warp i lane value")
    source = d.index(f"group warp_n {_LINE} {_K}", **_WORKER, step="step", all=_STEP_WEIGHTS)
    copies = source.deal("all", copiers)
    out.constants(WEIGHT_COPIES=copies.extent("i"), WEIGHT_BYTES=width // 2)
    out.in_global("weights", stored.weights, (d.size(_LINES), d.size(_K)), copies)
    out.batch_start("weights", stored.weights, stored.problem.stack)
    out.in_shared("weights_to", _weight_ring(shape, all=_STEP_WEIGHTS).deal("all", copiers), 4)
    ring = _weight_ring(shape, warp=_WARP, line=_LINE, k=STEP_K)
    out.in_shared(
        "weights_from", ring.deal("line k", weight_fragments(d, f"block word {_WORD}")), 4
    )
    return width // 2


def _state_scales(out: Prelude, stored: Stored, shape: Shape, start: int) -> int:
    """A step's warps lie side by side along k, so their scales share sectors."""
    d, block = shape.digits, shape.lane_scales
    run = f"in_batch warp_k quad {block}"
    k, width = f"rank batch {run}", vector_width(stored.scales, d.size(run))
    source = d.index(f"{_LINES} {k}", **_WORKER, batch="batch", line="warp_n line", k=run)
    copies = _over_threads(source, "line k", width)
    out.constants(SCALE_WARPS=copies.extent("warp"), SCALE_COPIES=copies.extent("i"))
    out.constants(BATCH=shape.batch, SCALE_BYTES=width)
    out.in_global("scales", stored.scales, (d.size(_LINES), d.size(k)), copies)
    out.batch_start("scales", stored.scales, stored.problem.stack)
    ring = _scale_ring(shape, batch="lap scale_stage", line=f"warp_n {_LINE}", k=run)
    out.in_shared("scales_to", _over_threads(ring, "line k", width), 8, start=start)
    held = _scales_read(shape).deal("line k", weight_fragments(d, block))
    out.in_shared("scales_from", held, 8, start=start)
    return width


def _state_x(out: Prelude, stored: Stored, shape: Shape, start: int) -> int:
    d, width, copiers = shape.digits, vector_width(stored.x, 8), _x_copiers(shape.digits)
    vectors = {"row": "x_row", "vector": "warp_k quad block word"}
    words = d.index(f"x_row {_K}", rank="rank", step="step", **vectors, k=_WORD)
    parts = Index.of(Layout.row_major((8 // width, width)), "part value")
    loads = words.deal("row vector", copiers).deal("k", parts)
    out.constants(X_COPIES=shape.x_copies, X_BYTES=2 * width)
    out.constants(K_IS_RAGGED=d.size(_K) > stored.problem.k)
    rows = d.buffer("x_row", broadcast=vectors["vector"]).index(**vectors)
    out.place("x_row", rows.deal("row vector", copiers).without("i"), 8, start=None)
    out.row_start("x", stored.x, stored.problem.batch)
    out.in_global("x", in_each_row(stored.x, shape.x_rows), (shape.x_rows, d.size(_K)), loads)

    ring = _x_ring(shape, vector="warp_k quad_hi quad_lo block word", value=DECODED)
    stores = ring.deal("row vector", copiers).only("turn", "i", "warp", "lane", "value")
    out.in_shared("x_to", stores, 16, start=start)
    out.in_shared("x_from", _x_read(shape).deal("row k", _x_fragments(d)), 16, start=start)
    return 2 * width


def _state_output(out: Prelude, stored: Stored, shape: Shape) -> None:
    d, problem = shape.digits, stored.problem
    by_mma = d.index(f"octet row8 {_LINE}", tile="tile", octet="octet", m=LINE16, n="row8")
    held = by_mma.deal("m n", Index.of(atoms.MMA_M16N8_C[..., None], "lane i value"))
    stores = _partials(shape, warp=_WARP, line="line").deal("row line", held)
    out.in_shared("partial_to", stores, 32)

    # Each block of the cluster adds up an equal share of the tile's [row, line] outputs.
    warps = shape.adding_warps
    outputs = shape.rows * shape.lines // (shape.cluster * warps * LANES)
    share = Layout.row_major((shape.cluster, outputs, warps, LANES, 1))
    adders = Index.of(share, "rank i warp lane value")
    out.constants(ADDING_WARPS=warps, OUTPUTS=outputs)
    parts = _partials(shape, part="warp_k", line="warp_n line")
    out.in_shared("partial_from", parts.deal("row line", adders), 32)
    tile = {"row": "row", "line": "warp_n line"}
    rows = d.buffer("row", broadcast="warp_n line").index(**tile).deal("row line", adders)
    out.place("y_row", rows, 8, start=None)

    # A turn of the adders spans whole rows, so a thread keeps to one line. Were it not so, the
    # lines would not be covered once `i` is left out, and the proof would fail.
    lines = d.buffer(_LINES, broadcast="row").index(cluster="group", **tile)
    line = lines.deal("row line", adders).without("i")
    out.in_global("y", in_each_row(problem.y, 1), (1, d.size(_LINES)), line)
    stored.state_output(out, d.size(_LINES), line)


def path(shape: Shape) -> WeightPath:
    """Where a weight lies in the ring, and which lane's register it reaches."""
    dims = {"warp": _WARP, "line": _LINE, "k": STEP_K}
    ring, lines, k = _weight_ring(shape, **dims), f"warp_n {_LINE}", f"warp_k {STEP_K}"
    return weight_path(shape.digits, "mma.m16n8k16", ring, lines, k, start=0, **dims)


def state(out: Prelude, stored: Stored, shape: Shape) -> tuple[str, ...]:
    """Prove this product's layouts and define their functions. Returns notes for the plan."""
    scales_start, x_start, _ = _shared_regions(
        shape.rows, shape.warps_k, shape.batch, shape.lane_scales
    )
    out.cluster(shape.cluster)
    out.constants(WARPS=WARPS, WARPS_K=shape.warps_k, ROWS=shape.rows, OCTETS=shape.rows // 8)
    out.constants(GROUPS=shape.groups, STEPS=shape.steps, STAGES=STAGES)
    weight_bytes = _state_weights(out, stored, shape)
    scale_bytes = _state_scales(out, stored, shape, scales_start)
    x_bytes = _state_x(out, stored, shape, x_start)
    _state_output(out, stored, shape)
    return (
        out.sector_note("weights", "scales"),
        f"bytes in one load: weights {weight_bytes}, scales {scale_bytes}, x {x_bytes}",
    )
