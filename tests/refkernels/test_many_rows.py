"""Hopper's many-rows kernel: its results, its machine code, and faults planted in it."""

from dataclasses import replace

import numpy as np
import pytest

import layoutalg as la
import refkernels as rk
from refkernels.bench import random_weights, sass, static
from refkernels.codegen.tensor_maps import tensor_map
from refkernels.compiler import compile_source
from refkernels.devices import _HOSTED
from refkernels.devices.emulated import Emulated
from refkernels.hardware import CARDS
from refkernels.kernels.many_rows.choices import TILINGS
from tests.refkernels.support import (
    BF16,
    F16,
    F32,
    integers,
    needs_nvrtc,
    normal,
    reference,
    weights,
)
from tests.refkernels.test_few_rows_layouts import needs_nvdisasm, planned

every_tiling = pytest.mark.parametrize(
    "tiling", TILINGS, ids=lambda t: f"{t.rows}x{t.lines}x{t.blocks}"
)


@every_tiling
def test_every_tiling(card, tiling):
    card.require(tiling)
    card.check(normal(130, 576, dtype=BF16), weights(264, 576), strategy=tiling)


@pytest.mark.parametrize("tile", [None, (64, 8), (64, 1), (32, 4), (256, 16), (128, 512)], ids=str)
def test_the_tensor_map_comes_from_the_matrix(card, tile):
    card.require("many_rows")
    card.check(normal(40, 320), weights(300, 320, tile), strategy=rk.ManyRows(rows=64))


def test_tile_order_gives_the_map_of_words_in_tiles():
    words = la.recast(la.tile_order.rows_read(512, 1024, (128, 8), 4), 4, 32)
    boxes, stated = (
        tensor_map("w", words, 4, (256, 16)),
        la.tile_order.words_in_tiles(512, 1024, (128, 8)),
    )
    assert boxes.box == (16, 1, 8, 32)
    assert sorted(zip(boxes.shape, (4, *boxes.strides), strict=True)) == sorted(
        zip(stated.shape, la.to_strides(stated, 4), strict=True)
    )


@pytest.mark.parametrize("blocks", [1, 2, 4])
def test_no_row_is_dropped_under_any_split(card, blocks):
    tiling = rk.ManyRows(rows=64, lines=128, blocks=blocks)
    card.require(tiling)
    x, q = integers(130, 24, 128 * blocks - 16)
    expected, x, q = reference(x, q.T), card.put(x), card.put(q)
    for m in range(1, 131):
        out = card.put(np.full((m, 24), np.nan, F32))
        rk.linear(x[:m], q, out=out, strategy=tiling, device=card.device)
        assert np.array_equal(card.get(out), expected[:m])


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "tiling", [rk.ManyRows(), rk.ManyRows(rows=64, lines=128, blocks=2)], ids=str
)
def test_no_stage_or_register_is_rewritten_early(card, tiling):
    card.require(tiling)
    x, q = integers(64, 72, 4096)
    for _ in range(2):
        assert np.array_equal(card.linear(x, q, out_dtype=F32, strategy=tiling), reference(x, q.T))


@pytest.fixture
def small_card(monkeypatch):
    """Two multiprocessors, so that a persistent block takes several tiles of a small product."""
    monkeypatch.setitem(_HOSTED, "small", Emulated(replace(CARDS["H100"], multiprocessors=2)))
    return "small"


@needs_nvrtc
def test_persistent_blocks(small_card):
    (x, q), tiling = integers(250, 300, 384), rk.ManyRows(rows=64, lines=128)
    assert rk.plan(x, q.T, strategy=tiling, device=small_card).kernels[-1].grid == (2,)
    assert np.array_equal(
        rk.linear(x, q, out_dtype=F32, strategy=tiling, device=small_card), reference(x, q.T)
    )


@pytest.mark.parametrize("card", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("m", [64, 1000])
def test_a_full_size_layer(card, m):
    card.require("many_rows")
    card.check(normal(m, 4096, dtype=BF16), weights(8192, 4096), strategy="many_rows")


@needs_nvrtc
@pytest.mark.parametrize(
    "strategy", [rk.ManyRows(blocks=1), rk.FewRows(warps=2, blocks=2)], ids=str
)
def test_another_order_of_the_warps_gives_the_same_bits(monkeypatch, strategy):
    x, q = normal(7, 640), weights(24, 640)
    options = {"out_dtype": F32, "strategy": strategy, "device": "emulator:sm_90"}
    together = rk.linear(x, q, **options)
    monkeypatch.setattr(
        Emulated, "launch", lambda self, *launch: self.run(*launch, one_warp_at_a_time=True)
    )
    assert np.array_equal(rk.linear(x, q, **options), together)


@needs_nvrtc
@needs_nvdisasm
@every_tiling
def test_the_machine_code(tiling):
    # Compiling fails if the assembler serialises wgmma or ignores setmaxnreg.
    code = sass.disassemble(planned(1024, 8192, 8192, tiling).cubin)
    assert sum(text.startswith("HGMMA") for text in code.inner_loop) == tiling.lines // 16
    assert sum(text.startswith("UTMALDG") for text in code.instructions) == 2
    assert code.spills == 0
    assert code.registers * 384 >= 40 * 128 + 232 * 256


@needs_nvrtc
@needs_nvdisasm
def test_the_budgets():
    _, figures = static.figures(random_weights(1024, 1024), 128, BF16)
    assert figures.instructions_per_weight < 3.2
    assert figures.bank_conflicts == 0


@needs_nvrtc
def test_serialised_wgmma_fails_to_compile():
    source = planned(128, 256, 256, rk.ManyRows()).source
    with pytest.raises(rk.CompileError, match="C75"):
        compile_source(
            source.replace("    commit_wgmmas();", "commit_wgmmas(); sums[0][0] += 1;"), "sm_90a"
        )


@needs_nvrtc
@pytest.mark.parametrize("strategy", [rk.ManyRows(), "floor", "decode_first"], ids=str)
def test_no_offset_wraps_at_32_bits(strategy):
    m, n = 16385, 131072
    x, w = rk.placeholder((m, 128), F16), rk.placeholder((n, 128), "nvfp4", tile=(128, 8))
    kernel = rk.plan(x, w.T, out_dtype=BF16, strategy=strategy, device="H100").kernels[-1]
    last = {
        "many_rows": f"y_at({{{kernel.args[-1] - 1}, 0, 7, 28}}, TILES - 1, 0, 1, 0) / 2",
        "staged": f"Y::values_at({{0, {m - 1}, {n - 1}}})",
        "finish": f"Sums::values_at({{0, {m - 1}, {n - 1}}})",
    }[kernel.name]
    probe = f'extern "C" __global__ void probe(long long* out) {{ *out = {last}; }}'
    ptx = compile_source(kernel.source + probe, kernel.arch).ptx
    rk.emulator.run(ptx, (1,), (1,), (out := np.zeros(1, np.int64),), kernel="probe")
    assert out[0] == m * n - 1
