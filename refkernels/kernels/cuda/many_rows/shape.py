"""The sizes that one binary of the many-rows kernel is compiled for, and its shared memory."""

from dataclasses import dataclass
from itertools import accumulate

from layoutalg.caching import cached_property
from refkernels.kernels.cuda.as_stored import SECTOR, STEP

THREADS = 384
CONSUMER_WARPS = 8
PATCH_BYTES = 4 * (128 + 64)
"""A warp's room to transpose its output in: four 8 x 8 matrices, and their padding."""
_MOST_STAGES = 8


@dataclass(frozen=True, kw_only=True)
class Shape:
    """Nothing here depends on m, so products that differ only in m can share a binary."""

    rows: int
    """The most rows of a slice."""
    routed: bool
    lines: int
    cluster: int
    """The blocks that split the k of one tile."""
    arranged: bool
    """Whether `arrange_x` reorders x first. Otherwise the producer does."""
    resident: int
    """The blocks that share a multiprocessor."""
    step_scales: int
    """The bytes of scales that a line has in one step."""
    shared_limit: int

    @property
    def narrowest(self) -> int:
        """The fewest rows that are multiplied. Each multiple of 8 from here up has a main loop.

        A loop takes half a second to compile, so a dense product has at most four, and a smaller
        slice takes another binary. An expert's slice may have any size, but under 32 rows the
        time goes to decoding and not to multiplying.
        """
        if self.routed:
            return max(min(self.rows - 24, 32), 8)
        return max(self.rows - 24, min(self.rows - 8, 40))

    @property
    def registers(self) -> tuple[int, int]:
        """The registers of a producer's thread and of a consumer's, out of 65,536 in all."""
        if self.resident > 1:
            return 64, 88
        if self.arranged:
            return 56, 224
        return (72, 216) if (self.rows, self.lines) == (128, 256) else (88, 208)

    @property
    def scale_steps(self) -> int:
        """The steps whose scales fill a sector, and are copied at once."""
        return SECTOR // self.step_scales

    @property
    def slot_padding(self) -> int:
        """Four lines' worth, which keeps the slots that one copy writes in different banks."""
        return 4 * self.step_scales

    @property
    def stage_bytes(self) -> tuple[int, int]:
        """The bytes of x and of the codes in one stage."""
        return self.rows * STEP * 2, self.lines * STEP // 2

    def scale_slots(self, stages: int) -> int:
        """A batch of scales is copied while the `stages - 1` steps before it may be in use.

        A power of two makes a step's slot cheap to find.
        """
        return 1 << (stages - 2 + self.scale_steps).bit_length()

    def _starts(self, stages: int) -> dict[str, int]:
        slot = self.lines * self.step_scales + self.slot_padding
        sizes = (
            *(stages * size for size in self.stage_bytes),
            self.scale_slots(stages) * slot,
            CONSUMER_WARPS * PATCH_BYTES,
            16 * stages,
        )
        names = "x", "weights", "scales", "patches", "mbarriers", "end"
        return dict(zip(names, accumulate(sizes, initial=0), strict=True))

    @cached_property
    def stages(self) -> int:
        """As many stages as fit in shared memory."""
        counts = range(_MOST_STAGES, 0, -1)
        return next((n for n in counts if self._starts(n)["end"] <= self.shared_limit), 0)

    @cached_property
    def starts(self) -> dict[str, int]:
        """Where each region of shared memory starts."""
        return self._starts(self.stages)
