"""Bulk copies and mbarriers across a cluster, each broken kernel beside its mended twin."""

import numpy as np
import pytest

from refkernels.emulator import KernelFault
from tests.refkernels.emulator.running import launch
from tests.refkernels.support import needs_nvrtc

pytestmark = needs_nvrtc
T = np.arange(64)
SHARED = """__shared__ __align__(128) int s[64]; __shared__ long long full;
const unsigned at = __cvta_generic_to_shared(s), bar = __cvta_generic_to_shared(&full);"""


def ptx(text):
    """%0 is the array in shared memory, %1 the mbarrier, and %2 the argument."""
    return f'asm volatile("{{ {text}; }}" :: "r"(at), "r"(bar), "l"(out) : "memory");'


@pytest.mark.parametrize(
    ("copy", "expected"),
    [
        ("cp.async.bulk.global.shared::cta.bulk_group", T),
        ("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.s32", T + 1),
    ],
    ids=["store", "add"],
)
def test_a_bulk_store_ends_at_the_wait_that_is_not_only_for_its_source(copy, expected):
    def run(wait):
        body = f"""{SHARED} s[t] = t; {ptx("fence.proxy.async")} __syncthreads();
        if (t == 0) {{ {ptx(f"{copy} [%2], [%0], 256; cp.async.bulk.commit_group; {wait} 0")} }}
        __syncthreads(); s[t] = 0; out[64 + t] = out[t];"""
        launch(body, out := np.ones(128, np.int32))
        return out[64:]

    assert np.array_equal(run("cp.async.bulk.wait_group"), expected)
    with pytest.raises(KernelFault, match=r"^async.*before the bulk store to it has ended"):
        run("cp.async.bulk.wait_group.read")


def test_a_multicast_reaches_every_block_once_their_mbarriers_are_published():
    def run(publish):
        load = (
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        )
        wait = ".reg .pred p; W: mbarrier.try_wait.parity.shared.b64 p, [%1], 0; @!p bra W"
        body = f"""{SHARED}
        if (t == 0) {{ {ptx("mbarrier.init.shared.b64 [%1], 1")} {publish} }}
        {ptx("barrier.cluster.arrive.relaxed; barrier.cluster.wait")}
        if (t == 0) {ptx("mbarrier.arrive.expect_tx.shared.b64 _, [%1], 256")}
        if (t == 0 && blockIdx.x == 1) {ptx(f"{load} [%0], [%2], 256, [%1], 3")}
        {ptx(wait)} out[64 + 64 * blockIdx.x + t] = s[63 - t];"""
        out = np.arange(192, dtype=np.int32)
        launch(body, out, grid=2, attributes="__cluster_dims__(2, 1, 1)", arch="sm_90a")
        return out[64:]

    assert np.array_equal(run(ptx("fence.mbarrier_init.release.cluster")), np.tile(T[::-1], 2))
    run(ptx("fence.release.sync_restrict::shared::cta.cluster"))
    with pytest.raises(KernelFault, match=r"^race.*after its init"):
        run("")
