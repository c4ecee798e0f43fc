"""The staged kernel's leaves, as data: which lane holds which value of one step of the leaf.

Every layout here has the dims `(lane, value)`. An operand's gives flat indices into its
`[line, k]`, and that of the sums into `[m, n]`.
"""

from dataclasses import dataclass
from math import prod

from layoutalg import Layout, atoms, compose, merge, reshape, right_inverse
from refkernels.codegen.digits import LANES, Digits, Index

_SIDE = 16
"""Tensor-core leaves take 16 lines of each operand at a time."""
WGMMA_MAX_N = 128


@dataclass(frozen=True)
class Leaf:
    headers: tuple[str, ...]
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


@dataclass(frozen=True)
class Workers:
    """How a block shares out its `(m, n, k)`: `counts` workers, each with `steps` of the leaf."""

    leaf: Leaf
    counts: tuple[int, ...]
    steps: tuple[int, ...]

    @property
    def threads(self) -> int:
        return prod(self.counts) * self.leaf.lanes

    @property
    def block(self) -> tuple[int, ...]:
        return tuple(map(prod, zip(self.counts, self.steps, self.leaf.shape, strict=True)))

    def dealt(self, atom: Layout, first: str, second: str) -> Index:
        """An atom for every worker and step, as flat indices into the block's `[first, second]`.

        The dims are `(thread, i, j, value)`, where the middle two count steps of the leaf.
        """
        extents: dict[str, int] = {}
        for dim, *sizes in zip("mnk", self.counts, self.steps, self.leaf.shape, strict=True):
            extents |= zip((f"worker_{dim}", dim, f"in_{dim}"), sizes, strict=True)
        order = " ".join(f"worker_{dim} {dim} in_{dim}" for dim in (first, second))
        dims = {"first": first, "second": second, "atom": f"in_{first} in_{second}"}
        idle = " ".join(f"worker_{dim}" for dim in "mn" if dim not in (first, second))
        block = Digits(**extents).buffer(order, broadcast=idle)
        whole = block.index(worker="worker_m worker_n", **dims)
        dealt = whole.deal("atom", Index.of(atom, "lane value"))
        by_thread = merge(dealt.only("worker", "lane", "first", "second", "value").layout, 0, 1)
        return Index.of(by_thread, "thread i j value")


def leaf_of(name: str, tile: tuple[int, ...] = (1, 1, 1), sum_bytes: int = 4) -> Leaf:
    """Some leaves take as much of a `tile` in one step as they can."""
    if name == "register":
        return _scalar(1, min(tile[2], 16 // sum_bytes))
    if name == "interleaved":
        return _scalar(LANES, max(tile[2] // LANES, 1))
    if name == "wgmma":
        return _wgmma(min(max(tile[1], _SIDE), WGMMA_MAX_N))
    return _WARP_LEAVES[name]


def rows_for_ldmatrix(fragment: Layout, *, transposed: bool) -> Layout:
    """The 16 bytes whose address each lane gives to ldmatrix, to end with this fragment."""
    atom = atoms.LDMATRIX_X4_TRANS if transposed else atoms.LDMATRIX_X4
    per_half = fragment.shape[1] // atom.shape[1]
    holder = compose(right_inverse(atom), Layout.row_major(atom.shape))
    halves = compose(fragment[:LANES, ::per_half], holder)
    warps = fragment[::LANES].dims[0]
    return Layout([[*warps, *halves.dims[0]], [*halves.dims[1], (per_half, 1)]])


def _wgmma(n: int) -> Leaf:
    """It reads B from the stage by itself, so every lane names only B's first value."""
    corner = Layout([[(atoms.WGMMA_A.shape[0], 0)], [(1, 0)]])
    operands = atoms.WGMMA_A, corner
    return Leaf(("leaf_wgmma.cuh",), (64, n, 16), operands, atoms.wgmma_accumulator(n))


def _by_fragments(leaf: str) -> tuple[str, str]:
    return f"leaf_{leaf}.cuh", "fragments.cuh"


def _scalar(lanes: int, depth: int) -> Leaf:
    """Each lane takes its own run of k for one sum."""
    runs = Layout.row_major((lanes, depth))
    return Leaf(
        _by_fragments("scalar"), (1, 1, runs.size), (runs, runs), Layout([[(lanes, 0)], [(1, 0)]])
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
_WARP_LEAVES = {
    # A fragment of wmma is opaque. These say only how lanes fill and empty its scratch tile.
    "cmma": Leaf(_by_fragments("cmma"), (_SIDE, _SIDE, 16), (_IN_ROWS, _IN_ROWS), _IN_ROWS),
    "mma": Leaf(
        _by_fragments("mma"),
        (_SIDE, _SIDE, 16),
        (atoms.MMA_M16N8K16_A, _twice(atoms.MMA_M16N8K16_B, "which n row", 16)),
        _SUMS,
    ),
    "block_scaled": Leaf(
        _by_fragments("block_scaled"),
        (_SIDE, _SIDE, 64),
        (atoms.MMA_M16N8K64_A, _twice(atoms.MMA_M16N8K64_B, "which n row", 64)),
        _SUMS,
        (
            _by_value(atoms.MMA_M16N8K64_A_SCALES),
            _by_value(_twice(atoms.MMA_M16N8K64_B_SCALES, "which n row", 4)),
        ),
    ),
}
