"""C source to a loaded library, through the machine's C compiler and the cache on disk."""

import ctypes
import os
import platform
import shlex
import shutil
import subprocess
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

from refkernels.compile import cache
from refkernels.errors import CompileError

# Never -ffast-math, which would switch subnormals off for the whole process.
OPTIONS = ("-std=gnu11", "-O2", "-ffp-contract=off", "-fno-tree-vectorize", "-pthread")
_AVX2 = ("AVX2", "FMA3", "F16C")
_FEATURES = {
    "avx512": ("AVX512F", "AVX512BW", "AVX512DQ", "AVX512VL", *_AVX2),
    "avx2": _AVX2,
    "neon": ("ASIMD",),
}
"""What each instruction set needs, as NumPy names it. The fastest is first."""
INSTRUCTION_SETS = tuple(_FEATURES)
_SECONDS = 300


def can_run(instructions: str) -> bool:
    """Whether this processor has an instruction set."""
    found = import_module("numpy._core._multiarray_umath").__cpu_features__
    return all(map(found.get, _FEATURES[instructions]))


def options_for(instructions: str) -> tuple[str, ...]:
    """Each feature by name, so that a binary runs on every processor that has them."""
    if instructions == "neon":
        return ()
    features = (f"-m{name.lower().replace('fma3', 'fma')}" for name in _FEATURES[instructions])
    return *features, "-mtune=haswell"  # GCC's default parks pointers in vector registers


def compiler() -> list[str]:
    """The command in `CC`, or else the first compiler on the path."""
    if os.name != "posix":
        raise CompileError("the CPU kernels need Linux or macOS")
    try:
        named = shlex.split(os.environ.get("CC", ""))
    except ValueError as error:
        raise CompileError(f"CC is {os.environ['CC']!r}, which is no command: {error}") from None
    for command in [named] if named else [["cc"], ["gcc"], ["clang"]]:
        if shutil.which(command[0]):
            return command
    raise CompileError(
        f"CC names the C compiler {named[0]!r}, which was not found"
        if named
        else "no C compiler was found; install gcc or clang, or name one in CC"
    )


def load(source: str, options: tuple[str, ...] = ()) -> ctypes.CDLL:
    """Its functions release the GIL while they run."""
    command = compiler()
    flags = [*OPTIONS, *options, "-shared", "-fPIC", "-fvisibility=default"]
    system = platform.system(), platform.machine(), platform.libc_ver()
    key = repr((_run([*command, "--version"]), command, flags, system, source))
    try:
        # The cache's entry is checked and copied, since loading a damaged file could crash.
        # NFS cannot remove the folder of a file that is loaded.
        with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            path, stored = Path(folder, "kernel.so"), cache.read("binaries", key)
            if stored:
                path.write_bytes(stored)
            else:
                _run([*command, *flags, "-o", str(path), "-x", "c", "-"], source)
            library = ctypes.CDLL(str(path))
            if not stored:
                cache.write("binaries", key, path.read_bytes())
            return library
    except OSError as error:
        raise CompileError(f"what {command[0]} compiled could not be loaded: {error}") from error


def _run(command: list[str], given: str = "") -> str:
    try:
        done = subprocess.run(
            command, input=given, capture_output=True, errors="replace", timeout=_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CompileError(f"the C compiler {command[0]} did not run: {error}") from error
    if done.returncode:
        raise CompileError(
            f"the C compiler {command[0]} failed with status {done.returncode}\n"
            f"{done.stderr[:2000]}".strip()
        )
    return done.stdout
