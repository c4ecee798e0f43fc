"""A layout as a grid of offsets."""

import re
from collections.abc import Sequence
from math import prod

from layoutalg.display import count_of
from layoutalg.errors import LayoutError
from layoutalg.layout import Layout, extent_of, unravel
from layoutalg.operations.views import merge
from layoutalg.proofs.properties import same_addresses
from layoutalg.swizzle import AnyLayout, Swizzled, change_strided, split_swizzle
from layoutalg.viz.colours import FAINT, INK, ramp
from layoutalg.viz.svg import HEAVY, LINE, Canvas, Pen, Picture, by, width_of
from layoutalg.viz.window import TEXT, Window, find_tile

_CELL_HEIGHT = 21
_ROOM = {1: (740, 108), 2: (350, 52)}
"""The pixels of cells and the columns of text that a grid may take, alone or as one of two."""
_DARKEST = 0.55
"""The share of the colour ramp on which dark text reads well."""

Shades = dict[int, str]


def grid(layout: AnyLayout, axes: Sequence[str] | None = None) -> Picture:
    """Each coordinate's offset, with heavier lines between coarser fragments.

    Of a large layout it shows a corner, with a cell for each run of consecutive offsets. The dims
    before the last go down the side. `axes` names the dims.
    """
    return _draw_layouts(f"A layout of shape {layout.shape}", [layout], [axes])


def side_by_side(
    a: AnyLayout, b: AnyLayout, axes: tuple[Sequence[str], Sequence[str]] | None = None
) -> Picture:
    """Two statements of one memory. An offset has the same colour in both."""
    if axes is not None and len(axes) != 2:
        raise LayoutError("axes is a pair: the names of a's dims, and those of b's")
    is_same = same_addresses(a, b)
    claim = "the same address at every coordinate" if is_same else "one colour for each address"
    return _draw_layouts(f"Two statements, with {claim}", [a, b], axes or [None, None])


def _draw_layouts(
    title: str, layouts: list[AnyLayout], axes: Sequence[Sequence[str] | None]
) -> Picture:
    """Draw each layout's statement over its grid, from left to right."""
    canvas, (width, columns) = Canvas(title), _ROOM[len(layouts)]
    names = list(map(_name_dims, layouts, axes))
    # No space is left inside a pair, so that no line ends there.
    statements = [re.sub(r"(?<=\d), (?=-?\d)", ",", repr(layout)) for layout in layouts]
    first, pitch = canvas.bottom + 6, width_of(" " * columns) + 24
    top = max(
        canvas.prose(i * pitch, first, text, columns, fill=INK, sans=False)
        for i, text in enumerate(statements)
    )
    if not all(layout.size for layout in layouts):
        canvas.caption("There are no elements to draw.")
        return canvas.finish()
    matrices = list(map(_as_matrix, layouts))
    windows = [Window.of(matrix, width, matrices) for matrix in matrices]
    shades = _shade_offsets(windows)
    for i, (layout, window) in enumerate(zip(layouts, windows, strict=True)):
        below = _draw_cells(canvas, i * pitch, top + LINE + 4, layout, window, shades)
        canvas.prose(i * pitch, below + 6, _write_legend(names[i], window), columns + 8)
    return canvas.finish()


def _name_dims(layout: AnyLayout, axes: Sequence[str] | None) -> list[str]:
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


def _shade_offsets(windows: list[Window]) -> Shades:
    """Shade each offset by its rank, so that a far jump does not flatten the rest."""
    shown = sorted({offset for window in windows for row in window.offsets for offset in row})
    return {offset: ramp(_DARKEST * i / max(len(shown) - 1, 1)) for i, offset in enumerate(shown)}


def _write_legend(names: list[str], window: Window) -> str:
    legend = [f"Down: {', '.join(names[:-1])}."] if names[1:] else []
    legend += [f"Across: {name}." for name in names[-1:]]
    if prod(window.runs) > 1:
        legend.append(f"A cell is {prod(window.runs)} consecutive offsets.")
    if window.shape != window.matrix.shape:
        legend.append(f"This is the first {by(window.shape)} of {by(window.matrix.shape)}.")
        tiles, tile = [dim[0][0] for dim in window.dims], find_tile(window.matrix)
        if max(tile) > 1 and len(names) == 2:
            legend.append(f"The whole is {by(tiles)} tiles of {by(tile)}.")
    return " ".join(legend)


def _draw_cells(
    canvas: Canvas, left: float, top: float, layout: AnyLayout, window: Window, shades: Shades
) -> float:
    """Draw the cells with their coordinates, and return the lower edge."""
    (rows, columns), (down, across), cell = window.cells, window.runs, window.cell_width
    labels = [",".join(map(str, unravel(i * down, layout.shape[:-1]))) for i in range(rows)]
    left += max(width_of(label, 10) for label in labels) + 8
    for j in range(
        0, columns if layout.ndim else 0, int(width_of(columns * across, 10) // cell) + 1
    ):
        canvas.label(left + (j + 0.5) * cell, top - 8, j * across)
    for i, row in enumerate(window.offsets):
        y = top + (i + 0.5) * _CELL_HEIGHT
        canvas.label(left - 6, y, labels[i], "end")
        for j, offset in enumerate(row):
            canvas.box(left + j * cell, y - _CELL_HEIGHT / 2, cell, _CELL_HEIGHT, shades[offset])
            canvas.text(left + (j + 0.5) * cell, y, offset, "middle", size=TEXT)
    width, height = columns * cell, rows * _CELL_HEIGHT
    for i in range(rows + 1):
        canvas.line(left, top + i * _CELL_HEIGHT, width, 0, _choose_pen(window, 0, i * down))
    for j in range(columns + 1):
        canvas.line(left + j * cell, top, 0, height, _choose_pen(window, 1, j * across))
    return top + height


def _choose_pen(window: Window, d: int, at: int) -> Pen:
    """The pen for the line before this coordinate."""
    dim = window.dims[d]
    inner = {extent_of(dim[level:]) for level in range(1, len(dim))} - {1, extent_of(dim)}
    tiles = sorted(inner, reverse=True)
    if at % extent_of(dim) == 0 or (tiles and at % tiles[0] == 0):
        return HEAVY
    return (INK, 0.8) if tiles[1:] and at % tiles[1] == 0 else (FAINT, 0.5)
