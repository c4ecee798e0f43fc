"""The staged kernel: a blueprint's leaf and loaders, checked and written as its prelude.

See `staged.cu` for the algorithm, and `leaves.py` and `loaders.py` for the layouts.
"""

from functools import lru_cache, partial
from itertools import product
from math import gcd

import numpy as np

from layoutalg import Layout, LayoutError, Swizzle, Swizzled, widest_vector
from layoutalg.access import bank_conflicts
from refkernels.codegen.boxes import state_boxes, state_source
from refkernels.codegen.digits import LANES, Index
from refkernels.codegen.prelude import Prelude
from refkernels.codegen.scope import Scope
from refkernels.codegen.tensor_maps import TensorMap
from refkernels.errors import Declined
from refkernels.hardware import Hardware
from refkernels.kernels.cuda.staged.blueprint import by_side
from refkernels.kernels.cuda.staged.design import Design
from refkernels.kernels.cuda.staged.leaves import rows_for_ldmatrix
from refkernels.kernels.cuda.staged.loaders import SWIZZLES_BY_ROW, Stream
from refkernels.kernels.cuda.staged.output import (
    coordinates,
    in_pieces,
    output_buffers,
    state_output,
)
from refkernels.kernels.steps import Kernel, shipped, source_of
from refkernels.problem import VECTOR_BYTES, ceil_div

_HEADERS = "include/matrix.cuh", "include/hopper.cuh", "cuda/staged/tensor_cores.cuh"
_SWIZZLES = [Swizzle(b, 4, s, unit_bits=8) for b, s in product((1, 2, 3), range(1, 9)) if b <= s]


def _by_descriptor(design: Design, side: int) -> bool:
    """Whether the instruction reads this operand from the stage by itself."""
    return design.blueprint.leaf == "wgmma" and side == 1


def _reads(design: Design, side: int, stream: Stream) -> Index:
    """What each thread reads of a slice, in runs that lie together in the stage."""
    atom, name = design.leaf.operands[side], design.blueprint.leaf
    halves = name in ("mma", "wgmma") and stream.bits == 16
    if name == "block_scaled" or (halves and not _by_descriptor(design, side)):
        atom = rows_for_ldmatrix(atom, transposed=not stream.k_major)
    reads = design.workers.dealt(atom, "mn"[side], "k")
    most = VECTOR_BYTES * 8 // stream.bits
    if stream.bits < 16 and name != "block_scaled":
        most = 32 // stream.bits  # codes are decoded a word at a time
    return in_pieces(reads, gcd(widest_vector(reads.over(stream.stored).layout), most))


def _one_read(stream: Stream, reads: Index) -> Layout:
    """One warp's. All its other reads lie a constant away."""
    return reads.over(stream.stored).only("thread", "value").layout[:LANES]


