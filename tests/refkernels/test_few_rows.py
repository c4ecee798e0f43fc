"""The few-rows kernel's results. Each test runs on the emulator, and on a GPU if there is one."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import layoutalg as la
import refkernels as rk
from refkernels.demo import read_layer
from refkernels.planning.splitting import SPLITS
from tests import oracle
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
def test_a_real_layer(smollm2, dtype):
    assert smollm2.shape == (1536, 576)
    Place("emulator:sm_90").check(normal(8, 576, dtype=dtype), la.quantize(smollm2).to_tile_order())


@pytest.mark.parametrize(
    "tile", [None, (128, 8), (64, 8), (64, 1), (32, 4), (16, 1), (256, 16), (48, 3)], ids=str
)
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
@both_types
@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_89", "sm_100", "sm_120"])
def test_other_cards(arch, dtype):
    Place(f"emulator:{arch}").check(normal(17, 2304, dtype=dtype), weights(40, 2304))


@both_types
def test_small_scales_do_not_vanish(card, dtype):
    packed = np.tile(np.uint8([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE]), (128, 2))
    scales = np.minimum(np.arange(128), 0x7E).astype(np.uint8)[:, None] * np.uint8([1, 1])
    scales[:, 1] = scales[::-1, 0]
    q = la.QuantizedTensor.from_packed(packed, scales, 1).to_tile_order()
    y = card.linear(np.eye(32, dtype=dtype), q)
    assert np.array_equal(y.astype(float), oracle.decode(packed, scales).T)


@both_types
def test_every_code_decodes_in_every_place_of_a_word(card, dtype):
    packed = np.random.default_rng(0).integers(0, 256, (256, 16), np.uint8)
    q = la.QuantizedTensor.from_packed(packed, np.full((256, 2), 0x38, np.uint8), 1)
    assert all(len(set(column)) == 16 for column in q.codes().T)
    assert np.array_equal(card.linear(np.eye(32, dtype=dtype), q), q.dequantize().T.astype(dtype))


@pytest.mark.parametrize("split", [rk.FewRows(), rk.FewRows(warps=4, blocks=2)], ids=str)
def test_no_sum_is_narrowed_before_the_tensor_scale(card, split):
    card.require(split)
    largest = np.full((8, 512), 0x77, np.uint8), np.full((8, 64), 0x7E, np.uint8)
    q = la.QuantizedTensor.from_packed(*largest, 2.0**-14).to_tile_order()
    assert (card.linear(np.full((2, 1024), 64, F16), q, strategy=split) == 10752).all()


@pytest.mark.parametrize("tile", [None, (128, 8)], ids=str)
@pytest.mark.parametrize("k", [48, 464, 576])
@pytest.mark.parametrize("n", [5, pytest.param(24, marks=pytest.mark.sanitize), 160])
def test_sizes_off_the_tile(card, n, k, tile):
    q = weights(n, k, tile)
    for m in (1, 9, 17, 33):
        around_x, around_y = np.full((m + 2, k + 16), np.nan, F16), np.full((m + 2, n + 2), -7, F32)
        x = around_x[1:-1, 8:-8] = normal(m, k)
        around_y = card.put(around_y)
        rk.linear(
            card.put(around_x)[1:-1, 8:-8],
            card.put(q),
            out=around_y[1:-1, 1:-1],
            device=card.device,
        )
        y = card.get(around_y)
        card.assert_close(y[1:-1, 1:-1], reference(x, q.T), k)
        y[1:-1, 1:-1] = -7
        assert (y == -7).all()


def test_a_partial_block_reads_no_x_past_k(card):
    x = np.full((3, 32), np.nan, F16)
    x[:, :21] = normal(3, 21)
    q = weights(5, 21)
    y = card.linear(card.put(x)[:, :21], q, out_dtype=F32)
    card.assert_close(y, reference(x[:, :21], q.T), 21)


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
def test_x_of_any_strides_is_loaded_as_widely_as_it_allows(card, shape, view, width):
    whole, q = normal(*shape), weights(24, 160)
    x, w = view(card.put(whole)), card.put(q)
    assert str(rk.plan(x, w.T, device=card.device)).endswith(f", x {width}")
    y = card.get(rk.linear(x, w, out_dtype=F32, device=card.device))
    card.assert_close(y, reference(view(whole), q.T), 160)


@pytest.mark.parametrize("offset", [1, 2, 4, 8])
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
@pytest.mark.parametrize("first", [1, 66])
def test_no_row_is_dropped_under_any_split(card, split, first):
    card.require(split)
    x, q = integers(130, 24, 128 * split.warps * split.blocks - 16)
    expected, x, q = reference(x, q.T), card.put(x), card.put(q)
    for m in range(first, first + 65):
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
def test_no_stage_is_refilled_while_it_is_read(card, m, k, split):
    card.require(split)
    x, q = integers(m, 72, k)
    for _ in range(2):
        assert np.array_equal(card.linear(x, q, out_dtype=F32, strategy=split), reference(x, q.T))


def test_the_same_call_gives_the_same_bits(card):
    x, q = normal(8, 4096, dtype=BF16), weights(64, 4096)
    assert len({card.linear(x, q, out_dtype=F32).tobytes() for _ in range(3)}) == 1


@settings(max_examples=25, suppress_health_check=list(HealthCheck))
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
        normal(m, k, dtype=dtype), weights(n, k, tile), strategy=warps and rk.FewRows(warps=warps)
    )


@pytest.mark.parametrize("card", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("m", [1, 16, 32])
def test_a_full_size_layer(card, m):
    card.check(normal(m, 8192, dtype=BF16), weights(4096, 8192))
