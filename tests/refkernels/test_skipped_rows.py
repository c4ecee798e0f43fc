"""A slice's empty groups of 8 rows are not multiplied. The emulator counts what is."""

from dataclasses import replace

import numpy as np
import pytest

import refkernels as rk
from refkernels.bench import random_weights
from refkernels.bench.layers import Layer
from refkernels.bench.static import default_kernel
from tests.refkernels.support import (
    BF16,
    F32,
    emulate,
    grouped_reference,
    integers,
    needs_nvrtc,
    normal,
    pieces_of,
    reference,
    stacked,
)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("strategy", "multiplied"),
    [
        (rk.ManyRows(rows=64, lines=128, split=True), {41: 48, 100: 104, 3: 40}),
        (rk.ManyRows(rows=64, lines=128, blocks=2, arrange=True), {33: 40, 100: 104}),
        (rk.FewRows(warps=2), {33: 40, 41: 48}),
    ],
    ids=["split", "cluster", "few_rows"],
)
def test_a_dense_product_multiplies_whole_octets(card, reports, strategy, multiplied):
    card.require(strategy)
    x, q = integers(100, 128, 256)
    for m, rows in multiplied.items():
        y = card.linear(x[:m], q, out_dtype=F32, strategy=strategy)
        assert np.array_equal(y, reference(x[:m], q.T))
        assert card.cupy or reports[-1].multiply_adds == rows * 128 * 256


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("strategy", "multiplied"),
    [(rk.ManyRows(rows=32, lines=128), 32 + 8 + 24 + 16 + 8), (rk.FewRows(warps=2), 88)],
    ids=["many_rows", "few_rows"],
)
def test_each_experts_slice_has_its_own_width(card, reports, strategy, multiplied):
    card.require(strategy)
    ids = np.random.default_rng(0).permutation(np.repeat(np.int32([0, 1, 3, 4]), [35, 17, 9, 1]))
    x, q = normal(62, 256), stacked(5, 128, 256)
    y = card.grouped(x, q, ids[:, None], strategy=strategy).astype(F32)
    assert np.allclose(y, grouped_reference(x, q, ids[:, None]), rtol=2**-10, atol=1e-3)
    assert card.cupy or reports[-1].multiply_adds == multiplied * 128 * 256


@needs_nvrtc
@pytest.mark.slow
@pytest.mark.parametrize("m", [40, 72, 136, 272])
def test_the_busiest_block_multiplies_what_the_schedule_says(m):
    x, q = normal(m, 4096, dtype=BF16), random_weights(4096, 4096)
    plan = rk.plan(x, q.T, device="emulator:sm_90")
    schedule = default_kernel(m, 4096, 4096).schedule
    pieces, depth = [pieces_of(schedule, i) for i in range(schedule.workers)], schedule.depth
    # In a tile's last step, a cluster's later blocks may have no k left.
    depths = [sum(min(end * depth, 4096) - begin * depth for _, begin, end in p) for p in pieces]
    block = int(np.argmax(depths)) * schedule.cluster
    report = emulate(plan, x, q, np.empty((m, 4096), BF16), blocks=[block])
    assert report.multiply_adds == schedule.rows * schedule.lines * max(depths)
    assert schedule.busiest(132) == -(-max(depths) // depth)


@needs_nvrtc
@pytest.mark.slow
@pytest.mark.parametrize("tokens", [64, 256, 1024])
def test_qwens_experts_multiply_few_more_rows_than_they_need(reports, tokens):
    """The default blueprint of the real layer, on one tile of lines and one step of k."""
    layer = Layer("Qwen3-30B-A3B", 1536, 2048, experts=128, top_k=8)
    plan, ids = layer.plan(tokens, device="H100"), layer.ids(tokens)
    schedule, strategy = plan.kernels[-1].schedule, plan.strategy
    if isinstance(strategy, rk.FewRows):
        strategy = replace(strategy, blocks=1, ways=1)
    k = 128 * getattr(strategy, "warps", 1)
    x, q = normal(tokens, k, dtype=BF16), random_weights(schedule.lines, k, stack=(128,))
    rk.grouped_linear(x, q, ids, strategy=strategy, device="emulator:sm_90")
    needed = (-(-np.bincount(ids.ravel()) // 8) * 8).sum()
    ratio = reports[-1].multiply_adds / (needed * schedule.lines * k)
    print(f"{tokens} tokens: {ratio:.3f} times the rows needed")
    assert 1 <= ratio <= 1.15
