"""Programmatic dependent launch: no kernel touches global memory before its wait."""

from dataclasses import replace

import numpy as np
import pytest

import layoutalg as la
import refkernels as rk
from refkernels.bench.sass import disassemble
from refkernels.emulator import KernelFault
from tests.refkernels import fake_cupy
from tests.refkernels.support import (
    F32,
    grouped_reference,
    kernel_for,
    needs_nvdisasm,
    needs_nvrtc,
    normal,
    stacked,
)

FEW = rk.FewRows(dependent=True)
MANY = rk.ManyRows(rows=16, lines=128, arrange=True, dependent=True)
X, Q, IDS = normal(3, 128), stacked(2, 16, 128), np.int32([[0, 1], [1, -1], [1, 1]])


@pytest.mark.sanitize
@pytest.mark.parametrize("strategy", [FEW, replace(MANY, arrange=None)], ids=lambda s: s.name)
def test_routing_the_product_and_mixing(gpu, strategy):
    gpu.require(strategy)
    mix = normal(3, 2, dtype=F32)
    plan = rk.plan(X, Q.T, experts=IDS, mix=mix, strategy=strategy, device="H100")
    assert [kernel.dependent for kernel in plan.kernels] == [True] * 3
    y = gpu.grouped(X, Q, IDS, mix=mix, out_dtype=F32, strategy=strategy)
    gpu.assert_close(y, grouped_reference(X, Q, IDS, mix=mix), 128)


@pytest.mark.parametrize("strategy", [FEW, MANY], ids=lambda s: s.name)
def test_each_product_of_a_graph_reads_the_last_ones_output(gpu, strategy):
    """The weights shift each row by one place, and the two buffers take turns."""
    gpu.require(strategy)
    products = 2 if gpu.cupy is fake_cupy else 100
    ones = np.roll(np.eye(128, dtype=np.uint8), 1, 0) * 2  # the code of 1
    scales = np.full((128, 8), 0x38, np.uint8)
    shift = gpu.put(la.QuantizedTensor.from_packed(ones[:, ::2] | ones[:, 1::2] << 4, scales, 1))
    x = normal(5, 128)
    buffers = gpu.put(x), gpu.put(x)
    rk.linear(buffers[0], shift, out=buffers[1], strategy=strategy)
    gpu.cupy.cuda.Device().synchronize()
    with gpu.cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture(fake_cupy.GLOBAL)
        for i in range(products):
            rk.linear(buffers[i % 2], shift, out=buffers[1 - i % 2], strategy=strategy)
        graph = stream.end_capture()
        graph.launch()
        stream.synchronize()
    assert np.array_equal(buffers[0].get(), np.roll(x, products, 1))


@needs_nvrtc
@pytest.mark.parametrize("name", ["route", "mix", "few_rows"])
def test_a_kernel_that_does_not_wait_is_a_fault(plant, name):
    plant(name, "  wait_for_earlier_kernels<DEPENDENT>();", "")
    with pytest.raises(KernelFault, match=r"^race.*griddepcontrol\.wait"):
        rk.grouped_linear(X, Q, IDS, mix=normal(3, 2), strategy=FEW, device="emulator:sm_90")


@needs_nvdisasm
@pytest.mark.parametrize("strategy", [FEW, MANY], ids=lambda s: s.name)
@pytest.mark.sampled(2)
def test_the_assembler_moves_no_load_before_the_wait(strategy):
    code = disassemble(kernel_for(5, 128, 128, strategy).cubin).instructions
    before = code[: code.index("ACQBULK")]
    assert not any(text.startswith(("LDG", "LD.", "ST.", "STG", "UTMALDG")) for text in before)


def test_it_needs_sm_90():
    with pytest.raises(rk.MatmulError, match="dependent launch needs sm_90"):
        kernel_for(5, 128, 128, FEW, "A100")
