"""`run`: checks a launch as the driver would, and runs its blocks a batch at a time."""

import operator
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from math import prod
from typing import Any

import numpy as np

from refkernels.emulator.arrays import Array
from refkernels.emulator.faults import KernelFault, PtxError, Violation
from refkernels.emulator.launch.decoder import Code, decode
from refkernels.emulator.launch.interpreter import interpret
from refkernels.emulator.machine import Machine
from refkernels.emulator.memory.arguments import Arguments, bind_arguments
from refkernels.emulator.memory.global_memory import Buffer, reset_buffers
from refkernels.emulator.ptx.grid import Launch, Progress
from refkernels.emulator.ptx.parser import Program
from refkernels.emulator.report import Report
from refkernels.emulator.sync.signals import Signals

MAX_STEPS = 500_000
_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_BLOCK = (1024, 1024, 64)
_MAX_THREADS = 1024
_MAX_SHARED = 227 * 1024
_MAX_RESIDENT = 132 * 2048
_BATCH_THREADS = 4096
_BATCH_SHARED = 4 * 2**20
# These stand for a value that nothing defines. NaN and zero alone would slip through a max or a
# min, and any one byte through a difference.
_JUNK = (b"\xff", b"\x00", b"\x7b", b"\xfb", bytes(range(1, 252)))
_SEED: ContextVar[int | None] = ContextVar("seed", default=None)


@contextmanager
def shuffled(seed: int) -> Iterator[None]:
    """Within this `with`, every launch runs its blocks in a random order that `seed` fixes.

    A GPU promises no order, so a kernel must give the same result under every seed.
    """
    token = _SEED.set(operator.index(seed) % 2**64)
    try:
        yield
    finally:
        _SEED.reset(token)


