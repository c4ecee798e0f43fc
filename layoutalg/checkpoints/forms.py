"""A form says how one convention stores one scheme: the names, the types and the layouts.

Reading and writing are the same for all forms: restate each buffer between its layout and rows.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layoutalg.atoms import scales_128x4
from layoutalg.checkpoints.files.stored import Entry, Shape, Stored
from layoutalg.data.arrays import relayout
from layoutalg.layout import Layout
from layoutalg.proofs.properties import same_addresses
from layoutalg.quant.blocks import in_blocks
from layoutalg.quant.tensor import QuantizedTensor
from layoutalg.scheme import Scheme


class Arrangement(NamedTuple):
    shape: Shape
    """The tensor's shape in the file."""
    layout: Layout
    """Where each code or scale lies. It may be padded, and may run all the lines into one dim."""


Order = Callable[[Shape], Arrangement]


class Codes(NamedTuple):
    """An order of 4-bit codes. `ranks` are the numbers of dims that they may have in a file."""

    weight_shape: Callable[[Shape], Shape]
    arrange: Order
    ranks: range = range(1, 9)


def in_rows(grid: Shape) -> Arrangement:
    return Arrangement(grid, Layout.row_major(grid))


def swizzled(grid: Shape) -> Arrangement:
    """Arrange a matrix of scales in tiles of 128 x 4, under the padded matrix's shape."""
    layout = scales_128x4(*(extent or 1 for extent in grid))
    return Arrangement(layout.shape, layout)


def two_to_a_byte(stored: Shape) -> Shape:
    return (*stored[:-1], 2 * stored[-1])


