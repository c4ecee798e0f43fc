"""Faults planted in small pipelines that use Hopper's instructions."""

import numpy as np
import pytest

import refkernels as rk
from refkernels.compile import nvrtc
from refkernels.emulator import KernelFault, PtxError, TensorMap
from refkernels.kernels.steps import shipped
from tests.refkernels.support import needs_nvrtc

pytestmark = needs_nvrtc

# One warpgroup stores B, multiplies twice, and stores B again. Capitals mark where it may wait.
SMALL = """
extern "C" __global__ void k(float* out) {
  const unsigned b = shared_start(), t = threadIdx.x;
  const Vector ones = {{0x3C003C00, 0x3C003C00, 0x3C003C00, 0x3C003C00}};
  for (unsigned i = t; i < 512; i += 128) store_shared(b + 16 * i, ones);
  FENCE
  __syncthreads();
  float sums[32] = {};
  unsigned a[4];
#pragma unroll 1
  for (unsigned round = 0; round < out[128]; ++round) {
    for (unsigned& pair : a) pair = 0x3C003C00 + round * 0x04000400;
    pin(a), pin(sums), begin_wgmmas();
    wgmma<Type::float16>(sums, a, descriptor(b, 1024));
    commit_wgmmas();
    WAIT_FOR_A
  }
  WAIT_FOR_B
  __syncthreads();
  store_shared(b + 16 * t, Vector{});
  WAIT_FOR_SUMS
  pin(sums);
  out[t] = sums[0] + 1;
}"""
FENCE, WAIT_ALL = 'asm volatile("fence.proxy.async.shared::cta;");', "wait_for_wgmmas<0>();"


def run_small(monkeypatch, rounds, fence=FENCE, a="", b="", sums=""):
    source = SMALL.replace("FENCE", fence).replace("WAIT_FOR_A", a).replace("WAIT_FOR_B", b)
    source = (
        shipped("include/ptx.cuh")
        + shipped("include/hopper.cuh")
        + source.replace("WAIT_FOR_SUMS", sums)
    )
    monkeypatch.setattr(nvrtc, "_SLOW_PATHS", "none: the assembler's repairs are not wanted here")
    out = np.full(129, rounds, np.float32)
    rk.emulator.run(nvrtc.compile_source(source, "sm_90a").ptx, (1,), (128,), (out,), 8192)
    return out[:128]


def test_the_small_pipeline_is_right(monkeypatch):
    assert (run_small(monkeypatch, 2, a=WAIT_ALL) == 16 * (1 + 2) + 1).all()


@pytest.mark.parametrize(
    ("rounds", "steps", "fault"),
    [
        (1, {"fence": "", "a": WAIT_ALL}, r"no fence\.proxy\.async"),
        (1, {"fence": f"if (t == 0) {FENCE}", "a": WAIT_ALL}, r"no fence\.proxy\.async"),
        (2, {"b": WAIT_ALL}, "touches %r.* while a wgmma owns it"),
        (2, {"a": "wait_for_wgmmas<1>();", "b": WAIT_ALL}, "touches %r.* while a wgmma owns it"),
        (1, {"sums": WAIT_ALL}, "in shared memory while a wgmma reads it"),
    ],
)
def test_what_wgmma_owns_is_left_alone(monkeypatch, rounds, steps, fault):
    with pytest.raises(KernelFault, match=f"^async.*{fault}"):
        run_small(monkeypatch, rounds, **steps)


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        ({"strides": (72,)}, "multiples of 16"),
        ({"box": (4, 8)}, "whole 16 bytes"),
        ({"box": (32, 8), "swizzle": 32}, "within the swizzle"),
        ({"box": (8, 257)}, "from 1 to 256"),
        ({"shape": (32,)}, "1 to 5 dims"),
        ({"array": np.zeros(512, np.uint16)[1:]}, "an address"),
    ],
)
def test_a_tensor_map_keeps_the_drivers_limits(change, rule):
    good = {
        "array": np.zeros(512, np.uint16),
        "item_bytes": 2,
        "shape": (32, 8),
        "strides": (64,),
        "box": (8, 8),
    }
    assert TensorMap(**good).swizzle == 0
    with pytest.raises(PtxError, match=rule):
        TensorMap(**good | change)
