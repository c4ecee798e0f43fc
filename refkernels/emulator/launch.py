"""`run`: checks a launch as the driver would, and runs its blocks a batch at a time."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from math import prod
from typing import Any

import numpy as np

from refkernels.emulator.decoder import decode
from refkernels.emulator.faults import KernelFault, PtxError
from refkernels.emulator.machine import PARAMETER_PITCH, Launch, Machine
from refkernels.emulator.memory import Buffer
from refkernels.emulator.operands import Array
from refkernels.emulator.parser import Program
from refkernels.emulator.report import Report
from refkernels.emulator.signals import Signals
from refkernels.emulator.tensor_map import TensorMap

_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_BLOCK = (1024, 1024, 64)
_MAX_THREADS = 1024
_MAX_SHARED = 227 * 1024
_BATCH_THREADS = 4096
_BATCH_SHARED = 4 * 2**20
# What stands for a value that nothing defines. NaN and zero alone would slip through a max or a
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
    max_steps: int = 500_000,
    one_warp_at_a_time: bool = False,
    unfenced_copies: bool = False,
) -> Report:
    """Run a kernel as a CuPy `RawKernel` is called, and raise `KernelFault` if it misbehaves.

    NumPy arrays stand for device arrays: each is passed as a pointer to its first element, and is
    written in place. NumPy scalars are passed by value, a Python int as 64 bits, None as null.

    `kernel` names the entry if the PTX has several. `blocks` runs only those flat block indices,
    with the rest of their clusters. Blocks that run more than `max_steps` instructions are taken
    to hang. After a fault the arrays hold what they held before.

    `one_warp_at_a_time` always runs the last warp that can run, which pairs a pipeline's arrivals
    and waits in another order. `unfenced_copies` lets wgmma read what `cp.async` wrote with no
    proxy fence, as Triton 3.6 does against the PTX ISA.
    """
    if np.float32(2.0**-126) * np.float32(0.5) == 0:
        raise RuntimeError(
            "a library has made this process flush subnormals, which the emulator needs"
        )
    if not isinstance(ptx, str):
        raise PtxError(f"the emulator takes PTX as a str, not {type(ptx).__name__}")
    code = decode(ptx, kernel)
    grid, block = _extents("grid", grid, _MAX_GRID), _extents("block", block, _MAX_BLOCK)
    cluster = _check_shape(code.program, grid, block, shared_mem)
    parameters, buffers = _bind(code.program, args)
    maps = {
        PARAMETER_PITCH * b.argument: (args[b.argument], b.pointer)
        for b in buffers
        if isinstance(args[b.argument], TensorMap)
    }
    options = max_steps, one_warp_at_a_time, unfenced_copies
    launch = Launch(code, grid, block, cluster, shared_mem, parameters, buffers, maps, *options)
    chosen = np.arange(prod(grid)) if blocks is None else np.array(blocks, np.int64)
    if ((chosen < 0) | (chosen >= prod(grid))).any():
        raise PtxError(f"the grid has the blocks 0 to {prod(grid) - 1}, not {blocks}")
    batches = _batches(launch, np.unique(chosen // cluster))
    junk = dict.fromkeys(("uninitialized", "undefined"), _JUNK[0])
    try:
        report, suspects = _run_batches(launch, batches, junk)
        # Reading padding is harmless, so see whether other contents change anything.
        for kind, suspect in suspects.items():
            first = _results(buffers)
            for other in _JUNK[1:]:
                _undo(buffers)
                _run_batches(launch, batches, junk | {kind: other})
                if _results(buffers) != first:
                    raise suspect
    except KernelFault:
        _undo(buffers)
        raise
    return report


def _results(buffers: list[Buffer]) -> dict[int, bytes]:
    return {b.start: b.bytes.tobytes() for b in buffers if b.original is not None}


def _undo(buffers: list[Buffer]) -> None:
    for buffer in buffers:
        buffer.undo()


def _batches(launch: Launch, clusters: Array) -> list[Array]:
    """The blocks that run together, in turn."""
    blocks = min(_BATCH_THREADS // launch.per_block, _BATCH_SHARED // (launch.shared_mem + 1))
    together = max(blocks // launch.cluster, 1)
    if (seed := _SEED.get()) is not None:
        # Blocks that run together keep step, so only several batches let any block finish last.
        clusters = np.random.default_rng(seed).permutation(clusters)
        together = min(together, max(len(clusters) // 4, 1))
    ids = clusters[:, None] * launch.cluster + np.arange(launch.cluster)
    return [ids[first : first + together].reshape(-1) for first in range(0, len(ids), together)]


def _run_batches(
    launch: Launch, batches: list[Array], junk: dict[str, bytes]
) -> tuple[Report, dict[str, KernelFault]]:
    report = Report(blocks=sum(map(len, batches)), sectors_by_arg=[0] * len(launch.parameters))
    signals = Signals(launch.per_block, launch.per_block * launch.cluster)
    suspects: dict[str, KernelFault] = {}
    with np.errstate(all="ignore"):
        for block_ids in batches:
            suspects = Machine(launch, block_ids, junk, signals, report).run() | suspects
    return report, suspects


def _extents(what: str, given: Sequence[int], limits: tuple[int, ...]) -> tuple[int, ...]:
    if not isinstance(given, tuple | list) or not 1 <= len(given) <= 3:
        raise PtxError(f"the {what} is a tuple of one to three extents, not {given!r}")
    extents = (*map(operator.index, given), 1, 1)[:3]
    if not all(1 <= extent <= limit for extent, limit in zip(extents, limits, strict=True)):
        raise PtxError(f"the {what} {extents} is outside (1, 1, 1) to {limits}")
    return extents


def _check_shape(
    program: Program, grid: tuple[int, ...], block: tuple[int, ...], shared_mem: int
) -> int:
    """Returns the blocks in a cluster."""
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


def _bind(program: Program, args: Sequence[Any]) -> tuple[dict[str, bytes], list[Buffer]]:
    """The bytes of each parameter, and the arrays behind the pointers."""
    if len(args) != len(program.parameters):
        raise PtxError(f"{program.name} takes {len(program.parameters)} arguments, not {len(args)}")
    parameters, buffers = {}, []
    for i, (parameter, arg) in enumerate(zip(program.parameters, args, strict=True)):
        if isinstance(arg, np.ndarray) and not arg.dtype.hasobject:
            buffers.append(Buffer(arg, i))
            value = np.array(buffers[-1].pointer, np.uint64)
        elif isinstance(arg, TensorMap):
            buffers.append(Buffer(arg.array, i))
            value = np.zeros(128, np.uint8)
        elif arg is None or isinstance(arg, np.generic | int | float):
            value = np.array(0 if arg is None else arg)
        else:
            raise PtxError(f"argument {i} is a {type(arg).__name__}; pass a NumPy array or scalar")
        if value.nbytes != parameter.size:
            raise PtxError(
                f"argument {i} has {value.nbytes} bytes and its parameter has {parameter.size}; "
                "pass an array for a pointer, and a sized scalar such as numpy.int32 for a number"
            )
        parameters[parameter.name] = value.tobytes()
    return parameters, buffers
