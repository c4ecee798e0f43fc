"""Writes the tile header into a source, with the structs that it takes for axes and layouts."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from layoutalg import Layout, Swizzle
from refkernels.codegen.boxes import state_boxes
from refkernels.codegen.digits import Index, coordinate_of
from refkernels.codegen.matrices import state_buffers
from refkernels.codegen.scope import Scope
from refkernels.codegen.tensor_maps import TensorMap
from refkernels.kernels.steps import shipped
from refkernels.kernels.tiles.accesses import Access, decodes_words
from refkernels.kernels.tiles.leaves import LEAVES
from refkernels.kernels.tiles.proofs import Proof, prove_access, prove_sums
from refkernels.kernels.tiles.stages import Ring
from refkernels.kernels.tiles.streams import is_k_major
from refkernels.kernels.tiles.tiling import NO_AXIS, Axis, bit_strides, from_bits
from refkernels.problem import HALVES, Factor, Operand, varies

INCLUDES = "include/matrix.cuh", "include/hopper.cuh", "tiles/tensor_cores.cuh"
"""The headers that the tile header needs before it, beside those of every kernel."""
MAX_OUTER_AXES = 8
_NAMES = "axes semirings registers windows shared fragments products sums arithmetic"
FILES = tuple(f"tiles/{name}.cuh" for name in _NAMES.split())


class Header(Scope):
    """The tile header for one kernel. `half` is the 16-bit type that it decodes to by default.

    Its methods define structs, and know each tensor by its name, such as "x".
    """

    def __init__(self, kernel_name: str, ring: Ring, half: str = HALVES[0]) -> None:
        super().__init__()
        self.ring, self.tiling = ring, ring.tiling
        self.factors: dict[str, Factor] = {}
        self.proofs: list[Callable[[], Proof]] = []
        """For each layout so far, a function that describes it. A layout's ID counts these."""
        leaves = {leaf: "registers" if leaf == "register" else leaf for leaf in LEAVES}
        self.text(f'#line 1 "prelude"\n#define KERNEL_NAME "{kernel_name}"')
        self.text(f"enum class Leaf {{ {', '.join(leaves.values())} }};")
        self.text(f"using Sum = {'double' if self.tiling.wide_sums else 'float'};")
        self.members("Leaf", LEAF=leaves[self.tiling.leaf])
        self.members("Type", HALF=half)
        self.constants(THREADS=self.tiling.threads, MAX_OUTER_AXES=MAX_OUTER_AXES)
        self.constants(SCRATCH=ring.scratch, ASYNC_PROXY=ring.uses_async_proxy)
        self.text("".join(map(shipped, FILES)) + '#line 1 "layouts"')

    def state_axis(self, axis: Axis, extent: int | str, *, in_output: bool) -> None:
        """Define the type of an axis. Its `extent` is a number, or C that reads it at run time."""
        with self.struct(f"Axis_{axis.name}") as struct:
            struct.constants(ID=self._id_of(axis.name), TILE=axis.tile, IN_OUTPUT=in_output)
            struct.constants(IS_WHOLE=isinstance(extent, int) and extent % axis.tile == 0)
            if isinstance(extent, int):
                struct.constants(EXTENT=extent)
            struct.define("unsigned", "extent", [], str(extent))
        self.text(f"using {axis.name} = Axis<Axis_{axis.name}>;")

    def _id_of(self, name: str) -> int:
        return [axis.name for axis in self.tiling.axes].index(name) + 1

    def state_sums(self, rows: Axis, columns: Axis) -> None:
        """Define `Held<rows, columns>`, if the leaf has such sums."""
        if (held := self.tiling.sums(rows, columns)) is None:
            return
        row, column = (coordinate_of(held, (rows.tile, columns.tile), dim) for dim in (0, 1))
        by_value = bit_strides(row, 1)
        slots = [stride for stride in by_value if stride]

        def thread_bits(layout: Layout, *, moving: bool) -> int:
            strides = enumerate(bit_strides(layout, 0))
            return sum(1 << bit for bit, stride in strides if bool(stride) == moving)

        mates = thread_bits(column, moving=True)
        chains = columns != NO_AXIS and self.tiling.can_chain(rows, columns)
        self.proofs.append(partial(prove_sums, self.tiling, rows, columns, 1 << mates.bit_count()))
        with self.struct(f"Held<{rows.name}, {columns.name}>", specializes=True) as struct:
            struct.constants(EXISTS=True, ID=len(self.proofs), VALUES=held.shape[1])
            struct.constants(ROW_MATES=mates, IS_LEFT_FACTOR=chains)
            struct.constants(COPIES=thread_bits(held, moving=False))
            struct.function("row", Index.of(from_bits(bit_strides(row, 0), slots), "thread slot"))
            slot = from_bits([stride and 1 << slots.index(stride) for stride in by_value])
            struct.function("row_slot", Index.of(slot, "v"))
            struct.function("column", Index.of(column, "thread v"))

    def state_tensor(
        self,
        name: str,
        factor: Factor,
        axes: tuple[Axis, Axis],
        offset: Callable[[Operand], str],
        listed: Sequence[str],
        batch_axes: int = 1,
        rows: str | None = None,
    ) -> str:
        """Define `Tensor_{name}`, in which `offset` gives C for the item of a buffer at `Point p`.

        `listed` has the operand's tiled axes in their order, and `rows` is C for its count of rows
        if it is gathered. Gives the type of the operand.
        """
        scale, is_one = factor.tensor_scale, factor.scheme and factor.scheme.tensor_scale is None
        if scale and (is_one or not scale.layout.size * scale.batch.size):
            scale = None  # so that it is never read
        self.factors[name] = factor = replace(factor, tensor_scale=scale)
        indexed = {*listed} - {axis.name for axis in axes}
        with self.struct(f"Tensor_{name}") as struct:
            struct.text(f"using I = ::{axes[0].name};\nusing J = ::{axes[1].name};")
            state_buffers(struct, factor, "const Point& p", offset)
            struct.constants(ID=len(self.factors), EXACT_IN=_as_bits(factor.exact_in))
            struct.constants(BITS=factor.values.bits, J_MAJOR=is_k_major(factor))
            digits = "".join(f"{self._id_of(axis):x}" for axis in listed)
            struct.constant("unsigned long long", "AXES", f"0x{digits}")
            struct.constants(INDEXED=sum(1 << self._id_of(axis) for axis in indexed))
            nests = all(_nests(part) for part in (factor.values, factor.scales) if part)
            struct.constants(BATCH_AXES=batch_axes, NESTS=nests, GATHERED=rows is not None)
            struct.define("unsigned", "rows", ["const Point& p"], rows or "0")
            own, outer = (scale.layout.dims, scale.batch.dims) if scale else ((), ())
            dims = {"I": own[:1], "J": own[1:], "INDEX": outer[batch_axes:] if indexed else ()}
            for along, part in dims.items():
                struct.constants(**{f"SCALE_VARIES_WITH_{along}": varies(Layout(part))})
        return f"Tensor<Tensor_{name}, {', '.join(listed)}>"

    def state_shared(
        self,
        name: str,
        accesses: Sequence[Access],
        swizzle: Swizzle | None,
        extents: tuple[int, int],
        outer: Sequence[str],
        *,
        owes_scale: bool = False,
    ) -> TensorMap | None:
        """Define a tensor's streams and these accesses to them. Gives the map, if TMA copies it.

        `outer` is C for the batch coordinates of `Point p`, and the `swizzle` counts bytes.
        """
        factor, ring, (values, scales) = self.factors[name], self.ring, self.ring.operands[name]
        streamed, boxes = f"Streamed<Tensor_{name}>", None
        if scales:
            with self.struct(f"Scales_{name}") as struct:
                self._state_stream(struct, (name, "scales"), None)
        with self.struct(streamed, specializes=True) as struct:
            self._state_stream(struct, (name, "values"), swizzle and swizzle.in_units(values.bits))
            struct.text(f"using Scales = {f'Scales_{name}' if scales else streamed};")
            struct.constants(EXISTS=True, STAGES=ring.stages, ROW_STRIDE=values.row_stride)
            struct.constants(OWES_SCALE=owes_scale and factor.tensor_scale is not None)
            struct.constants(MBARRIERS=ring.mbarriers_of(name))
            struct.constants(ARRIVALS=1 if values.move == "tma" else self.tiling.threads)
            exact = [dtype for dtype in factor.exact_in if scales or dtype == values.dtype]
            struct.constants(EXACT_IN=_as_bits(exact))
            struct.constants(ROWS_ARE_RAGGED=extents[values.k_major] % values.width > 0)
            if values.move == "tma":
                boxes = state_boxes(
                    struct,
                    "corner",
                    factor.values,
                    outer,
                    (values.digits.size("line"), values.digits.size("k")),
                    transposed=not values.k_major,
                    swizzle=values.row_bytes if swizzle else 0,
                )
        for access in accesses:
            self.state_access(access, swizzle)
        return boxes

    def _state_stream(self, struct: Scope, key: tuple[str, str], swizzle: Swizzle | None) -> None:
        stream, starts = self.ring.streams[key], self.ring.starts
        turns, movers, width = stream.shape
        struct.members("Move", MOVE=stream.move)
        struct.members("Type", TYPE=stream.dtype if stream.bits > 8 else "float32")
        struct.constants(STAGE_BYTES=starts[-1], START=starts[list(self.ring.streams).index(key)])
        struct.constants(BITS=stream.bits, TURNS=turns, MOVERS=movers, WIDTH=width)
        struct.constants(IS_ASYNC=stream.is_async)
        for dim, function in enumerate("ij"):
            struct.function(function, stream.threads.coordinate(stream.stored.shape, dim))
        struct.function("to", stream.threads.over(stream.stored), swizzle)
        struct.function("at", Index.of(stream.stored, "i j"), swizzle)

    def state_access(self, access: Access, swizzle: Swizzle | None = None) -> None:
        """Define one `Access`. That to a stage may have a `swizzle`, which counts bytes."""
        memory, role, axes = access.memory, access.role, (access.line, access.k)
        stream, scales = memory.streams or (None, None)
        stored, number = "NotStored", 0
        if memory.name:
            self.proofs.append(partial(prove_access, self.factors[memory.name], access, swizzle))
            stored, number = f"Tensor_{memory.name}", len(self.proofs)
        stored = f"Streamed<{stored}>" if stream else stored
        access = replace(access, index=Index.of(access.index.layout, "thread line k v"))
        name = f"Access<{stored}, '{role}', {axes[0].name}, {axes[1].name}>"
        with self.struct(name, specializes=True) as struct:
            struct.text(f"using Line = ::{access.line.name};")
            struct.constants(EXISTS=True, ID=number, WIDTH=access.width)
            struct.constants(VALUES=access.index.extent("v"))
            struct.function("source", Index.of(access.source, "r"))
            if role != "C":
                self._state_steps(struct, access)
            if stream is None:
                struct.function("i", access.coordinate(0))
                struct.function("j", access.coordinate(1))
                return
            # wgmma swizzles by itself, so a descriptor takes its offset from the layout underneath.
            in_items = swizzle and access.how != "in place" and swizzle.in_units(stream.bits)
            struct.function("item", access.over(stream.stored), in_items or None)
            struct.constants(ROW_BYTES=stream.row_bytes)
            if scales and role != "C":
                index, leaf = access.index, self.tiling.leaf_for(role, *axes)
                if leaf and leaf.scales:
                    dealt = self.tiling.deal(leaf.scales["AB".index(role)], leaf, role, *axes)
                    index = replace(index, layout=dealt.layout)
                struct.function("scale_item", access.over(scales.stored, index))

    def _state_steps(self, struct: Scope, access: Access) -> None:
        (lines, depth), index = access.steps, access.index
        struct.constants(LINE_STEPS=lines, K_STEPS=depth, K_MAJOR=access.k_major)
        struct.constants(LINES=lines // index.extent("line"), DEPTH=depth // index.extent("k"))
        struct.constants(BY_LDMATRIX=access.how == "ldmatrix", IN_PLACE=access.how == "in place")
        struct.constants(DECODES_WORDS=decodes_words(access.memory, access.width))
        if not self.tiling.uses_tensor_cores:
            along_k = access.coordinate(0 if access.is_flipped else 1)
            struct.function("first_k", along_k.only("thread", "k"))


def _as_bits(dtypes: Sequence[str]) -> int:
    """A set of 16-bit types, as `bit_of` in fragments.cuh has it."""
    return sum(1 << HALVES.index(dtype) for dtype in dtypes)


def _nests(operand: Operand) -> bool:
    """Whether each bit of a coordinate adds a stride of its own to the offset."""
    inner = (extent for dim in operand.layout.dims for extent, _ in dim[1:])
    return not operand.layout.base and all(extent & extent - 1 == 0 for extent in inner)