def run(
    ptx: str,
    grid: Sequence[int],
    block: Sequence[int],
    args: Sequence[Any],
    shared_mem: int = 0,
    *,
    kernel: str | None = None,
    blocks: Sequence[int] | None = None,
    max_steps: int = MAX_STEPS,
    one_warp_at_a_time: bool = False,
    unfenced_copies: bool = False,
    repeated_stores: bool = False,
    cooperative: bool = False,
    dependent: bool = False,
    variables: dict[str, Array] | None = None,
    reaches: Sequence[Array] = (),
) -> Report:
    """Run a kernel as a CuPy `RawKernel` is called, and raise `KernelFault` if it misbehaves.

    NumPy arrays stand for device arrays: each is passed as a pointer to its first element, and is
    written in place. NumPy scalars are passed by value, a Python int as 64 bits, None as null.

    `kernel` names the entry if the PTX has several. `blocks` runs only those flat block indices,
    with the rest of their clusters. Blocks that run more than `max_steps` instructions are taken
    to hang. After a fault the arrays hold what they held before.

    `one_warp_at_a_time` always runs the last warp that can run, which pairs a pipeline's arrivals
    and waits in another order. `unfenced_copies` lets wgmma read what `cp.async` wrote with no
    proxy fence, as Triton 3.6 does against the PTX ISA. `repeated_stores` lets several blocks store
    the same value to one address.

    `dependent` says that the launch is a programmatic dependent of the kernel before it, which may
    still be running. Any access to global memory before `griddepcontrol.wait` is then a race.

    `cooperative` keeps all blocks running at once, so that they can wait for one another.
    `variables` holds the bytes of the `__device__` and `__constant__` variables by name, and gains
    those that it lacks. Give the same dict to the next launch to keep their values. `reaches`
    lists further arrays that the kernel finds through pointers in memory, each `array.ctypes.data`.
    """
    if np.float32(2.0**-126) * np.float32(0.5) == 0:
        raise RuntimeError(
            "a library has made this process flush subnormals, which the emulator needs"
        )
    if not isinstance(ptx, str):
        raise PtxError(f"the emulator takes PTX as a str, not {type(ptx).__name__}")
    code = decode(ptx, kernel)
    grid = _check_extents("grid", grid, _MAX_GRID)
    block = _check_extents("block", block, _MAX_BLOCK)
    cluster = _check_shape(code.program, grid, block, operator.index(shared_mem))
    arguments = bind_arguments(code.program, args, {} if variables is None else variables)
    if not all(isinstance(array, np.ndarray) and not array.dtype.hasobject for array in reaches):
        raise PtxError("reaches must be a list of NumPy arrays")
    others = [(array, f"reaches[{i}]") for i, array in enumerate(reaches)]
    if cooperative:
        if prod(grid) * max(prod(block), 64) > _MAX_RESIDENT:
            raise PtxError(f"{prod(grid)} blocks of {prod(block)} threads cannot all run at once")
        others.append((np.zeros(2, np.uint32), "the grid's barrier"))
    for slot, (array, name) in enumerate(others, len(args)):
        arguments.buffers.append(Buffer(array, slot, name))
    launch = Launch(
        program=code.program,
        grid=grid,
        block=block,
        cluster=cluster,
        shared_mem=shared_mem,
        cell=code.cell,
        grid_barrier=arguments.buffers[-1].pointer if cooperative else 0,
        max_steps=max_steps,
        one_warp_at_a_time=one_warp_at_a_time,
        unfenced_copies=unfenced_copies,
        repeated_stores=repeated_stores,
        dependent=dependent,
    )
    chosen = np.arange(prod(grid)) if blocks is None else np.array(blocks, np.int64)
    if ((chosen < 0) | (chosen >= prod(grid))).any():
        raise PtxError(f"the grid has the blocks 0 to {prod(grid) - 1}, not {blocks}")
    batches = _split_batches(launch, np.unique(chosen // cluster))
    return _run_checked(launch, code, arguments, batches)


def _run_checked(launch: Launch, code: Code, arguments: Arguments, batches: list[Array]) -> Report:
    """Run a launch. If it reads an undefined value, see whether other values change the result."""
    buffers, blocks = arguments.buffers, sum(map(len, batches))

    def start(**junk: bytes) -> Progress:
        report = Report(blocks=blocks, sectors_by_arg=[0] * len(arguments.parameters))
        return Progress(report, dict.fromkeys(("uninitialized", "undefined"), _JUNK[0]) | junk)

    def run_all(progress: Progress) -> None:
        reset_buffers(buffers)
        signals = Signals(launch.per_block, launch.per_block * launch.cluster)
        with np.errstate(all="ignore"):
            for ids in batches:
                interpret(machine := Machine(launch, progress, ids, arguments, signals), code)
        if launch.dependent and blocks == prod(launch.grid) and not progress.has_waited:
            detail = "ends with no griddepcontrol.wait, so later kernels may overtake earlier ones"
            raise machine.fault(Violation("race", 0, detail))

    def copy_results(progress: Progress) -> tuple[str, dict[int, bytes]]:
        written = [buffer for buffer in buffers if buffer.original is not None]
        return progress.report.printed, {buffer.slot: buffer.bytes.tobytes() for buffer in written}

    first = start()
    try:
        run_all(first)
        for kind, suspect in first.suspects.items():
            results = copy_results(first)
            for other in _JUNK[1:]:
                run_all(again := start(**{kind: other}))
                if copy_results(again) != results:
                    raise suspect
    except KernelFault:
        reset_buffers(buffers)
        raise
    finally:
        sys.stdout.write(first.report.printed)
    return first.report


def _split_batches(launch: Launch, clusters: Array) -> list[Array]:
    """Split the clusters into batches of blocks that run together."""
    blocks = min(_BATCH_THREADS // launch.per_block, _BATCH_SHARED // (launch.shared_mem + 1))
    together = max(blocks // launch.cluster, 1)
    if (seed := _SEED.get()) is not None:
        # Blocks that run together keep step, so only several batches let any block finish last.
        clusters = np.random.default_rng(seed).permutation(clusters)
        together = min(together, max(len(clusters) // 4, 1))
    if launch.grid_barrier:
        together = len(clusters)
    ids = clusters[:, None] * launch.cluster + np.arange(launch.cluster)
    return [ids[first : first + together].reshape(-1) for first in range(0, len(ids), together)]


def _check_extents(what: str, given: Sequence[int], limits: tuple[int, ...]) -> tuple[int, ...]:
    if not isinstance(given, tuple | list) or not 1 <= len(given) <= 3:
        raise PtxError(f"the {what} is a tuple of one to three extents, not {given!r}")
    extents = (*map(operator.index, given), 1, 1)[:3]
    if not all(1 <= extent <= limit for extent, limit in zip(extents, limits, strict=True)):
        raise PtxError(f"the {what} {extents} is outside (1, 1, 1) to {limits}")
    return extents


def _check_shape(
    program: Program, grid: tuple[int, ...], block: tuple[int, ...], shared_mem: int
) -> int:
    """Check the grid and block against the kernel, and return the blocks in a cluster."""
    directives = program.directives
    most = prod(directives.get("maxntid", (_MAX_THREADS,)))
    if prod(block) > most:
        raise PtxError(f"a block of {prod(block)} threads is more than {program.name}'s {most}")
    if "reqntid" in directives and (*directives["reqntid"], 1, 1)[:3] != block:
        raise PtxError(f"{program.name} needs a block of {directives['reqntid']}, not {block}")
    shared = shared_mem + sum(variable.size for variable in program.shared)
    if shared_mem < 0 or shared > _MAX_SHARED:
        raise PtxError(
            f"a block cannot have {shared} bytes of shared memory; the most is {_MAX_SHARED}"
        )
    cluster, *others = directives.get("reqnctapercluster", (1,))
    if prod(others) != 1:
        raise PtxError("the emulator knows only clusters along x")
    if grid[0] % cluster:
        raise PtxError(f"a grid of {grid[0]} blocks is not whole clusters of {cluster}")
    return cluster
