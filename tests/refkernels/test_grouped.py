"""`grouped_linear`: its rules, its floor, and the routing that the fast kernels share."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import layoutalg as la
import refkernels as rk
from refkernels import devices
from refkernels.hardware import CARDS
from refkernels.kernels.cuda.grouped import passes
from refkernels.kernels.routine import Route
from refkernels.problem.lowering import lower
from tests.refkernels.support import (
    BF16,
    F16,
    F32,
    grouped_reference,
    needs_nvrtc,
    normal,
    stacked,
)

Q, X, BIAS = stacked(4, 5, 48), normal(3, 48, dtype=F32), normal(4, 5)
IDS = np.int32([[3, 0], [-1, 4], [3, 3]])


@pytest.mark.parametrize("mixed", [False, True])
def test_a_row_meets_its_experts_and_an_id_out_of_range_gives_zeros(anywhere, mixed):
    mix = np.float32([[0.5, 2], [np.nan, np.inf], [1, -3]]) if mixed else None
    y = anywhere.grouped(X, Q, IDS, BIAS, mix=mix)
    anywhere.assert_close(y, grouped_reference(X, Q, IDS, BIAS, mix), 48)
    assert y.dtype == F32
    assert not y[1].any()


def test_a_row_for_each_slot_in_float64_by_integer_weights(anywhere):
    x, q = normal(3, 2, 32, dtype=np.float64), la.quantize(normal(4, 5, 32), scheme="int8")
    y = anywhere.grouped(x, q, IDS)
    assert np.allclose(y, grouped_reference(x, q, IDS), rtol=1e-12, atol=1e-12)


def test_sorted_rows_with_offsets(anywhere):
    x, ids = normal(6, 48, dtype=F32), np.int32([[-1], [0], [0], [3], [3], [-1]])
    y = anywhere.grouped(x, Q, bias=BIAS, offsets=np.int32([1, 3, 3, 3, 5]))
    anywhere.assert_close(y, grouped_reference(x, Q, ids, BIAS)[:, 0], 48)


@pytest.mark.parametrize("strategy", ["floor", "few_rows"])
def test_offsets_that_decrease_on_the_device_give_only_nan(gpu, strategy):
    x, offsets = gpu.put(normal(6, 48)), gpu.put(np.int32([0, 4, 2, 6, 6]))
    out = gpu.put(np.zeros((6, 5), F16))
    rk.grouped_linear(x, gpu.put(Q), offsets=offsets, out=out, strategy=strategy)
    assert np.isnan(out.get()).all()


@pytest.mark.parametrize("device", ["cpu", pytest.param("emulator:sm_75", marks=needs_nvrtc)])
def test_every_operand_at_odd_strides(device):
    x, ids, bias = normal(48, 3).T[::-1], IDS.T.copy().T[:, ::-1], normal(5, 4).T
    mix, whole = normal(2, 3, dtype=BF16).T, np.full((5, 7), 9, F32)
    out = rk.grouped_linear(x, Q, ids, bias, mix=mix, out=whole.T[1::2], device=device)
    assert np.allclose(out, grouped_reference(x, Q, ids, bias, mix), rtol=1e-5, atol=1e-5)
    assert (whole.T[::2] == 9).all()


def test_no_tokens(anywhere):
    assert anywhere.grouped(X[:0], Q, IDS[:0], BIAS).shape == (0, 2, 5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"experts": IDS.astype(np.int64)}, r"experts is int64 of shape \(3, 2\).*int32"),
        ({"experts": IDS[0]}, r"experts has shape \(2,\) and x \(3, 48\)"),
        ({"experts": IDS[:2]}, r"experts has shape \(2, 2\) and x \(3, 48\)"),
        ({"experts": IDS[:, :0]}, "top_k at least 1"),
        ({"experts": IDS.tolist()}, "experts must be a NumPy or CuPy array, not a list"),
        ({"experts": None}, "either experts, or offsets"),
        ({"offsets": np.zeros(5, np.int32)}, "either experts, or offsets"),
        ({"experts": None, "offsets": np.zeros(4, np.int32)}, r"offsets \(5,\).*offsets \(4,\)"),
        ({"experts": None, "offsets": np.int32([0, 2, 1, 3, 3])}, "must not decrease"),
        ({"x": normal(3, 3, 48)}, r"\(3, 2\) and x \(3, 3, 48\)"),
        ({"x": X[:, :32]}, r"\(3, 32\).*\(4, 5, 48\) needs k=48"),
        ({"q": Q[0]}, r"\[experts, n, k\].*layoutalg.stack"),
        ({"bias": BIAS[0]}, r"bias has shape \(5,\).*\(4, 5\)"),
        ({"mix": normal(3, 1)}, r"mix has shape \(3, 1\).*\(3, 2\)"),
        ({"mix": IDS}, "mix is int32"),
        ({"out": np.empty((3, 5), F32)}, r"out has shape \(3, 5\).*\(3, 2, 5\)"),
        ({"mix": X[:, :2], "x": X.copy(), "out": X[:, :5]}, "out shares memory with mix"),
        ({"strategy": "staged", "device": "emulator:sm_90"}, "takes no routed experts"),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises(rk.MatmulError, match=message):
        rk.grouped_linear(**{"x": X, "q": Q, "experts": IDS} | changes)


def test_a_plan_needs_no_data():
    x, q = rk.placeholder((4, 2048), F32), rk.placeholder((128, 1536, 2048), "nvfp4")
    ids, mix = rk.placeholder((4, 8), "int32"), rk.placeholder((4, 8), F32)
    plan = rk.plan(x, q.T, experts=ids, mix=mix, device="H100")
    assert (plan.shape, plan.kernels[-1].name) == ((4, 1536), "mix")
    assert "by experts[4, 8] and mix[4, 8]" in str(plan)


def check_routing(place, ids, experts, rows):
    """Runs the routing alone, and compares it with a stable sort."""
    x, q = rk.placeholder((len(ids), 16), F16), rk.placeholder((experts, 3, 16), "nvfp4")
    problem = lower(rk.plan(x, q.T, experts=ids, device="A100")._product)[0]
    buffers = {"ids": place.put(ids), "y": place.put(np.ones((ids.size, 3), F16))}
    device = devices.resolve(place.device, buffers)
    route = passes.add_routing(Route("", ()), problem, device.hardware or CARDS["A100"], rows)
    for scratch in route.scratch:
        buffers[scratch.buffer] = place.put(np.full(scratch.layout.shape, -7, np.int32))
    device.launch(route.steps[0], device.arguments(route.steps[0], buffers))

    pairs = (np.flatnonzero(ids == e).tolist() for e in range(experts))
    slices = [(e, p[i : i + rows]) for e, p in enumerate(pairs) for i in range(0, len(p), rows)]
    found = {name: place.get(array) for name, array in buffers.items()}
    assert found[passes.SLICE_COUNT].item() == len(slices)
    assert found[passes.SLICES][: len(slices)].tolist() == [[e, len(p)] for e, p in slices]
    assert found[passes.SORTED][: len(slices)].tolist() == [
        (p + [-1] * rows)[:rows] for _, p in slices
    ]
    assert (((ids >= 0) & (ids < experts)).ravel() == found["y"].T).all()


def test_routing_is_a_stable_sort(card):
    @settings(max_examples=6)
    @given(
        st.lists(
            st.tuples(st.integers(-1, 5), st.sampled_from([0, 0, 3, 2**31 - 1])),
            min_size=2,
            max_size=40,
        )
    )
    def holds(ids):
        check_routing(card, np.int32(ids), 5, 8)

    holds()


@pytest.mark.parametrize(("tokens", "experts"), [(150, 34), (1100, 2)])
def test_routing_many_pairs_or_experts(card, tokens, experts):
    ids = np.random.default_rng(0).integers(-1, experts, (tokens, 2), np.int32)
    check_routing(card, ids, experts, 16)
