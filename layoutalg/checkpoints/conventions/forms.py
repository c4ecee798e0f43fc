"""A form says how one convention stores one scheme: the names, the types and the layouts.

Reading and writing are the same for all of them: restate each buffer between its layout and rows.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layoutalg.atoms import scales_128x4
from layoutalg.checkpoints.config.quantization import Quantization
from layoutalg.checkpoints.files.stored import Entry, Shape, Stored
from layoutalg.data.arrays import relayout
from layoutalg.errors import CheckpointError
from layoutalg.layout import Layout
from layoutalg.proofs.properties import same_addresses
from layoutalg.quant.blocks import in_blocks
from layoutalg.quant.tensor import QuantizedTensor
from layoutalg.scheme import Scheme


class Arrangement(NamedTuple):
    shape: Shape
    """In the file."""
    layout: Layout
    """Where each code or scale lies. It may be padded, and may run all the lines into one dim."""


class Codes(NamedTuple):
    """How a convention lays out 4-bit codes."""

    weight_shape: Callable[[Shape], Shape]
    """From the shape in the file."""
    arrange: Callable[[Shape], Arrangement]
    """From the weight's shape."""
    ranks: range = range(1, 9)
    """How many dims the file's tensor may have."""


def in_rows(grid: Shape) -> Arrangement:
    return Arrangement(grid, Layout.row_major(grid))


def swizzled(grid: Shape) -> Arrangement:
    """A matrix of scales in tiles of 128 x 4, stored with the padded matrix's shape."""
    layout = scales_128x4(*(extent or 1 for extent in grid))
    return Arrangement(layout.shape, layout)


def transposed(grid: Shape) -> Arrangement:
    stored = Layout.row_major(grid).T.shape
    return Arrangement(stored, Layout.row_major(stored).T)


def two_to_a_byte(stored: Shape) -> Shape:
    return (*stored[:-1], 2 * stored[-1])


