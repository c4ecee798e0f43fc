"""PTX text to a list of instructions, with every name resolved to its own `{ }`."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from math import prod
from pathlib import PurePath
from typing import NamedTuple

from refkernels.emulator.faults import PtxError

_NAME = r"[%$A-Za-z_][\w$]*"
_COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_HEAD = re.compile(
    rf"\.(entry|func)\b\s*(?:\(([^)]*)\))?\s*({_NAME})\s*(?:\(([^)]*)\))?([^{{;]*)\{{"
)
_IN_MODULE = re.compile(r"^(?:\.\w+\s+)?(\.(?:shared|global|const)\s[^;]*);", re.MULTILINE)
_VARIABLE = re.compile(rf"((?:\s*\.\w+(?:\s+\d+|\([^)]*\))?)+)\s+({_NAME})\s*((?:\[\d*\])*)")
_STATEMENT = re.compile(rf"\s*([{{}}]|\.loc\s[^\n]*|{_NAME}\s*:(?!:)|[^;]*;)")
_INSTRUCTION = re.compile(rf"(?:@(!?{_NAME})\s+)?([\w.:]+)\s*(.*);", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|\([^)]*\)|[^,]+")
_REGISTERS = re.compile(r"(?s)\.reg\s*(?:\.v([24])\s*)?\.(?:pred|[a-z]+(\d+)(x2)?)\s+(.*)")
_PLACE = re.compile(r"(?:\.loc|inlined_at)\s+(\d+)\s+(\d+)\s+(\d+)")


class Scope(dict[str, str]):
    """Maps the names written in one `{ }` to unique names, and a vector register to `{x,y}`."""

    def __init__(self, number: int, outer: "Scope | None" = None) -> None:
        self.number, self.outer = number, outer

    def __missing__(self, name: str) -> str:
        return name if self.outer is None else self.outer[name]


@dataclass(frozen=True)
class Variable:
    """A parameter, or an array in memory. Dynamic shared memory has size 0."""

    name: str
    size: int
    alignment: int
    type: str = "b8"
    values: tuple[str, ...] = ()
    """The initial values of a global or constant variable."""
    space: str = "shared"


@dataclass(eq=False)
class Function:
    """A kernel, or a function that it calls."""

    name: str
    start: int = 0
    parameters: list[str] = field(default_factory=list)
    """The results and parameters. A `.param` one holds the address of the caller's copy."""
    in_memory: list[bool] = field(default_factory=list)
    """Whether each of those is a `.param`."""
    results: dict[int, str] = field(default_factory=dict)
    """The results that are registers, by their places among those."""
    frame: dict[str, int] = field(default_factory=dict)
    """Where each of its variables lies in its part of the stack."""
    frame_size: int = 0
    registers: list[str] = field(default_factory=list)


class Instruction(NamedTuple):
    guard: str | None
    opcode: str
    operands: tuple[str, ...]
    scope: Scope
    line: str
    function: Function


@dataclass
class Program:
    """One kernel, and all that it uses of its module."""

    name: str
    parameters: list[Variable]
    directives: dict[str, tuple[int, ...]]
    symbols: list[str]
    """The module's functions and variables. Every kernel gives each one the same address."""
    shared: list[Variable] = field(default_factory=list)
    variables: list[Variable] = field(default_factory=list)
    """The variables in global and constant memory."""
    functions: dict[str, Function] = field(default_factory=dict)
    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    branch_tables: dict[str, list[str]] = field(default_factory=dict)
    register_bits: dict[str, int] = field(default_factory=dict)
    scope_numbers: Iterator[int] = field(default_factory=itertools.count)

    @property
    def kernel(self) -> Function:
        return self.functions[self.name]

    def add_variable(self, variable: Variable) -> None:
        (self.shared if variable.space == "shared" else self.variables).append(variable)
        if variable.name not in self.symbols:
            self.symbols.append(variable.name)


class Module(NamedTuple):
    """The top level of a PTX text."""

    text: str
    """The text with no comments."""
    heads: dict[str, re.Match[str]]
    """The head of each function and kernel."""
    kernels: list[str]
    variables: dict[str, Variable]


@lru_cache(maxsize=16)
def read_module(ptx: str) -> Module:
    text = _COMMENT.sub(lambda found: found[1] or "\n" * found[0].count("\n"), ptx)
    heads = {found[3]: found for found in _HEAD.finditer(text)}
    kernels = [name for name, found in heads.items() if found[1] == "entry"]
    declarations = [v for v in _IN_MODULE.findall(text) if not re.search(r"\.\w+ref\s", v)]
    return Module(text, heads, kernels, {v.name: v for v in map(_read_variable, declarations)})


