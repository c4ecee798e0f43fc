"""Proves a kernel's accesses, and writes each one as a C function that gives a byte offset."""

from collections.abc import Sequence

from layoutalg import Layout, LayoutError, Swizzle, widest_vector
from layoutalg.access import sectors
from layoutalg.layout import bounds
from layoutalg.notation.c import c_expression, c_statements
from layoutalg.operations.views import resize
from refkernels.codegen.digits import Index, count_conflicts, prove, prove_cover
from refkernels.codegen.matrices import batch_expression
from refkernels.codegen.scope import Scope
from refkernels.codegen.tensor_maps import TensorMap
from refkernels.problem import Operand, vector_width

_THREAD = ("cluster", "rank", "warp", "lane")
"""The dims that `struct Thread` holds. Every other dim is a parameter."""


class Prelude(Scope):
    """The constants and index functions that a `.cu` file is compiled with.

    Each `Index` given here ends in a dim "value": what one thread moves in one instruction.
    """

    def __init__(self) -> None:
        super().__init__()
        self.text('#line 1 "prelude"')
        self._one_access: dict[str, tuple[Layout, int]] = {}

    def cluster(self, blocks: int) -> None:
        """Define `CLUSTER`, and the attribute `CLUSTER_DIMS`, which only sm_90 and later accept."""
        self.constants(CLUSTER=blocks)
        attribute = " __cluster_dims__(CLUSTER, 1, 1)" if blocks > 1 else ""
        self.text(f"#define CLUSTER_DIMS{attribute}")

    def batch_start(self, name: str, operand: Operand, batch: tuple[int, ...]) -> None:
        """Define `name_start`, the byte at which one matrix of the batch starts."""
        body = f"({batch_expression(operand, batch, 'matrix')}) * {operand.bits} / 8"
        self.define("long long", f"{name}_start", ["unsigned matrix"], body)

    def row_start(self, name: str, operand: Operand, batch: tuple[int, ...]) -> None:
        """Define `name_start`, the byte at which a row starts that is known only at run time.

        A lone row is given the pitch of dense ones, so that it needs no source of its own.
        """
        (rows, columns), dims = operand.layout.shape, operand.layout.dims
        pitch = dims[0] if rows > 1 else [(2, columns * dims[1][-1][1])]
        row = c_expression(Layout([pitch], base=operand.layout.base), ["row"], wide=True)
        body = f"({batch_expression(operand, batch, 'matrix')} + {row}) * {operand.bits // 8}"
        self.define("long long", f"{name}_start", ["unsigned matrix", "unsigned row"], body)

    def place(self, name: str, index: Index, bits: int, *, start: int | None = 0) -> None:
        """Define `name`, a shared address that no lane accesses by itself.

        With `start=None` it is only an offset.
        """
        dims = [
            [(extent, stride * bits // 8) for extent, stride in dim] for dim in index.layout.dims
        ]
        offset = _expression(Index(Layout(dims, base=start or 0), index.names))
        self._define("unsigned", name, index, "shared_start() + " * (start is not None) + offset)

    def corner(self, name: str, boxes: TensorMap, origin: Sequence[Index]) -> None:
        """Define `name_corner`, the map's coordinates of the box at its layout's `origin`."""
        coordinates = [f"({_expression(index)})" for index in origin]
        corner = ",\n           ".join(c_expression(digit, coordinates) for digit in boxes.corner)
        self._define(f"Corner<{len(boxes.box)}>", f"{name}_corner", origin[0], f"{{{{{corner}}}}}")

    def in_shared(
        self, name: str, index: Index, bits: int, *, start: int = 0, swizzle: Swizzle | None = None
    ) -> None:
        """Define `name`, once its accesses are proved aligned and free of bank conflicts.

        A `swizzle` counts bytes from `start`.
        """
        _prove_vectors(name, index)
        conflicts = count_conflicts(index.only("lane", "value").layout, bits, swizzle)
        prove(conflicts == 0, f"{name} has {conflicts} bank conflicts", index)
        origin = f"shared_start() + {start}" if start else "shared_start()"
        first = index.in_bytes(bits).first
        *before, offset = c_statements(first.layout, swizzle, _operands(first), "unsigned")
        address = f"{origin} + ({offset})" if swizzle else f"{origin} + {offset}"
        self._define("unsigned", name, index, address, before=before)

    def in_global(
        self,
        name: str,
        operand: Operand,
        covered: Sequence[int],
        index: Index,
        *,
        runtime_rows: bool = False,
    ) -> None:
        """Define `name_at`, and `name_inside`, the guard that keeps it within the operand.

        `index` gives flat indices into `covered`: the operand's shape, rounded up to the kernel's
        tiles. With `runtime_rows` the guard takes the first extent as a parameter, `m`.
        """
        prove_cover(name, index, covered)
        width = _prove_vectors(name, index)
        prove(vector_width(operand, width) == width, f"{name} is not stored in vectors", index)

        coordinates = [index.coordinate(covered, dim) for dim in range(len(covered))]
        try:
            offsets = index.over(resize(operand.layout, covered))
            address = _expression(offsets.in_bytes(operand.bits), wide=True)
            self._one_access[name] = offsets.only("lane", "value").layout, operand.bits
        except LayoutError:  # a tile such as (48, 3) does not nest in ours: go by coordinates
            operands = [f"({_expression(coordinate)})" for coordinate in coordinates]
            address = f"({c_expression(operand.layout, operands, wide=True)}) * {operand.bits} / 8"
        self._define("long long", f"{name}_at", index, address)

        guards = []
        for dim, extent in enumerate(operand.layout.shape):
            if runtime_rows and dim == 0:
                guards.append(f"{_expression(coordinates[dim])} < m")
            elif bounds(coordinates[dim].layout)[1] >= extent:
                guards.append(f"{_expression(coordinates[dim])} < {extent}u")
        more = ["m"] if runtime_rows else []
        self._define("bool", f"{name}_inside", index, " && ".join(guards) or "true", more)

    def sector_note(self, *names: str) -> str:
        """How much of the sectors that a warp's access touches it uses."""
        shares = []
        for name in filter(self._one_access.__contains__, names):
            warp, bits = self._one_access[name]
            used = len(set(warp.offsets().flat)) * bits  # guarded lanes may alias the next line
            shares.append(f"{name} {used / (256 * sectors(warp, value_bits=bits)):.0%}")
        return f"used of each sector read: {', '.join(shares) or 'not known for this tile'}"

    def _define(
        self,
        result: str,
        name: str,
        index: Index,
        body: str,
        more: Sequence[str] = (),
        before: Sequence[str] = (),
    ) -> None:
        names = [n for n in index.first.names if n not in _THREAD]
        parameters = ["Thread t", *(f"unsigned {n}" for n in [*names, *more])]
        self.define(result, name, parameters, *before, body)


def _prove_vectors(name: str, index: Index) -> int:
    width = index.extent("value")
    whole = index.names[-1] == "value" and widest_vector(index.layout) == width
    prove(whole, f"{name} does not access aligned runs of {width} values", index)
    return width


def _expression(index: Index, *, wide: bool = False) -> str:
    """C for the offset of an access's first value."""
    return c_expression(index.first.layout, _operands(index.first), wide=wide)


def _operands(index: Index) -> list[str]:
    return [f"t.{name}" if name in _THREAD else name for name in index.names]