@lru_cache(maxsize=4096)
def _conflicts(read: Layout, bits: int, swizzle: Swizzle | None) -> int:
    if read.shape[1] * bits < 8:  # a code is read with its byte
        read, bits = Layout([[(e, s // 2) for e, s in dim] for dim in read.dims]), 8
    stored = Swizzled(read, swizzle, value_bits=bits) if swizzle else read
    return bank_conflicts(stored, value_bits=bits, access_bytes=read.shape[1] * bits // 8)


def _swizzle(design: Design, side: int, stream: Stream, read: Layout) -> Swizzle | None:
    asked, name = design.blueprint.swizzle, ("left", "right")[side]
    if not asked or by_side(design.blueprint.loader)[side] == "async_cooperative":
        return None
    options: list[Swizzle | None] = [None, *_SWIZZLES]
    user = "wgmma" if _by_descriptor(design, side) else "TMA" if stream.move == "tma" else None
    if user:  # it knows one swizzle for each length of row, and needs whole periods of it
        known = SWIZZLES_BY_ROW.get(stream.row_bytes)
        if known and stream.digits.size("line k") * stream.bits % (8 * known.period):
            known = None
        if user == "wgmma" and not known:
            raise Declined(
                f"wgmma reads rows of 32, 64 or 128 bytes, and a tile's rows of the {name} "
                f"operand have {stream.row_bytes}"
            )
        options = [known] if user == "wgmma" else [None, known]
    if asked is True:
        return min(options, key=partial(_conflicts, read, stream.bits))
    if asked.shift < 0 or (asked.bits and asked.unit_bits << asked.base < 8 * VECTOR_BYTES):
        raise Declined(f"{asked} must move whole runs of 16 bytes, and have a positive shift")
    try:
        in_bytes = asked.in_units(8) if asked.bits else None
    except LayoutError as error:
        raise Declined(str(error)) from None
    if user and in_bytes not in options:
        raise Declined(
            f"for the {name} operand's tiles, with rows of {stream.row_bytes} bytes, {user} knows "
            f"{options[-1] or 'no swizzle'}, and not {asked}"
        )
    return in_bytes


def _state_stream(struct: Scope, design: Design, name: str, swizzle: Swizzle | None) -> None:
    stream, start = design.streams[name], design.starts[list(design.streams).index(name)]
    turns, movers, width = stream.shape
    row_length = (
        design.problem.k if stream.k_major else getattr(design.problem, "mn"[name[0] == "W"])
    )
    by_tma = design.streams[name[0]].move == "tma"
    struct.text(f"using Matrix = {name[0]}Matrix;")
    state_source(struct, f"{name[0]}_VALUES", by_tma=by_tma)
    struct.members("Move", MOVE=stream.move)
    struct.members("Type", TYPE=stream.dtype if stream.bits > 8 else "float32")
    struct.constants(START=start, BITS=stream.bits, K_MAJOR=stream.k_major)
    struct.constants(TURNS=turns, MOVERS=movers, WIDTH=width)
    struct.constants(ROWS_ARE_RAGGED=stream.move == "async_copy" and row_length % width > 0)
    for function, coordinate in zip(("line", "k"), coordinates(stream.stored.shape), strict=True):
        struct.function(function, stream.threads.over(coordinate))
    struct.function("to", stream.threads.over(stream.stored), swizzle)


def _state_operand(
    out: Prelude, design: Design, side: int
) -> tuple[tuple[str | TensorMap, ...], str]:
    """Define an operand's streams, and how the leaf reads them. Gives its arguments and a note."""
    name, stream = "XW"[side], design.streams["XW"[side]]
    factor = (design.problem.x, design.problem.w)[side]
    reads, scales = _reads(design, side, stream), design.streams.get(f"{name}Scales")
    read = _one_read(stream, reads)
    swizzle = _swizzle(design, side, stream, read)
    in_values = swizzle and swizzle.in_units(stream.bits)
    if scales:
        atoms = design.leaf.scales
        held = in_pieces(design.workers.dealt(atoms[side], "mn"[side], "k"), 4) if atoms else reads
        with out.struct(f"{name}Scales") as struct:
            _state_stream(struct, design, f"{name}Scales", None)
            struct.function("from", held.over(scales.stored))
    values: str | TensorMap = factor.values.buffer
    with out.struct(name) as struct:
        _state_stream(struct, design, name, in_values)
        struct.text(f"using Scales = {name}{'Scales' if scales else ''};")  # unused unless packed
        struct.constants(IS_LEFT=side == 0, RUN=reads.extent("value"), ROW_STRIDE=stream.row_stride)
        # wgmma swizzles by itself, so a descriptor takes its offset from the layout underneath.
        struct.function(
            "from", reads.over(stream.stored), None if _by_descriptor(design, side) else in_values
        )
        struct.function("k_read", reads.over(coordinates(stream.stored.shape)[1]))
        if stream.move == "tma":
            values = state_boxes(
                struct,
                "corner",
                factor.values,
                design.problem.batch,
                (stream.digits.size("line"), stream.digits.size("k")),
                transposed=not stream.k_major,
                swizzle=stream.row_bytes if swizzle else 0,
            )
    opaque = design.blueprint.leaf == "cmma" or _by_descriptor(design, side)
    note = (
        f"{('left', 'right')[side]}: {_how_it_moves(stream)}"
        + f"; swizzled by {swizzle and (swizzle.bits, swizzle.base, swizzle.shift)}" * bool(swizzle)
        + f"; {_conflicts(read, stream.bits, swizzle)} bank conflicts a read" * (not opaque)
    )
    return (values, *factor.buffers[1:]), note


def _how_it_moves(stream: Stream) -> str:
    turns, movers, width = stream.shape
    if stream.move == "tma":
        return f"copied by TMA, {turns} x {width} values"
    how = {"decode": "decoded into the stage", "async_copy": "copied asynchronously"}
    return (
        f"{how.get(stream.move, 'copied through registers')}, "
        f"{turns} x {movers} threads x {width} values"
    )


def generate(design: Design, hardware: Hardware) -> Kernel:
    problem, leaf, blueprint, out = design.problem, design.leaf, design.blueprint, Prelude()
    rows, columns, depth = design.block
    across = ceil_div(problem.n, columns)
    state_output(out, problem, design.workers, wide_sums=design.sum_words == 2)
    out.text("enum class Move { copy, async_copy, tma, decode, scale, scale_byte };")
    out.text(f"using Work = Grid<unsigned, {problem.matrices}, {across}>;")
    out.members("Type", LEAF_TYPE=design.dtype)
    out.constants(THREADS=design.threads, LANES=leaf.lanes, K=problem.k)
    out.constants(ROWS=rows, COLUMNS=columns, DEPTH=depth, LEAF_DEPTH=leaf.shape[2])
    out.constants(STAGES=blueprint.stages or 1, STAGE_BYTES=design.starts[-1])
    out.constants(MBARRIERS=design.buffer_bytes, ARRIVALS=design.arrivals)
    copied, boxed = design.moves("async_copy"), design.moves("tma")
    out.constants(THREADS_COPY=copied > 0, THREADS_STORE=copied + boxed < len(design.streams))
    out.constants(ASYNC_PROXY=design.uses_async_proxy)
    (x, x_note), (w, w_note) = (_state_operand(out, design, side) for side in (0, 1))
    out.text("".join(shipped(f"cuda/staged/{header}") for header in ("loaders.cuh", *leaf.headers)))
    return Kernel(
        name="staged",
        arch=hardware.arch + "a" * (blueprint.leaf in ("wgmma", "block_scaled")),
        source=source_of("cuda/staged/staged.cu", out, *_HEADERS),
        grid=(ceil_div(problem.m, rows) * problem.matrices * across,),
        block=(design.threads,),
        args=(*x, *w, *output_buffers(problem), np.uint32(problem.m)),
        shared_mem=design.shared_bytes,
        notes=(
            f"a block: {rows} x {columns} sums, {depth} k a step, in the {blueprint.leaf} leaf",
            x_note,
            w_note,
        ),
    )
