"""C source to a loaded library, through the machine's C compiler and the cache on disk."""

import ctypes
import os
import platform
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from refkernels.compile import cache
from refkernels.errors import CompileError

# Never -ffast-math, which would switch subnormals off for the whole process.
OPTIONS = ("-std=gnu11", "-O2", "-ffp-contract=off", "-fno-tree-vectorize", "-pthread")
_SECONDS = 300
_CLOSE_ON_EXEC = 1
"""`MFD_CLOEXEC`. Pythons that were built for old systems, as conda's are, lack it in `os`."""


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
    """Compile C or take it from the cache, and load it. Its functions release the GIL."""
    command = compiler()
    flags = [*OPTIONS, *options, "-shared", "-fPIC", "-fvisibility=default"]
    system = platform.system(), platform.machine(), platform.libc_ver()
    key = repr((_run([*command, "--version"]), command, flags, system, source))
    try:
        # NFS cannot remove the folder of a file that is loaded.
        with TemporaryDirectory(ignore_cleanup_errors=True) as name:
            folder = Path(name)
            stored = cache.read("binaries", key)  # checked, since a damaged file could crash
            binary = stored or _compile([*command, *flags], source, folder)
            library = _open_binary(binary, folder / "loaded.so")
    except OSError as error:
        raise CompileError(f"what {command[0]} compiled could not be loaded: {error}") from error
    if not stored:
        cache.write("binaries", key, binary)
    return library


def _compile(command: list[str], source: str, folder: Path) -> bytes:
    """The source goes in a file. A child that is forked meanwhile would hold a pipe open."""
    (folder / "kernel.c").write_text(source, "utf-8")
    _run([*command, "-o", str(folder / "kernel.so"), str(folder / "kernel.c")])
    return (folder / "kernel.so").read_bytes()


def _open_binary(binary: bytes, path: Path) -> ctypes.CDLL:
    """On Linux the bytes stay in memory, so that a folder which is mounted `noexec` does no harm.

    The loader knows a library by its path, and a descriptor's number is used again, hence the link.
    """
    if sys.platform != "linux":
        path.write_bytes(binary)
        return ctypes.CDLL(str(path))
    with open(ctypes.CDLL(None).memfd_create(b"refkernels", _CLOSE_ON_EXEC), "wb") as memory:
        memory.write(binary)
        memory.flush()
        path.symlink_to(f"/proc/self/fd/{memory.fileno()}")
        return ctypes.CDLL(str(path))


def _run(command: list[str]) -> str:
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CompileError(f"the C compiler {command[0]} did not run: {error}") from error
    if done.returncode:
        raise CompileError(
            f"the C compiler {command[0]} failed with status {done.returncode}\n"
            f"{done.stderr[:2000]}".strip()
        )
    return done.stdout
