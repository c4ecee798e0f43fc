"""Planning, compiling, threads and memory on the CPU."""

import errno
import os
import re
import shlex
import signal
import sys
import tempfile
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import layoutalg as la
import refkernels as rk
from refkernels import devices
from refkernels.compile import cc
from refkernels.devices.base import host_address
from refkernels.devices.cpu import device as cpu
from refkernels.devices.cpu.threads import MAX_THREADS, Pool, read_quota
from refkernels.dispatch import calls
from refkernels.kernels.cpu import choices, table
from refkernels.kernels.cpu.instructions import INSTRUCTION_SETS
from refkernels.kernels.steps import shipped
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
    monkeypatch.setattr(cpu, "load_library", cpu.load_library.__wrapped__)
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
    plans = [rk.plan(rk.placeholder((m, 4096), F32), w.T) for m in (1, 3, 9, 512)]
    assert [plan.strategy for plan in plans] == ["few_rows", "few_rows", "many_rows", "many_rows"]
    assert "block_at(" in plans[0].kernels[0].source


def test_the_plan_names_the_kernels_file():
    def files(m, w, **options):
        plan = rk.plan(rk.placeholder((m, 160), F32), w.T, **{"device": "cpu:avx2"} | options)
        return re.findall(r"(\w+)\.c:", str(plan))

    repacked, head = rk.repack(Q), rk.placeholder((24, 160), BF16)
    assert files(1, Q) + files(1, repacked) == ["along_k", "planes"]
    assert files(2, repacked) + files(5, repacked) == ["few_rows", "many_rows"]
    assert files(1, Q, activations="int8") == files(99, Q, activations="int8") == ["int8"]
    assert files(2, Q, activations="int8", device="cpu:neon") == ["few_rows"]
    assert (files(32, head), files(33, head)) == (["halves"], [])


def test_int8_is_only_allowed_and_other_activations_are_refused():
    integers = la.quantize(normal(24, 160), scheme="int8")
    assert (rk.linear(X, integers, activations="int8") == rk.linear(X, integers)).all()
    assert is_right(rk.linear(X, Q, activations="int8", strategy="floor"))
    rounded = rk.linear(X, Q, activations="int8", strategy="autotune")
    assert (rounded == rk.linear(X, Q, activations="int8")).all()
    for wrong in ("fp8", True, np.int8, ["int8"]):
        with pytest.raises(rk.MatmulError, match="activations is None, for the exact product, or"):
            rk.linear(X, Q, activations=wrong)


PLAIN = """
static void multiply_plain(float *sums, const Panel *panel, const void *arranged, int64_t rows) {
  const float *x = arranged;
  for (Panel w = *panel; w.depth > 0; next_step(&w))
    for (int row = 0; row < rows; row++, x += STEP)
      for (int v = 0; v < VECTORS; v++) {
        Words words[2];
        load_step(words, &w, v);
        float *to = sums + sum_at(row, v * LANES);
        for (int k = 0; k < STEP; k++)
          store(to, load(to) + decode(words[k / WORD], k % WORD) * load_scales(&w, v) * x[k]);
      }
}
static const Kernel plain = {NULL, STEP, STEP * sizeof(float), multiply_plain, SPAN};
"""


def test_a_new_kernel_needs_only_its_file_and_a_row(monkeypatch):
    row = table.Row("plain", "a test's", ("plain",), lambda isa: 5, lambda *_: None)
    kernels = (*table.KERNELS, row._replace(activations="int8"))  # which compiles least beside it
    monkeypatch.setattr(table, "KERNELS", kernels)
    monkeypatch.setattr(choices, "KERNELS", kernels)
    monkeypatch.setattr(table, "shipped", lambda name: PLAIN if "plain" in name else shipped(name))
    monkeypatch.setattr(calls, "_plans", {})
    assert "plain" in rk.strategy_names()
    assert is_right(rk.linear(X, Q, activations="int8", strategy="plain"))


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


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere it is loaded from a file")
def test_a_library_is_mapped_from_memory_so_a_noexec_folder_does_no_harm(fresh, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(fresh))
    assert [cc.load(ANSWER.replace("42", n)).answer() for n in "12"] == [1, 2]
    assert str(fresh) not in Path("/proc/self/maps").read_text()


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
        products = rk.linear(x, q), rk.linear(x, rk.repack(q), activations="int8")
        results.add(b"".join(y.tobytes() for y in (*products, rk.grouped_linear(x, stack, ids))))
    assert len(results) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has affinities")
