"""Two quantized operands on cards with no instruction for them: only the smaller is decoded."""

from dataclasses import replace

import numpy as np
import pytest

import layoutalg as la
import refkernels as rk
from tests.refkernels.support import BF16, F32, integers, normal, reference, weights

W = rk.placeholder((4096, 4096), "nvfp4", tile=(128, 8))


@pytest.mark.parametrize(
    ("card", "shape", "kernel"),
    [
        ("A100", (8,), "few_rows"),
        ("B200", (2, 4), "few_rows"),
        ("A100", (512,), "staged"),
        ("H100", (64,), "many_rows"),
        ("H100", (2, 1024), "many_rows"),
    ],
)
def test_the_larger_operand_is_read_as_stored_on_either_side(card, shape, kernel):
    x = rk.placeholder((*shape, 4096), "nvfp4")
    plans = [rk.plan(x, W.T, device=card)]
    plans += [rk.plan(W, x.T, device=card)] if len(shape) == 1 else []
    for plan, side in zip(plans, ("left", "right"), strict=False):
        assert [each.name for each in plan.kernels if each.name != "arrange_x"] == [
            "dequantize",
            kernel,
        ]
        assert f"with the {side} operand decoded first" in str(plan)
        assert plan._route.scratch[0].dense_bytes == 2 * np.prod(shape) * 4096


@pytest.mark.parametrize(
    ("strategy", "m", "n"),
    [("few_rows", 8, 24), ("few_rows", 24, 8), ("many_rows", 24, 8), ("staged", 24, 8)],
)
def test_the_sums_meet_one_tensor_scale_and_then_the_other(card, strategy, m, n):
    """The sums are exact, so the bits show the order of the two roundings."""
    card.require(strategy)
    first, second = np.float32(1.37e-4), np.float32(29.3)
    a, b = (integers(1, lines, 128)[1] for lines in (m, n))
    sums = reference(a, b.T).astype(F32)
    expected = sums * first / second
    assert (expected != sums / second * first).any()
    a, b = (
        replace(a, tensor_scale=np.array(first)),
        replace(b, tensor_scale=np.array(second), divides=True),
    )
    assert np.array_equal(card.matmul(a, b.T, strategy=strategy), expected)


@pytest.mark.sanitize
@pytest.mark.parametrize("strategy", ["few_rows", "many_rows"])
def test_a_scale_for_each_row_a_bias_and_two_schemes(card, strategy):
    card.require(strategy)
    a, bias = weights(21, 128), normal(12, dtype=BF16)
    a = replace(a, tensor_scale=np.arange(1, 22, dtype=F32)[:, None] * 99, divides=True)
    b = la.quantize(normal(12, 128), "mxfp4").to_tile_order()
    y = card.linear(a, b, bias, strategy=strategy)
    card.assert_close(y, reference(a, b.T) + bias.astype(float), 128)


@pytest.mark.parametrize("tile", [None, (128, 8)], ids=["as more rows", "padded"])
def test_each_matrix_of_a_batch_keeps_its_tensor_scale(card, tile):
    a, b = la.stack(la.quantize(normal(3, 128) * size) for size in (1, 7)), weights(24, 128)
    a = a.to_tile_order(tile) if tile else a
    card.assert_close(card.matmul(a, b.T), reference(a, b.T), 128)
