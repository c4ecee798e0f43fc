"""The staged kernel: a blueprint's leaf and loaders, checked and written as its prelude.

See `staged.cu` for the algorithm, and `leaves.py` and `loaders.py` for the layouts.
"""

from functools import lru_cache, partial
from itertools import product
from math import gcd

import numpy as np

from layoutalg import Layout, LayoutError, Swizzle, Swizzled, merge, split, widest_vector
from layoutalg.access import bank_conflicts
from refkernels.codegen.digits import LANES, Digits, Index
from refkernels.codegen.matrices import state_matrix
from refkernels.codegen.prelude import Prelude
from refkernels.codegen.scope import Scope
from refkernels.errors import Declined
from refkernels.hardware import Hardware
from refkernels.kernels.staged.design import Design
from refkernels.kernels.staged.leaves import rows_for_ldmatrix
from refkernels.kernels.staged.loaders import Stream
from refkernels.kernels.steps import Kernel, shipped, source_of
from refkernels.problem import VECTOR_BYTES, Factor, ceil_div, vector_width

_HEADERS = "include/matrix.cuh", "staged/semirings.cuh", "staged/tensor_cores.cuh"
_SWIZZLES = [Swizzle(b, 4, s, unit_bits=8) for b, s in product((1, 2, 3), range(1, 9)) if b <= s]


def _dealt(design: Design, atom: Layout, first: str, second: str) -> Index:
    """An atom for every worker and step, as flat indices into the block's `[first, second]`.

    The dims are `(thread, first, second, value)`, where the middle two count steps of the leaf.
    """
    extents: dict[str, int] = {}
    for dim, workers, steps, size in zip(
        "mnk", design.sizes[2], design.fragments, design.leaf.shape, strict=True
    ):
        extents |= {f"worker_{dim}": workers, dim: steps, f"in_{dim}": size}
    order = " ".join(f"worker_{dim} {dim} in_{dim}" for dim in (first, second))
    dims = {"first": first, "second": second, "atom": f"in_{first} in_{second}"}
    idle = " ".join(f"worker_{dim}" for dim in "mn" if dim not in (first, second))
    block = Digits(**extents).buffer(order, broadcast=idle)
    whole = block.index(worker="worker_m worker_n", **dims)
    dealt = whole.deal("atom", Index.of(atom, "lane value"))
    by_thread = merge(dealt.only("worker", "lane", "first", "second", "value").layout, 0, 1)
    return Index.of(by_thread, "thread i j value")


def _in_pieces(index: Index, width: int) -> Index:
    return Index.of(split(index.layout, -1, (-1, width)), "thread i j piece value")


def _coordinates(shape: tuple[int, ...]) -> tuple[Layout, Layout]:
    return Layout([[(shape[0], 1)], [(shape[1], 0)]]), Layout([[(shape[0], 0)], [(shape[1], 1)]])


def _reads(design: Design, side: int, stream: Stream) -> Index:
    """What each thread reads of a slice, in runs that lie together in the stage."""
    atom, name = design.leaf.operands[side], design.blueprint.leaf
    if name == "block_scaled" or (name == "mma" and stream.bits == 16):
        atom = rows_for_ldmatrix(atom, transposed=not stream.k_major)
    reads = _dealt(design, atom, "mn"[side], "k")
    most = VECTOR_BYTES * 8 // stream.bits
    if stream.bits < 16 and name != "block_scaled":
        most = 32 // stream.bits  # codes are decoded a word at a time
    return _in_pieces(reads, gcd(widest_vector(reads.over(stream.stored).layout), most))


def _one_read(stream: Stream, reads: Index) -> Layout:
    """One warp's. All its other reads lie a constant away."""
    return reads.over(stream.stored).only("thread", "value").layout[:LANES]


