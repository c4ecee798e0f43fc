"""What the two tensor-core kernels share: the products they serve, and how a lane holds weights.

A step is 128 k, with the digits of `STEP_K`. Lane `4 * line + quad` holds two NVFP4 blocks of a
line: four words, or 16 bytes. Decoding a word pairs each `pair` with the one in the other `half`.
"""

from dataclasses import dataclass, replace

from layoutalg import Layout, atoms
from refkernels.codegen.digits import Digits, Index
from refkernels.codegen.prelude import Prelude
from refkernels.errors import Declined
from refkernels.kernels.steps import WeightPath
from refkernels.problem import HALVES, Operand, Problem

SECTOR = 32
"""The bytes that memory gives at least."""
STEP = 128
STEP_K = "quad block word half pair_hi pair_lo"
STEP_DIGITS = {
    "quad": 4,  # which of the four lanes that share a line
    "block": 2,  # which of a lane's two NVFP4 blocks
    "word": 2,  # which 32-bit word of a block
    "half": 2,  # which 16 bits of a word
    "pair_hi": 2,  # with `pair_lo`, which code of those 16 bits
    "pair_lo": 2,
}
DECODED = "pair_hi pair_lo half"
"""The order in which a word's values leave the decoder: 0, 4, 1, 5, 2, 6, 3, 7."""
MMA = "block word pair_hi"
"""Which of a step's eight tensor-core instructions takes a value..."""
SLOT = "pair_lo quad half"
"""...and at which of its 16 places along k. Any order will do, as long as x agrees."""
LINE16 = "strip line_hi line_lo"
LINE_DIGITS = {
    "strip": 2,  # which eight of an instruction's 16 lines
    "line_hi": 2,  # with `line_lo`, which line of a strip
    "line_lo": 4,
}


@dataclass(frozen=True)
class Stored:
    """A problem whose weights can be read as stored: `scales` has one entry for each block."""

    problem: Problem
    x: Operand
    weights: Operand
    scales: Operand
    tensor_scale: Operand
    """One for each line, like the bias."""
    bias: Operand | None

    @property
    def lane_scales(self) -> str:
        """The digit that counts a lane's scales. MXFP4 has one for all 32 codes, and so none."""
        return "block" if self.scales.dtype == "ue4m3" else ""

    @property
    def step_scales(self) -> int:
        """The bytes of scales that a line has in one step."""
        return 8 if self.lane_scales else 4

    def state_output(self, out: Prelude, lines: int, line: Index) -> None:
        """Define what finishes a sum: its scales, its bias, and where its row of y starts."""
        problem, x = self.problem, self.problem.x
        bias = self.bias or self.tensor_scale  # with no bias, its functions are never called
        for name, operand in (("tensor_scale", self.tensor_scale), ("bias", bias)):
            out.in_global(name, operand, [lines], line)
            out.batch_start(name, operand, problem.stack)
        out.row_start("y", problem.y, problem.batch)
        out.row_start("x_scale", x.tensor_scale or self.x, problem.batch)
        out.members("Type", X_TYPE=self.x.dtype, Y_TYPE=problem.y.dtype, BIAS_TYPE=bias.dtype)
        out.members("Scale", SCALE=self.scales.dtype)
        out.constants(DIVIDES=problem.w.divides, HAS_BIAS=self.bias is not None)
        out.constants(SCALES_X=x.tensor_scale is not None, X_DIVIDES=x.divides)
        out.constants(ACCUMULATE=problem.accumulate)

    @property
    def output_buffers(self) -> tuple[str, ...]:
        bias = self.bias or self.tensor_scale
        return self.tensor_scale.buffer, bias.buffer, self.problem.y.buffer


def as_stored(problem: Problem) -> Stored:
    x, w, bias = problem.x, problem.w, problem.bias
    if x.quantized or w.scheme is None or w.scales is None or w.tensor_scale is None:
        raise Declined("it takes one float operand and one quantized one")
    if w.values.dtype != "e2m1":
        raise Declined(f"it reads nvfp4 and mxfp4 as stored, and not {w.scheme}")
    if w.block_dim != 1:
        raise Declined("the blocks do not run along the contraction")
    if w.tensor_scale_varies_along_k:
        raise Declined("the tensor scale changes along k, so it cannot wait for the sums")
    if x.values.dtype not in HALVES:
        raise Declined(
            f"it takes float16 or bfloat16 activations, and {x.values.dtype} is never narrowed "
            "silently; cast with .astype(ml_dtypes.bfloat16) or .astype(numpy.float16)"
        )
    if x.values.dtype not in w.exact_in:
        raise Declined(f"{w.scheme}'s scales overflow {x.values.dtype}, so it needs bfloat16")
    if "float64" in (problem.y.dtype, bias and bias.dtype):
        raise Declined("it works in float32, and takes no float64 output or bias")
    return Stored(
        problem,
        x.values,
        w.values,
        replace(w.scales, layout=w.scales.layout[:, :: w.scheme.block_size]),
        replace(w.tensor_scale, layout=w.tensor_scale.layout[: problem.n, 0]),
        bias and replace(bias, layout=bias.layout[0]),
    )


def in_each_row(operand: Operand, rows: int) -> Operand:
    """The offsets from the start of a row, which is known only at run time."""
    _, columns = operand.layout.dims
    return replace(operand, layout=Layout([[(rows, 0)], columns]))


def under_one_scale(lane_scales: str) -> str:
    """The digits of k in which the codes that share a scale differ."""
    return " ".join(digit for digit in STEP_K.split() if digit not in ("quad", lane_scales))


def weight_fragments(d: Digits, value: str) -> Index:
    """The weights that a lane gives as A, as flat indices into a warp's `[line, k]` of a step.

    A warp of wgmma holds its 16 lines just as a warp of mma does.
    """
    registers = f"{MMA} lane pair_lo strip half"
    return _operands(d).deal(
        "mma lane value", d.index(registers, strip="strip", lane="lane", value=value)
    )


def _operands(d: Digits) -> Index:
    """The same weights by instruction, in the order of its registers."""
    by_mma = d.index(f"tile {LINE16} {STEP_K}", tile="tile", mma=MMA, m=LINE16, slot=SLOT)
    return by_mma.deal("m slot", Index.of(atoms.MMA_M16N8K16_A, "lane value"))


def weight_path(
    d: Digits, instruction: str, ring: Index, lines: str, k: str, /, *, start: int = 0, **dims: str
) -> WeightPath:
    """`lines` and `k` are the digits of a block's weights, and `dims` groups all of them."""
    tile, weights = (d.size(lines), d.size(k)), d.index(f"{lines} {k}", **dims)
    return WeightPath(instruction, tile, weights, ring, _operands(d), atoms.MMA_M16N8K16_A, start)
