"""NVRTC with no GPU, and the cache on disk."""

import inspect
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import refkernels as rk
from refkernels.bench import gpu
from refkernels.compile import cache, nvrtc
from refkernels.devices.cuda import driver
from tests.refkernels.support import needs_nvrtc, normal, weights

STORES_N = 'extern "C" __global__ void k(int* y) { *y = N; }'


@needs_nvrtc
def test_options_reach_nvrtc_and_are_part_of_the_key():
    for options, n in ((("-DN=1234",), "1234"), (["-DN=4321", "-std=c++20"], "4321")):
        assert n in rk.compile_source(STORES_N, "sm_90", options=options).ptx
    with pytest.raises(rk.CompileError, match="--no-such-option"):
        rk.compile_source(STORES_N, "sm_90", options=("--no-such-option",))
    with pytest.raises(rk.CompileError, match="strings in a tuple"):
        rk.compile_source(STORES_N, "sm_90", options="-DN=1")


@needs_nvrtc
@pytest.mark.parametrize(
    ("first_line", "options"),
    [
        ('#include "outer.cuh"', ["-Iheaders"]),
        ("  # include <outer.cuh>", ["--include-path=headers"]),
        ('#include "headers/outer.cuh"', []),
        ("#include OUTER", ['-DOUTER="headers/outer.cuh"']),
        ("", ["--pre-include=headers/outer.cuh"]),
        ("", ["-include", "outer.cuh", "-I", "headers"]),
    ],
)
def test_an_edit_to_an_included_file_is_compiled(tmp_path, monkeypatch, first_line, options):
    monkeypatch.chdir(tmp_path)
    Path("headers").mkdir()
    Path("headers/outer.cuh").write_text('#pragma once\n#include "inner.cuh"')
    for n in ("1234", "4321"):
        Path("headers/inner.cuh").write_text(f'#include "outer.cuh"\n#define N {n}')
        assert n in rk.compile_source(f"{first_line}\n{STORES_N}", "sm_90", options=options).ptx


@needs_nvrtc
def test_cudas_headers_are_found():
    source = "#include <cuda_fp16.h>\n#define N (1230 + sizeof(half2))\n" + STORES_N
    assert "1234" in rk.compile_source(source, "sm_90").ptx


def test_every_path_that_needs_nvrtc_gives_the_one_error(stand_in, monkeypatch):
    for name in ("bindings", "bindings.nvrtc", "bindings.driver", "pathfinder"):
        monkeypatch.setitem(sys.modules, f"cuda.{name}", None)
    for module, name in ((nvrtc, "nvrtc"), (nvrtc, "_cached"), (driver, "bindings")):
        monkeypatch.setattr(module, name, inspect.unwrap(getattr(module, name)))
    x, q, source = normal(40, 128), weights(16, 128), "#include <cuda_fp16.h>\n" + STORES_N
    for call in (
        lambda: rk.compile_source(source, "sm_90"),
        lambda: rk.emulator.RawKernel(source, "k")((1,), (1,), ()),
        lambda: rk.linear(x, q, device="emulator:sm_90"),
        lambda: rk.linear(stand_in.asarray(x), q.to("cuda")),  # which first makes a tensor map
        lambda: rk.quantize(stand_in.asarray(x)),
        gpu.report,
    ):
        with pytest.raises(rk.CompileError, match=r"need NVRTC.*pip install '\.\[emulator\]'"):
            call()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("REFKERNELS_CACHE_DIR", str(tmp_path))
    return tmp_path


@needs_nvrtc
def test_a_binary_is_compiled_once_and_again_if_it_is_damaged(folder, monkeypatch):
    compiled, original = [], nvrtc._compile
    monkeypatch.setattr(nvrtc, "_compile", lambda *args: compiled.append(args) or original(*args))

    def in_a_new_process():
        flags = ("--gpu-architecture=sm_90",)
        return nvrtc._cached.__wrapped__(
            'extern "C" __global__ void k() {}', "sm_90", flags, ""
        ).cubin

    first = in_a_new_process()
    assert (in_a_new_process(), len(compiled)) == (first, 1)
    (entry,) = folder.glob("binaries/*")
    for damaged in (entry.read_bytes()[:-1], b"", entry.read_bytes().replace(b"sm_90", b"sm_80")):
        entry.write_bytes(damaged)
        assert in_a_new_process() == first
    assert len(compiled) == 4


def test_a_folder_that_cannot_be_written(folder, monkeypatch):
    def refuse(*_):
        raise PermissionError("read-only file system")

    cache.write("kind", "key", b"old")
    monkeypatch.setattr(Path, "replace", refuse)
    cache.write("kind", "key", b"new")
    assert (cache.read("kind", "key"), len(os.listdir(folder / "kind"))) == (b"old", 1)

    (folder / "file").touch()
    monkeypatch.setenv("REFKERNELS_CACHE_DIR", str(folder / "file"))
    cache.write("kind", "key", b"new")
    assert cache.read("kind", "key") is None


def write_and_read(byte):
    seen = set()
    for _ in range(50):
        cache.write("kind", "key", bytes([byte]) * 100_000)
        seen.add(frozenset(cache.read("kind", "key")))
    return seen


def test_concurrent_writers_see_whole_entries(folder):
    with ThreadPoolExecutor(3) as pool:
        seen = set().union(*pool.map(write_and_read, range(3)))
    assert all(len(entry) == 1 for entry in seen)
    assert len(os.listdir(folder / "kind")) == 1
