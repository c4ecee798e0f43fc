"""The files that a CUDA source includes: where NVRTC finds them, and a hash of the user's own."""

import importlib
import importlib.util
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path

_INCLUDE = re.compile(rb'(?:^[ \t]*#\s*include\b|__has_include\s*\()\s*(?:[<"]([^>"\n]+))?', re.M)
"""The group is empty where a macro names the file."""


def uses_headers(source: str, options: Sequence[str]) -> bool:
    return bool(_INCLUDE.search(source.encode()) or _pre_included(options))


@cache
def library_options() -> tuple[str, ...]:
    """`-I` options for CUDA's headers, and for CuPy's own if it is installed."""
    find = importlib.import_module("cuda.pathfinder").find_nvidia_header_directory
    folders = [find("cudart"), find("cccl")]
    with suppress(ValueError):  # a module that was not imported from a file has no spec
        if (cupy := importlib.util.find_spec("cupy")) and cupy.origin:
            folders.append(Path(cupy.origin).parent / "_core" / "include")
    return tuple(f"-I{folder}" for folder in folders if folder)


def hash_headers(source: str, options: Sequence[str]) -> str | None:
    """Hash each file that the source may include from the current folder or an `-I` folder.

    Returns None if a macro names a file, since only the preprocessor knows which.
    """
    folders = [Path(), *map(Path, _values_of("-I|--?include-path", options))]
    wanted = [(name, Path()) for name in _pre_included(options) + _named_in(source.encode())]
    digest, seen = sha256(), set()
    while wanted:
        name, own_folder = wanted.pop()
        if not name:
            return None
        for path in (folder / name for folder in (own_folder, *folders)):
            if os.path.isfile(path) and path.resolve() not in seen:
                seen.add(path.resolve())
                text = path.read_bytes()
                digest.update(os.fsencode(path.resolve()) + sha256(text).digest())
                wanted += [(each, path.parent) for each in _named_in(text)]
    return digest.hexdigest()


def _named_in(text: bytes) -> list[str]:
    return [os.fsdecode(name) for name in _INCLUDE.findall(text)]


def _pre_included(options: Sequence[str]) -> list[str]:
    return _values_of("-include(?!-path)|--?pre-include", options)


def _values_of(flag: str, options: Sequence[str]) -> list[str]:
    """A flag's value follows it in the same option, or is the next option."""
    found = re.findall(rf"^ *(?:{flag})[= \n]*(.+)", "\n".join(options), re.M)
    return [value.strip(' "') for value in found]
