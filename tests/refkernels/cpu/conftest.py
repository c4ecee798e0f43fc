"""Each instruction set as a device.

Where the Arm ones are not native, they are cross-compiled and run under qemu. Where AVX-512 lacks
VNNI, its one instruction is written out in C, and the rest of that source runs as it is.
"""

import ctypes
import os
import shutil
import struct
import subprocess
from functools import cache
from pathlib import Path

import pytest
from numpy.lib.array_utils import byte_bounds

import layoutalg as la
from refkernels.compile import cache as disk
from refkernels.compile import cc
from refkernels.devices.cpu import device as cpu
from refkernels.devices.cpu.device import load_library
from refkernels.kernels.cpu.instructions import INSTRUCTION_SETS
from refkernels.kernels.steps import shipped

CROSS_COMPILER, QEMU = "aarch64-linux-gnu-gcc", "qemu-aarch64"
HERE = Path(__file__).parent


def _serialize(array):
    if array is None:
        return struct.pack("qq", 0, 0)
    low, high = byte_bounds(array)
    head = struct.pack("qq", high - low, array.ctypes.data - low)
    return head + ctypes.string_at(low, high - low)


def _run_under_qemu(program, kernel, x, w, bias, y, ids):
    is_packed = isinstance(w, la.QuantizedTensor)
    weights = (w.packed, w.scales, w.tensor_scale) if is_packed else (w, None, None)
    given = b"".join(map(_serialize, (kernel.job, *weights, ids, x, bias, y)))
    written = subprocess.run([QEMU, program], input=given, capture_output=True, check=True).stdout
    ctypes.memmove(byte_bounds(y)[0], written, len(written))


@pytest.fixture(scope="session")
def cross_compile(tmp_path_factory):
    @cache
    def program(source, name):
        folder = tmp_path_factory.mktemp(name)
        files = {"kernel.c": source + (HERE / "under_qemu.c").read_text()}
        files["threads.c"] = shipped("cpu/threads.c")
        options = *cc.OPTIONS, *INSTRUCTION_SETS[name].options, "-Wall", "-Werror", "-static"
        key, path = repr((CROSS_COMPILER, options, files)), folder / "a.out"
        if stored := disk.read("binaries", key):
            path.write_bytes(stored)
            path.chmod(0o755)
            return path
        for file, text in files.items():
            (folder / file).write_text(text)
        subprocess.run([CROSS_COMPILER, *options, *files], cwd=folder, check=True)
        disk.write("binaries", key, path.read_bytes())
        return path

    return program


def _load_without_vnni(source, name):
    return load_library((HERE / "without_vnni.h").read_text() + source, "avx512")


@pytest.fixture
def device(isa_name, cross_compile):
    isa = INSTRUCTION_SETS[isa_name]
    with pytest.MonkeyPatch.context() as patch:
        if isa.runs_here():
            pass
        elif isa.name == "vnni" and INSTRUCTION_SETS["avx512"].runs_here():
            patch.setattr(cpu, "load_library", _load_without_vnni)
        elif "neon.h" not in isa.headers:
            pytest.skip(f"this processor has no {isa.name}")
        elif shutil.which(CROSS_COMPILER) and shutil.which(QEMU):
            patch.setattr(cpu, "load_library", cross_compile)
            patch.setattr(cpu, "_run", _run_under_qemu)
        else:
            missing = pytest.fail if os.environ.get("REQUIRE_QEMU") else pytest.skip
            missing(f"{isa.name} needs {CROSS_COMPILER} and {QEMU} here")
        yield f"cpu:{isa.name}"
