"""A run of generated C or CUDA: constants, and the functions that compute indices."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from textwrap import indent

from layoutalg import Swizzle
from layoutalg.notation.c import c_definition, c_statements
from refkernels.codegen.digits import Index


class Scope:
    """Definitions at the top of a source, or in a struct. Without `device` they are plain C."""

    def __init__(self, *, device: bool = True, static: bool = False) -> None:
        self._lines: list[str] = []
        self._device, self._static = device, "static " * static

    def __str__(self) -> str:
        return "".join(f"{line}\n" for line in self._lines)

    def text(self, code: str) -> None:
        self._lines.append(code)

    def constant(self, kind: str, name: str, value: object) -> None:
        self.text(
            f"{self._static}constexpr {kind} {name} = {value};"
            if self._device
            else f"#define {name} {value}"
        )

    def constants(self, **values: int | bool) -> None:
        for name, value in values.items():
            self.constant(
                "bool" if isinstance(value, bool) else "unsigned", name, str(value).lower()
            )

    def members(self, enum: str, **members: str) -> None:
        """Constants of an `enum class`, such as `Type`."""
        for name, member in members.items():
            self.constant(enum, name, f"{enum}::{member}")

    def define(self, result: str, name: str, parameters: Sequence[str], *body: str) -> None:
        """A function that returns the last of `body`."""
        qualifiers = f"{self._static}__device__" if self._device else "static inline"
        self.text(c_definition(qualifiers, result, name, parameters, body))

    def function(
        self, name: str, index: Index, swizzle: Swizzle | None = None, *, wide: bool = False
    ) -> None:
        """Define `name`, the offset of an access's first value, with a parameter for each dim."""
        first, result = index.first, "long long" if wide else "unsigned"
        body = c_statements(first.layout, swizzle, first.names, result, wide=wide)
        self.define(result, name, [f"unsigned {dim}" for dim in first.names], *body)

    @contextmanager
    def struct(self, name: str, *, specializes: bool = False) -> Iterator["Scope"]:
        """Definitions under one name, so that a template can take them all."""
        yield (inner := Scope(static=True))
        keyword = "template <> struct" if specializes else "struct"
        self.text(f"{keyword} {name} {{\n{indent(str(inner), '  ')}}};")
