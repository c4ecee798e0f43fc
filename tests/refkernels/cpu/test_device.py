"""Planning, compiling, threads and memory on the CPU."""

import errno
import os
import shlex
import signal
import sys
import tempfile
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import layoutalg as la
import refkernels as rk
from refkernels import devices
from refkernels.compile import cc
from refkernels.devices.base import host_address
from refkernels.devices.cpu import device as cpu
from refkernels.devices.cpu.threads import Pool
from refkernels.dispatch import calls
from refkernels.kernels.cpu.instructions import INSTRUCTION_SETS
from refkernels.problem.accuracy import relative_error
from tests.refkernels.support import BF16, F32, normal, reference, stacked, weights

X, Q = normal(2, 160, dtype=F32), weights(24, 160)
ANSWER = "int answer(void) { return 42; }"

pytestmark = pytest.mark.skipif(bool(cpu.Cpu().hardware.refusal), reason="no kernel runs here")


@pytest.fixture
def fresh(monkeypatch, tmp_path):
    """A CPU device that has compiled and tuned nothing, with an empty cache."""
    monkeypatch.setenv("REFKERNELS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setitem(devices._HOSTED, "cpu", cpu.Cpu())
    monkeypatch.setattr(cpu, "_library", cpu._library.__wrapped__)
    monkeypatch.setattr(calls, "_plans", {})
    return tmp_path


@pytest.fixture
def pool(monkeypatch):
    """One of its own, which no earlier test has pointed at PyTorch's threads."""
    monkeypatch.setattr(cpu, "POOL", Pool())
    cpu.POOL.start()
    return cpu.POOL


def in_a_child(holds):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if child == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            os._exit(0 if holds() else 1)
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


def is_right(y):
    return relative_error(y, reference(X, Q.T)) < 1e-6


def test_the_plan_names_a_kernel_that_suits_the_rows():
    w = rk.placeholder((14336, 4096), "nvfp4", tile=(128, 8))
    plans = [rk.plan(rk.placeholder((m, 4096), F32), w.T) for m in (1, 3, 8, 512)]
    assert [plan.strategy for plan in plans] == ["few_rows", "few_rows", "many_rows", "many_rows"]
    assert "block_at(" in plans[0].kernels[0].source


def test_one_source_serves_every_shape_tile_and_dtype():
    cases = [(X, Q), (normal(99, 576, dtype=BF16), weights(7, 576, None))]
    cases.append((normal(1, 48), weights(5, 48, (48, 3))))
    assert len({rk.plan(x, q.T).kernels[0].source for x, q in cases}) == 1


@pytest.mark.parametrize(
    ("x", "q", "reason"),
    [
        (X.astype(np.float64), Q, "an operand is float64"),
        (X, la.quantize(normal(24, 160), scheme="int8"), "by NVFP4 or MXFP4 weights"),
        (X, la.quantize(normal(32, 160), axis=0), "blocks do not lie along k"),
        (np.ndarray(X.shape, F32, b"." + X.tobytes(), 1), Q, "is not aligned"),
    ],
)
@pytest.mark.parametrize("strategy", [None, "autotune", "floor"])
def test_numpy_serves_the_rest_and_the_plan_says_why(x, q, reason, strategy):
    assert reason in str(rk.plan(x, q.T))
    assert relative_error(rk.linear(x, q, strategy=strategy), reference(x, q.T)) < 1e-6
    with pytest.raises(rk.MatmulError, match=reason):
        rk.linear(x, q, strategy="many_rows")


def test_an_instruction_set_that_is_not_here_is_planned_but_not_run():
    absent = next(name for name, isa in INSTRUCTION_SETS.items() if not isa.runs_here())
    assert f"few_rows for {absent}" in str(rk.plan(X, Q.T, device=f"cpu:{absent}"))
    with pytest.raises(rk.DeviceError, match=f"this processor has no {absent}"):
        rk.linear(X, Q, device=f"cpu:{absent}")


def test_autotune_remembers_its_winner(monkeypatch, tmp_path):
    rk.linear(X, Q)  # compiled from the shared cache
    monkeypatch.setenv("REFKERNELS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(calls, "_plans", {})
    measure, later_is_faster = cpu.Cpu.seconds, iter([1.0, 0.0])
    monkeypatch.setattr(cpu.Cpu, "seconds", lambda *args: measure(*args) + next(later_is_faster))
    assert is_right(rk.linear(X, Q, strategy="autotune"))
    assert "many_rows: autotune's winner" in str(rk.plan(X, Q.T))


def test_with_no_compiler_numpy_serves(fresh, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(fresh))
    assert "few_rows declined: no C compiler was found" in str(rk.plan(X, Q.T))
    with pytest.warns(UserWarning, match="far slower: .*(CC|no C compiler)") as caught:
        assert is_right(rk.linear(X, Q)) & is_right(rk.linear(X, Q, out_dtype=F32))
    assert len(caught) == 1


@pytest.mark.parametrize(("command", "cause"), [("'gcc", "no command"), ("no-cc -O", "not found")])
def test_a_mistake_in_cc_leaves_numpy_to_serve(fresh, monkeypatch, command, cause):
    monkeypatch.setenv("CC", command)
    assert cause in str(rk.plan(X, Q.T))
    with pytest.warns(UserWarning, match="far slower: .*(CC|no C compiler)") as caught:
        assert is_right(rk.linear(X, Q)) & is_right(rk.linear(X, Q, out_dtype=F32))
    assert len(caught) == 1


def test_a_library_loads_with_hidden_symbols_and_a_folder_that_stays(fresh, monkeypatch):
    def busy(path, **_):
        raise OSError(errno.ENOTEMPTY, "as on NFS", path)

    monkeypatch.setenv("CC", shlex.join([*cc.compiler(), "-fvisibility=hidden"]))
    monkeypatch.setattr(tempfile, "tempdir", str(fresh))
    monkeypatch.setattr(os, "rmdir", busy)
    assert cc.load(ANSWER).answer() == 42


@pytest.mark.parametrize(
    ("script", "complaint"),
    [
        ("echo out of cheese >&2; exit 3", "failed with status 3\\s+out of cheese"),
        ("exit 0", "could not be loaded"),
        ('while [ $# -gt 1 ]; do [ "$1" = -o ] && echo junk >"$2"; shift; done', "not be loaded"),
    ],
)
def test_a_failing_compiler_is_reported_once(fresh, monkeypatch, script, complaint):
    (fresh / "cc").write_text(f"#!/bin/sh\n{script}\n")
    (fresh / "cc").chmod(0o755)
    monkeypatch.setenv("CC", str(fresh / "cc"))
    with pytest.warns(UserWarning, match=f"fall back to NumPy.*{complaint}") as caught:
        assert is_right(rk.linear(X, Q)) & is_right(rk.linear(X, Q))
    assert len(caught) == 1
    assert rk.plan(X, Q.T).strategy == "floor"
    assert not (fresh / "cache").exists()


def test_binaries_are_cached_by_their_options_and_damage_is_repaired(fresh, monkeypatch):
    assert cc.load(ANSWER).answer() == 42
    (entry,) = (fresh / "cache/binaries").iterdir()
    whole, stamp = entry.read_bytes(), entry.stat().st_ino
    assert (cc.load(ANSWER).answer(), entry.stat().st_ino) == (42, stamp)
    for damaged in (b"", whole[: len(whole) // 2], whole[:999] + bytes(len(whole) - 999)):
        entry.write_bytes(damaged)
        assert cc.load(ANSWER).answer() == 42
    assert cc.load(ANSWER, ("-Danswer=other",)).other() == 42
    monkeypatch.setenv("REFKERNELS_CACHE_DIR", str(entry))  # a file, so nothing can be written
    assert cc.load(ANSWER).answer() == 42


@pytest.mark.parametrize("m", [1, 4, 9, 300])
def test_the_bits_do_not_depend_on_the_threads(pool, monkeypatch, m):
    x, q, stack = normal(m, 1040, dtype=F32), weights(1001, 1040, None), stacked(3, 300, 1040)
    ids = np.arange(2 * m, dtype=np.int32).reshape(m, 2) % 3
    results = set()
    for threads in (1, 2, 3, 7):
        monkeypatch.setattr(pool, "usable_threads", lambda count=threads: count)
        results.add(rk.linear(x, q).tobytes() + rk.grouped_linear(x, stack, ids).tobytes())
    assert len(results) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has affinities")
def test_threads_follow_the_affinity_and_omp_num_threads(pool, monkeypatch):
    allowed = os.sched_getaffinity(0)
    for asked, most in {"1": 1, " 1,4": 1, "2": 2, "999": 256, "0": 256, "many": 256}.items():
        monkeypatch.setenv("OMP_NUM_THREADS", asked)
        assert pool.usable_threads() == min(len(allowed), most)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert pool.usable_threads() == 1
    finally:
        os.sched_setaffinity(0, allowed)


def test_beside_pytorch_its_threads_do_the_work_until_a_fork(pool, monkeypatch):
    torch = pytest.importorskip("torch")
    x, q = normal(8, 1040, dtype=F32), weights(1001, 1040, None)
    expected, before = rk.linear(x, q), torch.get_num_threads()
    pool.use_threads_of(torch._C.__file__, torch.get_num_threads)
    try:
        torch.set_num_threads(1)
        assert pool.usable_threads() == 1
        torch.set_num_threads(3)
        monkeypatch.setattr(pool, "usable_threads", lambda: 2)
        assert (rk.linear(x, q) == expected).all()
        assert in_a_child(lambda: (rk.linear(x, q) == expected).all())
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("met_before_the_fork", [False, True])
def test_a_forked_child_takes_pytorchs_count_but_not_its_threads(pool, met_before_the_fork):
    torch = pytest.importorskip("torch")
    x, q = normal(8, 1040, dtype=F32), weights(1001, 1040, None)
    expected, before = rk.linear(x, q), torch.get_num_threads()
    if met_before_the_fork:
        pool.use_threads_of(torch._C.__file__, torch.get_num_threads)

    def works():
        if not met_before_the_fork:
            pool.use_threads_of(torch._C.__file__, torch.get_num_threads)
        counted, pool.usable_threads = pool.usable_threads, lambda: 2
        same = (rk.linear(x, q) == expected).all()
        torch.set_num_threads(1)  # as a DataLoader's workers do
        return same and counted() == 1

    try:
        torch.set_num_threads(2)
        torch.ones(2**20).sum()  # which starts OpenMP's threads
        assert in_a_child(works)
    finally:
        torch.set_num_threads(before)


def test_callers_on_several_threads_share_the_pool(pool, monkeypatch):
    monkeypatch.setattr(pool, "usable_threads", lambda: 3)
    q, xs = weights(1001, 1040, None), [normal(m, 1040, dtype=F32) for m in range(1, 9)] * 8
    expected = [rk.linear(x, q).tobytes() for x in xs]
    with ThreadPoolExecutor(4) as callers:
        assert list(callers.map(lambda x: rk.linear(x, q).tobytes(), xs)) == expected


def test_the_gil_is_released():
    x, q = normal(256, 1040, dtype=F32), weights(1001, 1040, None)
    rk.linear(x, q)
    out, seen, interval = np.zeros((256, 1001), F32), False, sys.getswitchinterval()
    sys.setswitchinterval(100)
    try:
        for _ in range(100):
            out[...] = 0
            caller = threading.Thread(target=rk.linear, args=(x, q), kwargs={"out": out})
            caller.start()
            while caller.is_alive() and not seen:
                seen = out[0, 0] != 0 and out[-1, -1] == 0  # so this thread ran meanwhile
                caller.join(1e-5)
            caller.join()
    finally:
        sys.setswitchinterval(interval)
    assert seen


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the threads from /proc")
def test_a_forked_child_starts_workers_that_follow_its_affinity(pool, monkeypatch):
    monkeypatch.setattr(pool, "usable_threads", lambda: 3)
    x, q = normal(8, 1040, dtype=F32), weights(1001, 1040, None)
    expected = rk.linear(x, q)

    def works():
        same = (rk.linear(x, q) == expected).all()
        os.sched_setaffinity(0, one := {max(os.sched_getaffinity(0))})
        rk.linear(x, q)
        found = [os.sched_getaffinity(int(task)) for task in os.listdir("/proc/self/task")]
        return same and found == [one] * 3

    assert in_a_child(works)
    assert (rk.linear(x, q) == expected).all()


def test_scratch_grows_with_neither_n_nor_many_rows():
    def scratch(m, n):
        x, w = rk.placeholder((m, 4096), F32), rk.placeholder((n, 4096), "nvfp4")
        (kernel,) = rk.plan(x, w.T).kernels
        return cpu.Cpu().load(kernel).scratch_bytes(kernel.job.ctypes.data, False, 2)

    assert scratch(1, 64) == scratch(1, 2**20) < 1e6
    assert scratch(512, 64) == scratch(2**20, 2**20) < 6e6


def test_an_arrays_address_is_numpys():
    for array in (X, X[1:, ::-3], np.zeros((), BF16), np.ma.zeros(3)):
        assert host_address(array) == array.ctypes.data
