"""The emulator's exceptions."""

from refkernels.emulator.arrays import Array


class PtxError(ValueError):
    """The PTX holds something that the emulator does not know, or the launch does not fit it."""


class KernelFault(RuntimeError):
    """The kernel did something that is wrong on a GPU, even if it would go unnoticed there.

    `kind` is "out-of-bounds", "misaligned", "read-only", "race", "uninitialized", "async",
    "undefined", "trap" or "deadlock". `block` and `thread` are flat indices, x fastest. `line` is
    the kernel's `file:line` if the PTX has line information, and otherwise the line of the PTX.
    """

    def __init__(self, kind: str, detail: str, block: int, thread: int, line: str) -> None:
        super().__init__(kind, detail, block, thread, line)
        self.kind, self.block, self.thread, self.line = kind, block, thread, line

    def __str__(self) -> str:
        where = f"thread {self.thread} of block {self.block}, at {self.line}"
        return f"{self.kind}: {where}: {self.args[1]}"


class Violation(Exception):
    """A fault inside the emulator. The main loop adds its block and line to make a KernelFault."""

    def __init__(self, kind: str, thread: int, detail: str, pc: int | None = None) -> None:
        self.kind, self.thread, self.detail, self.pc = kind, int(thread), detail, pc


def refuse(
    kind: str, wrong: Array, threads: Array, detail: str, values: Array | None = None
) -> None:
    """Raise a fault for the first `wrong` thread. Its entry of `values` fills in `detail`."""
    if wrong.any():
        i = wrong.argmax()
        raise Violation(kind, threads[i], detail if values is None else detail.format(values[i]))
