"""The orders in which tools store codes and scales. A weight is `[..., n, k]`."""

from math import prod

from layoutalg.atoms import scales_128x4
from layoutalg.checkpoints.files.stored import Shape
from layoutalg.checkpoints.forms import Arrangement, Codes, Order, in_rows, two_to_a_byte
from layoutalg.layout import Layout

MATRICES, STACKS = range(2, 3), range(3, 4)

HIGH_NIBBLE_FIRST = Codes(
    two_to_a_byte,
    lambda s: Arrangement(
        (s[0], s[1] // 2), Layout([[(s[0], s[1])], [(s[1] // 2, 2), (2, -1)]], base=1)
    ),
    MATRICES,
)
EIGHT_TO_A_WORD = Codes(
    lambda stored: (*stored[:-1], 8 * stored[-1]),
    lambda shape: Arrangement((*shape[:-1], shape[-1] // 8), Layout.row_major(shape)),
)
A_DIM_FOR_BLOCKS = Codes(
    lambda stored: (*stored[:-2], 32 * stored[-2]),
    lambda shape: Arrangement((*shape[:-1], shape[-1] // 32, 16), Layout.row_major(shape)),
    range(2, 9),
)
PAIRS_ALONG_N = Codes(
    lambda stored: (2 * stored[1], stored[0]),
    lambda shape: Arrangement((shape[1], shape[0] // 2), Layout.row_major(shape[::-1]).T),
    MATRICES,
)


def _pair_down_columns(shape: Shape) -> Arrangement:
    experts, n, k = shape
    layout = Layout([[(experts, n * k)], [(n, 2)], [(k // 2, 2 * n), (2, 1)]])
    return Arrangement((experts, k // 2, n), layout)


PAIRS_DOWN_COLUMNS = Codes(lambda s: (s[0], s[2], 2 * s[1]), _pair_down_columns, STACKS)


def in_columns(grid: Shape) -> Arrangement:
    stored = Layout.row_major(grid).T.shape
    return Arrangement(stored, Layout.row_major(stored).T)


def swizzled_by_torchao(grid: Shape) -> Arrangement:
    """Experts are swizzled as one tall matrix, and a tile's 512 bytes are shaped 32 x 16."""
    layout = scales_128x4(prod(grid[:-1]) or 1, grid[-1] or 1)
    rows, blocks = layout.shape
    return Arrangement((*grid[:-2], rows // 4 // (prod(grid[:-2]) or 1), 4 * blocks), layout)


def allow_padding(order: Order = in_rows) -> tuple[Order, Order]:
    """ModelOpt's exporter may pad a line to a multiple of 16 scales."""
    return order, lambda grid: order((*grid[:-1], grid[-1] + -grid[-1] % 16))


def interleave(block_size: int, blocks: int) -> tuple[Codes, tuple[Order]]:
    """Make GGUF's orders. A group holds the scale bytes of its `blocks`, and then their codes.

    Byte j of a block has value j in its low nibble, and value j of the second half in its high one.
    """
    half = block_size // 2
    group_values, group_bytes = blocks * block_size, blocks * (1 + half)

    def codes(shape: Shape) -> Arrangement:
        groups = shape[-1] // group_values
        *lines, _ = Layout.row_major((*shape[:-1], 2 * groups * group_bytes)).dims
        k = [(groups, 2 * group_bytes), (blocks, 2 * half), (2, 1), (half, 2)]
        layout = Layout([*lines, k], base=2 * blocks)
        return Arrangement((*shape[:-1], groups * group_bytes), layout)

    def scales(grid: Shape) -> Arrangement:
        groups = grid[-1] // blocks
        stored = (*grid[:-1], groups * group_bytes)
        *lines, _ = Layout.row_major(stored).dims
        return Arrangement(stored, Layout([*lines, [(groups, group_bytes), (blocks, 1)]]))

    return Codes(lambda s: (*s[:-1], s[-1] // group_bytes * group_values), codes), (scales,)
