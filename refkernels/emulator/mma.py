"""`mma`, plain and block-scaled. The fragment orders are those of the PTX ISA.

Lane `4 * g + t` holds rows g and g + 8 of A and of the sums, and column g of B. Of each half of k
it holds the t-th register's worth.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import ml_dtypes
import numpy as np

from refkernels.emulator.memory import refuse
from refkernels.emulator.operands import HALVES, Action, Array, Form, Mask, elements, half_values
from refkernels.emulator.warp import LANES, gather, uniform, whole_warps

if TYPE_CHECKING:
    from refkernels.emulator.machine import Machine

_Factor = Callable[["Machine", Array], Array]
"""From the warps that take part to every warp's A or B, as `[warp, row of A or column of B, k]`."""

_BYTES = np.arange(256, dtype=np.uint8)
_E2M1_PAIRS = (
    np.stack([_BYTES & 15, _BYTES >> 4], 1).view(ml_dtypes.float4_e2m1fn).astype(np.float64)
)
_SCALES = {
    # The ISA gives a ue4m3 byte with its top bit set no value.
    "ue4m3": np.minimum(_BYTES, 127).view(ml_dtypes.float8_e4m3fn).astype(np.float64),
    "ue8m0": np.where(_BYTES < 255, 2.0 ** (np.arange(256) - 127), np.nan),
}
_BLOCKS = {"ue4m3": 4, "ue8m0": 2}
"""The scales along k."""


def a_operand(values: Array) -> Array:
    """A's values, `[thread, value]`, as `[warp, 16, k]`."""
    held = values.reshape(-1, 8, 4, 2, 2, values.shape[1] // 4)
    return np.asarray(np.einsum("wgtkre->wrgkte", held).reshape(len(held), 16, -1))


def _b_operand(values: Array) -> Array:
    """B's values, `[thread, value]`, as `[warp, 8, k]`."""
    held = values.reshape(-1, 8, 4, 2, values.shape[1] // 2)
    return np.asarray(np.einsum("wgtke->wgkte", held).reshape(len(held), 8, -1))


def _scale_lanes(lines: int) -> Array:
    """The lane that gives each line's scales when thread-id is 0."""
    line = np.arange(lines)
    return 4 * (line % 8) + line // 8


def _halves(form: Form, operand: str, arrange: Callable[[Array], Array]) -> _Factor:
    reads = [form.reader(register, "b32") for register in elements(operand)]
    values = half_values(form.types[1])
    return lambda m, warps: arrange(values.take(gather(m, reads).view(np.uint16)))


def _scaled_codes(
    form: Form, operand: str, arrange: Callable[[Array], Array], scale: str, selectors: str
) -> _Factor:
    """Thread-id picks the lanes of each four that give the scales, and byte-id their first byte."""
    reads = [form.reader(register, "b32") for register in elements(operand)]
    words = form.reader(scale, "b32")
    byte_id, thread_id = (form.reader(selector, "u16") for selector in elements(selectors))
    values, blocks = _SCALES[form.modifiers[-1]], _BLOCKS[form.modifiers[-1]]

    def selector(m: Machine, warps: Array, name: str, given: Array, valid: range) -> Array:
        chosen = uniform(m, warps, given, name)
        detail = f"gives mma the {name} {{}}, which is not one of {list(valid)}"
        refuse("undefined", ~np.isin(chosen, valid), warps[:, 0], chosen, detail)
        return chosen[:, None, None]

    def factor(m: Machine, warps: Array) -> Array:
        matrix = arrange(_E2M1_PAIRS[gather(m, reads).view(np.uint8)].reshape(m.size, -1))
        lines, first = matrix.shape[1], warps[:, 0]
        byte = selector(m, warps, "byte-id", byte_id(m), range(0, 4, blocks)) + np.arange(blocks)
        lane = selector(m, warps, "thread-id", thread_id(m), range(LANES // lines)) * (lines // 8)
        givers = first[:, None, None] + lane + _scale_lanes(lines)[:, None]
        scales = values[m.of(givers, words(m)) >> 8 * byte & 255]
        matrix[first // LANES] *= scales.repeat(64 // blocks, axis=2)
        return matrix

    return factor


def _plain_factors(form: Form) -> tuple[_Factor, _Factor]:
    form.allow("sync aligned m16n8k16 row col")
    half = form.types[1]
    if form.types != ["f32", half, half, "f32"] or half not in HALVES:
        raise form.unknown("it knows float16 and bfloat16 inputs with float32 sums")
    _, a, b, _ = form.operands
    return _halves(form, a, a_operand), _halves(form, b, _b_operand)


def _block_scaled_factors(form: Form) -> tuple[_Factor, _Factor]:
    scale_type = form.modifiers[-1]
    if form.types != ["f32", "f32"] or scale_type not in _SCALES:
        raise form.unknown("it knows ue4m3 and ue8m0 scales with float32 sums")
    form.allow(
        "sync aligned m16n8k64 row col kind::mxf4nvf4 kind::mxf4 block_scale e2m1 "
        f"scale_vec::{_BLOCKS[scale_type]}X {scale_type}"
    )
    _, a, b, _, a_scale, a_selectors, b_scale, b_selectors = form.operands
    return (
        _scaled_codes(form, a, a_operand, a_scale, a_selectors),
        _scaled_codes(form, b, _b_operand, b_scale, b_selectors),
    )


def _mma(form: Form) -> Action:
    a, b = (_block_scaled_factors if "block_scale" in form.modifiers else _plain_factors)(form)
    writes = [form.writer(target, "f32") for target in elements(form.operands[0])]
    c = [form.reader(register, "f32") for register in elements(form.operands[3])]

    def run(m: Machine, mask: Mask) -> None:
        warps = whole_warps(m, mask)
        product = (a(m, warps) @ b(m, warps).swapaxes(1, 2)).reshape(-1, 2, 8, 4, 2)
        total = np.einsum("wrgte->wgtre", product).reshape(-1, 4) + gather(m, c)
        for write, column in zip(writes, total.T, strict=True):
            write(m, mask, column)

    return run


DECODERS: dict[str, Callable[[Form], Action]] = {"mma": _mma}
