"""Everyday CUDA kernels give NumPy's results, with no fault."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest

import refkernels as rk
from tests.refkernels.support import needs_nvrtc

pytestmark = needs_nvrtc
RANDOM = np.random.default_rng(0)


@cache
def module(file="everyday.cu"):
    return rk.emulator.RawModule(code=Path(__file__).with_name(file).read_text())


def kernel(name):
    return module().get_function(name)


@pytest.mark.parametrize("name", ["sum_by_tree", "sum_by_shuffles", "sum_by_last_block"])
def test_reductions(name):
    x, out = RANDOM.normal(size=3000), np.zeros(1 + 5)
    for seed in range(2):
        out[0] = 0
        with rk.emulator.shuffled(seed):
            kernel(name)((5,), (128,), (x, len(x), out), shared_mem=128 * 8)
        assert out[0] == pytest.approx(x.sum(), 1e-12)


def test_a_transpose():
    x = RANDOM.normal(size=(45, 70)).astype(np.float32)
    out = np.zeros((70, 45), np.float32)
    report = kernel("transpose")((3, 2), (32, 8), (x, out, *x.shape))
    assert np.array_equal(out, x.T)
    assert report.bank_conflicts == 0


def test_a_bitonic_sort():
    x = RANDOM.integers(-99, 99, (3, 128), np.int32)
    expected = np.sort(x)
    kernel("sort")((3,), (128,), (x,))
    assert np.array_equal(x, expected)


def test_a_stencil():
    x = RANDOM.normal(size=(20, 37))
    kernel("blur")((3, 2), (16, 16), (x, out := np.zeros_like(x), *x.shape))
    padded, weights = np.pad(x, 1, "edge"), np.outer([1, 2, 1], [1, 2, 1]) / 16
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3))
    assert np.allclose(out, (windows * weights).sum((2, 3)), atol=1e-14)


def test_a_histogram():
    x = RANDOM.integers(0, 256, 5000, np.uint8)
    kernel("histogram")((4,), (96,), (x, len(x), out := np.zeros(256, np.uint32)))
    assert np.array_equal(out, np.bincount(x, minlength=256))


def test_a_scan_in_which_each_block_waits_for_the_one_before():
    x, totals = RANDOM.integers(0, 9, 6 * 32, np.int32), np.zeros(1 + 2 * 6, np.int32)
    expected = x.cumsum()
    with rk.emulator.shuffled(1):
        kernel("scan")((6,), (32,), (x, totals))
    assert np.array_equal(x, expected)


@pytest.mark.parametrize("one_warp_at_a_time", [False, True])
@pytest.mark.parametrize("name", ["sum_as_threads_leave", "sum_by_a_call", "sum_by_ballot"])
def test_barriers_among_threads_that_part(name, one_warp_at_a_time):
    x, out = RANDOM.integers(0, 99, 45, np.int32), np.zeros(1, np.int32)
    kernel(name)((1,), (100,), (x, len(x), out), one_warp_at_a_time=one_warp_at_a_time)
    assert out[0] == x.sum()


@pytest.mark.parametrize("one_warp_at_a_time", [False, True])
@pytest.mark.parametrize("name", ["block_reduce", "barrier", "pipeline"])
def test_cudas_own_libraries_raise_no_fault(name, one_warp_at_a_time):
    x, y = RANDOM.integers(0, 99, 128, np.int32), np.zeros(128, np.int32)
    function = module("libraries.cu").get_function(name)
    function((1,), (128,), (x, y), one_warp_at_a_time=one_warp_at_a_time)
    assert (y == x.sum()).all()
