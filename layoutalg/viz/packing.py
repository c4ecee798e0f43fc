"""A quantized tensor's memory, down to its bits."""

from math import prod
from typing import Any

import numpy as np

from layoutalg.errors import QuantizationError, integer, integers
from layoutalg.layout import Layout
from layoutalg.proofs.properties import coordinate_at, same_addresses
from layoutalg.quant.codecs import LARGEST, VALUES
from layoutalg.quant.tensor import Location, QuantizedTensor
from layoutalg.scheme import BLOCK
from layoutalg.viz.colours import BLUE, EMPTY, FAINT, GROUPS, INK, MUTED, ORANGE, SCALE, signed
from layoutalg.viz.layouts import grid
from layoutalg.viz.svg import Canvas, Picture, by, count_of, width_of

_ROW_BYTES, _LANES = 16, 32
_MAX_ROWS = 64
_NIBBLE, _ROW, _GAP, _SCALE_WIDTH = 13, 19, 4, 84
_BIT = 21


def check_tensor(q: Any) -> QuantizedTensor:
    if not isinstance(q, QuantizedTensor):
        raise QuantizationError(
            f"expected a QuantizedTensor, not a {type(q).__name__}; see quantize"
        )
    q._blocks()  # refuses one that is on the GPU
    if 0 in q.shape:
        raise QuantizationError(f"a tensor of shape {q.shape} has nothing to draw")
    return q


def has_usual_order(q: QuantizedTensor) -> bool:
    """Whether the codes are in rows order or tile order, and the scales in rows."""

    def is_in_rows(layout: Layout) -> bool:
        by_line = layout.permute(*q._axis_last)
        return same_addresses(by_line, Layout.row_major(by_line.shape))

    has_usual_scales = not q.scheme.block_scale or is_in_rows(q.scale_layout)
    return has_usual_scales and (q.tile is not None or is_in_rows(q.layout))


def describe_tile(tile: tuple[int, int]) -> str:
    return f"{tile[0]} k × {count_of(tile[1], 'line')}"


def tensor(q: QuantizedTensor) -> Picture:
    """Draw any tensor for a notebook. Nothing is fetched from a GPU."""
    return tile(q) if q.device == "cpu" and 0 not in q.shape else grid(q.layout)


