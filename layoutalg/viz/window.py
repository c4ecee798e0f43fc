"""Chooses the corner of a layout that a picture has room for."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

from layoutalg.caching import cached_property
from layoutalg.layout import Dim, extent_of
from layoutalg.proofs.properties import widest_vector
from layoutalg.swizzle import AnyLayout, split_swizzle
from layoutalg.viz.svg import width_of

TEXT = 11
_ALL_ROWS, _SOME_ROWS = 32, 16
_LONGEST_RUN = 256
_RUN_TO_SHOW_ALL = 32


@dataclass(frozen=True)
class Window:
    """The first cells of a matrix. Each is one offset, or a run of them along one dim."""

    matrix: AnyLayout
    runs: tuple[int, int]
    cells: tuple[int, int]
    cell_width: float

    @classmethod
    def of(cls, matrix: AnyLayout, width: float, beside: Sequence[AnyLayout]) -> "Window":
        """The widest window that fits, if possible with whole tiles of the matrices `beside` it."""
        down, across = map(max, zip(*map(find_tile, [matrix, *beside]), strict=True))
        rows = _fit(matrix, 0, down, _ALL_ROWS if matrix.shape[0] <= _ALL_ROWS else _SOME_ROWS)
        for digits in count(2):  # longer numbers leave room for fewer
            cell = width_of("0" * digits, TEXT) + 9
            run, cells = _fit(matrix, 1, across, max(int(width // cell), 1))
            window = cls(matrix, (rows[0], run), (rows[1], cells), cell)
            if all(len(str(offset)) <= digits for row in window.offsets for offset in row):
                break
        return window

    @property
    def dims(self) -> tuple[Dim, ...]:
        return split_swizzle(self.matrix)[0].dims

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(run * cells for run, cells in zip(self.runs, self.cells, strict=True))

    @cached_property
    def offsets(self) -> list[list[int]]:
        rows, columns = (range(0, n, run) for n, run in zip(self.shape, self.runs, strict=True))
        return [[self.matrix.offset(i, j) for j in columns] for i in rows]


def find_tile(matrix: AnyLayout) -> list[int]:
    return [extent_of(dim[1:]) for dim in split_swizzle(matrix)[0].dims]


def _fit(matrix: AnyLayout, d: int, tile: int, most: int) -> tuple[int, int]:
    """A cell's run along a dim, and the cells: for all of it, or else two tiles, or else one."""
    extent, widest = matrix.shape[d], widest_vector(matrix, dim=d)
    runs = [run for run in range(1, min(widest, _LONGEST_RUN) + 1) if widest % run == 0]
    options = [run for run in runs if extent <= most * run and run <= _RUN_TO_SHOW_ALL]
    for wanted in (min(2 * tile, extent), tile):
        options += [run for run in runs if wanted <= most * run]
    run = options[0] if options else runs[-1]
    cells = min(extent // run, most)
    whole_tiles = cells * run // tile
    return run, whole_tiles * tile // run if whole_tiles > 1 and cells * run < extent else cells
