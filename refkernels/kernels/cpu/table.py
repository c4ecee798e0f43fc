"""The CPU's kernels. A new one is a row here, its C file, and its layouts in `layouts.py`."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from layoutalg import Scheme
from refkernels.codegen.scope import Scope
from refkernels.kernels.cpu import layouts
from refkernels.kernels.cpu.instructions import InstructionSet
from refkernels.kernels.steps import shipped


class Row(NamedTuple):
    """One kernel. The file `<name>.c` defines a `Kernel` of that name, as `kernel.h` describes."""

    name: str
    summary: str
    """For a printed plan."""
    strategies: tuple[str, ...]
    most_rows: Callable[[InstructionSet], int]
    """The most rows of x that it takes at once. 0 if an instruction set does not have it."""
    state_layouts: Callable[[Scope, InstructionSet, Scheme | None], None]
    """Proves and writes the index functions that its C calls."""
    needs: tuple[str, ...] = ()
    """The other C files that its own uses."""
    packed: bool = True
    """Whether the weights are NVFP4 or MXFP4. Otherwise they are 16-bit floats."""
    activations: str | None = None
    orders: tuple[str, ...] = layouts.ORDERS
    """The stored orders that it serves."""


KERNELS = (
    Row(
        "along_k",
        "the weights read in place, with lanes along k",
        ("few_rows",),
        lambda isa: 1,
        layouts.state_along_k,
        orders=("in_stretches",),
    ),
    Row(
        "planes",
        "x as three planes of int8 wherever those hold it exactly",
        ("few_rows",),
        lambda isa: 1 if isa.name in ("vnni", "avx2", "dotprod") else 0,  # where floats are slower
        layouts.state_bytes,
        needs=("integers.h", "few_rows.c"),
        orders=("interleaved", "other_order"),
    ),
    Row(
        "few_rows",
        "the weights decoded in registers",
        ("few_rows",),
        lambda isa: isa.few_rows,
        layouts.state_few_rows,
    ),
    Row(
        "many_rows",
        "the weights decoded into the first-level cache",
        ("many_rows",),
        lambda isa: layouts.PASS_ROWS,
        layouts.state_many_rows,
    ),
    Row(
        "int8",
        "x rounded to int8, with a factor for each 16 values",
        ("few_rows", "many_rows"),
        lambda isa: 0 if isa.code_offset is None else 64,
        layouts.state_bytes,
        needs=("integers.h",),
        activations="int8",
    ),
    Row(
        "halves",
        "16-bit weights converted in registers",
        ("few_rows",),
        lambda isa: 32,
        layouts.state_halves,
        packed=False,
    ),
)
"""Among the kernels for one kind of product, those for fewer rows come first."""


def kernels_for(
    isa: InstructionSet, scheme: Scheme | None, activations: str | None
) -> tuple[Row, ...]:
    """The kernels for one kind of product. Where none rounds x as asked, the exact ones."""
    usable = [row for row in KERNELS if row.packed == (scheme is not None) and row.most_rows(isa)]
    asked = tuple(row for row in usable if row.activations == activations)
    return asked or tuple(row for row in usable if row.activations is None)


@cache
def write_source(isa: InstructionSet, scheme: Scheme | None, kernels: tuple[Row, ...]) -> str:
    """Sizes, strides and dtypes are arguments, so one source serves a whole model."""
    prelude = layouts.state_panels(isa, scheme)
    prelude.constants(KERNEL_COUNT=len(kernels))
    for row in kernels:
        row.state_layouts(prelude, isa, scheme)
    own = dict.fromkeys(name for row in kernels for name in (*row.needs, f"{row.name}.c"))
    weights = "packed.h" if scheme else "dense.h"
    files = "common.h", *isa.headers, "operands.h", "kernel.h", weights, *own
    addresses = ", ".join(f"&{row.name}" for row in kernels)
    table = f'#line 1 "table"\nstatic const Kernel *const KERNELS[] = {{{addresses}}};\n'
    parts = [str(prelude), *(shipped(f"cpu/{name}") for name in files)]
    return "".join([*parts, table, shipped("cpu/results.h"), shipped("cpu/multiply.c")])
