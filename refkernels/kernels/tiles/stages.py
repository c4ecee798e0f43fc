"""Shared memory as a ring of stages: where each stream lies, and the swizzle that it takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, product
from typing import NamedTuple

from layoutalg import Layout, LayoutError, Swizzle, Swizzled, widest_vector
from layoutalg.access import bank_conflicts
from layoutalg.caching import cached_property
from refkernels.codegen.boxes import state_boxes
from refkernels.codegen.digits import LANES, Index
from refkernels.codegen.scope import Scope
from refkernels.codegen.tensor_maps import TensorMap
from refkernels.errors import Declined
from refkernels.kernels.tiles.accesses import Access, Memory
from refkernels.kernels.tiles.header import exact_in
from refkernels.kernels.tiles.streams import BANK_ROW_BYTES, SWIZZLES_BY_ROW, Stream
from refkernels.kernels.tiles.tiling import Axis, Tiling, coordinate_of
from refkernels.problem import VECTOR_BYTES, Factor, ceil_div

MAX_STAGES = 8
_SCRATCH_BYTES = 16 * 16 * 4
"""Each warp's tile for wmma, which takes and gives values only through memory."""
_MBARRIER_BYTES = 8
_SWIZZLE_PERIOD = 1024
_SWIZZLES = [Swizzle(b, 4, s, unit_bits=8) for b, s in product((1, 2, 3), range(1, 9)) if b <= s]


class Streams(NamedTuple):
    """An operand's values, and the scales of codes that stay packed."""

    values: Stream
    scales: Stream | None = None

    @property
    def is_async(self) -> bool:
        return self.values.move in ("async_copy", "tma")


