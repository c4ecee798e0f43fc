"""Autotune, and the caches on disk. The stand-in's clock counts launches."""

import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pytest

import refkernels as rk
from refkernels.compile import cache, nvrtc
from refkernels.devices.cuda.device import Cuda
from refkernels.dispatch import autotune, calls
from tests.refkernels.support import F32, integers, needs_nvrtc, reference

X, Q = integers(40, 8, 128)


@pytest.fixture
def few_candidates(stand_in, monkeypatch):
    """many_rows (two launches, the default), then few_rows (one) and decode_first (two)."""
    monkeypatch.setattr(
        "refkernels.kernels.cuda.few_rows.choices.FewRowsRoutine.candidates", lambda *_: ()
    )
    monkeypatch.setattr(
        "refkernels.kernels.cuda.many_rows.choices.ManyRowsRoutine.candidates", lambda *_: ()
    )
    monkeypatch.setattr("refkernels.kernels.cuda.many_rows.choices._arranges", lambda *_: True)
    monkeypatch.setattr("refkernels.devices.cuda.device._TIMINGS", 1)
    return stand_in.asarray(X), Q.to("cuda")


@needs_nvrtc
def test_the_winner_is_remembered_and_out_is_written_once(stand_in, few_candidates):
    x, q = few_candidates
    assert isinstance(rk.plan(x, q.T, out_dtype=F32).strategy, rk.ManyRows)
    out = stand_in.asarray(np.ones((40, 8), F32))
    rk.matmul(x, q.T, out=out, accumulate=True, strategy="autotune")
    assert np.array_equal(out.get(), 1 + reference(X, Q.T))

    calls.forget_plans()  # as in a new process
    for rows in (40, 48):
        plan = rk.plan(rk.placeholder((rows, 128), np.float16), q.T, out_dtype=F32)
        assert isinstance(plan.strategy, rk.FewRows)
        assert "autotune's winner" in str(plan)
    stand_in.log.clear()
    rk.matmul(x, q.T, out=out, strategy="autotune")
    assert [what for what, _ in stand_in.log if what != "load"] == ["launch"]
    assert "winner" not in str(rk.plan(rk.placeholder((65, 128), np.float16), q.T, out_dtype=F32))


@needs_nvrtc
def test_new_sources_forget_the_winner(few_candidates, monkeypatch):
    x, q = few_candidates
    rk.linear(x, q, strategy="autotune")
    assert "winner" in str(rk.plan(x, q.T))
    monkeypatch.setattr(autotune, "_source_hash", lambda: "edited")
    assert "winner" not in str(rk.plan(x, q.T))


@needs_nvrtc
def test_a_winner_checked_only_on_zeros_is_not_kept(stand_in, few_candidates):
    x, q = few_candidates
    rk.linear(stand_in.asarray(np.zeros_like(X)), q, strategy="autotune")
    assert "winner" not in str(rk.plan(x, q.T))


@needs_nvrtc
def test_a_wrong_candidate_is_dropped_with_a_warning(few_candidates, monkeypatch):
    launch = Cuda.launch
    monkeypatch.setattr(
        Cuda, "launch", lambda self, k, args: k.name == "few_rows" or launch(self, k, args)
    )
    with pytest.warns(RuntimeWarning, match=r"autotune drops FewRows.*floor"):
        y = rk.linear(*few_candidates, out_dtype=F32, strategy="autotune")
    assert np.array_equal(y.get(), reference(X, Q.T))


def test_autotune_gives_the_product(card):
    assert np.array_equal(
        card.linear(X, Q, np.ones(8, F32), out_dtype=F32, strategy="autotune"),
        reference(X, Q.T) + 1,
    )


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("REFKERNELS_CACHE_DIR", str(tmp_path))
    return tmp_path


@needs_nvrtc
def test_a_binary_is_compiled_once_and_again_if_it_is_damaged(folder, monkeypatch):
    compiled, original = [], nvrtc._compile
    monkeypatch.setattr(nvrtc, "_compile", lambda *args: compiled.append(args) or original(*args))

    def in_a_new_process():
        return nvrtc._cached.__wrapped__('extern "C" __global__ void k() {}', "sm_90", ()).cubin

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


def test_concurrent_processes_see_whole_entries(folder):
    with ProcessPoolExecutor(3, get_context("spawn")) as pool:
        seen = set().union(*pool.map(write_and_read, range(3)))
    assert all(len(entry) == 1 for entry in seen)
    assert len(os.listdir(folder / "kind")) == 1