LOW_NIBBLE_FIRST = Codes(
    two_to_a_byte, lambda shape: Arrangement((*shape[:-1], shape[-1] // 2), Layout.row_major(shape))
)


@dataclass(frozen=True, eq=False)
class Form:
    """A name starts with `{module}`, the weight's name to its last dot. `{weight}` is the rest."""

    convention: str
    scheme: Scheme
    codes: str
    scales: str
    scale_type: str
    tensor_scale: str | None = None
    codes_type: str = "uint8"
    code_order: Codes = LOW_NIBBLE_FIRST
    scale_orders: tuple[Order, ...] = (in_rows,)
    """The first order that has the file's shape is taken."""
    divides: bool = False
    tensor_scale_is_optional: bool = False
    is_transposed: bool = False
    """Whether the weight that a lookup gives is `[k, n]`. The layouts are still for `[n, k]`."""
    must_fit: bool = False
    """Other formats have these names and types too, so a wrong shape is theirs and no damage."""

    def name_parts(self, weight: str) -> list[str]:
        """Name the codes, the scales, and the tensor scale if there is one."""
        module, dot, last = weight.rpartition(".")
        return [module + dot + end for end in _name_in_module(self, last)]

    def fits(self, codes: Stored, scales: Stored) -> bool:
        """Say whether these have the types and shapes of one weight's codes and block scales."""
        fitted = _fit(self, (codes.type_name, codes.shape), (scales.type_name, scales.shape))
        return not isinstance(fitted, str)

    def make_entry(self, weight: str, tensors: Mapping[str, Stored]) -> Entry:
        """Check a weight's tensors against the form, from the header alone."""
        names = self.name_parts(weight)
        parts = tuple(tensors[name] for name in dict.fromkeys(names) if name in tensors)
        needed = names[:2] if self.tensor_scale_is_optional else names
        if lost := next((name for name in needed if name not in tensors), None):
            return Entry.for_damage(weight, parts, f"its tensor {lost!r} is missing")
        codes, scales, factor = tensors[names[0]], tensors[names[1]], tensors.get(names[-1])
        factor = factor if self.tensor_scale else None
        outlines = ((part.type_name, part.shape) for part in (codes, scales, factor) if part)
        if isinstance(fitted := _fit(self, *outlines), str):
            return Entry.for_damage(weight, parts, fitted)
        (shape, code_layout, scale_layout), flips = fitted, self.is_transposed

        def read() -> QuantizedTensor:
            grid = in_blocks(shape, self.scheme)
            packed = _move(codes.array(), code_layout, Layout.row_major(shape), 4)
            rows = _move(scales.array(), scale_layout, Layout.row_major(scale_layout.shape), 8)
            rows = rows.reshape(prod(scale_layout.shape[:-1]), scale_layout.shape[-1])
            q = QuantizedTensor.from_packed(
                packed.reshape(*shape[:-1], shape[-1] // 2),
                rows[: prod(grid[:-1]), : grid[-1]].reshape(grid),  # without the padding
                factor.array().reshape(_drop_trailing_ones(factor.shape)) if factor else 1.0,
                divides=self.divides,
                scheme=self.scheme,
            )
            return q.T if flips else q

        def layouts() -> tuple[Layout, Layout]:
            return (code_layout.T, scale_layout.T) if flips else (code_layout, scale_layout)

        given, kind = shape[::-1] if flips else shape, self.scheme.name
        return Entry(weight, kind, given, parts, read, self.convention, True, layouts, flips)

    def arrange(self, weight: str, q: QuantizedTensor, scalar: Shape) -> dict[str, NDArray[Any]]:
        """Make the tensors of a weight in rows order. One tensor scale gets the shape `scalar`."""
        codes, scales = self.code_order.arrange(q.shape), self.scale_orders[0](q.scales.shape)
        steps = _move(q.scales, q.scale_layout, scales.layout, 8).view(self.scale_type)
        arrays = (
            _move(q.packed, q.layout, codes.layout, 4).reshape(codes.shape),
            steps.reshape(scales.shape),
            q.tensor_scale.reshape(-1 if q.tensor_scale.ndim else scalar),
        )
        return dict(zip(self.name_parts(weight), arrays, strict=False))


def find_weights(template: str, names: Iterable[str]) -> list[str]:
    """Find the weights for which the template gives one of these names."""
    spelt = re.escape(template).replace(r"\{module\}", r"(.*\.)?").replace(r"\{weight\}", "([^.]+)")
    suffix, pattern = template.rpartition("}")[2], re.compile(spelt, re.DOTALL)
    matches = (pattern.fullmatch(name) for name in names if name.endswith(suffix))
    return ["".join((*match.groups(""), "weight")[:2]) for match in matches if match]


@lru_cache(maxsize=1024)
def _name_in_module(form: Form, weight: str) -> list[str]:
    templates = filter(None, (form.codes, form.scales, form.tensor_scale))
    return [template.format(module="", weight=weight) for template in templates]


_Outline = tuple[str, Shape]


@lru_cache(maxsize=1024)  # a model repeats a few types and shapes thousands of times
def _fit(
    form: Form, codes: _Outline, scales: _Outline, factor: _Outline = ("float32", ())
) -> tuple[Shape, Layout, Layout] | str:
    """Return the weight's shape and its layouts, or why these tensors cannot be a weight."""
    order, block, stored = form.code_order, form.scheme.block_size, codes[1]
    is_codes = codes[0] == form.codes_type and len(stored) in order.ranks
    shape = order.weight_shape(stored) if is_codes else ()
    if not is_codes or shape[-1] % block or order.arrange(shape).shape != stored:
        return (
            f"its codes are {codes[0]} of shape {stored}, which is not lines of whole "
            f"{block}-value blocks as {form.convention} packs them in {form.codes_type}"
        )
    if scales[0] != form.scale_type:
        return f"its block scales are {scales[0]}, not {form.scale_type}"
    options = dict(arrange(in_blocks(shape, form.scheme)) for arrange in form.scale_orders[::-1])
    if scales[1] not in options:
        needed = " or ".join(map(str, reversed(options)))
        return f"its block scales have shape {scales[1]}, and values of shape {shape} need {needed}"
    counts = _drop_trailing_ones(factor[1])
    if counts != shape[:-1][: len(counts)] or factor[0] not in ("float32", "float16", "bfloat16"):
        return (
            f"its tensor scale is {factor[0]} of shape {factor[1]}; values of shape {shape} take "
            "one float32, or one for each expert or line"
        )
    return shape, order.arrange(shape).layout, options[scales[1]]


def _drop_trailing_ones(shape: Shape) -> Shape:
    return _drop_trailing_ones(shape[:-1]) if shape[-1:] == (1,) else shape


def _move(array: NDArray[Any], source: Layout, target: Layout, bits: int) -> NDArray[np.uint8]:
    """A buffer that needs no moving stays a view of its file."""
    held = array.reshape(-1).view(np.uint8)
    if same_addresses(source, target) and held.size * 8 == source.size * bits:
        return held
    return relayout(held, source, target, value_bits=bits)
