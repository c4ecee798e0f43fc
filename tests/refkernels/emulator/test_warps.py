"""Votes, matches and reductions, over a warp and over a block."""

import numpy as np
import pytest

from refkernels.emulator import KernelFault
from tests.refkernels.emulator.running import launch
from tests.refkernels.support import needs_nvrtc

pytestmark = needs_nvrtc
VALUES = np.random.default_rng(1).integers(-3, 4, 64).astype(np.int32)


def bits(lanes):
    return sum(1 << int(lane) for lane in lanes)


# From a thread's value, and its partners' by lane.
COLLECTIVES = {
    "__ballot_sync(m, v > 0)": lambda v, all_: bits(i for i in all_ if all_[i] > 0),
    "__any_sync(m, v == 3)": lambda v, all_: 3 in all_.values(),
    "__all_sync(m, v > -3)": lambda v, all_: -3 not in all_.values(),
    "__uni_sync(m, v > 2)": lambda v, all_: len({x > 2 for x in all_.values()}) == 1,
    "__match_any_sync(m, v)": lambda v, all_: bits(i for i in all_ if all_[i] == v),
    "__match_all_sync(m, v / 4, &p)": lambda v, all_: bits(all_),
    "__match_all_sync(m, t, &p)": lambda v, all_: 0,
    "__reduce_add_sync(m, v)": lambda v, all_: sum(all_.values()),
    "__reduce_min_sync(m, v)": lambda v, all_: min(all_.values()),
    "__reduce_and_sync(m, v | 8)": lambda v, all_: np.bitwise_and.reduce([*all_.values()]) | 8,
    "__syncthreads_count(v > 0)": lambda v, all_: (VALUES > 0).sum(),
    "__syncthreads_or(t == 40)": lambda v, all_: 1,
    "__syncthreads_and(t != 40)": lambda v, all_: 0,
    "__syncthreads_and(v < 9)": lambda v, all_: 1,
}


@pytest.mark.parametrize("width", [32, 4])
def test_collectives(width):
    body = "int p, v = values[t]; unsigned m = ~0u >> (32 - width) << (t % 32 & -width);" + "".join(
        f"out[{64 * i} + t] = {call};" for i, call in enumerate(COLLECTIVES)
    )
    out = np.zeros((len(COLLECTIVES), 64), np.int64)
    launch(body, out, VALUES, np.int32(width), parameters="long long* out, int* values, int width")
    for (call, expected), results in zip(COLLECTIVES.items(), out, strict=True):
        for t in range(64):
            partners = {i % 32: VALUES[i] for i in range(t & -width, (t & -width) + width)}
            assert results[t] == expected(VALUES[t], partners), call


def test_a_value_from_an_absent_lane_faults_only_if_it_is_used():
    body = "if (t < 12) { int v = __shfl_down_sync(0xfff, out[t], 4); if (t < #) out[t] = v; }"
    with pytest.raises(KernelFault, match=r"^undefined: thread 8 .*lane 12, which takes no part"):
        launch(body.replace("#", "12"), VALUES.copy())
    launch(body.replace("#", "8"), out := VALUES.copy())
    assert np.array_equal(out[:8], VALUES[4:12])
