"""The functions that CUDA's runtime gives a kernel: `printf` and `assert`."""

import re
import struct

import numpy as np

from refkernels.emulator.arrays import Mask
from refkernels.emulator.faults import Violation
from refkernels.emulator.instructions import transfers
from refkernels.emulator.instructions.control import split_call
from refkernels.emulator.instructions.handlers import Decoder, fixed
from refkernels.emulator.machine import Action, Machine
from refkernels.emulator.ptx.operands import Form

_CONVERSION = re.compile(r"%([-+ #0]*(?:\*|\d*)(?:\.(?:\*|\d*))?)(hh?|ll?|z)?([a-zA-Z%])")
_SIZES = {"hh": "b", "h": "h", None: "i"}
_MOST_PRINTED = 2**20
"""The size of a GPU's buffer. A GPU loses the oldest text, and the emulator the newest."""


def _read(m: Machine, thread: int, address: int, code: str) -> int:
    """One value, of a `struct` code, at a generic address."""
    size = struct.calcsize(code)
    data = transfers.load(m, "generic", np.array([thread]), np.array([address]), size)
    value: int = struct.unpack(code, data.tobytes())[0]
    return value


def _read_string(m: Machine, thread: int, address: int) -> str:
    text = m.memory.read_literal(address)
    if text is None:
        text = b""
        while byte := _read(m, thread, address + len(text), "B"):
            text += bytes([byte])
    return text.decode(errors="replace")


def _format_text(m: Machine, thread: int, template: int, arguments: int) -> tuple[str, int]:
    """The printed text, and how many arguments it took. Each is aligned to its size."""
    taken = 0

    def take(code: str) -> int:
        nonlocal arguments, taken
        size = max(struct.calcsize(code), 4)
        arguments += -arguments % size + size
        taken += 1
        return _read(m, thread, arguments - size, code)

    def convert(found: re.Match[str]) -> str:
        flags, length, kind = found.groups()
        flags = re.sub(r"\*", lambda _: str(take("i")), flags)
        if kind in "diouxX":
            code = _SIZES.get(length, "q")
            return f"%{flags}{kind}" % take(code if kind in "di" else code.upper())
        if kind in "eEfFgG":
            return f"%{flags}{kind}" % take("d")
        if kind in "aA":
            return float(take("d")).hex()
        if kind in "cs":
            text = chr(take("B")) if kind == "c" else _read_string(m, thread, take("q"))
            return f"%{flags}s" % text
        return hex(take("Q")) if kind == "p" else "%" if kind == "%" else found[0]

    return _CONVERSION.sub(convert, _read_string(m, thread, template)), taken


def _print(form: Form) -> Action:
    result, template, arguments = (form.reader(name, "s64") for name in split_call(form)[1])

    def run(m: Machine, mask: Mask) -> None:
        threads = m.threads(mask)
        pointers = (
            transfers.load(m, "generic", threads, m.of(threads, read(m)), 8).view(np.int64).tolist()
            for read in (template, arguments)
        )
        done = [_format_text(m, *each) for each in zip(threads.tolist(), *pointers, strict=True)]
        if len(m.report.printed) < _MOST_PRINTED:
            m.report.printed += "".join(text for text, _ in done)
        counts = np.array([count for _, count in done], np.int32).view("V4")
        transfers.store(m, "generic", threads, m.of(threads, result(m)), counts)

    return run


def _fail(form: Form) -> Action:
    message = form.reader(split_call(form)[1][0], "s64")

    def run(m: Machine, mask: Mask) -> None:
        thread = int(m.threads(mask)[0])
        address = _read(m, thread, int(m.of(np.array(thread), message(m))), "q")
        raise Violation("trap", thread, f"fails assert({_read_string(m, thread, address)})")

    return run


def _trap(m: Machine, mask: Mask) -> None:
    raise Violation("trap", m.threads(mask)[0], "runs trap")


def _call_external(form: Form) -> Action:
    """A call of a function that the PTX does not define."""
    callee = split_call(form)[0]
    if callee in ("vprintf", "__assertfail"):
        return (_print if callee == "vprintf" else _fail)(form)
    if re.match(r"_*cuda", callee):
        raise form.unknown("dynamic parallelism is not emulated")
    raise form.unknown(f"the PTX does not define {callee}, and the emulator has no such function")


def _texture(form: Form) -> Action:
    raise form.unknown("textures and surfaces are not emulated")


DECODERS: dict[str, Decoder] = {
    "call": _call_external,
    **dict.fromkeys(["trap", "brkpt"], fixed(_trap)),
    **dict.fromkeys(["tex", "tld4", "txq", "suld", "sust", "sured", "suq"], _texture),
}
