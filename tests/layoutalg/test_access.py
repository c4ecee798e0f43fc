import pytest

import layoutalg as la
from layoutalg import atoms
from layoutalg.access import bank_conflicts, find_swizzle, sectors

TILE = la.Layout.row_major((32, 64))
BY_ROW = TILE[:, :8]
ALONG_ROWS = la.Layout.row_major((32, 8))


@pytest.mark.parametrize(
    ("access_bytes", "conflicts"), [(None, 0), (16, 0), (8, 4), (4, 12), (2, 24)]
)
def test_conflicts_depend_on_the_width(access_bytes, conflicts):
    assert bank_conflicts(TILE, ALONG_ROWS, value_bits=16, access_bytes=access_bytes) == conflicts


def test_lanes_share_a_word_and_warps_are_apart():
    assert bank_conflicts(la.assemble([[(32, 0)], [(1, 0)]]), value_bits=32) == 0
    assert bank_conflicts(la.assemble([[(72, 32)], [(1, 0)]]), value_bits=32) == 31 + 31 + 7


def test_sectors():
    assert sectors(TILE, ALONG_ROWS, value_bits=16) == 16
    assert sectors(TILE, BY_ROW, value_bits=16) == 32
    assert sectors(TILE, BY_ROW, value_bits=16, access_bytes=4) == 4 * 32
    tile = la.tile_order.rows_read(128, 8, (128, 8), 4)
    assert sectors(tile, la.Layout.row_major((32, 32)), value_bits=4) == 16


@pytest.mark.parametrize(
    ("row", "expected"),
    [(16, atoms.SWIZZLE_32B), (32, atoms.SWIZZLE_64B), (64, atoms.SWIZZLE_128B)],
)
def test_the_search_finds_the_hardwares_swizzles(row, expected):
    stored = la.Layout.row_major((32, row))
    reads = stored[:, :8]
    assert bank_conflicts(stored, reads, value_bits=16) > 0
    assert find_swizzle(stored, [reads, ALONG_ROWS], value_bits=16) == expected
    assert bank_conflicts(la.Swizzled(stored, expected, value_bits=16), reads, value_bits=16) == 0


def test_the_search_for_a_transpose_for_nothing_and_in_vain():
    square = la.Layout.row_major((32, 32))
    assert find_swizzle(square, [square, square.T], value_bits=32, access_bytes=4) == la.Swizzle(
        5, 2, 5, unit_bits=8
    )
    assert find_swizzle(TILE, ALONG_ROWS, value_bits=16).bits == 0
    scattered = la.assemble([[(2, 2**20), (2, 2**13), (8, 2**5)], [(1, 0)]])
    assert find_swizzle(la.Layout.row_major([2**21]), scattered, value_bits=32) is None


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: sectors(TILE.T, ALONG_ROWS, value_bits=16, access_bytes=4),
            "not aligned runs of 4 bytes",
        ),
        (lambda: sectors(TILE.T, ALONG_ROWS, value_bits=4), "not aligned runs of whole bytes"),
        (lambda: sectors(TILE, value_bits=32, access_bytes=2), "not aligned runs of 2 bytes"),
        (lambda: sectors(TILE, value_bits=16, access_bytes=12), "1, 2, 4, 8 or 16 bytes"),
        (lambda: sectors(TILE, TILE[0], value_bits=16), "two dims"),
        (lambda: sectors(TILE[:1], BY_ROW, value_bits=16), "outside"),
        (
            lambda: sectors(la.Layout.row_major((2**11, 2**11)), value_bits=16),
            "1 to 1048576 elements",
        ),
    ],
)
def test_refusals_say_why(call, message):
    with pytest.raises(la.LayoutError, match=message):
        call()


def test_the_threads_may_be_swizzled_in_place_of_the_tile():
    tile = la.Layout.row_major((32, 64))
    threads = la.Swizzled(tile, la.atoms.SWIZZLE_128B, value_bits=16)[:, :8]
    assert la.access.bank_conflicts(tile, threads, value_bits=16) == 0
