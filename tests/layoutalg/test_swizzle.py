import pickle
import re

import numpy as np
import pytest

import layoutalg as la
from layoutalg import atoms

TILE = la.Swizzled(la.Layout.row_major((16, 64)), atoms.SWIZZLE_128B, value_bits=16)


def test_the_unit_is_explicit():
    assert (
        la.Swizzled(la.Layout.row_major([64]), atoms.SWIZZLE_128B, value_bits=32).offset(32) == 36
    )
    assert atoms.SWIZZLE_128B.in_units(16) == la.Swizzle(3, 3, 3, unit_bits=16)
    with pytest.raises(TypeError, match="unit_bits"):
        la.Swizzle(3, 4, 3)


def test_the_identity():
    assert (
        la.Swizzle(0, 4, 3, unit_bits=8)(123)
        == la.Swizzle(0, 0, 0, unit_bits=8).in_units(64)(123)
        == 123
    )


@pytest.mark.parametrize(
    ("swizzle", "row", "mask"),
    [(atoms.SWIZZLE_32B, 32, 1), (atoms.SWIZZLE_64B, 64, 3), (atoms.SWIZZLE_128B, 128, 7)],
)
def test_the_hardware_swizzles(swizzle, row, mask):
    x = np.arange(8 * row)
    assert np.array_equal(swizzle(x), x ^ (x >> 7 & mask) << 4)
    assert np.array_equal(swizzle(swizzle(x)), x)
    assert swizzle.period == 8 * row


@pytest.mark.parametrize(
    ("operation", "on_table"),
    [
        (lambda a: a.T, np.transpose),
        (lambda a: a.permute(1, 0), np.transpose),
        (lambda a: a[3:, ::-2], lambda t: t[3:, ::-2]),
        (la.coalesce, lambda t: t),
        (la.merge, np.ravel),
        (lambda a: la.reshape(a, (4, -1)), lambda t: t.reshape(4, -1)),
        (lambda a: la.split(a, 0, (2, 8)), lambda t: t.reshape(2, 8, 64)),
        (lambda a: la.broadcast(a, (2, 16, 64)), lambda t: np.stack([t, t])),
        (lambda a: la.tile_by(a, (8, 8)), lambda t: t.reshape(2, 8, 8, 8).swapaxes(1, 2)),
        (lambda a: la.divide(a, la.Layout.row_major([32])), lambda t: t.reshape(-1, 32)),
        (lambda a: la.compose(a, atoms.WGMMA_A), lambda t: t.ravel()[atoms.WGMMA_A.offsets()]),
        (lambda a: la.recast(a, 16, 128), lambda t: t[:, ::8] // 8),
    ],
)
def test_operations_keep_the_swizzle(operation, on_table):
    assert np.array_equal(operation(TILE).offsets(), on_table(TILE.offsets()))


def test_it_is_a_value():
    assert {TILE: 1}[pickle.loads(pickle.dumps(TILE))] == 1
    assert eval(repr(TILE), vars(la)) == TILE


def test_proofs_at_real_sizes():
    rows = la.Layout.row_major((2**40, 64))
    big = la.Swizzled(rows, atoms.SWIZZLE_128B, value_bits=16)
    assert (la.is_contiguous(big), la.is_injective(big), la.widest_vector(big)) == (True, True, 8)
    assert la.witness.difference(big, rows) == (1, 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: la.fragments(TILE), "not a Swizzled"),
        (lambda: la.Swizzled(TILE, TILE.swizzle, value_bits=8), "have 16 bits, not 8"),
        (lambda: la.Swizzled(TILE, [TILE.layout[1:]], value_bits=16), "index 967.*has 960"),
        (lambda: la.Swizzled(TILE, "128B", value_bits=16), "expected a Swizzle"),
        (lambda: la.recast(TILE, 16, 256), "not a power of two of 256-bit units"),
        (lambda: la.recast(TILE, 8, 32), "have 16 bits, not 8"),
        (lambda: la.Swizzle(3, 4, 2, unit_bits=8), "overlap"),
        (lambda: la.Swizzle(3, 10**9, 3, unit_bits=8), "lowest 62 bits"),
        (lambda: la.Swizzled(la.assemble([[(2, -1)]]), TILE.swizzle, value_bits=16), "negative"),
        (lambda: TILE[0, [1, 3, 4]], "underneath the swizzle, no layout exists"),
        (lambda: TILE.swizzle(-1), "negative"),
    ],
)
def test_refusals_say_why(call, message):
    with pytest.raises(la.LayoutError, match=message):
        call()


def test_a_pickle_names_only_the_paths_that_stay():
    swizzles = [la.atoms.SWIZZLE_32B, la.atoms.SWIZZLE_128B]
    layout = la.Swizzled(la.Layout.row_major((8, 64)), swizzles, value_bits=16)
    stored = pickle.dumps(layout, protocol=0)
    assert set(re.findall(rb"layoutalg\S*", stored)) == {b"layoutalg.layout", b"layoutalg.swizzle"}
    assert pickle.loads(stored) == layout