def test_threads_follow_the_affinity_and_omp_num_threads(pool, monkeypatch):
    allowed = os.sched_getaffinity(0)
    for asked, most in {"1": 1, " 1,4": 1, "2": 2, "999": 256, "0": 256, "many": 256}.items():
        monkeypatch.setenv("OMP_NUM_THREADS", asked)
        assert pool.usable_threads() == min(len(allowed), most, read_quota())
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
        with ThreadPoolExecutor(1) as another:  # which has never called PyTorch
            assert another.submit(pool.usable_threads).result() == pool.usable_threads() == 1
        torch.set_num_threads(3)
        monkeypatch.setattr(pool, "usable_threads", lambda: 2)
        assert (rk.linear(x, q) == expected).all()
        assert in_a_child(lambda: (rk.linear(x, q) == expected).all())
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("imported", ["before the fork", "in the child"])
def test_a_forked_child_takes_pytorchs_count_but_not_its_threads(pool, imported):
    torch = pytest.importorskip("torch")
    x, q = normal(8, 1040, dtype=F32), weights(1001, 1040, None)
    expected, before = rk.linear(x, q), torch.get_num_threads()
    pool.use_threads_of(torch._C.__file__, torch.get_num_threads)

    def works():
        if imported == "in the child":
            cpu.POOL = Pool()
            cpu.POOL.start()
            cpu.POOL.use_threads_of(torch._C.__file__, torch.get_num_threads)
        count, cpu.POOL.usable_threads = cpu.POOL.usable_threads, lambda: 2
        same = (rk.linear(x, q) == expected).all()
        torch.set_num_threads(1)  # as a DataLoader's workers do
        return same and count() == 1

    try:
        torch.set_num_threads(2)
        torch.ones(2**20).sum()  # which starts OpenMP's threads
        assert in_a_child(works)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("groups", "files", "threads"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/not/seen/in/the/container", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, MAX_THREADS),
        ("3:cpuset:/\n2:cpu,cpuacct:/a", {"cpu/a/cpu.cfs_quota_us": "200000"}, 2),
        ("2:cpu:/a", {"cpu/a/cpu.cfs_quota_us": "-1"}, MAX_THREADS),
    ],
)
def test_threads_keep_to_the_cgroups_quota(tmp_path, monkeypatch, groups, files, threads):
    files = {"cpu/a/cpu.cfs_period_us": "100000", **files}
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr("refkernels.devices.cpu.threads.read_quota", partial(read_quota, tmp_path))
    limited = Pool()
    limited.start()
    limited.use_threads_of("no such library", lambda: 1000)
    assert limited.usable_threads() == threads


def test_a_child_forked_while_a_property_is_computed_does_not_hang(monkeypatch):
    entered, forked = threading.Event(), threading.Event()

    def wait_for_the_fork(*_):
        entered.set()
        forked.wait()

    with monkeypatch.context() as patch:
        patch.setattr("layoutalg.quant.tensor.permute_dims", wait_for_the_fork)
        busy = threading.Thread(target=lambda: Q[:8].T)
        busy.start()
        entered.wait()
    try:
        assert in_a_child(lambda: is_right(X @ Q[:].T))
    finally:
        forked.set()
        busy.join()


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


def test_scratch_grows_with_neither_n_nor_many_rows_and_its_lack_is_an_error(pool, monkeypatch):
    threads = 2**40  # for which no machine has the memory
    monkeypatch.setattr(pool, "usable_threads", lambda: threads)

    def ask_for_scratch(m, n):
        x, w = rk.placeholder((m, 4096), F32), rk.placeholder((n, 4096), "nvfp4")
        (kernel,) = rk.plan(x, w.T).kernels
        library = cpu.load_library(kernel.source, kernel.arch)
        with pytest.raises(MemoryError, match="bytes of scratch memory") as caught:
            cpu._bind(library, replace(kernel, threads=threads), Q, 0)(0, 0, 0)
        return divmod(int(re.sub(r"\D", "", str(caught.value))), threads)

    assert ask_for_scratch(1, 64) == ask_for_scratch(1, 2**20)
    for_each_thread, shared = ask_for_scratch(512, 64)
    assert (for_each_thread, shared) == ask_for_scratch(2**20, 2**20)
    assert 2 * for_each_thread + shared < 7e6


def test_an_arrays_address_is_numpys():
    for array in (X, X[1:, ::-3], np.zeros((), BF16), np.ma.zeros(3)):
        assert host_address(array) == array.ctypes.data