LOW_NIBBLE_FIRST = Codes(
    two_to_a_byte,
    lambda shape: Arrangement((*shape[:-1], shape[-1] // 2), Layout.row_major(shape)),
)


UNMARKED, POSSIBLE, MARKED = range(3)
"""How strongly a checkpoint's configs and headers point to a convention."""


@dataclass(frozen=True, kw_only=True, eq=False)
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
    scale_orders: tuple[Callable[[Shape], Arrangement], ...] = (in_rows,)
    """The first one that has the file's shape is taken."""
    divides: bool = False
    tensor_scale_is_optional: bool = False
    tensor_scale_shape: Shape = ()
    evidence: Callable[[Quantization], int] = lambda _: UNMARKED
    """Decides between conventions whose tensors have the same names, types and shapes."""
    is_transposed: bool = False
    """Whether the weight that a lookup gives is `[k, n]`. The layouts are still for `[n, k]`."""
    must_fit: bool = False
    """Other formats have these names and types too, so a wrong shape is theirs and no damage."""

    def names(self, weight: str) -> tuple[str, ...]:
        """Name the codes, the scales, and the tensor scale if there is one."""
        module, dot, last = weight.rpartition(".")
        return tuple([module + dot + end for end in _in_module(self, last)])


@lru_cache(maxsize=1024)
def _in_module(form: Form, weight: str) -> list[str]:
    templates = filter(None, (form.codes, form.scales, form.tensor_scale))
    return [template.format(module="", weight=weight) for template in templates]


def find_weights(template: str, names: Iterable[str]) -> list[str]:
    """Find the weights for which the template gives one of these names."""
    suffix, pattern = template.rpartition("}")[2], _pattern(template)
    matches = filter(None, (pattern.fullmatch(name) for name in names if name.endswith(suffix)))
    if "{weight}" not in template:
        return [(match["module"] or "") + "weight" for match in matches]
    return [(match["module"] or "") + match["weight"] for match in matches]


@cache
def _pattern(template: str) -> re.Pattern[str]:
    groups = {"module": r"(?P<module>.*\.)?", "weight": r"(?P<weight>[^.]+)"}
    parts = re.split(r"\{(\w+)\}", template)
    return re.compile("".join(groups.get(part) or re.escape(part) for part in parts), re.DOTALL)


def make_entry(form: Form, weight: str, tensors: dict[str, Stored]) -> Entry:
    """Check a weight's tensors against the form, from the header alone."""
    names = form.names(weight)
    parts = tuple(tensors[name] for name in dict.fromkeys(names) if name in tensors)
    try:
        for name in names[: 2 if form.tensor_scale_is_optional else 3]:
            if name not in tensors:
                raise CheckpointError(f"its tensor {name!r} is missing")
        codes, scales, *factor = (tensors[name] for name in names if name in tensors)
        if isinstance(fitted := _fit(form, *_outline(codes, scales)), str):
            raise CheckpointError(fitted)
        shape, scale_layout = fitted
        if factor:
            _check_tensor_scale(factor[0], shape)
    except CheckpointError as error:
        return Entry.for_damage(weight, parts, form.convention, str(error))
    read = partial(_read, form, shape, scale_layout, codes, scales, *factor)

    def layouts() -> tuple[Layout, Layout]:
        both = form.code_order.arrange(shape).layout, scale_layout
        return (both[0].T, both[1].T) if form.is_transposed else both

    given = shape[::-1] if form.is_transposed else shape
    entry = Entry(weight, form.scheme.name, given, parts, read, form.convention, is_quantized=True)
    return replace(entry, is_transposed=form.is_transposed, layouts=layouts)


def fits(form: Form, codes: Stored, scales: Stored) -> bool:
    """Whether these have the types and shapes of one weight's codes and block scales."""
    return not isinstance(_fit(form, *_outline(codes, scales)), str)


def arrange_weight(form: Form, weight: str, q: QuantizedTensor) -> dict[str, NDArray[Any]]:
    """Make the tensors of a weight in rows order, whose tensor scale is of the form's kind."""
    codes, scales = form.code_order.arrange(q.shape), form.scale_orders[0](q.scales.shape)
    arrays = (
        _move(q.packed, q.layout, codes.layout, 4).reshape(codes.shape),
        _move(q.scales, q.scale_layout, scales.layout, 8)
        .reshape(scales.shape)
        .view(form.scale_type),
        q.tensor_scale.reshape(-1 if q.tensor_scale.ndim else form.tensor_scale_shape),
    )
    return dict(zip(form.names(weight), arrays, strict=False))


def _outline(codes: Stored, scales: Stored) -> tuple[str, Shape, str, Shape]:
    return codes.type_name, codes.shape, scales.type_name, scales.shape


@lru_cache(maxsize=1024)  # a model repeats a few shapes thousands of times
def _fit(
    form: Form, codes_type: str, codes: Shape, scale_type: str, scales: Shape
) -> tuple[Shape, Layout] | str:
    """The weight's shape and its scales' layout, or why the file's tensors cannot be those."""
    order, block = form.code_order, form.scheme.block_size
    is_codes = codes_type == form.codes_type and len(codes) in order.ranks
    shape = order.weight_shape(codes) if is_codes else ()
    if not is_codes or shape[-1] % block or order.arrange(shape).shape != codes:
        return (
            f"its codes are {codes_type} of shape {codes}, which is not lines of whole "
            f"{block}-value blocks as {form.convention} packs them in {form.codes_type}"
        )
    if scale_type != form.scale_type:
        return f"its block scales are {scale_type}, not {form.scale_type}"
    options = [arrange(in_blocks(shape, form.scheme)) for arrange in form.scale_orders]
    for option in options:
        if option.shape == scales:
            return shape, option.layout
    return (
        f"its block scales have shape {scales}, and {form.scheme} values of shape {shape} need "
        + " or ".join(dict.fromkeys(str(option.shape) for option in options))
    )


def _check_tensor_scale(factor: Stored, shape: Shape) -> None:
    """One number, or one for each expert or line."""
    given = _without_trailing_ones(factor.shape)
    if given != shape[:-1][: len(given)] or factor.type_name not in _EXACT_IN_FLOAT32:
        raise CheckpointError(
            f"its tensor scale {factor.name!r} is {factor.type_name} of shape {factor.shape}; "
            f"values of shape {shape} take one float32, or one for each expert or line"
        )


_EXACT_IN_FLOAT32 = ("float32", "float16", "bfloat16")


def _without_trailing_ones(shape: Shape) -> Shape:
    return _without_trailing_ones(shape[:-1]) if shape[-1:] == (1,) else shape


def _read(
    form: Form,
    shape: Shape,
    scale_layout: Layout,
    codes: Stored,
    scales: Stored,
    factor: Stored | None = None,
) -> QuantizedTensor:
    grid = in_blocks(shape, form.scheme)
    packed = _move(codes.array(), form.code_order.arrange(shape).layout, Layout.row_major(shape), 4)
    rows = _move(scales.array(), scale_layout, Layout.row_major(scale_layout.shape), 8)
    rows = rows.reshape(prod(scale_layout.shape[:-1]), scale_layout.shape[-1])
    q = QuantizedTensor.from_packed(
        packed.reshape(*shape[:-1], shape[-1] // 2),
        rows[: prod(grid[:-1]), : grid[-1]].reshape(grid),  # without the padding
        factor.array().reshape(_without_trailing_ones(factor.shape)) if factor else 1.0,
        divides=form.divides,
        scheme=form.scheme,
    )
    return q.T if form.is_transposed else q


def _move(array: NDArray[Any], source: Layout, target: Layout, bits: int) -> NDArray[np.uint8]:
    """A buffer that needs no moving stays a view of its file."""
    held = array.reshape(-1).view(np.uint8)
    if same_addresses(source, target) and held.size * 8 == source.size * bits:
        return held
    return relayout(held, source, target, value_bits=bits)
