"""Writes the tile header into a source, with the structs that it takes for axes and layouts."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import gcd

from layoutalg import Layout, Swizzle
from layoutalg.notation.c import c_expression
from refkernels.codegen.digits import Index
from refkernels.codegen.matrices import batch_expression, state_format
from refkernels.codegen.scope import Scope
from refkernels.kernels.steps import shipped
from refkernels.kernels.tiles.accesses import Access, Memory, decodes_words, plan_access
from refkernels.kernels.tiles.leaves import LEAVES
from refkernels.kernels.tiles.streams import Stream, is_k_major
from refkernels.kernels.tiles.tiling import (
    NO_AXIS,
    Axis,
    Tiling,
    bit_strides,
    coordinate_of,
    from_bits,
)
from refkernels.problem import HALVES, VECTOR_BYTES, Factor, Operand, varies, vector_width

INCLUDES = "include/matrix.cuh", "include/hopper.cuh", "tiles/tensor_cores.cuh"
"""The headers that the tile header needs before it, beside those of every kernel."""
MAX_OUTER_AXES = 8
_NAMES = "axes semirings registers windows shared fragments products sums arithmetic"
FILES = tuple(f"tiles/{name}.cuh" for name in _NAMES.split())


def state_header(
    out: Scope,
    tiling: Tiling,
    kernel_name: str,
    *,
    half: str = HALVES[0],
    scratch: int = 0,
    async_proxy: bool = False,
) -> None:
    """Write the header. `half` is the type to decode to, and `scratch` where cmma's tiles start."""
    names = {leaf: "registers" if leaf == "register" else leaf for leaf in LEAVES}
    out.text(f'#define KERNEL_NAME "{kernel_name}"')
    out.text(f"enum class Leaf {{ {', '.join(names.values())} }};")
    out.text(f"using Sum = {'double' if tiling.wide_sums else 'float'};")
    out.members("Leaf", LEAF=names[tiling.leaf])
    out.members("Type", HALF=half)
    out.constants(THREADS=tiling.threads, MAX_OUTER_AXES=MAX_OUTER_AXES)
    out.constants(SCRATCH=scratch, ASYNC_PROXY=async_proxy)
    out.text("".join(map(shipped, FILES)) + '#line 1 "layouts"')


def state_axis(
    out: Scope, tiling: Tiling, axis: Axis, extent: int | str, *, in_output: bool
) -> None:
    """Define the type of an axis. Its `extent` is a number, or C that reads it at run time."""
    with out.struct(f"{axis.name}_axis") as struct:
        struct.constants(ID=tiling.axes.index(axis) + 1, TILE=axis.tile, IN_OUTPUT=in_output)
        struct.constants(IS_WHOLE=isinstance(extent, int) and extent % axis.tile == 0)
        if isinstance(extent, int):
            struct.constants(EXTENT=extent)
        struct.define("unsigned", "extent", [], str(extent))
    out.text(f"using {axis.name} = Axis<{axis.name}_axis>;")


def state_sums(out: Scope, tiling: Tiling, rows: Axis, columns: Axis, *, number: int = 0) -> None:
    """Define `Held<rows, columns>`, if the leaf has such sums."""
    if (held := tiling.sums(rows, columns)) is None:
        return
    row, column = (coordinate_of(held, (rows.tile, columns.tile), dim) for dim in (0, 1))
    by_value = bit_strides(row, 1)
    slots = [stride for stride in by_value if stride]

    def thread_bits(layout: Layout, *, moving: bool) -> int:
        strides = enumerate(bit_strides(layout, 0))
        return sum(1 << bit for bit, stride in strides if bool(stride) == moving)

    with out.struct(f"Held<{rows.name}, {columns.name}>", specializes=True) as struct:
        struct.constants(EXISTS=True, ID=number, VALUES=held.shape[1])
        struct.constants(ROW_MATES=thread_bits(column, moving=True))
        struct.constants(COPIES=thread_bits(held, moving=False))
        struct.constants(IS_LEFT_FACTOR=columns != NO_AXIS and tiling.can_chain(rows, columns))
        struct.function("row", Index.of(from_bits(bit_strides(row, 0), slots), "thread slot"))
        slot = from_bits([stride and 1 << slots.index(stride) for stride in by_value])
        struct.function("row_slot", Index.of(slot, "v"))
        struct.function("column", Index.of(column, "thread v"))


def exact_in(dtypes: Sequence[str]) -> int:
    """A set of 16-bit types as the header's bits."""
    return sum(1 << HALVES.index(dtype) for dtype in dtypes if dtype in HALVES)


def state_tensor(
    out: Scope,
    name: str,
    factor: Factor,
    axes: tuple[Axis, Axis],
    offset: Callable[[Operand], str],
    *,
    number: int,
    batch_axes: int = 1,
    listed: Sequence[int] = (),
    indexed: Sequence[int] = (),
) -> None:
    """Define the struct `name`, in which `offset` gives C for the item of a buffer at `Point p`.

    `listed` has the IDs of all the operand's axes, and `indexed` of those whose tile is 1.
    """
    factor = with_true_tensor_scale(factor)
    scale = factor.tensor_scale
    with out.struct(name) as struct:
        struct.text(f"using I = {axes[0].name};\nusing J = {axes[1].name};")
        state_format(struct, factor)
        struct.constants(ID=number, BITS=factor.values.bits, EXACT_IN=exact_in(factor.exact_in))
        struct.constants(J_MAJOR=is_k_major(factor), BATCH_AXES=batch_axes)
        struct.constant("unsigned long long", "AXES", f"0x0{''.join(f'{i:x}' for i in listed)}")
        struct.constants(NESTS=all(map(_nests, filter(None, (factor.values, factor.scales)))))
        struct.constants(INDEXED=sum(1 << i for i in indexed))
        dims = [scale.layout.dims[:1], scale.layout.dims[1:]] if scale else [(), ()]
        dims.append(scale.batch.dims[batch_axes:] if scale and indexed else ())
        for along, part in zip(("I", "J", "INDEX"), dims, strict=True):
            struct.constants(**{f"SCALE_VARIES_WITH_{along}": varies(Layout(part))})
        for buffer in ("values", "scales", "tensor_scale"):
            operand = getattr(factor, buffer)
            body = offset(operand) if operand else "0"
            struct.define("long long", f"{buffer}_at", ["const Point& p"], body)


