"""The few-rows kernel's results. Each test runs on the emulator, and on a GPU if there is one."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import layoutalg as la
import refkernels as rk
from refkernels.demo import read_layer
from refkernels.kernels.cuda.few_rows.choices import SPLITS
from tests.refkernels.support import (
    BF16,
    F16,
    F32,
    Place,
    integers,
    needs_nvrtc,
    normal,
    reference,
    weights,
)

both_types = pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
every_split = pytest.mark.parametrize("split", SPLITS, ids=lambda s: f"{s.warps}x{s.blocks}")


@pytest.fixture(scope="module")
def smollm2():
    try:
        return read_layer(
            "HuggingFaceTB/SmolLM2-135M-Instruct", "model.layers.1.mlp.up_proj.weight"
        )[1]
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")


@needs_nvrtc
@both_types
@pytest.mark.sampled(2)
def test_a_real_layer(smollm2, dtype):
    assert smollm2.shape == (1536, 576)
    Place("emulator:sm_90").check(normal(8, 576, dtype=dtype), la.quantize(smollm2).to_tile_order())


@pytest.mark.parametrize(
    "tile", [None, (128, 8), (64, 8), (64, 1), (32, 4), (16, 1), (256, 16), (48, 3)], ids=str
)
@pytest.mark.sampled(7)
def test_the_tile_comes_from_the_matrix(card, tile):
    card.check(normal(9, 1152, dtype=BF16), weights(70, 1152, tile), strategy=rk.FewRows(warps=2))


def test_another_statement_of_the_buffer_gives_another_product(card):
    x, q = normal(4, 256), weights(16, 256)
    tiles_down_first = la.assemble([[(2, 1024), (8, 128)], [(2, 2048), (128, 1)]])
    for wrong in (
        replace(q, layout=tiles_down_first),
        replace(q, scale_layout=la.Layout.row_major((16, 16)).T),
        replace(q, layout=la.assemble([[(16, -256)], [(256, 1)]], base=15 * 256)),
    ):
        card.check(x, wrong)
        assert not np.allclose(reference(x, wrong.T), reference(x, q.T), atol=1)


@needs_nvrtc
@pytest.mark.parametrize(
    ("arch", "dtype"),
    [("sm_80", BF16), ("sm_86", F16), ("sm_89", BF16), ("sm_100", F16), ("sm_120", BF16)],
    ids=str,
)
@pytest.mark.sampled(3)
def test_other_cards(arch, dtype):
    Place(f"emulator:{arch}").check(normal(17, 2304, dtype=dtype), weights(40, 2304))


@needs_nvrtc
def test_blackwell_converts_every_code_under_every_scale_exactly():
    packed = np.tile(np.uint8([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE]), (127, 2))
    scales = np.arange(127, dtype=np.uint8)
    q = la.QuantizedTensor.from_packed(packed, np.stack([scales, scales[::-1]], 1), 1)
    y = rk.linear(np.eye(32, dtype=F16), q, strategy="few_rows", device="emulator:sm_120")
    assert np.array_equal(y, q.dequantize().T)


@pytest.mark.parametrize(
    ("shape", "view", "width"),
    [
        ((5, 168), lambda a: a[:, 8:], 16),
        ((5, 164), lambda a: a[:, :160], 8),
        ((5, 168), lambda a: a[:, 2:162], 4),
        ((5, 168), lambda a: a[:, 1:161], 2),
        ((5, 320), lambda a: a[:, ::2], 2),
        ((5, 160), lambda a: a[::-1, ::-1], 2),
        ((160, 5), lambda a: a.T, 2),
        ((3, 7, 160), lambda a: a[:, 1:4], 16),
        ((3, 2, 160), lambda a: a.transpose(1, 0, 2), 16),
    ],
)
@pytest.mark.sampled(3)
def test_x_of_any_strides_is_loaded_as_widely_as_it_allows(card, shape, view, width):
    whole, q = normal(*shape), weights(24, 160)
    x, w = view(card.put(whole)), card.put(q)
    assert f", x {width}\n" in str(rk.plan(x, w.T, device=card.device))
    y = card.get(rk.linear(x, w, out_dtype=F32, device=card.device))
    card.assert_close(y, reference(view(whole), q.T), 160)


@pytest.mark.parametrize("offset", [1, 2, 4, 8])
@pytest.mark.sampled(2)
def test_buffers_at_odd_addresses(card, offset):
    def shifted(buffer):
        padded = np.concatenate([np.zeros(offset, np.uint8), buffer.ravel()])
        return card.put(padded)[offset:]

    x, q = normal(3, 512), weights(16, 512)
    moved = replace(card.put(q), packed=shifted(q.packed), scales=shifted(q.scales))
    options = {"out_dtype": F32, "strategy": rk.FewRows(), "device": card.device}
    assert f"weights {offset}, scales {offset}," in str(rk.plan(card.put(x), moved.T, **options))
    card.assert_close(card.get(rk.linear(card.put(x), moved, **options)), reference(x, q.T), 512)


@every_split
@pytest.mark.sampled(5)
def test_no_row_is_dropped_under_any_split(card, split):
    card.require(split)
    x, q = integers(130, 24, 128 * split.warps * split.blocks - 16)
    expected, x, q = reference(x, q.T), card.put(x), card.put(q)
    for m in range(1, 131) if card.cupy else (31, 64):
        out = card.put(np.full((m, 24), np.nan, F32))
        rk.linear(x[:m], q, out=out, strategy=split, device=card.device)
        assert np.array_equal(card.get(out), expected[:m])


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("m", "k", "split"),
    [
        (8, 4096, rk.FewRows(warps=2)),
        (8, 4096, rk.FewRows(warps=2, blocks=2)),
        (16, 1280, rk.FewRows()),
        (32, 5120, rk.FewRows(warps=2, blocks=4)),
        (64, 4096, rk.FewRows()),
    ],
)
@pytest.mark.sampled(3)
def test_no_stage_is_refilled_while_it_is_read(card, m, k, split):
    card.require(split)
    x, q = integers(m, 72, k)
    for _ in range(2 if card.cupy else 1):
        assert np.array_equal(card.linear(x, q, out_dtype=F32, strategy=split), reference(x, q.T))


@settings(max_examples=4, suppress_health_check=list(HealthCheck))
@given(
    m=st.integers(1, 40),
    n=st.integers(1, 300),
    k=st.integers(1, 2000),
    tile=st.none() | st.tuples(st.integers(1, 16).map(lambda b: 16 * b), st.integers(1, 20)),
    dtype=st.sampled_from([F16, BF16]),
    warps=st.sampled_from([None, 1, 2, 4]),
)
def test_any_size_and_tile(card, m, n, k, tile, dtype, warps):
    card.check(
        normal(m, k, dtype=dtype),
        weights(n, k, tile),
        strategy=rk.FewRows(warps=warps) if warps else "few_rows",
    )


@pytest.mark.parametrize("card", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("m", [1, 16, 32])
def test_a_full_size_layer(card, m):
    card.check(normal(m, 8192, dtype=BF16), weights(4096, 8192))
