"""How threads load a factor's fragments from a tile in memory, and how they store sums there."""

from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import permutations
from math import gcd

from layoutalg import Layout, merge, split, widest_vector
from refkernels.codegen.digits import Index, prove
from refkernels.kernels.tiles.leaves import WGMMA_MAX_N, rows_for_ldmatrix
from refkernels.kernels.tiles.streams import Stream, Streams
from refkernels.kernels.tiles.tiling import NO_AXIS, Axis, Tiling, bit_strides, from_bits
from refkernels.problem import VECTOR_BYTES, Factor, vector_width


@dataclass(frozen=True)
class Memory:
    """What an access needs to know of a stored tile over the axes `i` and `j`."""

    name: str
    """The tensor's, or "" for a tile that is not stored."""
    i: Axis
    j: Axis
    j_major: bool = True
    """Whether values lie together along j, or else along i."""
    run: int = 1
    """The values of the widest aligned access that way."""
    has_words: bool = False
    """Whether `decode_word` can take its codes and scales."""
    streams: Streams | None = None
    """How it fills a stage, if it is in shared memory."""

    @classmethod
    def in_global(
        cls,
        name: str,
        factor: Factor,
        axes: tuple[Axis, Axis],
        tiling: Tiling,
        *,
        j_major: bool,
        edge: int = 0,
    ) -> "Memory":
        """A run is all inside a tensor or all outside, so it divides the extent `edge`."""
        rows = factor.values if j_major else factor.values.T
        run = vector_width(rows, gcd(VECTOR_BYTES * 8 // rows.bits, edge))
        return cls(name, *axes, j_major, run, tiling.leaf == "mma" and rows.dtype == "e2m1")

    @property
    def stream(self) -> Stream | None:
        return self.streams.values if self.streams else None


@dataclass(frozen=True)
class Access:
    """The accesses to a tile in one role: the left factor "A", the right "B" or the sums "C"."""

    memory: Memory
    role: str
    line: Axis
    k: Axis
    """For sums, `line` is the axis of their rows and `k` that of their columns."""
    index: Index
    """From `(thread, line, k, value)` to flat indices into `[line, k]`, with values as stored."""
    source: Layout
    """From a value's place in the registers to its place in `index`."""
    width: int
    """The values that one instruction moves."""
    steps: tuple[int, int]
    """The leaf's steps along each axis. One access may serve several of them."""
    how: str = "runs"
    """Or "ldmatrix", or "in place" if the leaf reads a stage by itself."""

    @property
    def is_flipped(self) -> bool:
        return self.line.name != self.memory.i.name

    @property
    def k_major(self) -> bool:
        return self.memory.j_major != self.is_flipped

    def coordinate(self, dim: int) -> Index:
        """Along the memory's i or j."""
        along = 1 - dim if self.is_flipped else dim
        return self.index.coordinate((self.line.tile, self.k.tile), along)

    def over(self, stored: Layout, index: Index | None = None) -> Index:
        """These accesses, or those of `index`, in a buffer that holds the memory's `[i, j]`."""
        return (index or self.index).over(stored.T if self.is_flipped else stored)


@lru_cache(maxsize=4096)
def plan_access(tiling: Tiling, memory: Memory, role: str, line: Axis, k: Axis) -> Access | None:
    """The access, or None if the leaf's steps do not fit these axes."""
    if role == "C":
        if (sums := tiling.sums(line, k)) is None:
            return None
        held: Index | None = Index.of(sums[:, None, None], "thread line k value")
    else:
        by_descriptor = (tiling.leaf, role) == ("wgmma", "B")
        if by_descriptor and (stream := memory.stream):  # one instruction stays within a box
            box = stream.digits.size("line" if line.name == memory.i.name else "k")
            line = replace(line, grain=min(box, line.share, WGMMA_MAX_N))
        held = tiling.held(role, line, k)
    if held is None:
        return None
    steps, values = (held.extent("line"), held.extent("k")), held.extent("value")
    access = Access(memory, role, line, k, held, Layout.row_major([values]), 1, steps)
    if memory.stream and role != "C" and (special := _by_instruction(tiling, access)):
        return special
    access = _in_runs(access, across_k=tiling.uses_tensor_cores)
    runs = split(access.coordinate(int(memory.j_major)).layout, -1, (-1, access.width))
    prove(widest_vector(runs) == access.width, "a load is not one aligned run", access.index)
    return access


def plan_accesses(tiling: Tiling, memory: Memory, roles: str) -> list[Access]:
    """Every access that the leaf allows in these roles, with either axis as the line."""
    if memory.stream is None:  # these instructions take such a factor only from a stage
        from_stage = {"wgmma": "B", "block_scaled": "AB"}.get(tiling.leaf, "")
        roles = "".join(role for role in roles if role not in from_stage)
    pairs = permutations((memory.i, memory.j)) if memory.j != NO_AXIS else [(memory.i, NO_AXIS)]
    planned = (plan_access(tiling, memory, role, *pair) for pair in pairs for role in roles)
    return [access for access in planned if access]


def _by_instruction(tiling: Tiling, access: Access) -> Access | None:
    """The access to a stage through ldmatrix, wmma or wgmma, if one of them serves."""
    stream, role, name = access.memory.stream, access.role, tiling.leaf
    leaf = tiling.leaf_for(role, access.line, access.k)
    if not (stream and leaf and tiling.uses_tensor_cores):
        return None
    if stream.bits != (4 if name == "block_scaled" else 16):
        return None
    if name == "cmma" or (name, role) == ("wgmma", "B"):
        return replace(access, how="in place")
    atom, width = leaf.operands["AB".index(role)], VECTOR_BYTES * 8 // stream.bits
    if atom.shape[1] != width or (stream.bits == 4 and not access.k_major):
        return None
    rows = rows_for_ldmatrix(atom, transposed=not access.k_major)
    index = tiling.deal(rows, leaf, role, access.line, access.k)
    if widest_vector(access.over(stream.stored, index).layout) != width:
        return None  # the axis has an order of its own
    return replace(access, index=index, width=width, how="ldmatrix")


def _in_runs(access: Access, *, across_k: bool) -> Access:
    """Sort a thread's values into the longest runs that memory has, over as many steps as it takes.

    Every extent is a power of two, so a run is a set of bits of the steps and of the value.
    """
    thread, line, k, value = (bit_strides(access.index.layout, dim) for dim in range(4))
    unit, tile = (1, access.k.tile) if access.k_major else (access.k.tile, access.line.tile)
    own, run = {*line, *value, *(k if across_k else ())}, list[int]()
    while unit << len(run) in own and 2 << len(run) <= gcd(access.memory.run, tile):
        run.append(unit << len(run))
    lines, depth = (
        max((bit + 1 for bit, stride in enumerate(steps) if stride in run), default=0)
        for steps in (line, k)
    )
    in_registers = [*value, *k[:depth], *line[:lines]]
    ordered = run
    if decodes_words(access.memory, 1 << len(run)):  # `decode_word` pairs codes that lie 4 apart
        ordered = [run[2], *run[:2], *run[3:]]
    others = [stride for stride in in_registers if stride not in run]
    layout = from_bits(thread, line[lines:], k[depth:], run + others)
    source = from_bits([1 << (ordered + others).index(stride) for stride in in_registers])
    index = replace(access.index, layout=layout)
    return replace(access, index=index, source=merge(source), width=1 << len(run))


def decodes_words(memory: Memory, width: int) -> bool:
    """Whether codes go straight to pairs of 16-bit floats, eight at a time."""
    return memory.has_words and width >= 8