def _nests(operand: Operand) -> bool:
    """Whether each bit of a coordinate adds a stride of its own to the offset."""
    inner = (extent for dim in operand.layout.dims for extent, _ in dim[1:])
    return not operand.layout.base and all(extent & extent - 1 == 0 for extent in inner)


def with_true_tensor_scale(factor: Factor) -> Factor:
    """The factor with no tensor scale, if its scheme's is always 1 or it has no values."""
    has_none = factor.scheme is not None and factor.scheme.tensor_scale is None
    is_empty = not factor.values.layout.size * factor.values.batch.size
    return replace(factor, tensor_scale=None) if has_none or is_empty else factor


def state_fixed_tensor(
    out: Scope,
    name: str,
    factor: Factor,
    axes: tuple[Axis, Axis],
    batch: tuple[int, ...],
    number: int,
) -> None:
    """Define `{name}Tensor`, with its strides compiled in and one coordinate for all its batch."""

    def offset(operand: Operand) -> str:
        within = c_expression(operand.layout, ["p.i", "p.j"], wide=True)
        return f"{batch_expression(operand, batch, 'p.outer[0]')} + {within}"

    state_tensor(out, f"{name}_tensor", factor, axes, offset, number=number)
    out.text(f"using {name}Tensor = Tensor<{name}_tensor, {axes[0].name}, {axes[1].name}>;")


def in_global(
    name: str,
    factor: Factor,
    axes: tuple[Axis, Axis],
    tiling: Tiling,
    *,
    j_major: bool,
    edge: int = 0,
) -> Memory:
    """A tensor's tiles. A run is all inside or all outside, so it divides the extent `edge`."""
    rows = factor.values if j_major else factor.values.T
    run = vector_width(rows, gcd(VECTOR_BYTES * 8 // rows.bits, edge))
    in_words = tiling.leaf == "mma" and rows.dtype == "e2m1"
    return Memory(f"{name}_tensor", *axes, j_major, run, in_words)


def state_store(out: Scope, tiling: Tiling, memory: Memory, rows: Axis, columns: Axis) -> None:
    """Define the sums over these axes, and how they are stored in `memory`."""
    state_sums(out, tiling, rows, columns)
    if access := plan_access(tiling, memory, "C", rows, columns):
        state_access(out, tiling, access)


def state_access(
    out: Scope,
    tiling: Tiling,
    access: Access,
    *,
    swizzle: Swizzle | None = None,
    scales: Stream | None = None,
    number: int = 0,
) -> None:
    """Define one `Access`. A stage may have a `swizzle`, which counts bytes, and `scales`."""
    memory, stream = access.memory, access.memory.stream
    index = Index.of(access.index.layout, "thread line k v")
    access = replace(access, index=index)
    name = f"Access<{memory.name}, '{access.role}', {access.line.name}, {access.k.name}>"
    with out.struct(name, specializes=True) as struct:
        struct.text(f"using Line = {access.line.name};")
        struct.constants(EXISTS=True, ID=number, VALUES=index.extent("v"), WIDTH=access.width)
        struct.function("source", Index.of(access.source, "r"))
        if access.role != "C":
            _state_steps(struct, tiling, access)
        if stream is None:
            struct.function("i", access.coordinate(0))
            struct.function("j", access.coordinate(1))
            return
        # wgmma swizzles by itself, so a descriptor takes its offset from the layout underneath.
        swizzle = None if access.how == "in place" else swizzle
        struct.function(
            "item", access.over(stream.stored), swizzle and swizzle.in_units(stream.bits)
        )
        struct.constants(ROW_BYTES=stream.row_bytes)
        if scales and access.role != "C":
            leaf = tiling.leaf_for(access.role, access.line, access.k)
            if leaf and leaf.scales:
                atom = leaf.scales["AB".index(access.role)]
                index = tiling.deal(atom, leaf, access.role, access.line, access.k)
            by_value = Index.of(index.layout, "thread line k v")
            struct.function("scale_item", access.over(scales.stored, by_value))


def _state_steps(struct: Scope, tiling: Tiling, access: Access) -> None:
    (line_steps, k_steps), index = access.steps, access.index
    struct.constants(LINE_STEPS=line_steps, K_STEPS=k_steps, K_MAJOR=access.k_major)
    struct.constants(LINES=line_steps // index.extent("line"), DEPTH=k_steps // index.extent("k"))
    struct.constants(BY_LDMATRIX=access.how == "ldmatrix", IN_PLACE=access.how == "in place")
    struct.constants(DECODES_WORDS=decodes_words(access.memory, access.width))
    if not tiling.uses_tensor_cores:
        along_k = access.coordinate(0 if access.is_flipped else 1)
        struct.function("first_k", along_k.only("thread", "k"))
