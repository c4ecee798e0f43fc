"""A layout as a grid of offsets."""

import re
from collections.abc import Sequence

from layoutalg.errors import LayoutError
from layoutalg.layout import Layout, extent_of, unravel
from layoutalg.operations.views import merge
from layoutalg.proofs.properties import same_addresses
from layoutalg.swizzle import AnyLayout, Swizzled, change_strided, split_swizzle
from layoutalg.viz.colours import FAINT, INK, ramp
from layoutalg.viz.svg import LINE, Canvas, Picture, count_of, width_of
from layoutalg.viz.window import TEXT, Window

_CELL_HEIGHT = 21
_WIDTH = 740
_DARKEST = 0.55
"""The share of the colour ramp on which dark text reads well."""


def grid(layout: AnyLayout, axes: Sequence[str] | None = None) -> Picture:
    """Each coordinate's offset, with heavier lines between coarser fragments.

    Of a large layout it shows a corner, with a cell for each run of consecutive offsets. The dims
    before the last go down the side. `axes` names the dims.
    """
    names = _names(layout, axes)
    canvas = Canvas(f"A layout of shape {layout.shape}")
    top = _draw_statement(canvas, 0, canvas.bottom + 6, layout, 108)
    if not layout.size:
        canvas.caption("It has no elements.")
        return canvas.finish()
    window = Window.of(_as_matrix(layout), _WIDTH)
    _draw_grid(canvas, 0, top, layout, names, window, _shades(window), 108)
    if window.shape != window.matrix.shape:
        summary = window.summary(with_tiles=layout.ndim == 2)
        canvas.minimap(window.matrix.shape, (0, 0), window.shape, summary)
    return canvas.finish()


def side_by_side(
    a: AnyLayout, b: AnyLayout, axes: tuple[Sequence[str], Sequence[str]] | None = None
) -> Picture:
    """Two statements of one memory. An offset has the same colour in both."""
    if axes is not None and len(axes) != 2:
        raise LayoutError("axes is a pair: the names of a's dims, and those of b's")
    names = [_names(each, given) for each, given in zip((a, b), axes or (None, None), strict=True)]
    if not (a.size and b.size):
        raise LayoutError(f"one of the shapes {a.shape} and {b.shape} has nothing to draw")
    same = same_addresses(a, b)
    canvas = Canvas(
        "Two statements, with "
        + ("the same address at every coordinate" if same else "one colour for each address")
    )
    windows = [Window.of(_as_matrix(each), _WIDTH / 2 - 20) for each in (a, b)]
    shades, columns, top = _shades(*windows), 52, canvas.bottom + 6
    lefts = 0, max(windows[0].cells[1] * windows[0].cell_width + 50, width_of(" " * columns) + 24)
    top = max(
        _draw_statement(canvas, x, top, each, columns)
        for x, each in zip(lefts, (a, b), strict=True)
    )
    for left, each, named, window in zip(lefts, (a, b), names, windows, strict=True):
        bottom = _draw_grid(canvas, left, top, each, named, window, shades, columns + 8)
        if window.shape != window.matrix.shape:
            canvas.prose(left, bottom + 6, window.summary(with_tiles=each.ndim == 2), columns + 8)
    return canvas.finish()


def _names(layout: AnyLayout, axes: Sequence[str] | None) -> list[str]:
    ndim = split_swizzle(layout)[0].ndim
    names = [f"dim {d}" for d in range(ndim)] if axes is None else list(map(str, axes))
    if len(names) != ndim:
        raise LayoutError(
            f"shape {layout.shape} takes {count_of(ndim, 'axis name')}, not {len(names)}"
        )
    return names


def _as_matrix(layout: AnyLayout) -> AnyLayout:
    def change(inner: Layout) -> Layout:
        return merge(inner[None, None], 0, -2) if inner.ndim < 2 else merge(inner, 0, -2)

    return change_strided(layout, change) if isinstance(layout, Swizzled) else change(layout)


def _shades(*windows: Window) -> dict[int, str]:
    """Shade each offset by its rank, so that a far jump does not flatten the rest."""
    shown = sorted({offset for window in windows for row in window.offsets for offset in row})
    return {offset: ramp(_DARKEST * i / max(len(shown) - 1, 1)) for i, offset in enumerate(shown)}


def _draw_statement(canvas: Canvas, x: float, top: float, layout: AnyLayout, columns: int) -> float:
    unbroken = re.sub(r"(?<=\d), (?=-?\d)", ",", repr(layout))  # a line never ends inside a pair
    return canvas.prose(x, top, unbroken, columns, fill=INK, sans=False)


def _draw_grid(
    canvas: Canvas,
    left: float,
    top: float,
    layout: AnyLayout,
    names: list[str],
    window: Window,
    shades: dict[int, str],
    text_columns: int,
) -> float:
    """Draw the cells under their legend, and return the lower edge."""
    (rows, columns), (down, across), cell = window.cells, window.runs, window.cell_width
    legend = [f"Down: {', '.join(names[:-1])}."] if names[1:] else []
    legend += [f"Across: {name}." for name in names[-1:]]
    if down * across > 1:
        legend.append(f"A cell is {down * across} consecutive offsets.")
    top = canvas.prose(left, top + 2, " ".join(legend), text_columns) + LINE
    labels = [",".join(map(str, unravel(i * down, layout.shape[:-1]))) for i in range(rows)]
    left += max(width_of(label, 10) for label in labels) + 8
    for j in range(0, columns if names else 0, int(width_of(columns * across, 10) // cell) + 1):
        canvas.label(left + (j + 0.5) * cell, top - 8, j * across)
    for i, row in enumerate(window.offsets):
        y = top + (i + 0.5) * _CELL_HEIGHT
        canvas.label(left - 6, y, labels[i], "end")
        for j, offset in enumerate(row):
            canvas.box(left + j * cell, y - _CELL_HEIGHT / 2, cell, _CELL_HEIGHT, shades[offset])
            canvas.text(left + (j + 0.5) * cell, y, offset, "middle", size=TEXT)
    width, height = columns * cell, rows * _CELL_HEIGHT
    for i in range(rows + 1):
        canvas.line(left, top + i * _CELL_HEIGHT, width, 0, *_boundary(window, 0, i * down))
    for j in range(columns + 1):
        canvas.line(left + j * cell, top, 0, height, *_boundary(window, 1, j * across))
    return top + height


def _boundary(window: Window, d: int, at: int) -> tuple[str, float]:
    """The colour and the weight of the line before this coordinate."""
    dim = window.dims[d]
    inner = {extent_of(dim[level:]) for level in range(1, len(dim))} - {1, extent_of(dim)}
    tiles = sorted(inner, reverse=True)
    if at % extent_of(dim) == 0 or (tiles and at % tiles[0] == 0):
        return INK, 2.2
    return (INK, 0.8) if tiles[1:] and at % tiles[1] == 0 else (FAINT, 0.5)