def tile(
    q: QuantizedTensor, at: tuple[int, ...] | None = None, *, rows: int | None = None
) -> Picture:
    """The memory of the tile that holds the value `at`, which it outlines, or the first.

    Each row is 16 bytes: its words, their nibbles, and each block's scale. It shows up to 32 rows,
    or `rows` of them, up to 64. In rows order it shows the 512 bytes around the value.
    """
    scheme, marks = check_tensor(q).scheme, at is not None
    at = integers(at, "a coordinate") if marks else (0,) * q.ndim
    tile_bytes = prod(q.tile) * scheme.bits // 8 if q.tile else _LANES * _ROW_BYTES
    if rows is not None and not 1 <= integer(rows, "rows") <= _MAX_ROWS:
        raise QuantizationError(f"rows must be from 1 to {_MAX_ROWS}, not {rows}")
    span, byte = _ROW_BYTES * (rows or min(-(-tile_bytes // _ROW_BYTES), 32)), q.locate(*at).byte
    start = byte - byte % tile_bytes % span
    limit = q.packed.size if rows else byte - byte % tile_bytes + tile_bytes
    end = min(start + span, limit, q.packed.size)

    order = f"tiles of {describe_tile(q.tile)}" if q.tile else "rows order"
    if not has_usual_order(q):
        order = f"{order}, with its scales reordered" if q.tile else "an order of its own"
    canvas = Canvas(f"{scheme} {by(q.shape)} in {order}")
    top = canvas.caption(
        f"Each {'digit' if scheme.bits == 4 else 'pair of digits'} is a code, lowest bits first. "
        "Orange codes are negative, and blue ones positive."
    )
    runs = {b: _corner_of_run(q, b) for b in range(start, end, BLOCK * scheme.bits // 8)}
    firsts = [_name_corner(q, runs[b]) for b in range(start, end, _ROW_BYTES)]
    names = max(width_of(f"{end:,}", 11), width_of("byte", 11)) + 10
    left = names + max(width_of(name, 11) for name in [*firsts, "first value"]) + 12
    top += 26
    canvas.label(names - 10, top - 10, "byte", "end")
    canvas.label(names, top - 10, "first value", "start")
    is_one_load = q.tile is not None and tile_bytes == _LANES * _ROW_BYTES
    if is_one_load:
        canvas.label(left + 24, top - 10, "lane", "end")
        left += 36
    for row, first in enumerate(range(start, end, _ROW_BYTES)):
        x, y = left, top + row * _ROW
        if is_one_load:
            canvas.label(left - 12, y + 8, first // _ROW_BYTES % _LANES, "end")
        canvas.label(names - 10, y + 8, f"{first:,}", "end")
        canvas.text(names, y + 8, firsts[row], size=11)
        held = [b for b in runs if first <= b < first + _ROW_BYTES]
        for b in held:
            if marks and runs[b] == _start_of(q, at, BLOCK):
                place, width = at[q.axis] % BLOCK, _NIBBLE * scheme.bits // 4
                gaps = place * scheme.bits // 32 * _GAP
                canvas.frame(x + place * width + gaps, y - 1, width, 18, INK, 2.2)
            x = _draw_run(canvas, q, b, runs[b], x, y, (b - first) // 4 if row == 0 else None)
            ends_block = (runs[b][q.axis] + BLOCK) % scheme.block_size == 0
            if scheme.block_scale and (ends_block or b == held[-1]):
                x = _draw_scale(canvas, q, runs[b], x, y, titled=row == 0)

    bits = 8 * q.nbytes / prod(q.shape)
    summary = f"Bytes {start:,} to {end - 1:,} of {q.packed.size:,}"
    tiles = q.packed.size // tile_bytes if q.tile else 0
    if tiles > 1:
        summary += f", in one of {tiles:,} tiles"
    summary += f". With its scales the tensor has {q.nbytes:,} bytes, {bits:.2f} bits a value."
    if scheme.tensor_scale:
        least, most = q.tensor_scale.min(), q.tensor_scale.max()
        each = (
            f"The tensor scale, {most:.4g},"
            if least == most
            else f"A line's own tensor scale, {least:.4g} to {most:.4g},"
        )
        summary += f" {each} {'divides' if q.divides else 'multiplies'}."
    corners = np.array([(0, *corner)[-2:] for corner in runs.values()])
    shown = np.ptp(corners, axis=0) + [
        BLOCK if d == q.axis else 1 for d in (q.ndim - 2, q.ndim - 1)
    ]
    canvas.minimap((1, *q.layout.shape)[-2:], corners.min(0), shown, summary)
    return canvas.finish()


def _corner_of_run(q: QuantizedTensor, byte: int) -> tuple[int, ...]:
    """The coordinate of the first of the 16 codes from this byte on."""
    return tuple(coordinate_at(q.layout, byte * 8 // q.scheme.bits) or ())


def _start_of(q: QuantizedTensor, at: tuple[int, ...], run: int) -> tuple[int, ...]:
    return tuple(i - i % run if d == q.axis else i for d, i in enumerate(at))


def _name_corner(q: QuantizedTensor, corner: tuple[int, ...]) -> str:
    return str(list(corner)) if _is_inside(q, corner) else "padding"


def _is_inside(q: QuantizedTensor, corner: tuple[int, ...]) -> bool:
    return all(i < extent for i, extent in zip(corner, q.shape, strict=True))


def _draw_run(
    canvas: Canvas,
    q: QuantizedTensor,
    byte: int,
    corner: tuple[int, ...],
    x: float,
    y: float,
    word: int | None,
) -> float:
    """Sixteen codes in their words, which are numbered from `word` if it is given."""
    bits, kind = q.scheme.bits, q.scheme.value
    number = int.from_bytes(q.packed.reshape(-1)[byte : byte + 2 * bits].tobytes(), "little")
    real = q.shape[q.axis] - corner[q.axis] if _is_inside(q, corner) else 0
    per_word, width = 32 // bits, _NIBBLE * bits // 4
    for first in range(0, BLOCK, per_word):
        codes = [number >> bits * (first + i) & 2**bits - 1 for i in range(per_word)]
        for i, code in enumerate(codes):
            share = float(VALUES[kind][code]) / LARGEST[kind]
            canvas.box(x + i * width, y, width, 16, signed(share) if first + i < real else EMPTY)
        nudges = (0,) if bits == 4 else (-3.5, 3.5)
        xs = [x + (i + 0.5) * width + nudge for i in range(per_word) for nudge in nudges]
        digits = "".join(f"{code:0{bits // 4}x}" for code in codes)
        canvas.characters(xs, y + 8, digits, INK if first < real else MUTED, 11)
        canvas.frame(x, y, per_word * width, 16, MUTED, 0.7)
        if word is not None:
            label = f"word {word + first // per_word}"
            canvas.label(x + per_word * width / 2, y - 10, label)
        x += per_word * width + _GAP
    return x


def _draw_scale(
    canvas: Canvas, q: QuantizedTensor, corner: tuple[int, ...], x: float, y: float, *, titled: bool
) -> float:
    corner = _start_of(q, corner, q.scheme.block_size)
    inside = _is_inside(q, corner)
    canvas.box(x, y, _SCALE_WIDTH, 16, SCALE if inside else EMPTY)
    if inside:
        canvas.text(x + 4, y + 8, f"× {q.locate(*corner).scale:.4g}", size=11)
    if titled:
        canvas.label(x + _SCALE_WIDTH / 2, y - 10, "block scale")
    return x + _SCALE_WIDTH + 4 * _GAP


_FIELDS = {
    "e2m1": (("sign", 1), ("exp", 2), ("man", 1)),
    "int4": (("two's complement", 4),),
    "int8": (("two's complement", 8),),
    "ue4m3": (("", 1), ("exponent", 4), ("mantissa", 3)),
    "ue8m0": (("exponent + 127", 8),),
}


def value(q: QuantizedTensor, *coordinate: Any, original: Any = None) -> Picture:
    """One value, from its bits to its number. `original` has the floats that `q` came from."""
    coordinate = integers(coordinate[0] if len(coordinate) == 1 else coordinate, "a coordinate")
    place, scheme = check_tensor(q).locate(*coordinate), q.scheme
    if original is not None and np.shape(original) != q.shape:
        raise QuantizationError(f"the original has shape {np.shape(original)}, and q has {q.shape}")
    half = f", its {('low', 'high')[place.nibble]} nibble" if scheme.bits == 4 else ""
    canvas = Canvas(f"Value {list(coordinate)} of {scheme} {by(q.shape)}")
    where = f"The code is in word {place.word:,}: byte {place.byte:,}{half}."
    if scheme.block_scale:
        where += f" Its block's scale is number {place.scale_index:,}."
    top = canvas.caption(where) + 22

    code = float(VALUES[scheme.value][place.code])
    factor = float(np.broadcast_to(q.tensor_scale, q.shape)[coordinate])
    x = _term(canvas, 0, top, f"code {place.code:#x}", f"{code:g}", place.code, scheme.value)
    if scheme.block_scale:
        stored = q.scales.flat[place.scale_index]
        name = "block scale" if scheme.block_scale == "f32" else f"block scale {stored:#04x}"
        x = _sign(canvas, x, top, "×")
        x = _term(canvas, x, top, name, f"{place.scale:.6g}", stored, scheme.block_scale)
    if scheme.tensor_scale:
        x = _sign(canvas, x, top, "÷" if q.divides else "×")
        x = _term(canvas, x, top, "tensor scale", f"{factor:.6g}")
    x = _sign(canvas, x, top, "=")
    x = _term(canvas, x, top, "decoded", f"{place.value:.6g}", kind="", fill=BLUE)
    exact = None if original is None else float(np.asarray(original)[coordinate])
    if exact is not None:
        x = _sign(canvas, x, top, "≈")
        _term(canvas, x, top, "original", f"{exact:.6g}", kind="", fill=ORANGE)
    step = place.scale / factor if q.divides else place.scale * factor
    _number_line(canvas, top + 132, q, place, step, exact)
    return canvas.finish()


def _sign(canvas: Canvas, x: float, top: float, sign: str) -> float:
    canvas.text(x + 18, top + 68, sign, "middle", size=17)
    return x + 36


def _term(
    canvas: Canvas,
    x: float,
    top: float,
    name: str,
    number: str,
    stored: Any = 0,
    kind: str = "f32",
    fill: str = INK,
) -> float:
    """A name, over its bits if they are few, over the number. Returns its right edge."""
    fields = _FIELDS.get(kind, ())
    count = sum(bits for _, bits in fields)
    bit = _BIT + 7 if count == 4 else _BIT
    width = max(count * bit, width_of(name), width_of(number, 15))
    canvas.text(x + width / 2, top, name, "middle", fill=MUTED, sans=True)
    left, digits = x + (width - count * bit) / 2, f"{int(stored) if fields else 0:0{count}b}"
    for (label, bits), colour in zip(
        fields, (GROUPS[1], GROUPS[0], GROUPS[2]) if fields[1:] else GROUPS, strict=False
    ):
        canvas.box(left, top + 12, bits * bit, 22, colour)
        canvas.frame(left, top + 12, bits * bit, 22, MUTED, 0.7)
        canvas.characters(
            [left + (i + 0.5) * bit for i in range(bits)], top + 23, digits[:bits], INK, 13
        )
        middle = left + bits * bit / 2
        canvas.text(middle, top + 44, label, "middle", size=10, fill=MUTED, sans=True)
        left, digits = left + bits * bit, digits[bits:]
    if kind == "f32":
        canvas.label(x + width / 2, top + 23, "float32")
    canvas.text(x + width / 2, top + 68, number, "middle", size=15, bold=True, fill=fill)
    return x + width


def _number_line(
    canvas: Canvas, y: float, q: QuantizedTensor, place: Location, step: float, exact: float | None
) -> None:
    """Draw the numbers that the block can hold, with the value and its original."""
    kind, width = q.scheme.value, max(canvas.right, 560)
    limit = LARGEST[kind]

    def at(code: float) -> float:
        return width / 2 * (1 + min(max(code / limit / 1.15, -0.96), 0.96))

    canvas.line(0, y, width, 0, FAINT)
    for code in sorted({float(code) + 0 for code in VALUES[kind] if abs(code) <= limit}):
        canvas.line(at(code), y - 4, 0, 8, MUTED, 0.7)
        if abs(code) == limit or code % (1 if limit < 8 else 32) == 0:
            canvas.label(at(code), y + 14, f"{code:g}")
    canvas.box(at(float(VALUES[kind][place.code])) - 4, y - 4, 8, 8, BLUE)
    caption = f"What this block can hold, in units of {step:.4g}. The square is the value"
    if exact is not None and step and np.isfinite(exact / step):
        canvas.text(at(exact / step), y - 13, "▼", "middle", fill=ORANGE)
        caption += ", and the arrow the original"
    canvas.prose(0, y + 26, caption + ".")
