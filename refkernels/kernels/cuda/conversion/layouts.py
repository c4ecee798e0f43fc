"""The kernels that only move or convert: each thread finds its own elements through their layouts.

They serve any strides, tiles and batches, on any card from sm_75.
"""

from math import gcd

import numpy as np

from layoutalg.scheme import BLOCK
from refkernels.codegen.matrices import state_matrix, state_work
from refkernels.codegen.prelude import Prelude
from refkernels.hardware import Hardware
from refkernels.kernels.steps import ITEM_THREADS, Kernel, over_items, shipped
from refkernels.problem import VECTOR_BYTES, Factor, Operand, vector_width

PEAKS = "peaks"
"""The scratch buffer in which each block of the quantizer leaves its largest magnitude."""
GIVEN = "given"
"""The argument that is a given tensor scale, or that points to one."""
NUMBER = "number"

_QUANTIZER_BLOCKS_PER_SM = 8


def convert(source: Factor, target: Operand, hardware: Hardware, *, scaled: bool = True) -> Kernel:
    """Decode or copy `source` into `target`. Unless `scaled`, the tensor scale is left out."""
    out, (rows, columns) = Prelude(), target.layout.shape
    width = 1
    if source.block_dim == 1:
        run = min(VECTOR_BYTES * 8 // target.bits, 32 // source.values.bits)
        width = gcd(vector_width(target, run), vector_width(source.values, run))
    state_matrix(out, "Source", source, target.batch.shape)
    state_matrix(out, "Target", Factor(target), target.batch.shape)
    out.constants(WIDTH=width, SCALED=scaled)
    items = state_work(out, target.batch.shape, rows, columns // width)
    name = "dequantize" if source.quantized else "convert"
    out.text(f"#define NAME {name}")
    args = *source.buffers, target.buffer, np.uint32(rows)
    return over_items(name, "cuda/conversion/convert.cu", out, hardware.arch, items, *args)


def quantize(
    source: Operand, target: Factor, hardware: Hardware, given: str | None = None
) -> tuple[Kernel, ...]:
    """Encode every block of `target`, its padding included.

    A tensor scale is `given` as a `NUMBER`, or as an array of that dtype. Without one, a first
    kernel finds the largest magnitude.
    """
    out, batch = Prelude(), source.batch.shape
    (lines, k), padded = source.layout.shape, target.values.layout.shape
    state_matrix(out, "Source", Factor(source), batch)
    state_matrix(out, "Target", target, batch)
    width = gcd(vector_width(source, BLOCK), VECTOR_BYTES * 8 // source.bits)
    out.constants(K=k, WIDTH=width, THREADS=ITEM_THREADS)
    needed = state_work(out, batch, padded[0], padded[1] // BLOCK)
    most = _QUANTIZER_BLOCKS_PER_SM * hardware.multiprocessors * ITEM_THREADS
    if given:
        out.text(f"using Given = {'float' if given == NUMBER else 'const char*'};")
        out.members("Type", GIVEN_TYPE="float32" if given == NUMBER else given)
    out.text(shipped("cuda/conversion/encode.cuh"))
    launch = out, hardware.arch, max(min(needed, most), 1), source.buffer
    results = PEAKS, *target.buffers, np.uint32(lines), np.uint32(padded[0])
    if given:
        return (
            over_items(
                "quantize_once", "cuda/conversion/quantize_once.cu", *launch, GIVEN, *results
            ),
        )
    return (
        over_items("find_peaks", "cuda/conversion/quantize.cu", *launch, PEAKS, np.uint32(lines)),
        over_items("quantize", "cuda/conversion/quantize.cu", *launch, *results),
    )
