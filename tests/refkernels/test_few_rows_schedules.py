"""The few-rows kernel under the scheduler: splits of k, routed experts, and planted faults."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import refkernels as rk
from refkernels.devices.emulated import Emulated
from refkernels.dispatch import calls
from refkernels.emulator import KernelFault
from refkernels.hardware import CARDS
from refkernels.kernels.scheduler import COUNTERS
from tests.refkernels import fake_cupy
from tests.refkernels.support import (
    BF16,
    F32,
    grouped_reference,
    integers,
    needs_nvrtc,
    normal,
    reference,
    stacked,
    weights,
)

SHARED = rk.FewRows(warps=4, ways=3)
CLUSTERED = rk.FewRows(warps=2, blocks=2, ways=2)
few_examples = settings(max_examples=2, suppress_health_check=list(HealthCheck))
experts_of = cache(stacked)


@pytest.fixture
def small_card(monkeypatch):
    """An emulated card so small that a block takes several tiles. Gives each launch's report."""
    reports, hardware = [], replace(CARDS["H100"], multiprocessors=3)

    def launch(self, kernel, args):
        reports.append(self.run(kernel, args))
        assert not any(
            a.any() for name, a in zip(kernel.args, args, strict=True) if name is COUNTERS
        )

    monkeypatch.setattr(Emulated, "hardware", property(lambda _: hardware, lambda *_: None), False)
    monkeypatch.setattr(Emulated, "launch", launch)
    calls.forget_plans()
    yield reports
    calls.forget_plans()


def in_two_orders(work):
    with rk.emulator.shuffled(1):
        first = work()
    with rk.emulator.shuffled(2):
        assert work().tobytes() == first.tobytes()
    return first


@few_examples
@example(m=19, n=300, k=1100, split=replace(CLUSTERED, ways=3, prefetch=True))
@given(
    m=st.integers(1, 40),
    n=st.integers(1, 600),
    k=st.integers(500, 2600),
    split=st.builds(
        rk.FewRows,
        warps=st.sampled_from([2, 4, 1]),
        blocks=st.sampled_from([1, 2]),
        ways=st.sampled_from([3, 2, 16]),
        resident=st.sampled_from([2, 1]),
        ahead=st.sampled_from([1, 2]),
        prefetch=st.booleans(),
    ),
)
def test_any_split_gives_the_product_and_the_same_bits(card, small_card, m, n, k, split):
    card.require(split)
    x, q, bias = normal(m, k, dtype=BF16), weights(n, k), normal(n)
    y = in_two_orders(lambda: card.linear(x, q, bias, out_dtype=F32, strategy=split))
    card.assert_close(y, reference(x, q.T) + bias, k)


def test_a_stack_is_split_and_each_sum_is_accumulated_once(card, small_card):
    x, q, out = normal(4, 3, 1536), experts_of(4, 100, 1536), normal(4, 3, 100, dtype=F32)
    y = card.matmul(x, q.T, out=card.put(out.copy()), accumulate=True, strategy=SHARED)
    card.assert_close(y, reference(x, q.T) + out, 1536)


@pytest.mark.parametrize(
    ("scheme", "k", "split"), [("mxfp4", 2880, SHARED), ("nvfp4", 768, CLUSTERED)], ids=str
)
@pytest.mark.sampled(2)
@few_examples
@example(ids=[0, 1, 1, 1, 3, -1, 4, 1, 1, 3, 0, 0])
@given(ids=st.lists(st.sampled_from([0, 1, 1, 1, 3, -1, 4]), min_size=12, max_size=12))
def test_any_routing_gives_the_product_and_the_same_bits(card, small_card, scheme, k, split, ids):
    card.require(split)
    q, ids = experts_of(4, 70, k, scheme), np.int32(ids).reshape(6, 2)
    x, bias = normal(6, k, dtype=BF16), normal(4, 70, dtype=BF16)
    y = in_two_orders(lambda: card.grouped(x, q, ids, bias, out_dtype=F32, strategy=split))
    card.assert_close(y, grouped_reference(x, q, ids, bias), k)


@pytest.mark.parametrize("ids", [[2] * 40, [9] * 40, [0, 1, 2, 3] * 10], ids=["one", "none", "all"])
def test_a_row_for_each_slot_mixed_whichever_experts_are_used(card, ids):
    q, ids = experts_of(4, 40, 256, tile=(128, 8)), np.int32(ids).reshape(20, 2)
    x, mix = normal(20, 2, 256), normal(20, 2, dtype=F32)
    y = card.grouped(x, q, ids, mix=mix, out_dtype=F32, strategy="few_rows")
    card.assert_close(y, grouped_reference(x, q, ids, mix=mix), 256)


