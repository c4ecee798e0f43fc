"""A quantized tensor's memory, down to its bits."""

from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layoutalg.display import count_of
from layoutalg.errors import QuantizationError, integer, integers
from layoutalg.layout import Layout
from layoutalg.proofs.properties import coordinate_at, same_addresses
from layoutalg.quant.codecs import LARGEST, VALUES
from layoutalg.quant.placement import to_numpy
from layoutalg.quant.tensor import QuantizedTensor
from layoutalg.viz.colours import BLUE, EMPTY, FAINT, GROUPS, INK, MUTED, ORANGE, SCALE, signed
from layoutalg.viz.layouts import grid
from layoutalg.viz.svg import HEAVY, THIN, Canvas, Picture, by, width_of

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


def check_original(original: Any, q: QuantizedTensor) -> NDArray[Any]:
    if isinstance(original, QuantizedTensor):
        raise QuantizationError(f"the original is floats, and not {original}")
    floats = to_numpy(original, "the original")
    if floats.shape != q.shape or "float" not in floats.dtype.name:
        raise QuantizationError(
            f"the original must be floats of shape {q.shape}, not {floats.dtype} of {floats.shape}"
        )
    return floats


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
    scheme = check_tensor(q).scheme
    point = (0,) * q.ndim if at is None else integers(at, "a coordinate")
    tile_bytes = prod(q.tile) * scheme.bits // 8 if q.tile else _LANES * _ROW_BYTES
    if rows is not None and not 1 <= integer(rows, "rows") <= _MAX_ROWS:
        raise QuantizationError(f"rows must be from 1 to {_MAX_ROWS}, not {rows}")
    span = _ROW_BYTES * (rows or min(-(-tile_bytes // _ROW_BYTES), 32))
    byte, marked = q.locate(*point).byte, None if at is None else q.layout.offset(*point)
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
    starts = range(start, end, _ROW_BYTES)
    corners = [_find_value(q, first) for first in starts]
    firsts = [str(corner) if _is_inside(q, corner) else "padding" for corner in corners]
    names = max(width_of(f"{end:,}", 11), width_of("byte", 11)) + 10
    left = names + max(width_of(name, 11) for name in [*firsts, "first value"]) + 12
    top += 26
    canvas.label(names - 10, top - 10, "byte", "end")
    canvas.label(names, top - 10, "first value", "start")
    is_one_load = q.tile is not None and tile_bytes == _LANES * _ROW_BYTES
    if is_one_load:
        canvas.label(left + 24, top - 10, "lane", "end")
        left += 36
    for row, first in enumerate(starts):
        y = top + row * _ROW
        if is_one_load:
            canvas.label(left - 12, y + 8, first // _ROW_BYTES % _LANES, "end")
        canvas.label(names - 10, y + 8, f"{first:,}", "end")
        canvas.text(names, y + 8, firsts[row], size=11)
        words = range(first, min(first + _ROW_BYTES, end), 4)
        titles = _draw_words(canvas, q, words, left, y, marked)
        if row == 0:
            for middle, title in titles.items():
                canvas.label(middle, y - 10, title)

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
    canvas.caption(summary, 100)
    return canvas.finish()


def _find_value(q: QuantizedTensor, byte: int) -> list[int]:
    """The coordinate of the first value in a byte. It may lie in the padding."""
    return list(coordinate_at(q.layout, byte * 8 // q.scheme.bits) or ())


def _is_inside(q: QuantizedTensor, coordinate: list[int]) -> bool:
    return all(i < extent for i, extent in zip(coordinate, q.shape, strict=True))


def _draw_words(
    canvas: Canvas, q: QuantizedTensor, starts: range, x: float, y: float, marked: int | None
) -> dict[float, str]:
    """Draw the words that start at these bytes, and a scale after each block's last one.

    The code at the offset `marked` is outlined. Returns each column's title by its middle.
    """
    bits, kind, block = q.scheme.bits, q.scheme.value, q.scheme.block_size
    per_word, width, titles = 32 // bits, _NIBBLE * bits // 4, {}
    nudges = (0,) if bits == 4 else (-3.5, 3.5)
    for word, byte in enumerate(starts):
        number = int.from_bytes(q.packed.flat[byte : byte + 4].tobytes(), "little")
        corner = _find_value(q, byte)
        real = q.shape[q.axis] - corner[q.axis] if _is_inside(q, corner) else 0
        codes = [number >> bits * i & 2**bits - 1 for i in range(per_word)]
        for i, code in enumerate(codes):
            fill = signed(float(VALUES[kind][code]) / LARGEST[kind]) if i < real else EMPTY
            edge = HEAVY if byte * 8 // bits + i == marked else None
            canvas.box(x + i * width, y, width, 16, fill, edge)
        xs = [x + (i + 0.5) * width + nudge for i in range(per_word) for nudge in nudges]
        digits = "".join(f"{code:0{bits // 4}x}" for code in codes)
        canvas.characters(xs, y + 8, digits, INK if real else MUTED, 11)
        canvas.box(x, y, per_word * width, 16, "none", THIN)
        titles[x + per_word * width / 2] = f"word {word}"
        x += per_word * width + _GAP

        place = corner[q.axis] % block
        if q.scheme.block_scale and (place + per_word == block or byte == starts[-1]):
            corner[q.axis] -= place
            canvas.box(x, y, _SCALE_WIDTH, 16, SCALE if _is_inside(q, corner) else EMPTY)
            if _is_inside(q, corner):
                canvas.text(x + 4, y + 8, f"× {q.locate(*corner).scale:.4g}", size=11)
            titles[x + _SCALE_WIDTH / 2] = "block scale"
            x += _SCALE_WIDTH + 4 * _GAP
    return titles


_FIELDS = {
    "e2m1": (("sign", 1), ("exp", 2), ("man", 1)),
    "int4": (("two's complement", 4),),
    "int8": (("two's complement", 8),),
    "ue4m3": (("", 1), ("exponent", 4), ("mantissa", 3)),
    "ue8m0": (("exponent + 127", 8),),
}


class _Term(NamedTuple):
    """A number in a value's equation, with the sign before it and the bits that store it."""

    sign: str
    name: str
    number: float
    kind: str = ""
    stored: Any = 0
    fill: str = INK


def value(q: QuantizedTensor, *coordinate: Any, original: Any = None) -> Picture:
    """One value, from its bits to its number. `original` has the floats that `q` came from."""
    coordinate = integers(coordinate[0] if len(coordinate) == 1 else coordinate, "a coordinate")
    place, scheme = check_tensor(q).locate(*coordinate), q.scheme
    half = f", its {('low', 'high')[place.nibble]} nibble" if scheme.bits == 4 else ""
    canvas = Canvas(f"Value {list(coordinate)} of {scheme} {by(q.shape)}")
    where = f"The code is in word {place.word:,}: byte {place.byte:,}{half}."
    if scheme.block_scale:
        where += f" Its block's scale is number {place.scale_index:,}."
    top = canvas.caption(where) + 22

    code = float(VALUES[scheme.value][place.code])
    factor = float(np.broadcast_to(q.tensor_scale, q.shape)[coordinate])
    exact = None if original is None else float(check_original(original, q)[coordinate])
    terms = [_Term("", f"code {place.code:#x}", code, scheme.value, place.code)]
    if scheme.block_scale:
        stored = q.scales.flat[place.scale_index]
        name = "block scale" if scheme.block_scale == "f32" else f"block scale {stored:#04x}"
        terms.append(_Term("×", name, place.scale, scheme.block_scale, stored))
    if scheme.tensor_scale:
        terms.append(_Term("÷" if q.divides else "×", "tensor scale", factor, "f32"))
    terms.append(_Term("=", "decoded", place.value, fill=BLUE))
    if exact is not None:
        terms.append(_Term("≈", "original", exact, fill=ORANGE))
    x = 0.0
    for term in terms:
        x = _draw_term(canvas, x, top, term)
    step = place.scale / factor if q.divides else place.scale * factor
    _draw_number_line(canvas, top + 132, scheme.value, code, step, exact)
    return canvas.finish()


def _draw_term(canvas: Canvas, x: float, top: float, term: _Term) -> float:
    """Draw a name, over its bits if they are few, over the number. Returns the right edge."""
    if term.sign:
        canvas.text(x + 18, top + 68, term.sign, "middle", size=17)
        x += 36
    fields, number = _FIELDS.get(term.kind, ()), f"{term.number:.6g}"
    count = sum(bits for _, bits in fields)
    bit = _BIT + 7 if count == 4 else _BIT
    width = max(count * bit, width_of(term.name), width_of(number, 15))
    canvas.text(x + width / 2, top, term.name, "middle", fill=MUTED, sans=True)
    left, digits = x + (width - count * bit) / 2, f"{int(term.stored):0{count}b}"
    for (label, bits), colour in zip(fields, GROUPS, strict=False):
        canvas.box(left, top + 12, bits * bit, 22, colour, THIN)
        xs = [left + (i + 0.5) * bit for i in range(bits)]
        canvas.characters(xs, top + 23, digits[:bits], INK, 13)
        canvas.text(
            left + bits * bit / 2, top + 44, label, "middle", size=10, fill=MUTED, sans=True
        )
        left, digits = left + bits * bit, digits[bits:]
    if term.kind == "f32":
        canvas.label(x + width / 2, top + 23, "float32")
    canvas.text(x + width / 2, top + 68, number, "middle", size=15, bold=True, fill=term.fill)
    return x + width


def _draw_number_line(
    canvas: Canvas, y: float, kind: str, held: float, step: float, exact: float | None
) -> None:
    """Draw the numbers that the block can hold, with the one `held` and its original."""
    width, limit = max(canvas.right, 560), LARGEST[kind]

    def at(code: float) -> float:
        return width / 2 * (1 + min(max(code / limit / 1.15, -0.96), 0.96))

    canvas.line(0, y, width, 0, (FAINT, 1))
    for code in sorted({float(code) + 0 for code in VALUES[kind] if abs(code) <= limit}):
        canvas.line(at(code), y - 4, 0, 8, THIN)
        if abs(code) == limit or code % (1 if limit < 8 else 32) == 0:
            canvas.label(at(code), y + 14, f"{code:g}")
    canvas.box(at(held) - 4, y - 4, 8, 8, BLUE)
    caption = f"What this block can hold, in units of {step:.4g}. The square is the value"
    if exact is not None and step and np.isfinite(exact / step):
        canvas.text(at(exact / step), y - 13, "▼", "middle", fill=ORANGE)
        caption += ", and the arrow the original"
    canvas.prose(0, y + 26, caption + ".")
