"""The host's side of `include/scheduler.cuh`: the grid, the scratch, and what a schedule costs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from layoutalg.caching import cached_property
from layoutalg.display import count_of
from refkernels.errors import Declined
from refkernels.problem import Operand, ceil_div

PARTIALS = "partials"
COUNTERS = "counters"
"""The one scratch buffer that a device keeps between calls: kernels find and leave it zero."""
PARTIAL_SHARE = 1 / 4
"""The most that a default plan writes in partial sums, as a share of the weights' bytes."""
L2_PER_DRAM = 2
"""How much faster the estimates take the cache to be than memory."""
_WORD = 2**32


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """Tiles of `rows` by `lines`, each of `steps` steps of `depth` k, dealt out to workers."""

    rows: int
    lines: int
    depth: int
    tiles: int
    """For a grouped product, the most that any routing gives."""
    steps: int
    workers: int
    ways: int = 1
    """The tiles left over after whole waves go to `ways` times as many workers, or to all."""
    cluster: int = 1
    """The blocks of a worker."""

    def __post_init__(self) -> None:
        if not 1 <= self.ways <= self.steps:
            raise Declined(f"{count_of(self.steps, 'step')} of k cannot be split {self.ways} ways")
        pairs = self.workers * self.steps if self.ways > 1 else 0
        if max(self.tiles + self.workers, pairs * self.workers) >= _WORD:
            raise Declined(f"{self.tiles} tiles of {self.steps} steps overflow 32-bit counts")

    @property
    def grid(self) -> tuple[int]:
        return (self.workers * self.cluster,)

    @property
    def left_over(self) -> int:
        return self.tiles % self.workers if self.ways > 1 else 0

    @property
    def sharers(self) -> int:
        return min(self.left_over * self.ways, self.workers)

    def scratch(self, warps: int) -> tuple[Operand, ...]:
        """The partial sums and counters for `tiles` or fewer, if `warps` of a block complete."""
        if self.ways == 1:
            return ()
        shared = min(self.tiles, self.workers - 1)
        slots = min(shared * self.ways, self.workers) + shared
        return (
            Operand.dense(PARTIALS, (), (max(slots, 1), self.rows * self.lines), "float32"),
            Operand.dense(COUNTERS, (), (max(shared, 1), self.cluster * warps), "int32"),
        )

    def splits(self) -> Iterator["Schedule"]:
        """These tiles under each `ways` that differs, from 1 up, on at most these workers."""
        left_over = self.tiles % self.workers
        most = min(self.steps, ceil_div(self.workers, left_over)) if left_over else 1
        for ways in range(1, most + 1):
            yield replace(self, ways=ways, workers=min(self.workers, self.tiles * ways))

    @property
    def longest_run(self) -> int:
        """The steps of the busiest worker."""
        shared = ceil_div(self.left_over * self.steps, self.sharers) if self.sharers else 0
        return ceil_div(self.tiles - self.left_over, self.workers) * self.steps + shared

    @property
    def most_pieces(self) -> int:
        """No worker takes more pieces than this."""
        shared = 0
        if self.sharers:  # a run that does not divide its tile may reach into the next
            shared = 2 if self.sharers % self.left_over else 1
        return ceil_div(self.tiles - self.left_over, self.workers) + shared

    @cached_property
    def partial_bytes(self) -> int:
        """The bytes of partial sums that are written to scratch. Each is read once."""
        if not self.sharers:
            return 0
        pairs = self.left_over * self.steps
        cuts = [worker * pairs // self.sharers for worker in range(1, self.sharers)]
        cut_tiles = [cut // self.steps for cut in cuts if cut % self.steps]
        return (len(cut_tiles) + len(set(cut_tiles))) * self.rows * self.lines * 4

    def busiest(self, multiprocessors: int) -> int:
        """The steps of one multiprocessor's blocks, if blocks spread evenly and long runs meet."""
        return ceil_div(self.grid[0], multiprocessors) * self.longest_run

    def fill(self, useful: int, multiprocessors: int) -> float:
        """`useful` multiply-adds, over the busiest multiprocessor's padded ones times their number.

        >>> tiles = Schedule(rows=8, lines=64, depth=512, tiles=3, steps=4, workers=4)
        >>> [each.fill(8 * 192 * 2048, multiprocessors=4) for each in tiles.splits()]
        [0.75, 1.0]
        """
        step = self.rows * self.lines * self.depth / self.cluster
        return useful / (self.busiest(multiprocessors) * step * multiprocessors)

    def __str__(self) -> str:
        workers = count_of(self.workers, "block")
        if self.cluster > 1:
            workers = f"{count_of(self.workers, 'cluster')} of {self.cluster}"
        dealt = f"{count_of(self.tiles, 'tile')} of {count_of(self.steps, 'step')} on {workers}"
        if not self.sharers:
            return dealt
        split = "1 is split" if self.left_over == 1 else f"{self.left_over} are split"
        return f"{dealt}; {split}, with {self.partial_bytes} bytes of partial sums"
