"""The loaders, as data: where a slice lies in a stage, and which thread moves which value.

A slice is a block's `[line, k]` of an operand, which a stage holds for one step. A tiling order,
like the order inside a tile, is only an order of its digits:

    line_tile   a tile's place along the lines
    line        a line of a tile
    k_tile      a tile's place along k
    k_block     which of the scales that lie together along k; codes and floats have one
    k           a place along k in what is left
"""

from dataclasses import dataclass, replace
from math import gcd
from typing import NamedTuple

from layoutalg import Layout, Swizzle, atoms
from layoutalg.caching import cached_property
from layoutalg.layout import bounds
from layoutalg.scheme import BLOCK
from refkernels.codegen.digits import Digits, Index
from refkernels.errors import Declined
from refkernels.hardware import Hardware
from refkernels.kernels.tiles.tiling import Axis, Tiling
from refkernels.problem import BITS, VECTOR_BYTES, Factor, Operand, ceil_div, vector_width

LOADERS = ("sync_cyclic", "async_cyclic", "async_cooperative", "tma")
_LEAST_CAPABILITY = dict(zip(LOADERS, (75, 80, 80, 90), strict=True))
_LINE, _K = "line_tile line", "k_tile k_block k"
BANK_ROW_BYTES = 128
SWIZZLES_BY_ROW = {32: atoms.SWIZZLE_32B, 64: atoms.SWIZZLE_64B, 128: atoms.SWIZZLE_128B}
"""The swizzles that TMA and wgmma know, by the bytes of the rows that each is for."""


@dataclass(frozen=True)
class Stream:
    """One buffer's way from global memory into a stage."""

    move: str
    """As `enum class Move` has it."""
    dtype: str
    """In the stage."""
    digits: Digits
    order: str
    """The digits as the stage has them."""
    width: int
    """The items that one thread moves at once: under TMA, a whole tile."""
    together: int
    """The items that the threads move in one turn, at most."""
    pad: int = 0
    """Items to spare after each row."""
    broadcast: str = ""
    """The digits in which values that share an item differ."""

    @property
    def bits(self) -> int:
        return BITS[self.dtype]

    @property
    def is_async(self) -> bool:
        return self.move in ("async_copy", "tma")

    @property
    def k_major(self) -> bool:
        return self.order.endswith("k")

    @property
    def row_stride(self) -> int:
        """Inside a tile."""
        return self.digits.size(self.order.split()[-1]) + self.pad

    @property
    def row_bytes(self) -> int:
        return self.row_stride * self.bits // 8

    @cached_property
    def stored(self) -> Layout:
        """From `[line, k]` to an item of the stage."""
        row = self.order.split()[-2]
        stage = self.digits.buffer(self.order, pad={row: self.pad}, broadcast=self.broadcast)
        return stage.index(line=_LINE, k=_K).layout

    @property
    def nbytes(self) -> int:
        return ceil_div((bounds(self.stored)[1] + 1) * self.bits, 8)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The turns, the threads that take part, and the items of each."""
        items = self.digits.size(self.order)
        together = min(self.together, items)
        return items // together, together // self.width, self.width

    @cached_property
    def threads(self) -> Index:
        """From `(turn, thread, value)` to a flat index into the slice. The stage fills in order."""
        items = self.digits.index(f"{_LINE} {_K}", item=self.order)
        return items.deal("item", Index.of(Layout.row_major(self.shape), "turn thread value"))

    @property
    def registers(self) -> int:
        """What a thread holds between asking for a slice and storing it."""
        words = {"async_copy": 0, "tma": 0, "decode": 2, "copy": -(-self.width * self.bits // 32)}
        return self.shape[0] * words.get(self.move, 1)

    def describe(self, swizzle: Swizzle | None) -> str:
        """How it moves, for a printed plan."""
        turns, movers, width = self.shape
        how = {"decode": "decoded into the stage", "async_copy": "copied asynchronously"}
        text = f"{how.get(self.move, 'copied through registers')}, {turns} x {movers} threads"
        text = f"{f'copied by TMA, {turns}' if self.move == 'tma' else text} x {width} values"
        if swizzle:
            text += f"; swizzled by {swizzle.bits, swizzle.base, swizzle.shift}"
        return text


class Streams(NamedTuple):
    """An operand's values, and the scales of codes that stay packed."""

    values: Stream
    scales: Stream | None = None


def check_loader(loader: str, hardware: Hardware) -> None:
    """Decline a loader that the card lacks."""
    if hardware.capability < (least := _LEAST_CAPABILITY[loader]):
        raise Declined(f"{loader} needs sm_{least} or later, and this card is {hardware.arch}")


def is_k_major(factor: Factor) -> bool:
    """Whether a factor's values lie closer together along k than along its lines."""
    if factor.block_dim is not None:
        return factor.block_dim == 1
    lines, k = (
        min((abs(stride) for extent, stride in dim if extent > 1 and stride), default=2**63)
        for dim in factor.values.layout.dims
    )
    return k <= lines


