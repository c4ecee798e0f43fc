"""NVRTC, with no GPU."""

import pytest

import refkernels as rk
from tests.refkernels.support import needs_nvrtc

STORES_N = 'extern "C" __global__ void k(int* y) { *y = N; }'


@needs_nvrtc
def test_options_reach_nvrtc_and_are_part_of_the_key():
    for options, n in ((("-DN=1234",), "1234"), (["-DN=4321", "-std=c++20"], "4321")):
        assert n in rk.compile_source(STORES_N, "sm_90", options=options).ptx
    with pytest.raises(rk.CompileError, match="--no-such-option"):
        rk.compile_source(STORES_N, "sm_90", options=("--no-such-option",))
    with pytest.raises(rk.CompileError, match="strings in a tuple"):
        rk.compile_source(STORES_N, "sm_90", options="-DN=1")
