"""Plans, from shapes alone."""

import numpy as np
import pytest

import layoutalg as la
import refkernels as rk
from tests.refkernels.support import BF16, F16, F32, normal, weights

W = rk.placeholder((8192, 8192), "nvfp4", tile=(128, 8))


def x(*shape, dtype=BF16):
    return rk.placeholder(shape, dtype)


def names(plan):
    return [kernel.name for kernel in plan.kernels]


@pytest.mark.parametrize(
    ("card", "m", "kernels"),
    [
        ("H100", 1, ["few_rows"]),
        ("H100", 32, ["few_rows"]),
        ("H100", 33, ["many_rows"]),
        ("H100", 256, ["many_rows"]),
        ("H200", 1024, ["arrange_x", "many_rows"]),
        ("H100", 4096, ["dequantize"]),
        ("A100", 128, ["few_rows"]),
        ("RTX 4090", 129, ["staged"]),
        ("T4", 1, ["convert", "dequantize", "finish"]),
    ],
)
def test_the_tables(card, m, kernels):
    assert names(rk.plan(x(m, 8192), W.T, device=card)) == kernels


def test_rows_are_counted_through_the_batch():
    assert names(rk.plan(x(4, 8, 8192), W.T, device="H100")) == ["few_rows"]
    assert names(rk.plan(x(5, 8, 8192), W.T, device="H100"))[-1] == "many_rows"
    experts = rk.placeholder((6, 512, 8192), "nvfp4", tile=(128, 8))
    schedule = rk.plan(x(6, 8, 8192), experts.T, device="H100").kernels[0].schedule
    assert schedule.tiles * schedule.lines == 6 * 512


@pytest.mark.parametrize("m", [1, 8, 64])
def test_a_quantized_left_operand_runs_the_same_kernels_transposed(m):
    right = rk.plan(x(m, 8192), W.T, device="H100")
    left = rk.plan(W, x(m, 8192).T, out=x(m, 8192).T, device="H100")
    assert [kernel.source for kernel in left.kernels] == [kernel.source for kernel in right.kernels]
    assert "transposed" in str(left)


def test_a_single_column_runs_as_its_transpose():
    assert "transposed" in str(rk.plan(x(500, 64), x(64, 1), device="H100"))
    assert "transposed" not in str(rk.plan(x(500, 64), x(64, 2), device="H100"))


def test_a_plan_explains_itself_without_compiling():
    plan = rk.plan(x(64, 8192), W.T, device="A100")
    assert (plan.shape, plan.dtype, plan.device) == ((64, 8192), BF16, "A100")
    assert "_binary" not in vars(plan.kernels[0])
    for fact in (
        "bfloat16[64, 8192] @ nvfp4[8192, 8192]",
        "many_rows declined: wgmma needs sm_90",
        "2 slices",
    ):
        assert fact in str(plan)
    assert "roofline: 12.67 us on the H100, bound by memory" in str(
        rk.plan(x(8, 8192), W.T, device="H100")
    )
    assert "roofline: 172.23 us on the H100, bound by the tensor" in str(
        rk.plan(x(1024, 8192), W.T, device="H100")
    )
    assert "a strip at a time" in str(rk.plan(normal(1, 160), weights(8, 160).T, strategy="floor"))


def test_a_plans_strategy_gives_the_plan_again():
    for m in (8, 64, 4096):
        plan = rk.plan(x(m, 8192), W.T, device="H100")
        again = rk.plan(x(m, 8192), W.T, device="H100", strategy=plan.strategy)
        assert [kernel.source for kernel in again.kernels] == [
            kernel.source for kernel in plan.kernels
        ]


def test_placeholders_plan_as_data_does():
    a, q = normal(40, 576), weights(160, 576)
    shaped = rk.placeholder(a.shape, F16), rk.placeholder(q.shape, "nvfp4", tile=q.tile).T
    assert str(rk.plan(*shaped, device="H100")) == str(rk.plan(a, q.T, device="H100"))


def test_empty_dims_launch_nothing():
    for a, b in ((x(0, 64), x(64, 4)), (x(3, 0), x(0, 4))):
        assert rk.plan(a, b, device="H100").kernels == ()


@pytest.mark.parametrize(
    ("a", "b", "reason", "strategy"),
    [
        (
            x(8, 8192, dtype=F32),
            W.T,
            "float32 is never narrowed silently; cast with",
            "decode_first",
        ),
        (x(8, 8192), W, "blocks do not run along the contraction", "decode_first"),
        (rk.placeholder((8, 8192), "nvfp4"), W.T, "the left operand decoded first", "FewRows"),
        (x(8, 8192, dtype=np.float64), W.T, "float64 is never narrowed", "floor"),
        (x(512, 96), rk.placeholder((9, 96), "nvfp4", tile=(48, 3)).T, "TMA", "staged"),
        (x(512, 48), rk.placeholder((8, 48), "nvfp4").T, "TMA needs runs and strides", "staged"),
        (x(2, 512, 128), rk.placeholder((2, 8, 128), "nvfp4").T, "not a stack", "staged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_nothing_falls_back_silently(a, b, reason, strategy):
    plan = rk.plan(a, b, device="H100")
    assert str(plan).splitlines()[1].strip().startswith(strategy)
    assert reason in str(plan)


@pytest.mark.parametrize(
    ("card", "strategy", "message"),
    [
        ("A100", rk.FewRows(blocks=2), "needs clusters"),
        ("RTX 4090", rk.FewRows(warps=8), r"needs \d+ bytes of shared"),
        ("T4", "few_rows", "needs sm_80"),
        ("B200", "many_rows", "wgmma needs sm_90, and this card is sm_100"),
    ],
)
def test_a_pinned_strategy_runs_or_fails(card, strategy, message):
    with pytest.raises(rk.MatmulError, match=f"(?s)nothing serves.*declined: .*{message}"):
        rk.plan(x(8, 8192), W.T, device=card, strategy=strategy)


def test_a_product_that_nothing_serves_gives_every_reason():
    huge = rk.placeholder((2**30, 16), "nvfp4")
    with pytest.raises(rk.MatmulError) as caught:
        rk.plan(x(2**30, 16, dtype=np.float64), huge.T, device="H100")
    tried = "decode_first", "many_rows", "staged", "floor"
    assert all(f"{name} declined" in str(caught.value) for name in tried)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rk.placeholder((4, 16), int), "dtype must be"),
        (lambda: rk.placeholder((4, 16), F16, tile=(128, 8)), "such as 'nvfp4' has a tile"),
        (lambda: rk.placeholder((16,), "nvfp4", tile=(128, 8)), "too few dims"),
        (lambda: rk.plan(x(8, 8192), W.T, device="H1000"), "plan also takes the cards.*H100"),
        (lambda: rk.plan(x(2**31, 16), x(16, 2), device="H100"), "at most 1073741824"),
        (
            lambda: rk.matmul(normal(1, 16), la.quantize(normal(1, 16)).T, device="H100"),
            "unknown device",
        ),
        (lambda: rk.ManyRows(rows=24), r"rows must be one of the integers \(16, 32, 48"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_bias_is_planned_too():
    assert rk.plan(x(4096, 8192), W.T, device="H100").strategy == "decode_first"
    assert names(rk.plan(x(4096, 8192), W.T, bias=x(8192), device="H100"))[-1] == "many_rows"
