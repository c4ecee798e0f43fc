"""The many-rows kernel's layouts: who moves which value, and where it lies. See `many_rows.cu`.

A block multiplies a tile of 128 or 256 lines by up to 128 rows, 128 k at each step.
"""

from dataclasses import replace

import numpy as np

from layoutalg import Layout, LayoutError, atoms, recast, split
from layoutalg.scheme import WORD
from refkernels.codegen.digits import LANES, Digits, Index
from refkernels.codegen.prelude import Prelude
from refkernels.codegen.tensor_maps import TensorMap, tensor_map
from refkernels.errors import Declined
from refkernels.kernels.cuda.as_stored import (
    LINE16,
    LINE_DIGITS,
    MMA,
    STEP,
    STEP_DIGITS,
    STEP_K,
    Stored,
    in_each_row,
    under_one_scale,
    weight_fragments,
    weight_path,
)
from refkernels.kernels.cuda.grouped.passes import SLICE_COUNT, SLICES, SORTED
from refkernels.kernels.cuda.many_rows.shape import CONSUMER_WARPS, PATCH_BYTES, THREADS, Shape
from refkernels.kernels.scheduler import COUNTERS, PARTIALS, Schedule
from refkernels.kernels.steps import Kernel, WeightPath, shipped, source_of
from refkernels.problem import HALVES, VECTOR_BYTES, Operand, ceil_div, vector_width

_ARRANGED = "arranged_x"
_HEADERS = ("hopper", "pipeline", "scheduler", "cluster", "dependent")
_BAND = 8
_NULL = np.uint64(0)
_LINE = f"warp tile {LINE16}"
_SLAB, _IN_SLAB = "pair_hi", "block word pair_lo quad half"
"""An octet's step of x lies in two slabs, each with rows of 64 k for the 128-byte swizzle. Any
order of the instructions would do. In this one, the producer's lanes write different banks."""


def _digits(stored: Stored, shape: Shape) -> Digits:
    steps = ceil_div(stored.problem.k, STEP)
    return Digits(
        row=shape.rows,  # a row of a tile. It is also "octet row8", and "turn copier row8"
        octet=shape.rows // 8,  # the eight rows of one 8 x 8 matrix of sums
        row8=8,  # a row of an octet
        row_lo=2,  # which of the two rows that a thread has in an octet
        turn=shape.rows // 16,  # the 16 rows that the producer copies at once
        copier=2,  # which of the two warps that copy x
        group=ceil_div(stored.problem.n, shape.lines),  # a tile's lines
        warp=CONSUMER_WARPS,  # a consumer warp's lines among those
        tile=shape.lines // 128,  # the 16 of them that it gives to one wgmma
        step=steps,  # 128 k. It is also "batch in_batch"
        batch=ceil_div(steps, shape.scale_steps),  # the steps whose scales are copied at once
        in_batch=shape.scale_steps,
        stage=shape.stages,  # a step's place in the ring
        slot=shape.scale_slots(shape.stages),  # and in the scales' ring
        lane=LANES,
        **LINE_DIGITS,
        **STEP_DIGITS,
    )


def _state_rows(
    out: Prelude, name: str, operand: Operand, covered: tuple[int, int], index: Index, *dims: str
) -> None:
    """Accesses to a tile's rows, each of which may lie anywhere in x or y.

    `name_row` is an access's row of the tile, which depends on `dims`. `name_at` is its offset from
    that row's start, and `name_inside` guards only that.
    """
    out.in_global(name, in_each_row(operand, covered[0]), covered, index)
    rows = index.over(Layout([[(covered[0], 1)], [(covered[1], 0)]]))
    out.place(f"{name}_row", rows.only(*dims), 8, start=None)


def arranged_x(stored: Stored) -> Operand:
    """The scratch buffer that holds x in the order of the decoder, in whole octets and steps."""
    shape = ceil_div(stored.problem.m, 8) * 8, ceil_div(stored.problem.k, STEP) * STEP
    return Operand.dense(_ARRANGED, (), shape, stored.x.dtype)