@lru_cache(maxsize=4096)
def _conflicts(read: Layout, bits: int, swizzle: Swizzle | None) -> int:
    if read.shape[1] * bits < 8:  # a code is read with its byte
        read, bits = Layout([[(e, s // 2) for e, s in dim] for dim in read.dims]), 8
    stored = Swizzled(read, swizzle, value_bits=bits) if swizzle else read
    return bank_conflicts(stored, value_bits=bits, access_bytes=read.shape[1] * bits // 8)


def _swizzle(design: Design, read: Layout, bits: int) -> Swizzle | None:
    asked = design.blueprint.swizzle
    if asked is True:
        options: list[Swizzle | None] = [None, *_SWIZZLES]
        return min(options, key=partial(_conflicts, read, bits))
    if not asked:
        return None
    if asked.shift < 0 or (asked.bits and asked.unit_bits << asked.base < 8 * VECTOR_BYTES):
        raise Declined(f"{asked} must move whole runs of 16 bytes, and have a positive shift")
    try:
        return asked.in_units(8)
    except LayoutError as error:
        raise Declined(str(error)) from None


def _state_stream(
    struct: Scope, design: Design, name: str, start: int, swizzle: Swizzle | None
) -> None:
    stream = design.streams[name]
    turns, movers, width = stream.shape
    row_length = (
        design.problem.k if stream.k_major else getattr(design.problem, "mn"[name[0] == "W"])
    )
    struct.text(f"using Matrix = {name[0]}Matrix;")
    struct.members("Move", MOVE=stream.move)
    struct.members("Type", TYPE=stream.dtype if stream.bits > 8 else "float32")
    struct.constants(START=start, BITS=stream.bits, K_MAJOR=stream.k_major)
    struct.constants(TURNS=turns, MOVERS=movers, WIDTH=width)
    struct.constants(ROWS_ARE_RAGGED=stream.move == "async_copy" and row_length % width > 0)
    for function, coordinate in zip(("line", "k"), _coordinates(stream.stored.shape), strict=True):
        struct.function(function, stream.threads.over(coordinate))
    struct.function("to", stream.threads.over(stream.stored), swizzle)


def _state_operand(out: Prelude, design: Design, side: int, starts: dict[str, int]) -> str:
    """Define an operand's two streams, and how the leaf reads them. Returns a note for the plan."""
    name, stream = "XW"[side], design.streams["XW"[side]]
    reads, scales = _reads(design, side, stream), design.streams.get(f"{name}Scales")
    read = _one_read(stream, reads)
    swizzle = _swizzle(design, read, stream.bits)
    in_values = swizzle and swizzle.in_units(stream.bits)
    if scales:
        held = design.leaf.scales and _dealt(design, design.leaf.scales[side], "mn"[side], "k")
        with out.struct(f"{name}Scales") as struct:
            _state_stream(struct, design, f"{name}Scales", starts[f"{name}Scales"], None)
            struct.function("from", (_in_pieces(held, 4) if held else reads).over(scales.stored))
    with out.struct(name) as struct:
        _state_stream(struct, design, name, starts[name], in_values)
        struct.text(f"using Scales = {name}{'Scales' if scales else ''};")  # unused unless packed
        struct.constants(IS_LEFT=side == 0, RUN=reads.extent("value"), ROW_STRIDE=stream.row_stride)
        struct.function("from", reads.over(stream.stored), in_values)
        struct.function("k_read", reads.over(_coordinates(stream.stored.shape)[1]))

    turns, movers, width = stream.shape
    how = {"decode": "decoded into the stage", "async_copy": "copied asynchronously"}
    conflicts = _conflicts(read, stream.bits, swizzle)
    opaque = design.blueprint.leaf == "cmma"
    return (
        f"{('left', 'right')[side]}: {how.get(stream.move, 'copied through registers')}, "
        f"{turns} x {movers} threads x {width} values"
        + f"; swizzled by {swizzle and (swizzle.bits, swizzle.base, swizzle.shift)}" * bool(swizzle)
        + f"; {conflicts} bank conflicts a read" * (not opaque)
    )


def _state_output(out: Prelude, design: Design) -> None:
    outputs = _dealt(design, design.leaf.sums, "m", "n")
    rows, columns = _coordinates(design.block)
    y = design.problem.y
    side_by_side = widest_vector(outputs.layout)
    width = vector_width(y, gcd(side_by_side, VECTOR_BYTES * 8 // y.bits))
    with out.struct("Output") as struct:
        struct.constants(VALUES=outputs.extent("value"), WIDTH=width)
        struct.function("row", _in_pieces(outputs, width).over(rows))
        struct.function("column", _in_pieces(outputs, width).over(columns))


def generate(design: Design, hardware: Hardware) -> Kernel:
    problem, leaf, blueprint, out = design.problem, design.leaf, design.blueprint, Prelude()
    bias = problem.bias or problem.y
    matrices = {
        "XMatrix": problem.x,
        "WMatrix": problem.w,
        "Y": Factor(problem.y),
        "Bias": Factor(bias),
    }
    for name, factor in matrices.items():
        state_matrix(out, name, factor, problem.batch)
    (rows, columns, depth), stages = design.block, blueprint.stages or 1
    across = ceil_div(problem.n, columns)
    out.text("enum class Move { copy, async_copy, decode, scale, scale_byte };")
    out.text(f"using Work = Grid<unsigned, {problem.matrices}, {across}>;")
    out.text(f"using Sum = {'double' if design.sum_words == 2 else 'float'};")
    out.text(f"using Ring = {problem.semiring.title().replace('-', '')}<Sum>;")
    out.members("Type", LEAF_TYPE=design.dtype)
    out.constants(THREADS=design.threads, LANES=leaf.lanes, N=problem.n, K=problem.k)
    out.constants(ROWS=rows, COLUMNS=columns, DEPTH=depth, LEAF_DEPTH=leaf.shape[2])
    out.constants(**dict(zip(("M_STEPS", "N_STEPS", "K_STEPS"), design.fragments, strict=True)))
    out.constants(STAGES=stages, STAGE_BYTES=design.stage_bytes)
    out.constants(IS_ASYNC=blueprint.loader != "sync_cyclic", TENSOR_CORES=leaf.uses_tensor_cores)
    out.constants(HAS_BIAS=problem.bias is not None, ACCUMULATE=problem.accumulate)
    sizes = np.cumsum([0, *(stream.nbytes for stream in design.streams.values())])
    starts = dict(zip(design.streams, sizes.tolist(), strict=False))
    notes = [_state_operand(out, design, side, starts) for side in (0, 1)]
    _state_output(out, design)
    out.text(shipped("staged/loaders.cuh") + shipped(f"staged/{leaf.header}"))
    return Kernel(
        name="staged",
        arch=f"{hardware.arch}a" if blueprint.leaf == "block_scaled" else hardware.arch,
        source=source_of("staged/staged.cu", out, *_HEADERS),
        grid=(ceil_div(problem.m, rows) * problem.matrices * across,),
        block=(design.threads,),
        args=(
            *problem.x.buffers,
            *problem.w.buffers,
            bias.buffer,
            problem.y.buffer,
            np.uint32(problem.m),
        ),
        shared_mem=design.shared_bytes,
        notes=(
            f"a block: {rows} x {columns} sums, {depth} k a step, in the {blueprint.leaf} leaf",
            *notes,
        ),
    )
