import numpy as np
import pytest

import layoutalg as la
import refkernels as rk
from tests.refkernels.support import F16, F32, normal

FOLDS = {"min-sum": np.minimum, "max-sum": np.maximum}
both = pytest.mark.parametrize("semiring", FOLDS)


def expected(a, b, semiring):
    a, b = (x.dequantize() if isinstance(x, la.QuantizedTensor) else x.astype(F32) for x in (a, b))
    return FOLDS[semiring].reduce(a[..., None] + b[..., None, :, :], axis=-2)


def away_from_zero(semiring, *shape):
    """A zero that came from past an edge would win."""
    return (abs(normal(*shape)) + 1) * (1 if semiring == "min-sum" else -1)


@both
@pytest.mark.parametrize("quantized", [False, True])
def test_places_past_an_edge_give_the_identity(anywhere, semiring, quantized):
    a, b = away_from_zero(semiring, 2, 5, 41), away_from_zero(semiring, 41, 7)
    b = la.quantize(b, axis=0, pad=True) if quantized else b
    assert (
        anywhere.matmul(a, b, out_dtype=F32, semiring=semiring) == expected(a, b, semiring)
    ).all()


@pytest.mark.parametrize(
    ("semiring", "strategy"),
    [
        ("min-sum", "matmul_interleaved"),
        ("max-sum", "matmul_simple_barrier_cyclic_interleaved"),
        ("min-sum", "matmul_simple_barrier_cooperative_unit"),
    ],
)
def test_both_scalar_leaves_under_each_loader(card, semiring, strategy):
    a, q = away_from_zero(semiring, 5, 72), la.quantize(away_from_zero(semiring, 9, 72), pad=True)
    y = card.matmul(a, q.to_tile_order().T, out_dtype=F32, semiring=semiring, strategy=strategy)
    assert (y == expected(a, q.T, semiring)).all()


@both
def test_mm_ignores_out_and_mma_folds_into_it(anywhere, semiring):
    a, b, before = normal(5, 3), normal(3, 7), 2 * normal(5, 7, dtype=F32)
    product = expected(a, b, semiring)
    afresh = anywhere.matmul(
        a, b, out=anywhere.put(np.full((5, 7), np.nan, F32)), semiring=semiring
    )
    assert (afresh == product).all()
    folded = anywhere.matmul(
        a, b, out=anywhere.put(before.copy()), accumulate=True, semiring=semiring
    )
    assert (folded == FOLDS[semiring](before, product)).all()


@both
def test_infinity_nan_and_an_empty_k(anywhere, semiring):
    identity = np.inf if semiring == "min-sum" else -np.inf
    a = np.float64(
        [[identity, identity, identity], [1e-300, np.nan, 2], [1e-300, identity, identity]]
    )
    y = anywhere.matmul(a, np.zeros(3), semiring=semiring)
    np.testing.assert_array_equal(y, [identity, np.nan, 1e-300])
    assert (
        anywhere.matmul(np.ones((2, 0), F16), np.ones((0, 3), F16), semiring=semiring) == identity
    ).all()


@pytest.mark.parametrize(
    "strategy",
    ["few_rows", rk.ManyRows(), "decode_first", "staged", "matmul_simple_cyclic_cmma"],
    ids=str,
)
def test_what_cannot_do_a_semiring_declines(strategy):
    x, q = rk.placeholder((8, 128), F16), rk.placeholder((8, 128), "nvfp4")
    with pytest.raises(rk.MatmulError, match="cannot do min-sum"):
        rk.plan(x, q.T, semiring="min-sum", strategy=strategy, device="H100")


def test_an_unknown_semiring():
    with pytest.raises(rk.MatmulError, match=r"one of \['sum-product', 'min-sum', 'max-sum'\]"):
        rk.matmul(normal(2, 2), normal(2, 2), semiring="tropical")
