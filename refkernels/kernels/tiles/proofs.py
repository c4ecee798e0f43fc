"""What was proved of a kernel's layouts, and what the compiler refused, in words for its author."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, cast

from layoutalg import Layout, Swizzle, merge
from refkernels.kernels.tiles.accesses import Access
from refkernels.kernels.tiles.stages import conflicts
from refkernels.kernels.tiles.tiling import NO_AXIS, Axis, Tiling
from refkernels.problem import Factor

USER_FILE = "kernel.cu"
_IN_USE = re.compile(r"LAYOUT_IN_USEILj(\d+)E")
_ERROR = re.compile(
    r"^(\S+)\((\d+)\): (?:catastrophic )?error[^:\n]*: (.*)\n((?:.+\n)*)", re.MULTILINE
)
_ROLES = {"A": "as the left factor", "B": "as the right factor", "C": "written from sums"}


class Proof(NamedTuple):
    """One layout of a kernel, and what holds for it."""

    name: str
    """The operand's, or the axes of sums such as "M N"."""
    text: str
    held: Layout | None
    """From `(thread, value)` to a flat index into `shape`, unless no thread holds the tile."""
    shape: tuple[int, int]


def prove_sums(tiling: Tiling, rows: Axis, columns: Axis, mates: int) -> Proof:
    """`mates` threads share each row."""
    held, shape = cast(Layout, tiling.sums(rows, columns)), (rows.tile, columns.tile)
    if columns == NO_AXIS:
        return Proof(rows.name, "", held, shape)
    text = f"sums over {rows.name} x {columns.name}: cover their tile once"
    text += f", {held.shape[1]} to a thread"
    if tiling.leaf != "cmma":
        text += f"; {mates} threads share a row" if mates > 1 else "; a thread has whole rows"
        if tiling.can_chain(rows, columns):
            text += "; they can be a left factor without moving"
    return Proof(f"{rows.name} {columns.name}", text, held, shape)


def prove_access(factor: Factor, access: Access, swizzle: Swizzle | None) -> Proof:
    name, line, k = access.memory.name, access.line, access.k
    (stream, scales), shape = access.memory.streams or (None, None), (line.tile, k.tile)
    text = f"{name}'s shared tile" if stream else name
    text += f" over {line.name}" if k == NO_AXIS else f" over {line.name} x {k.name}"
    text += f", {_ROLES[access.role]}: "
    if access.how == "in place":
        return Proof(name, f"{text}the instruction reads it where it lies", None, shape)
    held = merge(access.index.layout, 1, 3)
    bits = stream.bits if stream else factor.values.bits
    runs, moves = held.shape[1] // access.width, "stores" if access.role == "C" else "loads"
    items = "code" if bits < 16 else "value"
    text += f"a thread {moves} {runs} x {access.width} {items}s, in aligned runs"
    if access.how == "ldmatrix":
        text += " by ldmatrix"
    elif bits < 16 and factor.scheme and factor.scheme.block:
        blocks = max(access.width // factor.scheme.block_size, 1)
        text += " under one scale each" if blocks == 1 else f" under {blocks} scales each"
    if stream:
        count = conflicts(access, stream, swizzle)
        if scales and access.how == "runs":
            count += conflicts(replace(access, width=1), scales, None)
        text += f"; {count} bank conflicts"
    return Proof(name, text, held, shape)


def proofs_in_use(proofs: list[Callable[[], Proof]], ptx: str) -> list[Proof]:
    """The proofs of the layouts that the compiled kernel uses. See `mark_in_use` in axes.cuh."""
    used = (proofs[number - 1]() for number in sorted(set(map(int, _IN_USE.findall(ptx)))))
    return [proof for proof in used if proof.text]


def first_error(log: str, name: str, source: str) -> str:
    """NVRTC's first complaint, at the line of the user's source that led to it."""
    error = _ERROR.search(f"{log}\n")
    if error is None:
        if f"{name}_param_" in log:
            return f"{name}: a function that uses tiles must be inlined; declare it __forceinline__"
        return log
    file, line, sentence, context = error.groups()
    if asserted := re.fullmatch(r'static assertion failed with "(.*)"', sentence):
        sentence = asserted[1]
    elif f'"{name}_body" is undefined' in sentence:
        return f"the source has no kernel called {name}"
    elif file == "launcher" and source.count("{") > source.count("}"):
        return f"{name}: the source ends with a brace still open"
    sentence = re.sub(r' \(aka "[^"]*"\)', "", sentence)
    lines = source.split("\n")
    numbers = [line] if file == USER_FILE else re.findall(rf"at line (\d+) of {USER_FILE}", context)
    declared = (n for n, text in enumerate(lines, 1) if re.search(rf"\b{name}\s*\(", text))
    number = min(int(numbers[0]) if numbers else next(declared, 1), len(lines))
    return f"{name}, line {number}: {sentence}\n    {lines[number - 1].strip()}"
