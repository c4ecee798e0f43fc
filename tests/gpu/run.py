"""`make gpu`: the GPU tests, the sanitizer's passes and the benchmark, inside one time limit.

One part's failure does not stop the others. Each writes its log as it goes.
"""

import argparse
import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

PYTEST = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider"]
WORKERS = min(os.cpu_count() or 1, 16)
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
COLLECTION_SECONDS = 120
GRACE_SECONDS = 5
LISTED_FAILURES = 15

NEEDED = {
    "numpy": "numpy",
    "ml_dtypes": "ml_dtypes",
    "cupy": "cupy-cuda13x",
    "cuda.bindings": "cuda-bindings",
    "safetensors": "safetensors",
    "rich": "rich",
    "typer": "typer",
    "matplotlib": "matplotlib",
    "hypothesis": "hypothesis",
    "pytest": "pytest",
    "xdist": "pytest-xdist",
    "pytest_timeout": "pytest-timeout",
}


def installed(module):
    parent = module.rpartition(".")[0]
    return (not parent or installed(parent)) and importlib.util.find_spec(module) is not None


def check_the_machine():
    """Exit with what is missing, or return a line that describes the machine."""
    if missing := [package for module, package in NEEDED.items() if not installed(module)]:
        sys.exit(
            f"{sys.executable} lacks {', '.join(missing)}. Install them, name another Python with "
            "PYTHON=, or with no network bring them along: see `make gpu-wheels` in the manual."
        )
    from refkernels import CompileError, DeviceError
    from refkernels.compile import nvrtc
    from refkernels.devices.cuda import device as cuda

    try:
        card = cuda.current({}).hardware
        cuda.check_driver()
    except (CompileError, DeviceError) as error:
        sys.exit(f"make gpu cannot run: {error}")
    version = ".".join(map(str, nvrtc.version()))
    return f"{card.name}, {card.arch}, NVRTC {version}, Python {sys.version.split()[0]}"


def run(command, deadline, *, log, output=None, env=None):
    """The exit code, or None if the command was stopped. Nothing that it started outlives it."""
    process = subprocess.Popen(
        command,
        stdout=output or log,
        stderr=log,
        env=os.environ | (env or {}),
        start_new_session=True,
    )
    try:
        return process.wait(max(deadline - GRACE_SECONDS - time.monotonic(), 0))
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)  # at which pytest and the benchmark print what they have
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        return None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def captured(command, deadline, **options):
    with TemporaryFile("w+", errors="replace") as file:
        code = run(command, deadline, log=file, **options)
        file.seek(0)
        return code, file.read()


@cache
def collected(marks, word=""):
    """The ids of these tests in the files that hold a word, and what kept any file from importing.

    The kernels' own tests come before those in folders, which build on them.
    """
    found = sorted(Path("tests/refkernels").rglob("test_*.py"), key=lambda p: (len(p.parts), p))
    files = [path for path in found if word in path.read_text("utf-8")]
    command = [*PYTEST, "--collect-only", "-q", "-m", marks, *files]
    text = captured(command, time.monotonic() + COLLECTION_SECONDS)[1]
    causes = re.findall(r"(?ms)^_+ ERROR collecting (\S+) _+$.*?^E +([^\n]*)", text)
    ids = re.findall(r"(?m)^tests/\S+\.py::.*", text)
    broken = [f"{file} is left out: {cause}" for file, cause in causes]
    return ids, broken if ids or broken else text.splitlines()[-3:]


def tests(folder, deadline, limit):
    marks = "gpu and not slow"
    ids, broken = collected(marks)
    if not ids:
        return False, ["no test was collected", *broken]
    command = [*PYTEST, "-v", "-m", marks, "-p", "tests.gpu.watch", f"-n{WORKERS}"]
    command += [f"--timeout={limit}", "--timeout-method=thread", "--max-worker-restart=1000"]
    command += ["-o", f"faulthandler_timeout={0.9 * limit}", "--tb=short"]
    command += dict.fromkeys(test.partition("::")[0] for test in ids)
    with TemporaryDirectory() as notes, open(folder / "tests.log", "w") as log:
        env = {"GPU_WATCH_FOLDER": notes, "COLUMNS": "400", **ONE_THREAD}
        code = run(command, deadline, log=log, env=env)
    text = (folder / "tests.log").read_text(errors="replace")
    # A test that lost its worker fails twice. Its first report has the cause.
    outcomes = {
        test: word for word, test in re.findall(r"(?m)^\[gw\d+\] \[.*?\] (\w+) (.*?) *$", text)
    }
    failed = [test for test in ids if outcomes.get(test) in ("FAILED", "ERROR")]
    causes = [
        re.search(rf"(?m)^(?:FAILED|ERROR) ({re.escape(test)} - .*)", text) for test in failed
    ]
    lines = [cause[1] if cause else test for test, cause in zip(failed, causes, strict=True)]
    passed, unfinished = [*outcomes.values()].count("PASSED"), len({*ids} - {*outcomes})
    counts = f"{passed} passed, {len(failed)} failed, {unfinished} not finished, of {len(ids)}"
    only_lacks_packages = all("ModuleNotFoundError" in line for line in broken)
    return code == 0 and only_lacks_packages, [counts, *broken, *shortened(lines)]