def parse(ptx: str, name: str | None) -> Program:
    """Read the kernel called `name`, or the only one."""
    text, heads, entries, variables = read_module(ptx)
    if name is None and len(entries) == 1:
        (name,) = entries
    if name is None or name not in entries:
        raise PtxError(
            f"the PTX holds the kernels {entries}; name one with kernel="
            if entries
            else "the text holds no .entry, so it is not the PTX of a kernel"
        )
    directives = {
        word: tuple(map(int, re.findall(r"\d+", numbers)))
        for word, numbers in re.findall(r"\.(\w+)([\d,\s]*)", heads[name][5])
    }
    parameters = [_read_variable(part) for part in _split_list(heads[name][4])]
    program = Program(name, parameters, directives, [*heads, *variables])
    texts = {key: " ".join(variable.values) for key, variable in variables.items()}
    starts = [*(found.start() for found in heads.values()), len(text)]
    for (key, found), end in zip(heads.items(), starts[1:], strict=True):
        if key == name or found[1] == "func":
            texts[key] = text[found.end() : end].partition(".section")[0]
    for used in _find_used(name, texts, set()):
        if used in heads:
            _Body(text, heads[used], program).read()
        else:
            program.add_variable(variables[used])
    if "%reserved_smem_offset_1" in text:  # cooperative groups keep their large tiles' state there
        program.shared.append(Variable("%reserved_smem_offset_1", 1024, 16))
    program.register_bits |= {variable.name: 32 for variable in program.shared}
    program.register_bits |= {v.name: 64 for v in program.parameters + program.variables}
    program.register_bits |= dict.fromkeys(program.functions, 64)
    return program


def _find_used(name: str, texts: dict[str, str], met: set[str]) -> list[str]:
    """Everything that a function mentions, and then the function.

    The lowest instructions run first, so the threads that skip a call wait for those that make it.
    """
    met.add(name)
    before = []
    for other in texts:
        mention = rf"(?<![\w$%.]){re.escape(other)}(?![\w$.])"
        if other not in met and other in texts[name] and re.search(mention, texts[name]):
            before += _find_used(other, texts, met)
    return [*before, name]


