"""Products over named axes, against `numpy.einsum`."""

import re
from dataclasses import replace

import numpy as np
import pytest

import layoutalg as la
import refkernels as rk
from refkernels.hardware import CARDS
from refkernels.planning.plan import candidates
from tests.refkernels.support import F32, normal

EXTENTS = {"b": 2, "m": 5, "p": 3, "r": 3, "k": 16, "n": 7, "q": 2}


def array(axes):
    return normal(*(EXTENTS[axis] for axis in axes.split()))


def einsum(pattern, a, b):
    return np.einsum(re.sub(r"[ ()]", "", pattern), a.astype(float), b.astype(float))


@pytest.mark.parametrize(
    "pattern",
    [
        "m r k, r k n -> m n",
        "r m k, r n k -> n m",
        "b m p k, q k b n -> m q b n p",
        "r k, r n k -> n",
        "m, n -> m n",
        "r k, r k ->",
    ],
)
def test_any_order_of_axes(anywhere, pattern):
    a, b = map(array, pattern.split("->")[0].split(","))
    y = rk.contract(
        pattern, anywhere.put(a), anywhere.put(b), out_dtype=F32, device=anywhere.device
    )
    anywhere.assert_close(anywhere.get(y), einsum(pattern, a, b), 48)


def test_axes_that_do_not_merge_are_read_with_no_copy():
    a, b = array("r m k").transpose(1, 0, 2), array("r k n")
    plan = rk.plan(a, b, pattern="M KB KI, KB KI N -> M N", device="H100")
    assert [kernel.name for kernel in plan.kernels] == ["staged"]
    assert "decode_first declined: it would copy an operand" in str(plan)
    assert [each.strategy.leaf for each in candidates(plan._product, "H100", CARDS["H100"])] == [
        "mma"
    ]
    merged = rk.plan(array("m r k"), b, pattern="M KB KI, KB KI N -> M N", device="H100")
    assert (merged.strategy, merged.kernels) == ("decode_first", ())


@pytest.mark.parametrize("tiled", [False, True])
def test_a_quantized_weight_is_read_as_stored(anywhere, tiled):
    x, q = array("r m k").transpose(1, 0, 2), la.quantize(normal(7, 48))
    q, pattern = q.to_tile_order() if tiled else q, "m r k, n (r k) -> m n"
    there = anywhere.put(x.transpose(1, 0, 2)).transpose(1, 0, 2)
    y = rk.contract(pattern, there, anywhere.put(q), out_dtype=F32, device=anywhere.device)
    anywhere.assert_close(anywhere.get(y), einsum(pattern, x, q.dequantize().reshape(7, 3, 16)), 48)
    assert rk.plan(x, q, pattern=pattern, device="H100").kernels[0].name == "few_rows"


def test_axes_that_stay_together_need_not_end_where_tiles_do(anywhere):
    x, q = normal(2, 3, 20), la.quantize(normal(4, 60), pad=True).to_tile_order()
    there = map(anywhere.put, (x, q))
    y = rk.contract("m h d, n (h d) -> m n", *there, out_dtype=F32, device=anywhere.device)
    anywhere.assert_close(anywhere.get(y), x.reshape(2, 60).astype(float) @ q.dequantize().T, 60)
    with pytest.raises(rk.MatmulError, match=r"axes \('n', 'h', 'd'\) cannot be read in place"):
        rk.plan(
            x, la.quantize(normal(4, 3, 20), pad=True), pattern="m h d, n h d -> m n", device="H100"
        )


def test_an_empty_group_sums_to_zero(anywhere):
    there = map(anywhere.put, (normal(2, 0, 16), normal(4, 0)))
    y = rk.contract("m r k, n (r k) -> m n", *there, device=anywhere.device)
    assert anywhere.get(y).tolist() == [[0] * 4] * 2


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_blocks_along_any_axis_and_a_tensor_scale_for_each_line(anywhere, axis):
    x, q = array("m r k"), la.quantize(array("r k n"), axis=axis, pad=True)
    lines = [1 if d == axis else extent for d, extent in enumerate(q.shape)]
    q = replace(q, tensor_scale=abs(normal(*lines, dtype=F32)))
    pattern = "m r k, r k n -> m n"
    y = rk.contract(
        pattern, anywhere.put(x), anywhere.put(q), out_dtype=F32, device=anywhere.device
    )
    anywhere.assert_close(anywhere.get(y), einsum(pattern, x, q.dequantize()), 48)


def test_broadcast_axes_a_grouped_output_and_a_semiring(anywhere):
    a, b, out = normal(5, 3, 1, 4), normal(6, 4, 7), np.zeros((15, 7), F32)
    options = {"accumulate": True, "semiring": "max-sum", "device": anywhere.device}
    there = map(anywhere.put, (a, b))
    y = rk.contract("m p r k, r k n -> (m p) n", *there, out=anywhere.put(out), **options)
    best = (a.astype(F32)[..., None] + b.astype(F32)).max(axis=(2, 3)).reshape(15, 7)
    assert (anywhere.get(y) == np.maximum(best, 0)).all()


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("M R K, K R N -> M N", r"contracts \('R', 'K'\) and the right one \('K', 'R'\)"),
        ("M R K, S K N -> M N", r"contracts \('R', 'K'\) and the right one \('S', 'K'\)"),
        ("M R K, R N K -> M N", "axis 'K' has extent 4 in one space and 5"),
        ("M K K, K K N -> M N", "axis 'K' occurs twice"),
        ("M R K, R K N -> M Z", "no axis 'Z'"),
        ("mrk, rkn -> mn", r"names 1 dims of a, which has shape \(3, 4, 4\); use spaces"),
        ("M R K, R K (N P) -> M N P", r"nothing gives the extents of \['N', 'P'\]"),
        ("M R K, R K (M P) -> M P", "do not make a dim of 5"),
        ("M R K, R K N", "a pattern names the axes"),
        ("M (R K, R K N -> M N", "a pattern names the axes"),
        (["M"], "a pattern names the axes"),
    ],
)
def test_mistakes_are_refused_by_name(pattern, cause):
    with pytest.raises(rk.MatmulError, match=cause):
        rk.contract(pattern, normal(3, 4, 4), normal(4, 4, 5))
