"""Writing new values into a quantized weight's buffers, in its own scheme and layouts."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import layoutalg as la
from layoutalg import QuantizedTensor
from layoutalg.quant import recipes
from layoutalg.quant.codecs import VALUES, scale_values
from refkernels.operators.decoding import find_addresses

_SATURATION = 1.125
"""How far values may pass the largest that a tensor scale allows before the scale changes."""


def requantize(
    old: QuantizedTensor, floats: Tensor,
    packed: Tensor, scales: Tensor, tensor_scale: Tensor, statement: str,
) -> None:  # fmt: skip
    """Overwrite the buffers, which hold `old`, with the codes and scales of `floats`.

    The tensor scale stays if it still fits, since fused layers share theirs. So does the scale of a
    block that moves by less than a step, and its values round up or down at random, by nearness.
    Rounding to nearest would undo a small change, such as an adapter's, altogether.
    """
    scheme, factor = la.Scheme.named(old.scheme_name), old.tensor_scale
    factor = 1 / factor if old.divides else factor
    new = floats.cpu().float().numpy()
    if not np.isfinite(new).all():
        raise la.QuantizationError("a quantized weight cannot hold NaN or infinity")

    def to_blocks(values: NDArray[Any]) -> NDArray[Any]:
        lines = np.moveaxis(values, old.axis, -1).reshape(-1, old.shape[old.axis])
        padding = (0, 0), (0, -lines.shape[1] % scheme.block_size)
        return np.pad(lines, padding).reshape(-1, scheme.block_size)

    with np.errstate(all="ignore"):
        before, after = to_blocks(old.dequantize() / factor), to_blocks(new / factor)
        peak = np.abs(after).max()
    fits = np.abs(before).max() / 4 <= peak and recipes.tensor_scale(scheme, peak) <= _SATURATION
    if scheme.tensor_scale and not (fits and before.any()):
        factor = recipes.tensor_scale(scheme, np.abs(new).max())
        tensor_scale.fill_(float(1 / factor if old.divides else factor))
        before, after = np.full_like(before, np.inf), to_blocks(new / factor)
    fresh = la.quantize(after, scheme, tensor_scale=1.0 if scheme.tensor_scale else None)

    byte_places, scale_places = (sum(pair) for pair in find_addresses(statement, packed.device))
    stored = scales.take(scale_places).cpu().numpy().reshape(-1, 1)
    steps = scale_values(scheme.block_scale, stored)
    near = (np.abs(after - before).max(axis=1) < steps[:, 0]) & before.any(axis=1)
    codes: NDArray[Any] = fresh.codes()
    codes[near] = _round_at_random(after[near] / steps[near], VALUES[scheme.value])
    if scheme.bits == 4:
        codes = codes[:, 0::2] | codes[:, 1::2] << 4
    packed.put_(byte_places, torch.from_numpy(codes).to(packed.device))
    if scheme.block_scale:
        stored = np.where(near[:, None], stored, fresh.scales)
        scales.put_(scale_places, torch.from_numpy(stored).to(scales.device))
    torch.autograd.graph.increment_version(packed)


def _round_at_random(values: NDArray[Any], meanings: NDArray[Any]) -> NDArray[Any]:
    """Codes whose expected meaning is each value. The draws are seeded, so a write repeats."""
    grid, codes = np.unique(meanings, return_index=True)
    place = np.interp(values, grid, np.arange(len(grid)))
    # A value that its dtype has rounded off its code must come back to it.
    draws = np.random.default_rng(0).random(place.shape).clip(0.02, 0.98)
    return np.asarray(codes[(place + draws).astype(int)])