@needs_nvrtc
def test_a_busy_expert_is_read_once_and_an_idle_one_never(small_card):
    q, ids = experts_of(8, 64, 1024), np.int32([[5, 2], [2, 5], [2, 2]])
    rk.grouped_linear(normal(3, 1024), q, ids, device="emulator:sm_90")
    _, product = small_card
    assert product.sectors_by_arg[1:3] == [each.nbytes // 4 // 32 for each in (q.packed, q.scales)]
    assert product.bank_conflicts == 0


def test_one_graph_stays_right_when_the_ids_change(gpu):
    x, q = normal(2, 1536), experts_of(4, 40, 1536)
    operands = gpu.put(x), gpu.put(q), gpu.put(np.zeros((2, 2), np.int32))
    options = {"out": gpu.put(np.zeros((2, 2, 40), F32)), "strategy": SHARED}
    rk.grouped_linear(*operands, **options)
    gpu.cupy.cuda.Device().synchronize()
    with gpu.cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture(fake_cupy.GLOBAL)
        rk.grouped_linear(*operands, **options)
        graph = stream.end_capture()
        for ids in np.int32([[[0, 1], [2, 3]], [[3, -1], [3, 3]]]):
            operands[2][...] = gpu.put(ids)
            graph.launch()
            stream.synchronize()
            gpu.assert_close(options["out"].get(), grouped_reference(x, q, ids), 1536)


def test_two_streams_split_their_sums_at_once(gpu):
    x, q = integers(3, 64, 1536)
    xs, there, ys = (gpu.put(x), gpu.put(-x)), gpu.put(q), ([], [])
    streams = [gpu.cupy.cuda.Stream(non_blocking=True) for _ in xs]
    gpu.cupy.cuda.Device().synchronize()
    for _ in range(1 if gpu.cupy is fake_cupy else 200):
        for stream, rows, found in zip(streams, xs, ys, strict=True):
            with stream:
                found.append(rk.linear(rows, there, out_dtype=F32, strategy=SHARED))
    gpu.cupy.cuda.Device().synchronize()
    for sign, found in zip((1, -1), ys, strict=True):
        assert all(np.array_equal(y.get(), sign * reference(x, q.T)) for y in found)


@needs_nvrtc
@pytest.mark.parametrize(
    ("split", "old", "new", "fault"),
    [
        (SHARED, "wait_for_copies<STAGES - 2>();", "wait_for_copies<STAGES - 1>();", "async"),
        (SHARED, "__syncthreads();  // this step's", "__syncwarp();  //", "race"),
        (SHARED, "weights_to(t, turn, i)", "weights_to(t, turn % 3, i)", "(race|async)"),
        (SHARED, "__syncthreads();  // the partial", "//", "race"),
        (SHARED, "weights_inside(t, step, i));", "true);", "out-of-bounds"),
        (SHARED, "if (rows[i] >= m) continue;", "", "out-of-bounds"),
        (SHARED, "CLUSTER == 1 ? __syncthreads() :", "", "(race|async)"),
        (
            CLUSTERED,
            "sync_cluster<CLUSTER>();\n  if",
            "cluster_arrive_relaxed<2>(); cluster_wait<2>(); if",
            "race",
        ),
        (CLUSTERED, "arrive.release;", "arrive.relaxed;", "race"),
        (SHARED, "atom.acq_rel.gpu", "atom.acquire.gpu", "race"),
        (SHARED, "atom.acq_rel.gpu", "atom.acq_rel.cta", "race"),
        (SHARED, "__syncwarp();  // one lane releases", "//", "race"),
        (SHARED, "slots[worker + tile]", "slots[worker]", "race"),
        (SHARED, "last - first + 1))", "last - first))", "race"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.usefixtures("small_card")
@pytest.mark.sampled(7)
def test_planted_faults(plant, split, old, new, fault):
    plant("few_rows", old, new)
    with pytest.raises(KernelFault, match=f"^{fault}") as caught:
        rk.linear(*integers(7, 232, 2560), out_dtype=F32, strategy=split, device="emulator:sm_90")
    assert "few_rows.cu:" in caught.value.line
