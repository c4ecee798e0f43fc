"""GPTQ: round a line's weights in turn, and let the later ones make up for each error.

The method is that of Frantar, Ashkboos, Hoefler and Alistarh (2022). It lowers `|x @ (w - q).T|`
over sample inputs `x`. Here a block is rounded under each scale that `search` would try, and the
scale that adds least to that error is kept.

Lines do not affect one another, so arrays here have an input in each row and a line in each column.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutalg.quant import recipes
from layoutalg.quant.codecs import Floats
from layoutalg.quant.hessian import Factors
from layoutalg.scheme import Scheme

LINES = 1024
"""Lines handled at once: one block of each, under every scale, fits in the processor's cache."""

_PANEL = 128  # inputs that take all the earlier errors in one matrix product; whole blocks


def adjust_weights(
    scheme: Scheme, lines: Floats, factors: Factors, factor: np.float32
) -> tuple[Floats, NDArray[Any]]:
    """Move `[lines, k]` weights so that their nearest codes are GPTQ's. Also returns the scales."""
    size, between = scheme.block_size, factors.between
    errors = lines.T[factors.order]  # a row holds its weights until they are rounded
    targets, scales = np.empty_like(errors), {}
    for panel in range(0, len(errors), _PANEL):
        moves = between[panel : panel + _PANEL, :panel] @ errors[:panel]
        for start in range(panel, panel + len(moves), size):
            block, own = start // size, slice(start, start + size)
            wanted = between[own, panel:start] @ errors[panel:start]
            wanted += moves[start - panel :][:size]
            wanted = _keep_finite(wanted + errors[own], errors[own])
            aimed, chosen = _round_block(
                scheme, wanted, factors.within[block], factors.costs[block], factor
            )
            steps = recipes.steps_of(scheme, chosen, factor)
            errors[own] -= recipes.round_values(scheme, aimed / steps, np.empty_like(aimed)) * steps
            targets[factors.order[own]] = aimed
            scales[factors.order[start] // size] = chosen
    return np.ascontiguousarray(targets.T), np.stack([scales[b] for b in sorted(scales)], axis=1)


def _round_block(
    scheme: Scheme, wanted: Floats, within: Floats, costs: Floats, factor: np.float32
) -> tuple[Floats, NDArray[Any]]:
    """Round one block. Returns each weight as it was when rounded, and each line's best scale."""
    by_absmax = recipes.choose_scales(scheme, np.abs(wanted).max(axis=0), factor)
    tried = recipes.list_tried_scales(scheme, by_absmax)
    steps = recipes.steps_of(scheme, tried, factor)
    # Counted in steps. A row holds its weights until their turn, and then what rounding left over.
    residues = (wanted[:, None] / steps).reshape(len(wanted), -1)
    aimed = np.empty(steps.size, np.float32)
    for j, row in enumerate(residues):
        np.dot(within[j, : j + 1], residues[: j + 1], out=aimed)
        np.subtract(aimed, recipes.round_values(scheme, aimed, row), out=row)
    error = np.einsum("j,ji,ji->i", costs, residues, residues).reshape(steps.shape)
    best, line = (error * (steps / steps[0]) ** 2).argmin(axis=0), np.arange(steps.shape[1])
    left = residues.take(best * len(line) + line, axis=1) * steps[best, line]
    return _keep_finite(wanted + np.tril(within, -1) @ left, wanted), tried[best, line]


def _keep_finite(moved: Floats, before: Floats) -> Floats:
    """Undo each move that overflowed float32."""
    finite = np.isfinite(moved)
    return moved if finite.all() else np.where(finite, moved, before)
