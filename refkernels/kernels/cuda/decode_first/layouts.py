"""The pass that turns cuBLAS's sums into the result. See `finish.cu`."""

import numpy as np

from refkernels.codegen.matrices import state_matrix, state_work
from refkernels.codegen.prelude import Prelude
from refkernels.hardware import Hardware
from refkernels.kernels.steps import Kernel, over_items
from refkernels.problem import Factor, Operand, Problem


def finish(problem: Problem, sums: Operand, hardware: Hardware, *, scaled: bool) -> Kernel:
    """Write float32 `sums` to y with the bias, and with the tensor scales unless `scaled`."""
    out, bias = Prelude(), problem.bias or problem.y
    x, w = (Factor(sums) if scaled else factor for factor in (problem.x, problem.w))
    matrices = {"Sums": Factor(sums), "X": x, "W": w, "Y": Factor(problem.y), "Bias": Factor(bias)}
    for name, factor in matrices.items():
        state_matrix(out, name, factor, problem.batch)
    out.constants(HAS_BIAS=problem.bias is not None, ACCUMULATE=problem.accumulate)
    items = state_work(out, problem.batch, problem.m, problem.n)
    buffers = sums.buffer, x.buffers[2], w.buffers[2], bias.buffer, problem.y.buffer
    return over_items(
        "finish",
        "cuda/decode_first/finish.cu",
        out,
        hardware.arch,
        items,
        *buffers,
        np.uint32(problem.m),
    )
