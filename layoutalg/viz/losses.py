"""Pictures of a quantizer's errors and codes. They read only some lines of a large tensor."""

from collections.abc import Sequence
from math import gcd, prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutalg.errors import QuantizationError
from layoutalg.quant.codecs import VALUES
from layoutalg.quant.report import ErrorReport
from layoutalg.quant.tensor import QuantizedTensor, permute_dims
from layoutalg.viz.colours import BLUE, FAINT, MUTED, ORANGE, ramp
from layoutalg.viz.packing import check_original, check_tensor
from layoutalg.viz.svg import Canvas, Picture, by

_SAMPLED_VALUES = 2**20
_MAP, _CELL = (32, 36), 11
_BARS_HEIGHT = 110
_BINS = 25


def _sample_lines(q: QuantizedTensor) -> tuple[tuple[slice, ...], str]:
    """Evenly spaced lines of a tensor whose blocks are last, and a sentence that says so."""
    key, room = [], max(_SAMPLED_VALUES // q.shape[-1], 1)
    for extent in q.shape[:-1]:
        step = -(-extent // room)
        while gcd(step, 30) > 1:  # or it would keep to some of the lines of interleaved matrices
            step += 1
        key.append(slice(0, extent, step))
        room = max(room // -(-extent // step), 1)
    key.append(slice(0, _SAMPLED_VALUES))
    taken = prod(len(range(extent)[part]) for extent, part in zip(q.shape, key, strict=True))
    note = f" The counts are from a sample of lines, {taken / prod(q.shape):.1%} of the values."
    return tuple(key), note if taken < prod(q.shape) else ""


def _sum_squares(w: NDArray[Any], q: QuantizedTensor) -> tuple[NDArray[np.float64], ...]:
    """Each block's squared error and squared norm."""
    exact, starts = w.astype(np.float64), np.arange(0, q.shape[-1], q.scheme.block_size)
    if not np.isfinite(exact).all():
        raise QuantizationError("w holds NaN or infinity, so q was not made from it")
    return tuple(np.add.reduceat(x * x, starts, axis=-1) for x in (q.dequantize() - exact, exact))


def relative_error(error: Any, norm: Any) -> Any:
    return np.sqrt(error / np.where(norm == 0, 1, norm))


def error_map(w: Any, q: QuantizedTensor) -> Picture:
    """The relative error of each block in the first corner, and its spread over the tensor."""
    w = np.moveaxis(check_original(w, check_tensor(q)), q.axis, -1)
    lines, block = permute_dims(q, q._axis_last), q.scheme.block_size
    corner = (*(0,) * (q.ndim - 2), slice(_MAP[0]), slice(_MAP[1] * block))[-q.ndim :]
    shown = np.atleast_2d(relative_error(*_sum_squares(w[corner], lines[corner])))
    key, sampled = _sample_lines(lines)
    error, norm = _sum_squares(w[key], lines[key])
    spread = relative_error(error, norm).reshape(-1)
    most = next((top for top in (0.01, 0.05, 0.25, 0.5) if np.quantile(spread, 0.99) <= top), 1)

    canvas = Canvas(
        f"{q.scheme} {by(q.shape)}: relative error {relative_error(error.sum(), norm.sum()):.4f}"
    )
    caption = f"Left, the error of each of the first {by(shown.shape)} blocks. "
    caption += "Right, how many blocks have each error, and its colour."
    top = canvas.caption(caption + sampled) + 26
    canvas.label(0, top - 10, "Down: lines. Across: blocks.", "start")
    for (i, j), share in np.ndenumerate(shown / most):
        canvas.box(j * _CELL, top + i * _CELL, _CELL - 1, _CELL - 1, ramp(share))
    left, width = max(shown.shape[1] * _CELL, 180) + 40, 11
    counts = np.histogram(spread.clip(max=most), _BINS, (0, most))[0]
    base = top + _BARS_HEIGHT
    for i, count in enumerate(counts):
        height, fill = _BARS_HEIGHT * count / counts.max(), ramp((i + 0.5) / _BINS)
        canvas.box(left + i * width, base - height, width - 1, height, MUTED)
        canvas.box(left + i * width, base + 3, width, 10, fill)
    canvas.box(left, base + 3, _BINS * width, 10, "none", (FAINT, 1))
    peak = left + (int(counts.argmax()) + 0.5) * width
    canvas.label(peak, top - 10, f"{counts.max() / counts.sum():.0%}")
    for i in range(0, _BINS + 1, 5):
        tick = f"{most:g}+" if i == _BINS else f"{most * i / _BINS:g}"
        canvas.label(left + i * width, base + 24, tick)
    return canvas.finish()


def code_use(q: QuantizedTensor) -> Picture:
    """The share of values that have each code."""
    lines = permute_dims(check_tensor(q), q._axis_last)
    key, sampled = _sample_lines(lines)
    counts = np.bincount(lines[key].codes().reshape(-1), minlength=2**q.scheme.bits)
    title = f"{q.scheme} {by(q.shape)}"
    return _draw_bars(title, sampled, counts.tolist(), VALUES[q.scheme.value].tolist())


def report(found: ErrorReport) -> Picture:
    return _draw_bars(repr(found).capitalize(), "", found.code_counts, found.code_values)


def _draw_bars(title: str, note: str, counts: Sequence[int], values: Sequence[float]) -> Picture:
    canvas = Canvas(title)
    top = canvas.caption("The share of values that have each code." + note, 100) + 22
    few, base, total = len(counts) <= 16, top + _BARS_HEIGHT, max(sum(counts), 1)
    width, gap = 640 / len(counts), 3 if few else 0
    in_order = sorted(
        zip(values, counts, strict=True), key=lambda bar: (bar[0], not np.signbit(bar[0]))
    )
    for i, (number, count) in enumerate(in_order):
        height, middle = _BARS_HEIGHT * count / max(*counts, 1), (i + 0.5) * width
        fill = ORANGE if np.signbit(number) else BLUE
        canvas.box(i * width + gap, base - height, width - 2 * gap, height, fill)
        if few or (count == max(counts) and counts.index(count) == values.index(number)):
            canvas.label(middle, base - height - 8, f"{count / total:.1%}")
        if few or (number % 32 == 0 and i):
            canvas.text(middle, base + 12, f"{number:g}", "middle", size=11)
    canvas.line(0, base, 640, 0, (MUTED, 1))
    return canvas.finish()
