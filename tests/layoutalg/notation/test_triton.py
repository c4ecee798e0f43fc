"""Our layouts, built with the algebra, against Triton's own `to_linear_layout`."""

import numpy as np
import pytest

import layoutalg as la
from layoutalg import Layout, atoms

gluon = pytest.importorskip("triton.experimental.gluon.language")


@pytest.fixture(scope="module")
def builder():
    from triton._C.libtriton import gluon_ir, ir, nvidia

    context = ir.context()
    ir.load_dialects(context)
    nvidia.load_dialects(context)
    yield gluon_ir.GluonOpBuilder(context)  # noqa: PT022 (the context must outlive it)


@pytest.fixture
def linear(builder):
    return lambda layout, shape: builder.to_linear_layout(layout._to_ir(builder), list(shape))


def agree(ours, theirs, shape):
    assert gluon.DistributedLinearLayout(**la.to_triton(ours, shape)) == theirs
    assert la.from_triton(theirs) == la.coalesce(ours)


@pytest.mark.parametrize("order", [[1, 0], [0, 1]])
@pytest.mark.parametrize(
    ("own", "lanes", "warps", "shape"),
    [
        ([1, 8], [8, 4], [4, 1], (64, 64)),
        ([2, 2], [2, 16], [2, 2], (8, 128)),
        ([4, 1], [32, 1], [1, 1], (128, 2)),
    ],
)
def test_blocked_layouts(linear, own, lanes, warps, shape, order):
    parts = Layout.row_major(shape)
    for d in (1, 0):
        parts = la.split(parts, d, (-1, warps[d], lanes[d], own[d]))
    levels = [4 * d + level for level in (1, 2, 0, 3) for d in order[::-1]]
    ours = la.reshape(parts.permute(*levels), (32 * np.prod(warps), -1))
    agree(ours, linear(gluon.BlockedLayout(own, lanes, warps, order), shape), shape)


def each_warps(atom, tile, shape, warps, k_dim=None):
    """Warps take neighbouring tiles, and then repeat. Those that differ along k hold the same."""
    tiles = la.tile_by(Layout.row_major(shape), tile)
    within = la.compose(tiles[0, 0], atom)
    by_warp, repeats = [], []
    for d in (0, 1):
        ((count, stride),) = tiles.dims[d]
        by_warp.append((warps[d], 0 if d == k_dim else stride))
        repeats.append((count, stride) if d == k_dim else (count // warps[d], stride * warps[d]))
    return Layout(
        [[*by_warp, *within.dims[0]], [*repeats[:: -1 if k_dim == 0 else 1], *within.dims[1]]]
    )


@pytest.mark.parametrize("warps", [[1, 1], [2, 2], [4, 1], [1, 4]])
def test_mma_accumulators_and_operands(linear, warps):
    mma = gluon.NVMMADistributedLayout([2, 0], warps, [16, 8])
    agree(
        each_warps(atoms.MMA_M16N8_C, (16, 8), (128, 64), warps), linear(mma, (128, 64)), (128, 64)
    )
    for k in (8, 16, 32, 64):
        for index, name, tile, shape in (0, "A", (16, k), (64, 128)), (1, "B", (k, 8), (128, 64)):
            ours = each_warps(
                getattr(atoms, f"MMA_M16N8K{k}_{name}"), tile, shape, warps, 1 - index
            )
            agree(ours, linear(gluon.DotOperandLayout(index, mma, k // 8), shape), shape)


@pytest.mark.parametrize("n", [8, 64, 256])
def test_wgmma(linear, n):
    wgmma = gluon.NVMMADistributedLayout([3, 0], [4, 1], [16, n, 16])
    agree(atoms.wgmma_accumulator(n), linear(wgmma, (64, n)), (64, n))
    agree(atoms.WGMMA_A, linear(gluon.DotOperandLayout(0, wgmma, 2), (64, 16)), (64, 16))


@pytest.mark.parametrize("row", [32, 64, 128])
def test_the_hardware_swizzles(builder, row):
    """Triton 3.6 cannot list a shared layout's bases, but it counts bank conflicts from them."""
    shape, swizzle = [32, row // 2], getattr(atoms, f"SWIZZLE_{row}B")
    ours = la.Swizzled(Layout.row_major(shape), swizzle, value_bits=16)
    written = gluon.SharedLinearLayout(**la.to_triton(ours))
    assert la.from_triton(written, value_bits=16) == ours
    unswizzled = gluon.SharedLinearLayout(**la.to_triton(ours.layout))
    readers = [gluon.BlockedLayout([1, n], [32, 1], [1, 1], [1, 0]) for n in (1, 2, 8)]
    readers += [gluon.BlockedLayout([2, 1], [8, 4], [1, 1], [0, 1])]
    found, expected, without = (
        [
            builder.get_shared_bank_conflicts(r._to_ir(builder), stored._to_ir(builder), shape, 16)
            for r in readers
        ]
        for stored in (written, gluon.NVMMASharedLayout(row, 16), unswizzled)
    )
    assert found == expected != without


def test_any_bases_read_back():
    random = np.random.default_rng(0)
    for _ in range(20):
        some = random.integers(0, [8, 16], (10, 2)).tolist()
        bases = {"reg_bases": some[:2], "lane_bases": some[2:7], "warp_bases": some[7:9]}
        bases |= {"block_bases": some[9:], "shape": [8, 16]}
        layout = la.from_triton(bases)
        assert la.to_triton(layout, (8, 16), blocks=2) == bases
        assert divmod(layout.offset(0b100001, 2), 16) == tuple(
            np.bitwise_xor.reduce([some[i] for i in (1, 2, 7)])
        )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: la.from_triton(gluon.BlockedLayout([1], [32], [1], [0])), "to_linear_layout"),
        (lambda: la.from_triton({"reg_bases": [], "lanes": [[1]]}), "expected reg_bases"),
        (lambda: la.from_triton({"reg_bases": [[0, 8]]}, (4, 8)), r"\[0, 8\] is no coordinate"),
        (lambda: la.from_triton({"reg_bases": [[1], [0, 1]]}), "is no coordinate"),
        (lambda: la.from_triton({"reg_bases": [[0.5]]}), "must be an integer"),
        (lambda: la.from_triton({"reg_bases": [[0]] * 61}), "limit is 60"),
        (lambda: la.from_triton({"offset_bases": [[1], [1]]}), "each element"),
        (lambda: la.to_triton(Layout.row_major((24, 8))), "powers of two"),
        (lambda: la.to_triton(Layout([[(8, 3)]])), "not linear"),
        (lambda: la.to_triton(Layout([[(8, 2)]])), "not contiguous"),
        (lambda: la.to_triton(atoms.MMA_M16N8_C, (8, 8)), r"over shape \(8, 8\)"),
        (lambda: la.to_triton(atoms.MMA_M16N8_C, (16, 8), blocks=2), "whole warps"),
    ],
)
def test_refusals_say_why(call, message):
    with pytest.raises(la.LayoutError, match=message):
        call()