def aligned_run(factor: Factor) -> int:
    """The values in the widest aligned access along a factor's rows. The last may be partial."""
    rows = along_rows(factor)
    *outer, (extent, stride) = rows.layout.dims[1]
    whole = VECTOR_BYTES * 8 // rows.bits
    if not outer:
        longer = [(extent + -extent % whole, stride if extent > 1 else 1)]
        rows = replace(rows, layout=Layout([rows.layout.dims[0], longer], base=rows.layout.base))
    return vector_width(rows, whole)


def plan_streams(
    name: str,
    factor: Factor,
    tiling: Tiling,
    axes: tuple[Axis, Axis],
    *,
    tile: tuple[int, int],
    loader: str,
    decoded_to: str | None,
    lines_first: bool = True,
) -> Streams:
    """`lines_first` orders the tiles. `decoded_to` is a float type, or None to keep the bits."""
    shape, threads = (axes[0].tile, axes[1].tile), tiling.threads
    cooperative, k_major = loader == "async_cooperative", is_k_major(factor)
    tile = shape if cooperative else tile
    digits = Digits(
        line_tile=shape[0] // tile[0],
        line=tile[0],
        k_tile=shape[1] // tile[1],
        k_block=1,
        k=tile[1],
    )
    order = "line_tile k_tile" if lines_first else "k_tile line_tile"
    order += " k_block line k" if k_major else " k_block k line"
    bits, row = factor.values.bits, tile[k_major]
    dtype = decoded_to or factor.values.dtype
    widest = VECTOR_BYTES * 8 // BITS[dtype]
    if decoded_to or loader == "sync_cyclic":
        move = "decode" if decoded_to else "copy"
        run = vector_width(along_rows(factor), widest) if factor.values.layout.size else widest
        width = gcd(run, row, 32 // bits if decoded_to else 0)
        if width * BITS[dtype] < 8:
            raise Declined(f"a tile's rows hold one code of {name}, and a copy moves whole bytes")
    elif loader == "tma":
        move, width = "tma", tile[0] * tile[1]
        if row < widest or width * bits % (8 * BANK_ROW_BYTES):
            raise Declined(
                f"TMA copies tiles of whole {BANK_ROW_BYTES} bytes in rows of whole 16, and those "
                f"of {name} have {width * bits / 8:g} in rows of {row * bits / 8:g}"
            )
    else:
        move, width = "async_copy", widest
        if (run := aligned_run(factor)) < width:
            raise Declined(
                f"{loader} copies 16 bytes at a time, and the rows of {name} come in aligned runs "
                f"of {run * bits / 8:g}; use sync_cyclic"
                + (", or tile order" if factor.quantized else "")
            )
        if row < width:
            raise Declined(
                f"{loader} copies 16 bytes at a time, and a {'stage' if cooperative else 'tile'}'s "
                f"rows of {name} have {row * bits / 8:g}"
            )
    values = Stream(move, dtype, digits, order, width, width if move == "tma" else threads * width)
    if cooperative:  # rows an odd number of vectors apart start in different banks
        unit = widest * (2 if tiling.leaf == "cmma" else 1)  # wmma's rows start on 32 bytes
        values = replace(values, together=min(values.together, row), pad=(unit - row) % (2 * unit))
    if decoded_to or not factor.quantized:
        return Streams(values)
    return Streams(values, _plan_scales(factor, tiling, axes))


def _plan_scales(factor: Factor, tiling: Tiling, axes: tuple[Axis, Axis]) -> Stream:
    """The scales of a slice that stays packed, one for each 16 codes.

    A slice has too few bytes of them in a line for an asynchronous copy. They become float32,
    unless the leaf takes their bytes. Then those of a line that a warp reads at once lie together.
    """
    in_words = factor.values.dtype == "e2m1" and axes[factor.block_dim != 0].order is not None
    together = 4 if tiling.leaf == "block_scaled" else 16 if in_words else 1
    lines, k, threads = axes[0].tile, axes[1].tile, tiling.threads
    kind = ("scale_byte", "ue4m3") if together > 1 else ("scale", "float32")
    if factor.block_dim == 0:
        block = min(BLOCK, lines)
        digits = Digits(line_tile=lines // block, line=block, k_tile=k, k_block=1, k=1)
        return Stream(*kind, digits, "line_tile k_tile", 1, threads, broadcast="line k_block k")
    block = min(BLOCK, k)
    group = min(together, k // block)
    digits = Digits(line_tile=1, line=lines, k_tile=k // block // group, k_block=group, k=block)
    return Stream(*kind, digits, "k_tile line k_block", 1, threads, broadcast="line_tile k")


def along_rows(factor: Factor) -> Operand:
    """A factor's values, with the dim along which they lie together last."""
    return factor.values if is_k_major(factor) else factor.values.T
