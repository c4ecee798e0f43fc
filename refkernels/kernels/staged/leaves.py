"""The staged kernel's leaves, as data: which lane holds which value of one step of the leaf.

Every layout here has the dims `(lane, value)`. An operand's gives flat indices into its
`[line, k]`, and that of the sums into `[m, n]`.
"""

from dataclasses import dataclass

from layoutalg import Layout, atoms, compose, reshape, right_inverse
from refkernels.codegen.digits import LANES, Digits, Index

_SIDE = 16
"""Tensor-core leaves take 16 lines of each operand at a time."""


@dataclass(frozen=True)
class Leaf:
    header: str
    """The CUDA that loads its fragments and multiplies them."""
    shape: tuple[int, int, int]
    """The `(m, n, k)` of one step."""
    operands: tuple[Layout, Layout]
    sums: Layout
    scales: tuple[Layout, Layout] | None = None
    """Where the instruction takes scales: the first value of the block of each."""

    @property
    def lanes(self) -> int:
        """The threads of one worker."""
        return self.sums.shape[0]

    @property
    def uses_tensor_cores(self) -> bool:
        return self.shape[0] > 1


def leaf_of(name: str, tile_depth: int, sum_bytes: int) -> Leaf:
    if name == "register":
        return _scalar(1, min(tile_depth, 16 // sum_bytes))
    if name == "interleaved":
        return _scalar(LANES, max(tile_depth // LANES, 1))
    return _TENSOR_CORE_LEAVES[name]


def rows_for_ldmatrix(fragment: Layout, *, transposed: bool) -> Layout:
    """The 16 bytes whose address each lane gives to ldmatrix, to end with this fragment."""
    atom = atoms.LDMATRIX_X4_TRANS if transposed else atoms.LDMATRIX_X4
    per_half = fragment.shape[1] // atom.shape[1]
    holder = compose(right_inverse(atom), Layout.row_major(atom.shape))
    halves = compose(fragment[:, ::per_half], holder)
    return Layout([halves.dims[0], [*halves.dims[1], (per_half, 1)]])


def _scalar(lanes: int, depth: int) -> Leaf:
    """Each lane takes its own run of k for one sum."""
    runs = Layout.row_major((lanes, depth))
    return Leaf(
        "leaf_scalar.cuh", (1, 1, runs.size), (runs, runs), Layout([[(lanes, 0)], [(1, 0)]])
    )


def _twice(atom: Layout, order: str, rows: int) -> Layout:
    """Two instructions side by side along n, told apart by `which`. An atom is `[rows, n=8]`."""
    pair = Digits(row=rows, which=2, n=8).index(order, which="which", row="row", n="n")
    dealt = pair.deal("row n", Index.of(atom, "lane value")).only("lane", "which", "value")
    return reshape(dealt.layout, (LANES, -1))


def _by_value(scales: Layout) -> Layout:
    """From a flat index into `[line, block]` to one into `[line, k]`."""
    return compose(Layout([[(_SIDE * 4, 16)]]), scales)


_SUMS = _twice(atoms.MMA_M16N8_C, "row which n", _SIDE)
_IN_ROWS = Layout.row_major((LANES, _SIDE * _SIDE // LANES))
_TENSOR_CORE_LEAVES = {
    # A fragment of wmma is opaque. These say only how lanes fill and empty its scratch tile.
    "cmma": Leaf("leaf_cmma.cuh", (_SIDE, _SIDE, 16), (_IN_ROWS, _IN_ROWS), _IN_ROWS),
    "mma": Leaf(
        "leaf_mma.cuh",
        (_SIDE, _SIDE, 16),
        (atoms.MMA_M16N8K16_A, _twice(atoms.MMA_M16N8K16_B, "which n row", 16)),
        _SUMS,
    ),
    "block_scaled": Leaf(
        "leaf_block_scaled.cuh",
        (_SIDE, _SIDE, 64),
        (atoms.MMA_M16N8K64_A, _twice(atoms.MMA_M16N8K64_B, "which n row", 64)),
        _SUMS,
        (
            _by_value(atoms.MMA_M16N8K64_A_SCALES),
            _by_value(_twice(atoms.MMA_M16N8K64_B_SCALES, "which n row", 4)),
        ),
    ),
}
