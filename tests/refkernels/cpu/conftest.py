"""Each instruction set as a device. Where NEON is not native, it is cross-compiled for qemu."""

import ctypes
import os
import shutil
import struct
import subprocess
from functools import cache
from pathlib import Path

import pytest
from numpy.lib.array_utils import byte_bounds

from refkernels.compile import cc
from refkernels.devices.cpu import device as cpu
from refkernels.dispatch import calls
from refkernels.kernels.steps import shipped

CROSS_COMPILER, QEMU = "aarch64-linux-gnu-gcc", "qemu-aarch64"


def _sent(array):
    if array is None:
        return struct.pack("qq", 0, 0)
    low, high = byte_bounds(array)
    return struct.pack("qq", high - low, array.ctypes.data - low) + ctypes.string_at(
        low, high - low
    )


def _run_under_qemu(program, kernel, x, q, bias, y, ids):
    buffers = kernel.job, x, q.packed, q.scales, q.tensor_scale, bias, y, ids
    given = b"".join(map(_sent, buffers))
    written = subprocess.run([QEMU, program], input=given, capture_output=True, check=True).stdout
    ctypes.memmove(byte_bounds(y)[0], written, len(written))


@pytest.fixture(scope="session")
def cross_compiled(tmp_path_factory):
    @cache
    def program(source):
        folder = tmp_path_factory.mktemp("neon")
        main = Path(__file__).with_name("under_qemu.c").read_text()
        (folder / "kernel.c").write_text(source + main)
        (folder / "threads.c").write_text(shipped("cpu/threads.c"))
        options = *cc.OPTIONS, "-Wall", "-Werror", "-static"
        subprocess.run([CROSS_COMPILER, *options, "kernel.c", "threads.c"], cwd=folder, check=True)
        return folder / "a.out"

    return program


@pytest.fixture(scope="module", params=cc.INSTRUCTION_SETS)
def device(request, cross_compiled):
    with pytest.MonkeyPatch.context() as patch:
        if not cc.can_run(request.param):
            if request.param != "neon":
                pytest.skip(f"this processor has no {request.param}")
            if not (shutil.which(CROSS_COMPILER) and shutil.which(QEMU)):
                missing = pytest.fail if os.environ.get("REQUIRE_QEMU") else pytest.skip
                missing(f"NEON needs {CROSS_COMPILER} and {QEMU} here")
            patch.setattr(cpu.Cpu, "load", lambda self, kernel: cross_compiled(kernel.source))
            patch.setattr(cpu, "_run", _run_under_qemu)
        yield f"cpu:{request.param}"
    calls.forget_plans()
