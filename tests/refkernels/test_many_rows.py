"""Hopper's many-rows kernel: its results, dense and grouped, under every kind of split."""

from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

import layoutalg as la
import refkernels as rk
from refkernels import devices
from refkernels.devices.emulated import Emulated
from refkernels.dispatch import calls
from tests.refkernels.support import (
    BF16,
    F16,
    F32,
    grouped_reference,
    integers,
    needs_nvrtc,
    normal,
    reference,
    stacked,
    weights,
)

on_a_gpu = pytest.mark.parametrize(
    "card", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
SMALL = rk.ManyRows(rows=16, lines=128)
TILINGS = [
    rk.ManyRows(rows=32, lines=128, resident=2, prefetch=256),
    rk.ManyRows(rows=48, lines=256, blocks=3),
    rk.ManyRows(rows=64, lines=128, blocks=2),
    rk.ManyRows(rows=80, lines=256, arrange=True, split=True),
    rk.ManyRows(rows=96, lines=128, blocks=4, arrange=True),
    rk.ManyRows(rows=112, lines=128, split=True),
    rk.ManyRows(),
]


def named(tiling):
    return f"{tiling.rows}x{tiling.lines}x{tiling.blocks}"


@contextmanager
def planned_for(card, multiprocessors):
    """With few of them, a block takes several tiles of a small product."""
    device = devices.resolve(card.device, {})
    with patch.object(
        device, "hardware", replace(device.hardware, multiprocessors=multiprocessors)
    ):
        calls.forget_plans()
        yield
    calls.forget_plans()


def draws_on_a_gpu(card):
    """The emulator is slow, so it takes only the chosen examples."""
    return settings(max_examples=20, phases=tuple(Phase) if card.cupy else [Phase.explicit])


def in_two_orders(seed, product):
    """The result, which has the same bits whichever block finishes last."""
    with rk.emulator.shuffled(seed):
        first = product()
    with rk.emulator.shuffled(seed + 1):
        assert np.array_equal(product(), first)
    return first


@pytest.mark.parametrize("tiling", TILINGS, ids=named)
@pytest.mark.sampled(4)
def test_each_kind_of_tiling_rounds_the_exact_product(card, tiling):
    card.require(tiling)
    x, q = integers(tiling.rows + 3, tiling.lines + 8, 192)
    bias = np.arange(tiling.lines + 8, dtype=F16)
    y = card.linear(x, q, bias, strategy=tiling)
    assert np.array_equal(y, (reference(x, q.T) + bias).astype(F16))


@pytest.mark.slow
@pytest.mark.parametrize("lines", [128, 256])
@pytest.mark.parametrize("rows", range(16, 129, 16))
@pytest.mark.parametrize("blocks", [1, 2, 3, 4])
@pytest.mark.parametrize("arrange", [False, True])
def test_every_tiling(card, rows, lines, blocks, arrange):
    tiling = rk.ManyRows(rows=rows, lines=lines, blocks=blocks, arrange=arrange, split=True)
    card.require(tiling)
    card.check(normal(130, 576, dtype=BF16), weights(264, 576), strategy=tiling)


@pytest.mark.parametrize("tile", [None, (64, 1), (32, 4), (256, 16), (128, 512)], ids=str)
@pytest.mark.sampled(3)
def test_the_tensor_map_comes_from_the_matrix(card, tile):
    card.require(SMALL)
    card.check(normal(9, 320), weights(140, 320, tile), strategy=SMALL)


@pytest.mark.parametrize("arrange", [False, True])
def test_x_at_any_strides_and_y_too(card, arrange):
    card.require(SMALL)
    x, q = integers(40, 24, 192)
    before = np.arange(20 * 24, dtype=F32).reshape(24, 20)
    out, columns = card.put(before.copy()).T, card.put(x.T.copy())
    options = {"strategy": replace(SMALL, arrange=arrange), "device": card.device}
    rk.matmul(columns.T[::2], card.put(q).T, out=out, accumulate=True, **options)
    assert np.array_equal(card.get(out), reference(x[::2], q.T) + before.T)


def test_weights_on_the_left_store_pairs_of_rows(card):
    card.require(SMALL)
    x, q = integers(22, 24, 128)
    assert "y 4" in str(rk.plan(q, x.T, strategy=SMALL, device="H100"))
    assert np.array_equal(card.matmul(q, x.T, strategy=SMALL), reference(q, x.T).astype(F16))


def test_wide_stores_accumulate_and_leave_their_neighbours_alone(card):
    card.require(SMALL)
    x, q = integers(21, 40, 128)
    whole = card.put(np.full((24, 56), 3, BF16))
    options = {"accumulate": True, "strategy": SMALL, "device": card.device}
    rk.matmul(card.put(x), card.put(q).T, out=whole[:21, 8:48], **options)
    expected = np.full((24, 56), 3.0)
    expected[:21, 8:48] += reference(x, q.T)
    assert np.array_equal(card.get(whole), expected.astype(BF16))


def test_a_quantized_x_keeps_its_tensor_scale(card):
    card.require(SMALL)
    x, q = la.quantize(normal(21, 128) * 50), weights(40, 128)
    card.check(x, q, strategy=SMALL)


@pytest.mark.parametrize("blocks", [1, 2])
def test_any_rows_under_any_split(card, blocks):
    card.require(SMALL)
    x, q = normal(40, 640), weights(136, 640)
    expected, x, q = reference(x, q.T), card.put(x), card.put(q)

    @draws_on_a_gpu(card)
    @given(st.integers(1, 40), st.integers(1, 16), st.booleans(), st.integers(0, 99))
    @example(40, 4, True, 0).via("a whole wave, and tiles left over")
    @example(16, 9, True, 0).via("a run that spans two tiles, or split clusters")
    def holds(m, multiprocessors, split, seed):
        tiling = replace(SMALL, blocks=blocks, split=split)
        with planned_for(card, multiprocessors):
            y = in_two_orders(seed, lambda: card.linear(x[:m], q, out_dtype=F32, strategy=tiling))
        card.assert_close(y, expected[:m], 640)

    holds()


def test_more_slices_than_a_band(card):
    card.require(SMALL)
    x, q = integers(170, 136, 128)
    with planned_for(card, 3):
        assert np.array_equal(card.linear(x, q, out_dtype=F32, strategy=SMALL), reference(x, q.T))


@pytest.mark.sanitize
@pytest.mark.parametrize("arrange", [False, True])
@pytest.mark.sampled(2)
def test_no_stage_or_slot_is_rewritten_early(card, arrange):
    tiling = replace(SMALL, split=False, arrange=arrange)
    card.require(tiling)
    x, q = integers(7, 40, 2560)
    assert np.array_equal(card.linear(x, q, out_dtype=F32, strategy=tiling), reference(x, q.T))


@needs_nvrtc
@pytest.mark.parametrize(
    "strategy", [replace(SMALL, split=False), rk.FewRows(warps=2, blocks=2)], ids=lambda s: s.name
)
@pytest.mark.sampled(2)
def test_another_order_of_the_warps_gives_the_same_bits(monkeypatch, strategy):
    x, q = normal(7, 1152), weights(24, 1152)
    options = {"out_dtype": F32, "strategy": strategy, "device": "emulator:sm_90"}
    together = rk.linear(x, q, **options)
    monkeypatch.setattr(
        Emulated, "launch", lambda self, *launch: self.run(*launch, one_warp_at_a_time=True)
    )
    assert np.array_equal(rk.linear(x, q, **options), together)


@pytest.mark.sanitize
def test_any_routing_under_any_split(card):
    card.require(SMALL)
    q, x, bias = stacked(4, 136, 384, tile=(128, 8)), normal(12, 384), normal(4, 136)
    tokens = st.lists(st.tuples(*[st.integers(-1, 4)] * 2), min_size=12, max_size=12)

    @draws_on_a_gpu(card)
    @given(tokens, st.integers(1, 9), st.booleans(), st.integers(0, 99))
    @example([(2, 2)] * 12, 3, True, 0).via("all on one expert, and repeated")
    @example([(i % 3, i % 5 - 1) for i in range(12)], 4, True, 0).via("uneven")
    @example([(-1, 4)] * 12, 3, True, 0).via("no expert at all")
    def holds(ids, multiprocessors, split, seed):
        ids, options = np.int32(ids), {"out_dtype": F32, "strategy": replace(SMALL, split=split)}
        with planned_for(card, multiprocessors):
            y = in_two_orders(seed, lambda: card.grouped(x, q, ids, bias, **options))
        assert np.allclose(y, grouped_reference(x, q, ids, bias), rtol=1e-4, atol=1e-3)

    holds()


@pytest.mark.parametrize("k", [96, 2880])
@pytest.mark.sampled(2)
def test_mxfp4_experts_with_scales_at_any_pitch(card, k):
    """gpt-oss has 90 bytes of scales in a line, and biases."""
    card.require(SMALL)
    q, x, bias = stacked(3, 16, k, "mxfp4"), normal(5, 2, k, dtype=BF16), normal(3, 16, dtype=BF16)
    ids, mix = np.int32([[0, 2], [2, 0], [2, 2], [7, 0], [0, 2]]), normal(5, 2, dtype=F32)
    mix = mix if k == 96 else None
    y = card.grouped(x, q, ids, bias, mix=mix, strategy=SMALL).astype(F32)
    assert np.allclose(y, grouped_reference(x, q, ids, bias, mix), rtol=2**-8, atol=1e-3)


@on_a_gpu
@pytest.mark.parametrize(("n", "k"), [(8192, 4096), (4096, 4096), (5120, 8192)])
@pytest.mark.parametrize("m", [64, 160, 1000])
def test_a_full_size_layer(card, m, n, k):
    card.require("many_rows")
    card.check(normal(m, k, dtype=BF16), weights(n, k), strategy="many_rows")


@on_a_gpu
@pytest.mark.parametrize(("n", "k", "scheme"), [(1536, 2048, "nvfp4"), (2880, 2880, "mxfp4")])
def test_full_size_experts(card, n, k, scheme):
    card.require("many_rows")
    q, x = stacked(8, n, k, scheme), normal(100, k, dtype=BF16)
    ids = np.random.default_rng(0).integers(0, 8, (100, 2), np.int32)
    y = card.grouped(x, q, ids, out_dtype=F32, strategy="many_rows")
    card.assert_close(y, grouped_reference(x, q, ids), k)


def test_one_expert_is_a_stack_too(card):
    card.require(SMALL)
    x, q = integers(5, 24, 128)
    ids = np.int32([[0], [0], [1], [0], [0]])
    y = card.grouped(x, la.stack([q]), ids, out_dtype=F32, strategy=SMALL)
    assert np.array_equal(y[:, 0], reference(x, q.T) * (ids == 0))
