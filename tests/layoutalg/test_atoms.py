"""The atoms against the lane formulas of the PTX ISA."""

import numpy as np
import pytest

import layoutalg as la
from layoutalg import atoms


def assert_holds(atom, columns, place):
    """`place(g, t, v)` is the (row, column) of value v of thread 4g + t."""
    thread, v = np.indices(atom.shape)
    row, column = place(thread // 4, thread % 4, v)
    assert np.array_equal(atom.offsets(), row * columns + column)


@pytest.mark.parametrize("k", [8, 16, 32, 64])
def test_mma(k):
    a, b, per = getattr(atoms, f"MMA_M16N8K{k}_A"), getattr(atoms, f"MMA_M16N8K{k}_B"), k // 8
    assert (a.shape, b.shape) == ((32, 4 * per), (32, 2 * per))
    assert_holds(
        a, k, lambda g, t, v: (g + 8 * (v // per % 2), per * t + v % per + k // 2 * (v // per // 2))
    )
    assert_holds(b, 8, lambda g, t, v: (per * t + v % per + k // 2 * (v // per), g))


def test_accumulators_scales_and_ldmatrix():
    assert_holds(atoms.MMA_M16N8_C, 8, lambda g, t, v: (g + 8 * (v // 2), 2 * t + v % 2))
    assert_holds(atoms.MMA_M16N8K64_A_SCALES, 4, lambda g, t, v: (g + 8 * (t % 2), v))
    assert_holds(atoms.MMA_M16N8K64_B_SCALES, 8, lambda g, t, v: (v, g))
    assert_holds(atoms.LDMATRIX_X4, 8, lambda g, t, v: (8 * (v // 2) + g, 2 * t + v % 2))
    assert_holds(atoms.LDMATRIX_X4_TRANS, 8, lambda g, t, v: (8 * (v // 2) + 2 * t + v % 2, g))


@pytest.mark.parametrize("n", range(8, 257, 8))
def test_wgmma(n):
    def place(g, t, v):
        return 16 * (g // 8) + g % 8 + 8 * (v // 2 % 2), 8 * (v // 4) + 2 * t + v % 2

    assert atoms.wgmma_accumulator(n).shape == (128, n // 2)
    assert_holds(atoms.wgmma_accumulator(n), n, place)
    assert_holds(atoms.WGMMA_A, 16, place)


@pytest.mark.parametrize("n", [0, 12, 264])
def test_an_n_that_wgmma_lacks(n):
    with pytest.raises(la.LayoutError, match="multiple of 8 from 8 to 256"):
        atoms.wgmma_accumulator(n)


def test_the_scale_order():
    order, (r, j) = atoms.scales_128x4(300, 10), np.ogrid[:384, :12]
    assert la.is_contiguous(order)
    assert np.array_equal(
        order.offsets(), 512 * (r // 128 * 3 + j // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + j % 4
    )
