"""Products with MXFP4 and integer weights, and with weights that were loaded, cut or joined."""

import numpy as np
import pytest

import layoutalg as la
import refkernels as rk
from tests.refkernels.support import BF16, F16, F32, normal


def weights(scheme, n, k):
    sizes = 2.0 ** np.random.default_rng(0).integers(-3, 4, (n, k // 32)).repeat(32, 1)
    return la.quantize(normal(n, k, dtype=F32) * sizes, scheme, pad=True)


@pytest.mark.parametrize(
    ("strategy", "k", "tiled"),
    [("few_rows", 96, False), (rk.FewRows(), 1024, True), (rk.ManyRows(blocks=2), 288, True)],
    ids=str,
)
def test_mxfp4_is_read_as_stored(card, strategy, k, tiled):
    card.require(strategy)
    q = weights("mxfp4", 40, k)
    card.check(normal(5, k, dtype=BF16), q.to_tile_order() if tiled else q, strategy=strategy)


@pytest.mark.parametrize("strategy", ["few_rows", "many_rows", "decode_first", "floor"])
def test_every_mxfp4_code_is_exact_under_every_scale(card, strategy):
    card.require(strategy)
    codes = np.tile(np.uint8([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE]), (253, 2))
    scales = np.arange(253, dtype=np.uint8)[:, None]
    q = la.QuantizedTensor.from_packed(codes, scales, scheme="mxfp4").to_tile_order()
    y = card.linear(np.eye(32, dtype=BF16), q, out_dtype=F32, strategy=strategy)
    assert (y == q.dequantize().T).all()


@pytest.mark.parametrize(
    ("scheme", "dtype", "reason", "through"),
    [
        ("mxfp4", F16, "scales overflow float16", "float32"),
        ("int4", BF16, "and not int4", "float32"),
        ("int8-tensor", F16, "and not int8-tensor", "float16"),
    ],
)
def test_the_rest_is_decoded_first_and_the_plan_says_so(anywhere, scheme, dtype, reason, through):
    x, q = normal(3, 96, dtype=dtype), weights(scheme, 24, 96)
    anywhere.check(x, q)
    plan = rk.plan(x, rk.placeholder(q.shape, scheme).T, device="H100")
    assert plan.strategy == "decode_first"
    assert all(said in str(plan) for said in (reason, f"{scheme}[96, 24]", f"cuBLAS: {through}"))


@pytest.mark.parametrize("scheme", ["mxfp4", "int4-block16", "int8", "int4-tensor"])
def test_the_plain_kernels_read_every_scheme(card, scheme):
    q = weights(scheme, 9, 64).to_tile_order((32, 4))
    assert (card.get(rk.dequantize(card.put(q), device=card.device)) == q.dequantize()).all()
    card.check(normal(3, 64), q, strategy="floor")


def test_joined_matrices_keep_their_own_tensor_scales(anywhere):
    codes, scales = np.full((1, 8), 0x22, np.uint8), np.full((1, 1), 0x38, np.uint8)
    q = la.concatenate([la.QuantizedTensor.from_packed(codes, scales, t) for t in (1, 2)])
    assert anywhere.linear(np.ones(16, F16), q).tolist() == [16, 32]


def test_a_mapped_weight_multiplies_wherever_it_lies_in_its_file(anywhere, tmp_path):
    la.save(tmp_path, {"w": weights("nvfp4", 24, 64), "odd": np.ones(3, F16)})
    q = la.load(tmp_path)["w"]
    assert q.packed.ctypes.data % 4
    anywhere.check(normal(2, 64), q)
    anywhere.check(normal(2, 32), q[8:, 32:])
