"""`cvt` between float formats, against a search through each format's own numbers."""

import ml_dtypes
import numpy as np
import pytest

from tests.refkernels.emulator.running import launch
from tests.refkernels.support import F16, needs_nvrtc

pytestmark = needs_nvrtc
NARROW = {
    "e2m1": (ml_dtypes.float4_e2m1fn, 4),
    "e4m3": (ml_dtypes.float8_e4m3fn, 8),
    "e5m2": (ml_dtypes.float8_e5m2, 8),
}


@pytest.mark.parametrize("name", NARROW)
def test_pairs_of_narrow_floats_go_there_and_back(name):
    dtype, bits = NARROW[name]
    numbers = np.arange(2 ** (bits - 1), dtype=np.uint8).view(dtype).astype(np.float32)
    numbers = numbers[np.isfinite(numbers)]
    halfway = (numbers[:-1] + numbers[1:]) / 2
    even = numbers[(np.arange(len(halfway)) + 1) // 2 * 2]
    low = np.concatenate([numbers, halfway, np.nextafter(halfway, 0), [1e30, np.inf]], dtype="f4")
    expected = np.concatenate([numbers, even, numbers[:-1], numbers[[-1, -1]]])
    body = f"""asm("{{ .reg .b{2 * bits} pair; cvt.rn.satfinite.{name}x2.f32 pair, %1, %2;"
    "cvt.rn.f16x2.{name}x2 %0, pair; }}" : "=r"(out[t]) : "f"(-low[t]), "f"(low[t]));"""
    out = np.zeros((len(low), 2), F16)
    launch(body, out, low, block=len(low), parameters="int* out, float* low", arch="sm_120a")
    assert np.array_equal(out, np.stack([expected, -expected], 1))


def test_the_low_nibble_is_the_low_half():
    body = """asm("{ .reg .b8 a, b, c, d; mov.b32 {a, b, c, d}, %1; cvt.rn.f16x2.e2m1x2 %0, b; }"
    : "=r"(out[0]) : "r"(0xF300 + t));"""
    launch(body, out := np.zeros(2, F16), block=1, arch="sm_120a")
    assert out.tolist() == [1.5, -6]