class _Body:
    """Reads one function into a program."""

    def __init__(self, text: str, head: re.Match[str], program: Program) -> None:
        self._text, self._position, self._program = text, head.end(), program
        self._function = program.functions[head[3]] = Function(head[3], len(program.instructions))
        files = re.findall(r'\.file\s+(\d+)\s+"([^"]*)"', text)
        self._files = {number: PurePath(path).name for number, path in files}
        self._callers: dict[tuple[str, ...], str] = {}
        self._scope, self._label, self._source_line = Scope(next(program.scope_numbers)), "", ""
        self._has_vectors = False
        if head[1] == "func":
            self._declare_parameters(head[2], are_results=True)
            self._declare_parameters(head[4], are_results=False)

    def read(self) -> None:
        ptx_line = self._text.count("\n", 0, self._position) + 1
        while found := _STATEMENT.match(self._text, self._position):
            statement, self._position = found[1], found.end()
            ptx_line += found[0].count("\n")
            if statement == "{":
                self._scope = Scope(next(self._program.scope_numbers), self._scope)
            elif statement == "}":
                if self._scope.outer is None:
                    if self._function.name != self._program.name:
                        self._read_instruction("ret;", ptx_line)
                    return
                self._scope = self._scope.outer
            elif statement[0] == ".":
                self._read_directive(statement, ptx_line)
            elif statement[-1] == ":":
                self._label = self._make_unique(statement[:-1].strip())
                self._program.labels[self._label] = len(self._program.instructions)
            elif statement != ";":
                self._read_instruction(statement, ptx_line)
        raise PtxError(f"the kernel {self._program.name} is cut short after line {ptx_line}")

    def _read_instruction(self, statement: str, ptx_line: int) -> None:
        parts = _INSTRUCTION.fullmatch(statement)
        if parts is None:
            raise PtxError(f"cannot read line {ptx_line} of the PTX: {statement!r}")
        guard, opcode, rest = parts.groups()
        if self._has_vectors:
            rest = re.sub(rf"({_NAME})(?:\.([xyzwrgba])\b)?", self._expand_vector, rest)
        operands = tuple(_OPERAND.findall("".join(rest.split())))
        line = self._source_line or f"PTX line {ptx_line}"
        instruction = Instruction(guard, opcode, operands, self._scope, line, self._function)
        self._program.instructions.append(instruction)
        if opcode.startswith("bar") and ".red." in opcode:  # its result comes after its wait
            tally = "tally." + opcode.partition(".")[2]
            self._program.instructions.append(instruction._replace(opcode=tally))

    def _read_directive(self, statement: str, ptx_line: int) -> None:
        word = statement[1:].replace(".", " ").split(maxsplit=1)[0]
        if word == "loc":
            here, *inlined_at = _PLACE.findall(statement)
            self._source_line = f"{self._files.get(here[0], '?')}:{here[1]}"
            if inlined_at and inlined_at[0] in self._callers:
                self._source_line += f" < {self._callers[inlined_at[0]]}"
            self._callers[here] = self._source_line
        elif word == "reg":
            self._declare(statement[:-1])
        elif word in ("shared", "global", "const"):
            variable = _read_variable(statement[:-1])
            if variable.name not in self._program.symbols:  # else it passed for the module's own
                name = self._scope[variable.name] = f"{variable.name}@{self._position}"
                self._program.add_variable(replace(variable, name=name))
        elif word in ("local", "param"):
            variable, function = _read_variable(statement[:-1]), self._function
            start = function.frame_size + -function.frame_size % variable.alignment
            function.frame[self._add_register(variable.name, 64)] = start
            function.frame_size = start + variable.size
        elif word == "branchtargets":
            self._program.branch_tables[self._label] = re.findall(_NAME, statement)[1:]
        elif word not in ("pragma", "callprototype", "calltargets"):
            self._read_instruction(statement, ptx_line)  # the decoder lists all that is unknown

    def _declare(self, statement: str) -> list[str]:
        """Declare some registers, and return their unique names. A vector is its elements."""
        if (found := _REGISTERS.fullmatch(statement.strip())) is None:
            raise PtxError(f"cannot read the declaration {statement!r}")
        length, width, is_pair, names = found.groups()
        bits, declared = int(width or 1) * (2 if is_pair else 1), []
        for stem, count in re.findall(rf"({_NAME})\s*(?:<(\d+)>)?", names):
            for name in [f"{stem}{i}" for i in range(int(count))] if count else [stem]:
                if length:
                    parts = [f"{name}${axis}" for axis in "xyzw"[: int(length)]]
                    self._scope[name], self._has_vectors = f"{{{','.join(parts)}}}", True
                    declared += [self._add_register(part, bits) for part in parts]
                else:
                    declared.append(self._add_register(name, bits))
        return declared

    def _declare_parameters(self, text: str | None, are_results: bool) -> None:
        function = self._function
        for declaration in _split_list(text):
            if in_memory := ".reg" not in declaration:
                names = [self._add_register(_read_variable(declaration).name, 64)]
            else:
                names = self._declare(declaration)
            if are_results and not in_memory:
                function.results |= enumerate(names, len(function.parameters))
            function.parameters += names
            function.in_memory += [in_memory] * len(names)

    def _expand_vector(self, found: re.Match[str]) -> str:
        name, axis = found.groups()
        if self._scope[name][0] != "{":
            return found[0]
        return f"{name}${'xyzw'['xyzwrgba'.index(axis) % 4]}" if axis else self._scope[name]

    def _make_unique(self, name: str) -> str:
        unique = self._scope[name] = f"{name}@{self._scope.number}"
        return unique

    def _add_register(self, name: str, bits: int) -> str:
        unique = self._make_unique(name)
        self._program.register_bits[unique] = bits
        self._function.registers.append(unique)
        return unique


def _split_list(text: str | None) -> list[str]:
    return [part for part in (text or "").split(",") if part.strip()]


def _read_variable(declaration: str) -> Variable:
    head, _, initial = declaration.partition("=")
    found = _VARIABLE.fullmatch(head.strip())
    type_ = found and re.search(r"\.([busf](\d+))\b", found[1])
    if not found or not type_:
        raise PtxError(f"cannot read the declaration {head.strip()!r}")
    vector = re.search(r"\.v(\d)", found[1])
    lanes = int(vector[1]) if vector else 1
    item = lanes * int(type_[2]) // 8
    alignment = re.search(r"\.align\s+(\d+)", found[1])
    values = tuple(re.findall(r"[^\s{},]+", initial))
    extents = re.findall(r"\[(\d*)\]", found[3])
    count = prod(int(extent or len(values) // lanes) for extent in extents)
    aligned = int(alignment[1]) if alignment else item
    space = next((word for word in ("shared", "const") if f".{word}" in found[1]), "global")
    return Variable(found[2], item * count, aligned, type_[1], values, space)
