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
from refkernels.compile import includes
from refkernels.errors import CompileError

_SLOW_PATHS = b"(C75"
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

    It needs no GPU, and finds CUDA's and CuPy's headers. The result has a `ptx` and a `cubin`. It
    is cached on disk by the source, the files that it includes, the options and NVRTC's version.
    """
    if not isinstance(source, str):
        raise CompileError(f"the source must be text, not a {type(source).__name__}")
    if isinstance(options, str) or not all(isinstance(option, str) for option in options):
        raise CompileError(f"options must be strings in a tuple, as in ('-DN=4',), not {options!r}")
    dialect = () if any(o.startswith(("--std", "-std")) for o in options) else ("--std=c++17",)
    flags, headers = (f"--gpu-architecture={arch}", *dialect, "--generate-line-info", *options), ""
    if includes.uses_headers(source, options):
        nvrtc()  # its error comes before a missing pathfinder's
        flags += includes.library_options()
        if (hashed := includes.hash_headers(source, options)) is None:
            return _split(_compile(source, arch, flags))
        headers = hashed
    return _cached(source, arch, flags, headers)


@lru_cache(maxsize=256)
def _cached(source: str, arch: str, flags: tuple[str, ...], headers: str) -> Binary:
    key = repr((version(), flags, headers, source))
    stored = disk.read("binaries", key)
    if stored is None:
        stored = _compile(source, arch, flags)
        disk.write("binaries", key, stored)
    return _split(stored)


def _split(stored: bytes) -> Binary:
    ptx, _, cubin = stored.partition(b"\0")
    return Binary(ptx.decode(), cubin)


def _compile(source: str, arch: str, flags: tuple[str, ...]) -> bytes:
    """The PTX, a zero byte, and the cubin."""
    api, options = nvrtc(), [flag.encode() for flag in flags]
    _, program = api.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])

    def fetch(size_of: Any, read: Any) -> bytes:
        buffer = bytearray(size_of(program)[1])
        read(program, buffer)
        return bytes(buffer)

    try:
        (status,) = api.nvrtcCompileProgram(program, len(options), options)
        log = fetch(api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog).rstrip(b"\0")
        if status != api.nvrtcResult.NVRTC_SUCCESS or _SLOW_PATHS in log:
            raise CompileError(
                f"NVRTC could not compile for {arch}:\n{log.decode(errors='replace')}"
            )
        ptx = fetch(api.nvrtcGetPTXSize, api.nvrtcGetPTX).rstrip(b"\0")
        return ptx + b"\0" + fetch(api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN)
    finally:
        api.nvrtcDestroyProgram(program)
