"""Decoding a weight, or some of its rows, with PyTorch's own operations on any device."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from layoutalg import Layout, Scheme
from layoutalg.quant.codecs import SCALES, VALUES
from refkernels.operators.weights import read_statement

_STRIP_VALUES = 2**20


def decode(
    packed: Tensor, scales: Tensor, tensor_scale: Tensor, statement: str,
    dtype: torch.dtype, rows: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """The values that `dequantize` gives, in `dtype`. `rows` picks lines of an `[n, k]` weight."""
    q = read_statement(statement)
    *lines, k = (*q.shape[: q.axis], *q.shape[q.axis + 1 :], q.shape[q.axis])
    (line_bytes, bytes_along), (line_scales, scales_along) = find_addresses(
        statement, packed.device
    )
    values_of_byte, scale_of_byte = _make_tables(q.scheme_name, packed.device)
    factors = tensor_scale.movedim(q.axis, -1) if tensor_scale.ndim else tensor_scale
    by_line = [line_bytes, line_scales, factors.expand(*lines, 1).reshape(-1, 1)]
    if rows is not None:
        by_line, lines = [x.index_select(0, rows.flatten()) for x in by_line], [*rows.shape]
    out = packed.new_empty((len(by_line[0]), k), dtype=dtype)
    strips = (x.split(max(_STRIP_VALUES // max(k, 1), 1)) for x in (out, *by_line))
    for strip, first_byte, first_scale, factor in zip(*strips, strict=True):
        steps = scales.take(first_scale + scales_along)
        if scale_of_byte is not None:
            steps = scale_of_byte[steps.int()]
        steps = steps / factor if q.divides else steps * factor
        values = torch.embedding(values_of_byte, packed.take(first_byte + bytes_along).int())
        blocks = values.view(*steps.shape, Scheme.named(q.scheme_name).block_size)
        strip.copy_((blocks * steps[..., None]).flatten(1)[:, :k])
    out = out.view(*lines, k)
    return out if rows is not None else out.movedim(-1, q.axis).contiguous()


@lru_cache(maxsize=64)
def find_addresses(statement: str, device: torch.device) -> tuple[tuple[Tensor, Tensor], ...]:
    """For the bytes of codes and then the scales: where each line starts, and the offsets along it.

    A layout's offset is a sum over its dims, so the two broadcast to the address of every item.
    """
    q = read_statement(statement)
    scheme = Scheme.named(q.scheme_name)
    blocks, per_byte = -(-q.shape[q.axis] // scheme.block_size), 8 // scheme.bits

    def split(layout: Layout, count: int, unit: int) -> tuple[Tensor, Tensor]:
        by_dim = [Layout([dim]).offsets() for dim in layout.dims]
        along = by_dim.pop(q.axis)[:count:unit]
        starts: Any = layout.base
        for offsets, extent in zip(by_dim, np.delete(q.shape, q.axis), strict=True):
            starts = np.add.outer(starts, offsets[:extent])
        first = torch.tensor(starts.reshape(-1, 1) // unit, device=device)
        return first, torch.tensor(along // unit, device=device)

    return split(q.layout, blocks * scheme.block_size, per_byte), split(q.scale_layout, blocks, 1)


@lru_cache
def _make_tables(scheme_name: str, device: torch.device) -> tuple[Tensor, Tensor | None]:
    """The values of each byte of codes, and the value of each scale byte if scales are bytes."""
    scheme, byte = Scheme.named(scheme_name), np.arange(256)[:, None]
    codes = (byte >> np.arange(0, 8, scheme.bits)) % 2**scheme.bits
    scales = SCALES.get(scheme.block_scale or "")
    values = torch.tensor(VALUES[scheme.value][codes], device=device)
    return values, None if scales is None else torch.tensor(scales, device=device)