def _in_pieces(words: Index, width: int) -> Index:
    """A word's eight values of x, `width` at a time."""
    return words.deal("k", Index.of(Layout.row_major((WORD // width, width)), "piece value"))


def arrange(stored: Stored, arch: str, *, dependent: bool) -> Kernel:
    """A thread gathers the same word of four quads, and writes out each pair of all four."""
    target, m = arranged_x(stored), stored.problem.m
    d = Digits(
        rows=ceil_div(m, 64),  # the 64 rows of a block
        octet=8,  # the eight of those that a warp takes
        row8=8,  # a row of an octet
        step=target.layout.shape[1] // STEP,
        **STEP_DIGITS,
    )
    rows = "rows octet row8"
    threads = {"cluster": "rows step", "warp": "octet", "lane": "row8 block word"}
    covered = d.size(rows), d.size(f"step {STEP_K}")
    width, out = vector_width(stored.x, WORD), Prelude()
    words = d.index(f"{rows} step {STEP_K}", **threads, quad="quad", k="half pair_hi pair_lo")
    out.constants(X_BYTES=2 * width, DEPENDENT=dependent)
    out.in_global("x", stored.x, covered, _in_pieces(words, width), runtime_rows=True)
    stores = d.index(
        f"{rows} step {_SLAB} {_IN_SLAB}", **threads, pair="pair_hi pair_lo", value="quad half"
    )
    out.in_global("arranged", target, covered, stores, runtime_rows=True)
    grid, args = (d.size("rows step"),), (stored.x.buffer, _ARRANGED, np.uint32(m))
    source = source_of("cuda/many_rows/arrange_x.cu", out, "include/dependent.cuh")
    return Kernel("arrange_x", arch, source, grid, (256,), args, dependent=dependent)


def _origins(d: Digits, place: dict[str, str], *coordinates: str) -> list[Index]:
    """Where the box at a `place` starts, along each coordinate."""
    digits = " ".join(place.values()).split()
    others = (" ".join(x for x in digits if x not in order.split()) for order in coordinates)
    return [
        d.buffer(order, broadcast=rest).index(**place)
        for order, rest in zip(coordinates, others, strict=True)
    ]


def _state_x(
    out: Prelude, stored: Stored, shape: Shape, d: Digits, slice_rows: int
) -> TensorMap | str:
    """Define the functions that bring x to a stage, and return the kernel's argument for x."""
    swizzle, ring = atoms.SWIZZLE_128B, d.buffer(f"stage octet {_SLAB} row8 {_IN_SLAB}")
    # wgmma swizzles by itself, so a descriptor takes its offsets from the layout underneath.
    out.place("x_stage", ring.index(stage="stage"), 16)
    out.place("x_within_stage", ring.index(mma=MMA), 16, start=None)
    out.constants(X_OCTET_BYTES=2 * ring.strides["octet"])
    if shape.arranged:
        slabs = split(arranged_x(stored).layout, 1, (-1, d.size(_IN_SLAB)))
        octets = split(slabs, 0, (-1, 8)).permute(0, 2, 1, 3)
        box = slice_rows // 8, d.size(_SLAB), 8, d.size(_IN_SLAB)
        boxes = tensor_map(_ARRANGED, octets, 2, box, swizzle=swizzle.period // 8)
        place = {"octet": "octet", "step": "step"}
        out.corner("x", boxes, _origins(d, place, "octet", f"step {_SLAB}", "", ""))
        return boxes

    rows, width = "turn copier row8", vector_width(stored.x, WORD)
    copiers = {"i": "turn", "warp": "copier", "lane": "row8 block word"}
    words = d.index(
        f"{rows} step {STEP_K}", step="step", **copiers, quad="quad", k="half pair_hi pair_lo"
    )
    out.constants(X_ROWS=d.size("turn"), X_BYTES=2 * width)
    covered = d.size(rows), d.size(f"step {STEP_K}")
    _state_rows(out, "x", stored.x, covered, _in_pieces(words, width), *copiers)
    out.row_start("x", stored.x, ())
    stages = d.buffer(f"stage turn copier {_SLAB} row8 {_IN_SLAB}")
    pairs = stages.index(stage="stage", **copiers, pair="pair_hi pair_lo", value="quad half")
    out.in_shared("x_to", pairs, 16, swizzle=swizzle)
    return stored.x.buffer


def _state_weights(
    out: Prelude, stored: Stored, shape: Shape, d: Digits, slice_rows: int
) -> tuple[TensorMap, WeightPath]:
    weights, start = stored.weights, shape.starts["weights"]
    if weights.alignment < VECTOR_BYTES:
        raise Declined("TMA needs the codes at an address that is a multiple of 16")
    # One map serves a whole stack, with a dim for the experts if there are several.
    experts = Layout(weights.batch.dims if weights.batch.size > 1 else [])
    try:
        words = recast(Layout(experts.dims + weights.layout.dims, base=weights.layout.base), 4, 32)
    except LayoutError as error:
        raise Declined(str(error)) from None
    box = (1, shape.lines, STEP // WORD)[-words.ndim :]
    try:
        boxes = tensor_map(weights.buffer, words, 4, box)
    except Declined as reason:
        raise Declined(f"{reason}; rk.repack(q, 'cuda') gives a layout that it takes") from None
    origins = _origins(
        Digits(**d.extents, expert=experts.size),
        {"expert": "expert", "group": "group", "step": "step"},
        *("expert", f"group {_LINE}", "step quad block word")[-words.ndim :],
    )
    out.corner("weights", boxes, origins)
    by_warp = {"warp": "warp", "line": f"tile {LINE16}", "k": STEP_K}
    ring = d.index(f"stage {_LINE} {STEP_K}", stage="stage", **by_warp)
    out.place("weights_to", ring.only("stage"), 4, start=start)
    held = weight_fragments(d, "block word half pair_hi pair_lo")
    out.in_shared("weights_from", ring.deal("line k", held), 4, start=start)
    instruction = f"wgmma.m64n{slice_rows}k16"
    return boxes, weight_path(d, instruction, ring, _LINE, STEP_K, start=start, **by_warp)


def _state_scales(out: Prelude, stored: Stored, shape: Shape, d: Digits) -> int:
    """The producer's lanes copy the scales, since TMA would need a pitch of whole 16 bytes."""
    start, step = shape.starts["scales"], f"quad {stored.lane_scales}"
    width, batch = vector_width(stored.scales, shape.step_scales), f"in_batch {step}"
    lines, k, tile = f"group {_LINE}", f"batch {batch}", {"line": _LINE, "k": batch}
    source = d.index(f"{lines} {k}", group="group", batch="batch", **tile).cyclic("line k", width)
    out.constants(SCALE_STEPS=shape.scale_steps, SCALE_SLOTS=d.size("slot"))
    out.constants(SCALE_COPIES=source.extent("i"), SCALE_BYTES=width)
    out.constants(LANE_SCALES=d.size(stored.lane_scales))
    out.in_global("scales", stored.scales, (d.size(lines), d.size(k)), source)
    out.batch_start("scales", stored.scales, stored.problem.stack)
    steps = d.buffer("in_batch", broadcast=f"{_LINE} {step}").index(**tile).cyclic("line k", width)
    out.place("scales_step", steps.only("lane"), 8, start=None)

    ring = d.buffer(
        f"slot {_LINE} {step}",
        pad={"slot": shape.slot_padding},
        broadcast=f"in_batch {under_one_scale(stored.lane_scales)}",
    )
    copies = ring.index(slot="slot", **tile).cyclic("line k", width)
    out.in_shared("scales_to", copies, 8, start=start)
    by_code = ring.index(warp="warp", slot="slot", line=f"tile {LINE16}", k=STEP_K)
    held = weight_fragments(d, stored.lane_scales)
    out.in_shared("scales_from", by_code.deal("line k", held), 8, start=start)
    return width


def _state_output(out: Prelude, stored: Stored, shape: Shape, d: Digits) -> int:
    """Define the functions that write y, and return the bytes in one store."""
    y, lines = stored.problem.y, f"group {_LINE}"
    covered = shape.rows, d.size(lines)
    accumulator = Index.of(atoms.wgmma_accumulator(shape.rows)[:LANES], "lane sum")
    registers = d.index(
        "lane octet strip row_lo", lane="lane", octet="octet", strip="strip", row="row_lo", value=""
    )

    def sums(order: str, broadcast: str = "") -> Index:
        tile = d.buffer(order, broadcast=broadcast).index(
            group="group", warp="warp", tile="tile", m=LINE16, n="row"
        )
        held = tile.deal("m n", accumulator).deal("lane sum", registers)
        return held.only("warp", "lane", "group", "octet", "tile", "strip", "row", "value")

    _state_rows(out, "y", y, covered, sums(f"row {lines}"), "lane", "octet", "row")
    stored.state_output(out, d.size(lines), sums(lines, "row").without("octet", "row"))
    partials = d.index(
        "octet tile warp lane strip row_lo",
        warp="warp", lane="lane", i="octet tile", value="strip row_lo",
    )  # fmt: skip
    out.in_shared("partial_at", partials, 32)

    wide = y.dtype in HALVES and vector_width(y, WORD) == WORD
    # In a transposed y, a thread's two rows of a line are neighbours.
    paired = y.dtype in HALVES and not stored.problem.routing and vector_width(y.T, 2) == 2
    store_bytes = VECTOR_BYTES if wide else y.bits // 8 * (2 if paired else 1)
    out.text(f"#define STORE_BYTES {store_bytes}")
    if wide:
        _state_patches(out, y, shape, d)
    return store_bytes


def _state_patches(out: Prelude, y: Operand, shape: Shape, d: Digits) -> None:
    """A patch is four matrices: a warp's 32 lines of one octet, or its 16 lines of two."""
    octets = 2 // d.size("tile")
    d = Digits(**d.extents, patch=d.size("octet") // octets, in_patch=octets)
    vector = {"lane": "in_patch row8 tile strip", "value": "line_hi line_lo"}
    lines = f"group {_LINE}"
    stores = d.index(
        f"patch in_patch row8 {lines}", warp="warp", group="group", patch="patch", **vector
    )
    _state_rows(out, "vector", y, (shape.rows, d.size(lines)), stores, "lane", "patch")

    room = d.buffer("in_patch tile strip row8 line_hi line_lo", pad={"strip": 16 * octets})
    room = replace(room, strides={**room.strides, "warp": PATCH_BYTES // 2})
    # A lane names one row of one matrix to stmatrix. Once transposed, that is a row of y.
    rows = room.index(warp="warp", lane="in_patch tile strip row8", value=vector["value"])
    out.in_shared("patch_to", rows, 16, start=shape.starts["patches"])
    out.in_shared(
        "patch_from", room.index(warp="warp", **vector), 16, start=shape.starts["patches"]
    )


def generate(
    stored: Stored, shape: Shape, schedule: Schedule, *, prefetch: int, dependent: bool
) -> Kernel:
    """Prove this product's layouts, and write its source."""
    out, d, problem = Prelude(), _digits(stored, shape), stored.problem
    producer, consumer = shape.registers
    out.cluster(shape.cluster)
    out.text(f"#define ARRANGED {int(shape.arranged)}")
    out.constants(ROWS=shape.rows, TILES=d.size("tile"), GROUPS=d.size("group"), BAND=_BAND)
    out.constants(NARROWEST=shape.narrowest)
    out.constants(STEPS=d.size("step"), CLUSTER_STEPS=schedule.steps, GROUPED=bool(problem.routing))
    out.constants(STAGES=shape.stages, LAG=(shape.stages - 1) // 2, RESIDENT=shape.resident)
    out.constants(PRODUCER_REGISTERS=producer, CONSUMER_REGISTERS=consumer)
    out.constants(CODE_BYTES=shape.stage_bytes[1], DEPENDENT=dependent)
    out.place("mbarriers", Index.of(Layout([]), ""), 8, start=shape.starts["mbarriers"])
    x = _state_x(out, stored, shape, d, schedule.rows)
    weights, path = _state_weights(out, stored, shape, d, schedule.rows)
    scale_bytes = _state_scales(out, stored, shape, d)
    store_bytes = _state_output(out, stored, shape, d)
    for part in ("work", "producer", "output"):
        out.text(shipped(f"cuda/many_rows/{part}.cuh"))
    return Kernel(
        name="many_rows",
        arch="sm_90a",
        source=source_of(
            "cuda/many_rows/many_rows.cu", out, *(f"include/{h}.cuh" for h in _HEADERS)
        ),
        grid=schedule.grid,
        block=(THREADS,),
        args=(
            x,
            replace(weights, prefetch=prefetch),
            stored.scales.buffer,
            *stored.output_buffers,
            *((PARTIALS, COUNTERS) if schedule.ways > 1 else (_NULL,) * 2),
            *((SORTED, SLICES, SLICE_COUNT) if problem.routing else (_NULL,) * 3),
            problem.x.tensor_scale.buffer if problem.x.tensor_scale else _NULL,
            np.uint32(problem.m),
            np.uint32(schedule.rows),
            np.uint32(schedule.ways),
        ),
        shared_mem=shape.starts["end"],
        notes=(
            f"{path.instruction} on the weights as stored; {shape.stages} stages",
            str(schedule),
            f"weights by TMA in boxes of {weights.box} words; "
            + ("x by TMA" if shape.arranged else "x reordered in shared memory"),
            f"bytes in one access: scales {scale_bytes}, y {store_bytes}",
        ),
        schedule=schedule,
        weight_path=path,
        dependent=dependent,
    )
