"""PTX text to a list of instructions, with every name resolved to its own `{ }`."""

import re
from collections import ChainMap
from dataclasses import dataclass, field, replace
from math import prod
from pathlib import PurePath

from refkernels.emulator.faults import PtxError

Scope = ChainMap[str, str]

_NAME = r"[%$A-Za-z_][\w$]*"
_COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_ENTRY = re.compile(rf"\.entry\s+({_NAME})\s*(?:\(([^)]*)\))?([^{{]*)\{{")
_VARIABLE = rf"((?:\s*\.\w+(?:\s+\d+)?)+)\s+({_NAME})\s*((?:\[\d*\])*)"
_STATEMENT = re.compile(rf"\s*([{{}}]|\.loc\s[^\n]*|{_NAME}\s*:(?!:)|[^;]*;)")
_INSTRUCTION = re.compile(rf"(?:@(!?{_NAME})\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+")


@dataclass(frozen=True)
class Variable:
    """A parameter, or an array in shared or local memory. Dynamic shared memory has size 0."""

    name: str
    size: int
    alignment: int


@dataclass(frozen=True)
class Instruction:
    guard: str | None
    opcode: str
    operands: tuple[str, ...]
    scope: Scope
    """From the registers and labels as they are written here to names that are unique."""
    line: str


@dataclass
class Program:
    """One kernel."""

    name: str
    parameters: list[Variable]
    directives: dict[str, tuple[int, ...]]
    shared: list[Variable]
    local: list[Variable] = field(default_factory=list)
    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    register_bits: dict[str, int] = field(default_factory=dict)


def parse(ptx: str, name: str | None) -> Program:
    """Read the kernel called `name`, or the only one."""
    text = _COMMENT.sub(lambda found: found[1] or "\n" * found[0].count("\n"), ptx)
    entries = {found[1]: found for found in _ENTRY.finditer(text)}
    if name is None and len(entries) == 1:
        (name,) = entries
    if name not in entries:
        raise PtxError(
            f"the PTX holds the kernels {list(entries)}; name one with kernel="
            if entries
            else "the text holds no .entry, so it is not the PTX of a kernel"
        )
    entry = entries[name]
    program = Program(
        name=entry[1],
        parameters=[_variable(part) for part in (entry[2] or "").split(",") if part.strip()],
        directives={
            word: tuple(map(int, re.findall(r"\d+", numbers)))
            for word, numbers in re.findall(r"\.(\w+)([\d,\s]*)", entry[3])
        },
        shared=[_variable(v) for v in re.findall(r"^(?:\.\w+\s+)?(\.shared\s[^;]*);", text, re.M)],
    )
    _read_body(text, entry.end(), program)
    return program


def _read_body(text: str, position: int, program: Program) -> None:
    files = {n: PurePath(path).name for n, path in re.findall(r'\.file\s+(\d+)\s+"([^"]*)"', text)}
    scopes: list[Scope] = [ChainMap()]
    callers: dict[tuple[str, ...], str] = {}
    source_line = ""
    ptx_line = text.count("\n", 0, position) + 1
    while scopes:
        found = _STATEMENT.match(text, position)
        if found is None:
            raise PtxError(f"the kernel {program.name} is cut short after line {ptx_line}")
        statement, position = found[1], found.end()
        ptx_line += found[0].count("\n")
        if statement == "{":
            scopes.append(scopes[-1].new_child())
        elif statement == "}":
            scopes.pop()
        elif re.match(r"\.loc\s", statement):
            here, *inlined_at = re.findall(
                r"(?:\.loc|inlined_at)\s+(\d+)\s+(\d+)\s+(\d+)", statement
            )
            source_line = f"{files.get(here[0], '?')}:{here[1]}"
            if inlined_at and inlined_at[0] in callers:
                source_line += f" < {callers[inlined_at[0]]}"
            callers[here] = source_line
        elif statement.endswith(":"):
            label = statement[:-1].strip()
            scopes[-1][label] = f"{label}@{position}"
            program.labels[scopes[-1][label]] = len(program.instructions)
        elif statement.startswith(".reg"):
            _declare(statement[:-1], position, scopes[-1], program)
        elif statement.startswith((".shared", ".local")):
            variable = _variable(statement[:-1])
            space = program.shared if statement.startswith(".shared") else program.local
            if variable not in space:
                space.append(variable)
        elif not statement.startswith((".pragma", ".param", ";")):
            parts = _INSTRUCTION.fullmatch(statement[:-1].strip())
            if parts is None:
                raise PtxError(f"cannot read line {ptx_line} of the PTX: {statement!r}")
            operands = tuple("".join(operand.split()) for operand in _OPERAND.findall(parts[3]))
            line = source_line or f"PTX line {ptx_line}"
            program.instructions.append(Instruction(parts[1], parts[2], operands, scopes[-1], line))
            if re.match(r"bar(rier)?(\.cta)?\.red\.", parts[2]):  # its result comes after its wait
                tally = "tally." + parts[2].partition(".")[2]
                program.instructions.append(replace(program.instructions[-1], opcode=tally))


def _declare(statement: str, position: int, scope: Scope, program: Program) -> None:
    found = re.fullmatch(r"\.reg\s*\.(pred|[a-z]+(\d+)(x2)?)\s+(.*)", statement, re.DOTALL)
    if found is None:
        raise PtxError(f"cannot read the declaration {statement!r}")
    bits = int(found[2]) * (2 if found[3] else 1) if found[2] else 1
    for stem, count in re.findall(rf"({_NAME})\s*(?:<(\d+)>)?", found[4]):
        for register in [f"{stem}{i}" for i in range(int(count))] if count else [stem]:
            scope[register] = f"{register}@{position}"
            program.register_bits[scope[register]] = bits


def _variable(declaration: str) -> Variable:
    found = re.fullmatch(_VARIABLE, declaration.strip())
    bits = found and re.search(r"\.[busf](\d+)\b", found[1])
    if not found or not bits:
        raise PtxError(f"cannot read the declaration {declaration.strip()!r}")
    item = int(bits[1]) // 8
    alignment = re.search(r"\.align\s+(\d+)", found[1])
    count = prod(int(extent or 0) for extent in re.findall(r"\[(\d*)\]", found[3]))
    return Variable(found[2], item * count, int(alignment[1]) if alignment else item)
