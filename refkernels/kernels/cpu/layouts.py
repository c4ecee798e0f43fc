"""Which lane holds which value in the CPU kernels, proved and written as their C prelude.

| Digit  | Counts                                                            |
|--------|-------------------------------------------------------------------|
| code   | the eight values of a 32-bit word                                 |
| word   | the words of a block, which share a scale                         |
| block  | the blocks of a step: what one vector of words holds of one line  |
| step   | the steps of a panel                                              |
| lane   | the lines in one vector of a panel                                |
| vector | the vectors across a panel                                        |
| panel  | the panels across a task's lines                                  |
| row    | the rows of x that are multiplied together                        |

A vector that is loaded from a line has "block word" as its lanes.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from layoutalg import Layout, Scheme, is_contiguous, is_injective, widest_vector
from layoutalg.quant.codecs import E2M1
from layoutalg.scheme import WORD
from refkernels.codegen.digits import Digits, Index, prove
from refkernels.codegen.scope import Scope
from refkernels.kernels.steps import shipped

TYPES = ("float32", "float16", "bfloat16")
MAX_FRAGMENTS = 8
PASS_ROWS = 256
"""The most rows of x that are arranged at once."""
_TASK_LINES = 192
_VECTORS = 3
_NO_BYTE = 0x80
"""The index for which a byte shuffle gives zero."""


class Tiling(NamedTuple):
    """What suits one instruction set's registers. The x86 figures were chosen by measuring."""

    lanes: int
    few_rows: int
    """The most rows that the few-rows kernel takes at once."""
    lines_in_turn: int
    """The lines whose steps it interleaves."""
    tile_rows: int
    """The rows of the many-rows kernel's tile of sums, which is three vectors wide."""
    depth: int
    """The values of k in its panel, which takes 24 KB of the first-level cache or less."""

    @property
    def step(self) -> int:
        return self.lanes * WORD


TILINGS = {
    "avx512": Tiling(lanes=16, few_rows=4, lines_in_turn=4, tile_rows=8, depth=128),
    "avx2": Tiling(lanes=8, few_rows=3, lines_in_turn=2, tile_rows=4, depth=256),
    "neon": Tiling(lanes=4, few_rows=4, lines_in_turn=2, tile_rows=8, depth=256),
}


@cache
def source_for(instructions: str, scheme: Scheme) -> str:
    """Both kernels. Sizes, strides and dtypes are arguments, so it serves a whole model."""
    files = f"{instructions}.h operands.h weights.h few_rows.c many_rows.c multiply.c".split()
    prelude = _prelude(TILINGS[instructions], scheme)
    return "".join([shipped("cpu/common.h"), prelude, *(shipped(f"cpu/{name}") for name in files)])


def _prelude(tiling: Tiling, scheme: Scheme) -> str:
    lanes, e4m3 = tiling.lanes, scheme.block_scale == "ue4m3"
    digits = Digits(
        code=WORD,
        word=scheme.block_size // WORD,
        block=tiling.step // scheme.block_size,
        step=tiling.depth // tiling.step,
        lane=lanes,
        vector=_VECTORS,
        panel=_TASK_LINES // (_VECTORS * lanes),
        row=PASS_ROWS,
    )
    out = Scope(device=False)
    out.text('#line 1 "prelude"')
    out.constants(**{name.upper(): value for name, value in tiling._asdict().items()})
    out.constants(**{name.upper(): number for number, name in enumerate(TYPES)})
    out.constants(WORD=WORD, BLOCK=scheme.block_size, STEP=tiling.step, E4M3_SCALES=e4m3)
    out.constants(VECTORS=_VECTORS, TASK_LINES=_TASK_LINES, PASS_ROWS=PASS_ROWS)
    out.constants(MAX_FRAGMENTS=MAX_FRAGMENTS)

    k = digits.index("block word code", lane="block word", code="code")
    prove(is_contiguous(k.layout), "the lanes do not hold each value of a step once", k)
    out.function("k_in_step", k)
    _state_scales(out, k, scheme.block_size, 2 if e4m3 else 4)
    _state_values(out, 256 if e4m3 else 1)  # which makes up for how E4M3 scales are converted

    x = digits.index("row code block word", row="row", code="code", lane="block word")
    _define(out, "few_rows_x_at", x, lanes)
    depth = "step block word code"
    _define(out, "many_rows_x_at", digits.index(f"row {depth}", row="row", k=depth), lanes)
    panel = digits.index(f"{depth} vector lane", k=depth, vector="vector", value="lane")
    _define(out, "panel_at", panel, lanes)
    sums = digits.index("row panel vector lane", row="row", line="panel vector lane")
    _define(out, "sum_at", sums, lanes)
    return str(out)


def _define(out: Scope, name: str, index: Index, lanes: int) -> None:
    prove(is_injective(index.layout), f"{name} gives two values one place", index)
    prove(widest_vector(index.layout) % lanes == 0, f"{name} is not aligned vectors", index)
    out.function(name, index)


def _state_scales(out: Scope, k: Index, block: int, lane_bytes: int) -> None:
    """The byte shuffle that moves each lane's scale to the top of `lane_bytes` bytes."""
    blocks = k.over(Layout([[(k.layout.size // block, 1), (block, 0)]])).layout.offsets()
    prove((blocks == blocks[:, :1]).all(), "a lane's codes do not share one scale", k)
    places = np.full((2 * len(blocks), lane_bytes), _NO_BYTE)
    places[: len(blocks), -1] = blocks[:, 0]
    _table(out, "uint8_t", "SCALE_BYTES", places.ravel())


def _state_values(out: Scope, factor: int) -> None:
    """Each code's value times `factor`: as float32, and as the two bytes of a bfloat16."""
    values = (E2M1 * factor).astype("<f4")
    _table(out, "float", "CODE_VALUES", values)
    _table(out, "uint8_t", "CODE_LOW_BYTES", values.view(np.uint8)[2::4])
    _table(out, "uint8_t", "CODE_HIGH_BYTES", values.view(np.uint8)[3::4])


def _table(out: Scope, kind: str, name: str, values: np.ndarray) -> None:
    out.text(f"static const {kind} {name}[] = {{{', '.join(map(str, values.tolist()))}}};")
