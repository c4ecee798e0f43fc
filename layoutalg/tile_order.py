"""NVFP4 tile order: one buffer, and the layouts of it that writers and readers use.

A matrix has `k` values along the contraction on each of its `lines`. Tiles of `(tk, tl)` lie one
after another along k, and inside a tile each line's `tk` values lie together.
"""

from collections.abc import Sequence

from layoutalg.errors import LayoutError, integer
from layoutalg.layout import Layout, extent_of, fragments
from layoutalg.proofs.properties import same_addresses
from layoutalg.scheme import BLOCK, NVFP4, WORD, Scheme, along
from layoutalg.storage import Storage, check_whole_tiles

__all__ = [
    "kernel_values",
    "kernel_values_read",
    "matrix_values",
    "rows_read",
    "scheme",
    "stored_tile",
    "values_axes",
    "values_in_rows",
    "values_storage",
    "words_in_tiles",
]


def scheme() -> Scheme:
    """The scheme of the matrix layout `[k, lines]`: NVFP4 with blocks along k."""
    return along(NVFP4, packed_dim=1)


def values_axes(across: str) -> tuple[str, str, str]:
    """The kernel's axes: the line, the block along k, and the position in that block."""
    if across not in ("M", "N"):
        raise LayoutError(f"across is 'M' (a left operand) or 'N' (a right one), not {across!r}")
    return f"{across}I", "KB", "KI"


def values_storage(across: str, tile: Sequence[int], words_per_load: int) -> Storage:
    """Tile order as a storage, with at most one piece split so that a load ends where it ends.

    >>> values_storage("N", (128, 8), 4).pieces
    (('KI', 8), ('KI', 2), ('KB', 2), ('KB', 4), ('NI', 8))
    """
    line, block, position = values_axes(across)
    tk, tl = check_tile(tile)
    words = integer(words_per_load, "words_per_load", least=1)
    pieces = [(position, WORD), (position, BLOCK // WORD), (block, tk // BLOCK), (line, tl)]
    for i, (axis, count) in enumerate(pieces[1:], start=1):
        part = min(words, count)
        if part <= 1 or count % part:
            break
        if part < count:
            pieces[i : i + 1] = [(axis, part), (axis, count // part)]
            break
        words //= count
    return Storage(pieces, [position, block, line])


def kernel_values_read(
    k: int, lines: int, tile: Sequence[int], words_per_load: int, across: str = "N"
) -> Layout:
    """The kernel layout, of shape `[lines, k / 16, 16]`.

    >>> kernel_values_read(256, 16, (128, 8), 4).shape
    (16, 16, 16)
    """
    storage = values_storage(across, tile, words_per_load)
    k, lines = _check_size(k, lines, tile)
    return storage.physical(zip(values_axes(across), (lines, k // BLOCK, BLOCK), strict=True))


def matrix_values(kernel: Layout) -> Layout:
    """The matrix layout `[k, lines]` of a kernel layout."""
    lines, blocks, positions = fragments(kernel, rank=3)
    return Layout([blocks + positions, lines], base=kernel.base)


def values_in_rows(matrix: Layout) -> Layout:
    """The rows layout `[lines, k]` of a matrix layout, with no idle fragment in a tile."""
    dims = reversed(fragments(matrix, rank=2))
    return Layout(
        [[grid, *(f for f in tile if f[0] != 1)] for grid, *tile in dims], base=matrix.base
    )


def rows_read(
    k: int, lines: int, tile: Sequence[int], words_per_load: int, across: str = "N"
) -> Layout:
    """The rows layout `[lines, k]`.

    >>> rows_read(256, 16, (128, 8), 4)
    Layout([[(2, 2048), (8, 128)], [(2, 1024), (4, 32), (2, 16), (2, 8), (8, 1)]])
    """
    return values_in_rows(matrix_values(kernel_values_read(k, lines, tile, words_per_load, across)))


def kernel_values(matrix: Layout) -> Layout | None:
    """The inverse of `matrix_values`, or None unless k's finest fragments close a block."""
    split = _find_block_split(matrix)
    if split is None:
        return None
    k, lines = matrix.dims
    if split == 0:
        raise LayoutError(
            f"k's fragments {list(k)} are one block, which leaves none to count blocks"
        )
    if split > 1 and k[split - 1][0] == 1:  # the grid fragment of the position axis
        split -= 1
    return Layout([lines, k[:split], k[split:]], base=matrix.base)


def stored_tile(matrix: Layout) -> tuple[int, int] | None:
    """The `(tk, tl)` of a matrix layout, or None unless its addresses are tile order's."""
    if _find_block_split(matrix) is None or matrix.size == 0 or matrix.tile[0] % BLOCK:
        return None
    k, lines = matrix.shape
    expected = matrix_values(kernel_values_read(k, lines, matrix.tile, 1))
    return matrix.tile if same_addresses(Layout(matrix.dims), expected) else None


def words_in_tiles(k: int, lines: int, tile: Sequence[int]) -> Layout:
    """The buffer in 32-bit words: `[tile of lines, tile along k, line, word]`.

    >>> words_in_tiles(256, 16, (128, 8))
    Layout([[(2, 256)], [(2, 128)], [(8, 16)], [(16, 1)]])
    """
    tk, tl = check_tile(tile)
    k, lines = _check_size(k, lines, tile)
    return Layout.row_major((lines // tl, k // tk, tl, tk // WORD))


def check_tile(tile: Sequence[int]) -> tuple[int, int]:
    """A tile as two integers, the first a whole number of blocks."""
    try:
        depth, lines = tile
    except (TypeError, ValueError):
        raise LayoutError(f"a tile is a pair (values along k, lines), not {tile!r}") from None
    tk, tl = integer(depth, "a tile's k", least=BLOCK), integer(lines, "a tile's lines", least=1)
    if tk % BLOCK:
        raise LayoutError(f"tile ({tk}, {tl}): its k is not a multiple of the {BLOCK}-value block")
    return tk, tl


def _check_size(k: int, lines: int, tile: Sequence[int]) -> tuple[int, int]:
    k, lines = integer(k, "k", least=1), integer(lines, "lines", least=1)
    tk, tl = check_tile(tile)
    check_whole_tiles("k", k, tk)
    check_whole_tiles("lines", lines, tl)
    return k, lines


def _find_block_split(matrix: Layout) -> int | None:
    """The index at which the shortest tail of k's fragments that makes one block starts."""
    if matrix.ndim != 2 or not matrix.is_tiled:
        return None
    k = matrix.dims[0]
    return next((i for i in reversed(range(len(k))) if extent_of(k[i:]) == BLOCK), None)
