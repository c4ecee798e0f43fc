"""The leaves, as data: which lane holds which value of one step of the innermost product.

Every layout here has the dims `(lane, value)`. An operand's gives flat indices into its
`[line, k]`, and that of the sums into `[m, n]`.
"""

from dataclasses import dataclass

from layoutalg import Layout, atoms, compose, reshape, right_inverse
from refkernels.codegen.digits import LANES, Digits, Index
from refkernels.errors import Declined
from refkernels.hardware import Hardware

SCALAR_LEAVES = ("register", "interleaved")
LEAVES = (*SCALAR_LEAVES, "cmma", "mma", "wgmma", "block_scaled")
_SIDE = 16
"""Tensor-core leaves take 16 lines of each operand at a time."""
WGMMA_MAX_N = 128


@dataclass(frozen=True)
class Leaf:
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


def leaf_of(name: str, tile: tuple[int, ...] = (1, 1, 1), sum_bytes: int = 4) -> Leaf:
    """The leaf called `name`. Some take as much of an `(m, n, k)` in one step as they can."""
    if name == "register":
        return _scalar(1, min(tile[2], 16 // sum_bytes))
    if name == "interleaved":
        return _scalar(LANES, max(tile[2] // LANES, 1))
    if name == "wgmma":
        return _wgmma(min(max(tile[1], _SIDE), WGMMA_MAX_N))
    return _NARROW_MMA if (name, tile[1]) == ("mma", 8) else _WARP_LEAVES[name]


def check_card(leaf: str, hardware: Hardware) -> None:
    """Decline a leaf whose instruction the card lacks."""
    if leaf == "block_scaled" and hardware.capability not in (120, 121):
        raise Declined(f"the instruction needs sm_120 or sm_121, and this is {hardware.arch}")
    if leaf == "wgmma" and hardware.capability != 90:
        raise Declined(f"wgmma needs sm_90, and this card is {hardware.arch}")
    if leaf == "mma" and hardware.capability < 80:
        raise Declined(f"mma.m16n8k16 needs sm_80 or later, and this card is {hardware.arch}")


def arch_for(leaf: str, hardware: Hardware) -> str:
    """The architecture to compile for. Two of the instructions need one that ends in "a"."""
    return f"{hardware.arch}a" if leaf in ("wgmma", "block_scaled") else hardware.arch


def rows_for_ldmatrix(fragment: Layout, *, transposed: bool) -> Layout:
    """The 16 bytes whose address each lane gives to ldmatrix, to end with this fragment."""
    atom = atoms.LDMATRIX_X4_TRANS if transposed else atoms.LDMATRIX_X4
    per_half = fragment.shape[1] // atom.shape[1]
    holder = compose(right_inverse(atom), Layout.row_major(atom.shape))
    halves = compose(fragment[:LANES, ::per_half], holder)
    warps = fragment[::LANES].dims[0]
    return Layout([[*warps, *halves.dims[0]], [*halves.dims[1], (per_half, 1)]])


def _wgmma(n: int) -> Leaf:
    """wgmma reads B from the stage by itself, so every lane names only B's first value."""
    corner = Layout([[(atoms.WGMMA_A.shape[0], 0)], [(1, 0)]])
    operands = atoms.WGMMA_A, corner
    return Leaf((64, n, 16), operands, atoms.wgmma_accumulator(n))


def _scalar(lanes: int, depth: int) -> Leaf:
    """Each lane takes its own run of k for one sum."""
    runs = Layout.row_major((lanes, depth))
    return Leaf((1, 1, runs.size), (runs, runs), Layout([[(lanes, 0)], [(1, 0)]]))


def _side_by_side(atom: Layout, order: str, rows: int) -> Layout:
    """Two instructions side by side along n, told apart by `which`. An atom is `[rows, n=8]`."""
    pair = Digits(row=rows, which=2, n=8).index(order, which="which", row="row", n="n")
    dealt = pair.deal("row n", Index.of(atom, "lane value")).only("lane", "which", "value")
    return reshape(dealt.layout, (LANES, -1))


def _by_value(scales: Layout) -> Layout:
    """From a flat index into `[line, block]` to one into `[line, k]`."""
    return compose(Layout([[(_SIDE * 4, 16)]]), scales)


_SUMS = _side_by_side(atoms.MMA_M16N8_C, "row which n", _SIDE)
_IN_ROWS = Layout.row_major((LANES, _SIDE * _SIDE // LANES))
_NARROW_MMA = Leaf(
    (_SIDE, 8, 16),
    (atoms.MMA_M16N8K16_A, compose(Layout.row_major((8, 16)).T, atoms.MMA_M16N8K16_B)),
    atoms.MMA_M16N8_C,
)
_WARP_LEAVES = {
    # A fragment of wmma is opaque. These say only how lanes fill and empty its scratch tile.
    "cmma": Leaf((_SIDE, _SIDE, 16), (_IN_ROWS, _IN_ROWS), _IN_ROWS),
    "mma": Leaf(
        (_SIDE, _SIDE, 16),
        (atoms.MMA_M16N8K16_A, _side_by_side(atoms.MMA_M16N8K16_B, "which n row", 16)),
        _SUMS,
    ),
    "block_scaled": Leaf(
        (_SIDE, _SIDE, 64),
        (atoms.MMA_M16N8K64_A, _side_by_side(atoms.MMA_M16N8K64_B, "which n row", 64)),
        _SUMS,
        (
            _by_value(atoms.MMA_M16N8K64_A_SCALES),
            _by_value(_side_by_side(atoms.MMA_M16N8K64_B_SCALES, "which n row", 4)),
        ),
    ),
}
