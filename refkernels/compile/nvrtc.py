"""CUDA source to PTX and cubin through NVRTC, which needs no GPU.

CuPy's own compiler call needs a driver and adds `-ftz=true`. Compiling here gives the emulator,
the static figures and the GPU one and the same binary.
"""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from refkernels.compile import cache as disk
from refkernels.errors import CompileError

_SLOW_PATHS = "(C75"
"""The assembler only mentions these: that it serialised wgmma, or ignored setmaxnreg."""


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
            "CUDA kernels need NVRTC, which exists for Linux and Windows and did not load; in the "
            "checkout, run: pip install '.[emulator]', or with a GPU '.[cuda]' ('.[cuda12]' under "
            "a CUDA 12 driver)"
        ) from error
    return bindings


def version() -> tuple[int, int]:
    """NVRTC's, as in (13, 0). Where several are installed, the newest is the one that loads."""
    _, major, minor = nvrtc().nvrtcVersion()
    return major, minor


def can_compile() -> bool:
    """Whether NVRTC is here. There is none for macOS."""
    try:
        nvrtc()
    except CompileError:
        return False
    return True


def compile_source(source: str, arch: str, *, options: Sequence[str] = ()) -> Binary:
    """Compile a source for an architecture such as "sm_90", with any further NVRTC `options`.

    It needs no GPU. The result has a `ptx` and a `cubin`, and is cached on disk by the source,
    the options and NVRTC's version. The text of an included file is no part of that key.
    """
    if not isinstance(source, str):
        raise CompileError(f"the source must be text, not a {type(source).__name__}")
    if isinstance(options, str) or not all(isinstance(option, str) for option in options):
        raise CompileError(f"options must be strings in a tuple, as in ('-DN=4',), not {options!r}")
    dialect = () if any(o.startswith(("--std", "-std")) for o in options) else ("--std=c++17",)
    return _cached(source, arch, (*dialect, "--generate-line-info", *options))


@lru_cache(maxsize=256)
def _cached(source: str, arch: str, options: tuple[str, ...]) -> Binary:
    flags = [option.encode() for option in (f"--gpu-architecture={arch}", *options)]
    key = repr((version(), flags, source))
    stored = disk.read("binaries", key)
    if stored is None:
        stored = _compile(source, arch, flags)
        disk.write("binaries", key, stored)
    ptx, _, cubin = stored.partition(b"\0")
    return Binary(ptx.decode(), cubin)


def _compile(source: str, arch: str, options: list[bytes]) -> bytes:
    """The PTX, a zero byte, and the cubin."""
    api = nvrtc()
    _, program = api.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])

    def fetch(size_of: Any, read: Any) -> bytes:
        buffer = bytearray(size_of(program)[1])
        read(program, buffer)
        return bytes(buffer)

    try:
        (status,) = api.nvrtcCompileProgram(program, len(options), options)
        log = fetch(api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog).rstrip(b"\0").decode()
        if status != api.nvrtcResult.NVRTC_SUCCESS or _SLOW_PATHS in log:
            raise CompileError(f"NVRTC could not compile for {arch}:\n{log}")
        ptx = fetch(api.nvrtcGetPTXSize, api.nvrtcGetPTX).rstrip(b"\0")
        return ptx + b"\0" + fetch(api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN)
    finally:
        api.nvrtcDestroyProgram(program)
