"""Live comparison with tensor-layouts, where it is reliable: powers of two, and its atoms."""

import random

import numpy as np
import pytest

import layoutalg as la
from layoutalg import atoms
from refkernels.bench.algebra import as_peer, random_pair

peer = pytest.importorskip("tensor_layouts")
nvidia = pytest.importorskip("tensor_layouts.atoms_nv")


def listed(layout):
    return [layout(i) for i in range(peer.size(layout))]


def ours(theirs, **options):
    return la.from_cute(str(theirs), **options)


@pytest.mark.parametrize("seed", range(30))
def test_operations(seed):
    a, b = random_pair(random.Random(seed))
    small = la.merge(b)[:16]
    their_a, their_b, their_small = (as_peer(peer, layout) for layout in (a, b, small))
    for mine, theirs in [
        (la.coalesce(la.merge(a)), peer.coalesce(their_a)),
        (la.compose(a, b), peer.compose(their_a, their_b)),
        (la.complement(a, 2**16), peer.complement(their_a, 2**16)),
        (la.right_inverse(a), peer.right_inverse(their_a)),
        (la.divide(a, b), peer.logical_divide(their_a, their_b)),
        (la.product(b, small), peer.logical_product(their_b, their_small)),
        (la.compose(la.left_inverse(b), b), peer.compose(peer.left_inverse(their_b), their_b)),
    ]:
        assert la.same_addresses(la.merge(mine), la.merge(ours(theirs, reverse=True)))
    assert b.offsets().ravel().tolist() == listed(their_b)


@pytest.mark.parametrize("name", ["blocked_product", "raked_product"])
def test_two_dimensional_products(name):
    a, b = peer.Layout((2, 4), (4, 1)), peer.Layout((4, 2), (1, 4))
    assert la.same_addresses(getattr(la, name)(ours(a), ours(b)), ours(getattr(peer, name)(a, b)))


@pytest.mark.parametrize(
    ("name", "a", "b", "c"),
    [
        (
            "SM80_16x8x8_F32TF32TF32F32_TN",
            atoms.MMA_M16N8K8_A,
            atoms.MMA_M16N8K8_B,
            atoms.MMA_M16N8_C,
        ),
        (
            "SM80_16x8x16_F32F16F16F32_TN",
            atoms.MMA_M16N8K16_A,
            atoms.MMA_M16N8K16_B,
            atoms.MMA_M16N8_C,
        ),
        (
            "SM80_16x8x32_S32S8S8S32_TN",
            atoms.MMA_M16N8K32_A,
            atoms.MMA_M16N8K32_B,
            atoms.MMA_M16N8_C,
        ),
        (
            "SM80_16x8x64_S32S4S4S32_TN",
            atoms.MMA_M16N8K64_A,
            atoms.MMA_M16N8K64_B,
            atoms.MMA_M16N8_C,
        ),
        *(
            (f"SM90_64x{n}x16_F16F16F16_SS", None, None, atoms.wgmma_accumulator(n))
            for n in (8, 16, 64, 256)
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mma_atoms(name, a, b, c):
    theirs = getattr(nvidia, name)
    m, n, k = theirs.shape_mnk
    # They index A and C by column, and B as [n, k] by column, which is our [k, n] by row.
    assert la.same_addresses(la.compose(la.Layout.row_major((n, m)).T, c), ours(theirs.c_layout))
    if a is not None:
        assert la.same_addresses(
            la.compose(la.Layout.row_major((k, m)).T, a), ours(theirs.a_layout)
        )
        assert la.same_addresses(b, ours(theirs.b_layout))


@pytest.mark.parametrize(
    ("name", "atom"),
    [("SM75_U32x4_LDSM_N", atoms.LDMATRIX_X4), ("SM75_U16x8_LDSM_T", atoms.LDMATRIX_X4_TRANS)],
)
def test_ldmatrix_atoms(name, atom):
    assert la.same_addresses(la.recast(ours(getattr(nvidia, name).dst_layout_bits), 1, 16), atom)


@pytest.mark.parametrize("numbers", [(1, 4, 3), (3, 4, 3), (2, 0, 5), (2, 1, -3)])
def test_swizzles(numbers):
    theirs = peer.Swizzle(*numbers)
    assert la.Swizzle(*numbers, unit_bits=8)(np.arange(2048)).tolist() == list(
        map(theirs, range(2048))
    )
