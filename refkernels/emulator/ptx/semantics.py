"""The promises of an access or a fence under the PTX memory model, and accesses' stamps."""

from typing import NamedTuple, TypeVar

from refkernels.emulator.arrays import Array
from refkernels.emulator.ptx.operands import Form

_Threads = TypeVar("_Threads", int, Array)

BLOCK, CLUSTER, GPU = 1, 2, 3
_SCOPES = {"cta": BLOCK, "cluster": CLUSTER, "gpu": GPU, "gl": GPU, "sys": GPU}
MODIFIERS = " ".join([*_SCOPES, "weak volatile relaxed acquire release acq_rel sc"])
IN_FLIGHT = 2**31 - 1
"""The time of an asynchronous write that nobody has waited for."""


class Semantics(NamedTuple):
    scope: int = 0
    """The scope within which the access is atomic, or 0 for a plain access."""
    acquires: bool = False
    releases: bool = False
    cached: bool = False
    """True for a load that a stale line of the L1 cache may serve."""
    volatile: bool = False
    restricted: bool = False
    """True for a fence that orders only shared memory."""

    @property
    def in_shared(self) -> "Semantics":
        """In shared memory `volatile` mostly hides a missing `__syncwarp`, so it is plain."""
        return PLAIN if self.volatile else self


PLAIN, CACHED, RELAXED = Semantics(), Semantics(cached=True), Semantics(GPU)


def semantics_of(form: Form) -> Semantics:
    words = set(form.modifiers)
    is_fence = form.name in ("fence", "membar")
    if form.name in ("ld", "ldu", "st") and not words & {*_SCOPES, "volatile"}:
        return PLAIN if form.name == "st" or words & {"cg", "cv"} else CACHED
    both = "acq_rel" in words or (is_fence and not words & {"acquire", "release"})
    scope = next((_SCOPES[word] for word in words if word in _SCOPES), GPU)
    return Semantics(
        scope,
        both or "acquire" in words,
        both or "release" in words,
        volatile="volatile" in words,
        restricted="sync_restrict" in form.instruction.opcode,
    )


def stamp(time: int, threads: _Threads, scope: int) -> _Threads:
    """Accesses as numbers that sort in the order they ran. Threads count through the launch."""
    return threads << 2 | (time << 32 | scope)


def thread_of(stamps: Array) -> Array:
    return stamps >> 2 & 2**30 - 1