@dataclass(frozen=True)
class Ring:
    """The block's shared memory: `stages` stages, then cmma's scratch, and then the mbarriers."""

    tiling: Tiling
    operands: Mapping[str, Streams]
    stages: int
    mbarriers_each: int = 1
    """The mbarriers of one stage, if any stream is asynchronous."""

    @cached_property
    def streams(self) -> dict[tuple[str, str], Stream]:
        """By the operand's name, and "values" or "scales"."""
        parts = ((name, *part) for name, s in self.operands.items() for part in s._asdict().items())
        return {(name, part): stream for name, part, stream in parts if stream}

    def moves(self, move: str) -> int:
        """How many streams move so."""
        return sum(stream.move == move for stream in self.streams.values())

    @property
    def uses_async_proxy(self) -> bool:
        """Whether TMA or wgmma reaches the stages."""
        return self.tiling.leaf == "wgmma" or self.moves("tma") > 0

    @cached_property
    def starts(self) -> list[int]:
        """The byte of a stage at which each stream starts, and then its end.

        TMA and wgmma swizzle whole addresses, so for them a stream starts where the pattern does.
        """
        unit = _SWIZZLE_PERIOD if self.uses_async_proxy else BANK_ROW_BYTES
        sizes = (ceil_div(stream.nbytes, unit) * unit for stream in self.streams.values())
        return [0, *accumulate(sizes)]

    @property
    def scratch(self) -> int:
        return self.stages * self.starts[-1]

    def mbarriers(self, number: int = 0) -> int:
        """The byte at which a set of mbarriers starts, one for each stage."""
        warps = self.tiling.threads // LANES if self.tiling.leaf == "cmma" else 0
        return self.scratch + warps * _SCRATCH_BYTES + number * self.stages * _MBARRIER_BYTES

    @property
    def nbytes(self) -> int:
        is_async = any(streams.is_async for streams in self.operands.values())
        return self.mbarriers(self.mbarriers_each if is_async else 0)

    def memory(self, name: str, axes: tuple[Axis, Axis]) -> Memory:
        """An operand's tile in a stage."""
        stream, scales = self.operands[name]
        rows = stream.stored if stream.k_major else stream.stored.T
        run = min(widest_vector(rows), VECTOR_BYTES * 8 // stream.bits)
        in_words = self.tiling.leaf == "mma" and scales is not None and scales.bits == 8
        return Memory(f"Streamed<{name}_tensor>", *axes, stream.k_major, run, in_words, stream)


def conflicts(access: Access, stream: Stream, swizzle: Swizzle | None) -> int:
    """The bank conflicts of one warp's instruction."""
    return _conflicts(access.one_instruction(stream.stored), stream.bits, swizzle)


@lru_cache(maxsize=4096)
def _conflicts(read: Layout, bits: int, swizzle: Swizzle | None) -> int:
    if read.shape[1] * bits < 8:  # a code is read with its byte
        read, bits = Layout([[(e, s // 2) for e, s in dim] for dim in read.dims]), 8
    stored = Swizzled(read, swizzle, value_bits=bits) if swizzle else read
    return bank_conflicts(stored, value_bits=bits, access_bytes=read.shape[1] * bits // 8)


def choose_swizzle(
    name: str, stream: Stream, accesses: Sequence[Access], asked: bool | Swizzle = True
) -> Swizzle | None:
    """The swizzle with the fewest bank conflicts, in the earlier accesses above all.

    Given one, check that it can serve. Either way the result counts bytes.
    """
    options: list[Swizzle | None] = [None, *_SWIZZLES]
    by_wgmma = any(access.how == "in place" for access in accesses)
    user = "wgmma" if by_wgmma else "TMA" if stream.move == "tma" else None
    if user:  # it knows one swizzle for each length of row, and needs whole periods of it
        known = SWIZZLES_BY_ROW.get(stream.row_bytes)
        if known and stream.digits.size("line k") * stream.bits % (8 * known.period):
            known = None
        if by_wgmma and not known:
            raise Declined(
                f"wgmma reads rows of 32, 64 or 128 bytes, and a tile's rows of {name} "
                f"have {stream.row_bytes}"
            )
        options = [known] if by_wgmma else [None, known]
    if isinstance(asked, bool):
        for access in (access for access in accesses if access.how != "in place"):
            counts = [conflicts(access, stream, option) for option in options]
            options = [
                option for option, n in zip(options, counts, strict=True) if n == min(counts)
            ]
        return options[0]
    if asked.shift < 0 or (asked.bits and asked.unit_bits << asked.base < 8 * VECTOR_BYTES):
        raise Declined(f"{asked} must move whole runs of 16 bytes, and have a positive shift")
    try:
        in_bytes = asked.in_units(8) if asked.bits else None
    except LayoutError as error:
        raise Declined(str(error)) from None
    if user and in_bytes not in options:
        raise Declined(
            f"for {name}'s tiles, with rows of {stream.row_bytes} bytes, {user} knows "
            f"{options[-1] or 'no swizzle'}, and not {asked}"
        )
    return in_bytes


def state_streams(
    out: Scope,
    ring: Ring,
    name: str,
    factor: Factor,
    swizzle: Swizzle | None,
    extents: tuple[int, int],
    outer: Sequence[str],
    *,
    mbarriers: int = 0,
    owes_scale: bool = False,
) -> TensorMap | None:
    """Define `Streamed<{name}_tensor>`. Gives the tensor map, if TMA copies the values.

    `outer` is C for the batch coordinates of `Point p`, and `mbarriers` numbers the operand's set.
    """
    values, scales = ring.operands[name]
    streamed = f"Streamed<{name}_tensor>"
    if scales:
        with out.struct(f"{name}_scales") as struct:
            _state_stream(struct, ring, (name, "scales"), None)
    with out.struct(streamed, specializes=True) as struct:
        _state_stream(struct, ring, (name, "values"), swizzle and swizzle.in_units(values.bits))
        struct.text(f"using Scales = {f'{name}_scales' if scales else streamed};")
        struct.constants(EXISTS=True, STAGES=ring.stages, ROW_STRIDE=values.row_stride)
        struct.constants(MBARRIERS=ring.mbarriers(mbarriers), OWES_SCALE=owes_scale)
        struct.constants(ARRIVALS=1 if values.move == "tma" else ring.tiling.threads)
        exact = [dtype for dtype in factor.exact_in if scales or dtype == values.dtype]
        struct.constants(EXACT_IN=exact_in(exact))
        struct.constants(ROWS_ARE_RAGGED=extents[values.k_major] % values.width > 0)
        if values.move != "tma":
            return None
        box = values.digits.size("line"), values.digits.size("k")
        row_bytes = values.row_bytes if swizzle else 0
        transposed = not values.k_major
        return state_boxes(
            struct, "corner", factor.values, outer, box, transposed=transposed, swizzle=row_bytes
        )


def _state_stream(struct: Scope, ring: Ring, key: tuple[str, str], swizzle: Swizzle | None) -> None:
    stream, start = ring.streams[key], ring.starts[list(ring.streams).index(key)]
    turns, movers, width = stream.shape
    struct.members("Move", MOVE=stream.move)
    struct.members("Type", TYPE=stream.dtype if stream.bits > 8 else "float32")
    struct.constants(STAGE_BYTES=ring.starts[-1], START=start, BITS=stream.bits)
    struct.constants(TURNS=turns, MOVERS=movers, WIDTH=width)
    for dim, function in enumerate("ij"):
        coordinate = coordinate_of(stream.threads.layout, stream.stored.shape, dim)
        struct.function(function, Index(coordinate, stream.threads.names))
    struct.function("to", stream.threads.over(stream.stored), swizzle)
    struct.function("at", Index.of(stream.stored, "i j"), swizzle)


def describe_stream(stream: Stream, swizzle: Swizzle | None) -> str:
    """How a stream moves, for a printed plan."""
    turns, movers, width = stream.shape
    how = {"decode": "decoded into the stage", "async_copy": "copied asynchronously"}
    text = f"{how.get(stream.move, 'copied through registers')}, {turns} x {movers} threads"
    if stream.move == "tma":
        text = f"copied by TMA, {turns}"
    text += f" x {width} values"
    return f"{text}; swizzled by {swizzle.bits, swizzle.base, swizzle.shift}" if swizzle else text
