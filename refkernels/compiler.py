"""CUDA source to PTX and cubin through NVRTC, which needs no GPU.

CuPy's own compiler call needs a driver and adds `-ftz=true`. Compiling here gives the emulator,
the static figures and the GPU one and the same binary.
"""

import importlib
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from refkernels.errors import CompileError


@dataclass(frozen=True, eq=False)
class Binary:
    """One source, compiled for one architecture."""

    ptx: str
    cubin: bytes


@cache
def nvrtc() -> Any:
    """NVRTC's bindings, with the library loaded."""
    try:
        bindings = importlib.import_module("cuda.bindings.nvrtc")
        bindings.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise CompileError(
            "kernels are compiled by NVRTC, which did not load; on Linux or Windows, run: "
            "pip install 'cuda-bindings==13.*' 'nvidia-cuda-nvrtc==13.*'"
        ) from error
    return bindings


def can_compile() -> bool:
    """Whether NVRTC is here. There is none for macOS."""
    try:
        nvrtc()
    except CompileError:
        return False
    return True


@lru_cache(maxsize=256)
def compile_source(source: str, arch: str) -> Binary:
    """Compile a source that includes no header for an architecture such as "sm_90"."""
    api = nvrtc()
    options = [f"--gpu-architecture={arch}".encode(), b"--std=c++17", b"--generate-line-info"]
    _, program = api.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])

    def fetch(size_of: Any, read: Any) -> bytes:
        buffer = bytearray(size_of(program)[1])
        read(program, buffer)
        return bytes(buffer)

    try:
        (status,) = api.nvrtcCompileProgram(program, len(options), options)
        if status != api.nvrtcResult.NVRTC_SUCCESS:
            log = fetch(api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog).rstrip(b"\0").decode()
            raise CompileError(f"NVRTC could not compile for {arch}:\n{log}")
        ptx = fetch(api.nvrtcGetPTXSize, api.nvrtcGetPTX).rstrip(b"\0").decode()
        return Binary(ptx, fetch(api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN))
    finally:
        api.nvrtcDestroyProgram(program)