def sanitize(tool, folder, deadline, limit):
    """Each test in a process of its own. Every test function's first case comes first."""
    if not shutil.which("compute-sanitizer"):
        return False, ["compute-sanitizer is not on the PATH; it comes with the CUDA toolkit"]
    marked, _ = collected("gpu and sanitize", "mark.sanitize")
    functions = groupby(marked, lambda test: test.partition("[")[0])
    ids = [test for _, test in sorted(pair for _, cases in functions for pair in enumerate(cases))]
    sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
    sanitizer += ["--report-api-errors", "no", "--print-limit", "10"]

    def cause_of_failure(test):
        if time.monotonic() > deadline - 2 * GRACE_SECONDS:
            return "not run: the time was up"
        end = min(deadline, time.monotonic() + limit + GRACE_SECONDS)
        command = [*sanitizer, *PYTEST, "-q", "-m", "gpu", "--tb=short", test]
        code, text = captured(command, end, env=ONE_THREAD)
        print(f"---- {test}\n{text}", file=log, flush=True)
        if code is None:
            return "it was stopped at its time limit"
        first = re.search(r"(?m)^(?:={9} (?!COMPUTE-SANITIZER|.* SUMMARY: 0)|E +)(\S.*)", text)
        return code and (first[1] if first else f"exit code {code}")

    with open(folder / f"{tool}.log", "w") as log, ThreadPoolExecutor(WORKERS) as pool:
        causes = dict(zip(ids, pool.map(cause_of_failure, ids), strict=True))
    lines = [f"{test} - {cause}" for test, cause in causes.items() if cause]
    return bool(ids) and not lines, [
        f"{len(ids) - len(lines)} clean, of {len(ids)}",
        *shortened(lines),
    ]


def bench(folder, deadline, limit):
    seconds = max(deadline - 4 * GRACE_SECONDS - time.monotonic(), 1)
    command = [sys.executable, "-m", "refkernels", "bench", "--gpu", f"--seconds={seconds:.0f}"]
    command += ["--json", folder / "bench.json", "--plot", folder / "bench.png"]
    command += os.environ.get("BENCH", "--quick --tune").split()
    with open(folder / "bench.log", "w") as log, TemporaryFile("w+") as tables:
        code = run(command, deadline, log=log, output=tables)
        tables.seek(0)
        lines = [line.rstrip() for line in tables if line.strip()]
    last = (folder / "bench.log").read_text(errors="replace").splitlines()[-1:]
    last = ["it was stopped at its time limit"] if code is None else last
    return code == 0, ["the figures are in bench.json", *lines, *(() if code == 0 else last)]


def shortened(lines):
    listed, more = [line[:400] for line in lines[:LISTED_FAILURES]], len(lines) - LISTED_FAILURES
    return [*listed, f"and {more} more"] if more > 0 else listed


PARTS = {
    "tests": (tests, 5),
    "memcheck": (partial(sanitize, "memcheck"), 2),
    "racecheck": (partial(sanitize, "racecheck"), 2),
    "bench": (bench, 5),
}
"""Each with its share of the time. What one leaves unused goes to those after it."""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=[*PARTS])
    parser.add_argument("--results", type=Path, required=True, help="for logs and figures")
    parser.add_argument("--seconds", type=float, required=True, help="for the whole run")
    parser.add_argument("--test-seconds", type=float, required=True, help="for one test")
    options = parser.parse_args()
    end = time.monotonic() + options.seconds
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    binaries = os.environ.setdefault("REFKERNELS_CACHE_DIR", str(Path("build/cache").resolve()))
    os.environ.update(REFKERNELS_TEST_CACHE=binaries, PYTHONUNBUFFERED="1")

    machine, verdicts = check_the_machine(), {}
    options.results.mkdir(parents=True, exist_ok=True)
    with open(options.results / "summary.txt", "a") as summary:

        def say(*lines):
            for file in (sys.stdout, summary):
                print(*lines, sep="\n", file=file, flush=True)

        say(machine)
        for i, name in enumerate(options.parts):
            part, share = PARTS[name]
            start, shares = time.monotonic(), sum(PARTS[p][1] for p in options.parts[i:])
            deadline = start + (end - start) * share / shares
            passed, (first, *rest) = part(options.results, deadline, options.test_seconds)
            verdicts[name] = "passed" if passed else "FAILED"
            say(f"\n{name} {verdicts[name]} in {time.monotonic() - start:.0f} s: {first}", *rest)
        overall = ", ".join(f"{name} {verdict}" for name, verdict in verdicts.items())
        say(f"\n{overall}. The logs are in {options.results}.")
    sys.exit("FAILED" in verdicts.values())


if __name__ == "__main__":
    main()
