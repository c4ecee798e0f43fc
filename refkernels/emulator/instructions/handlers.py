"""Helpers that turn a function of arrays into an instruction."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from refkernels.emulator.arrays import Array, Mask
from refkernels.emulator.machine import Action, Machine
from refkernels.emulator.ptx.operands import Form, Reader, Writer

Decoder = Callable[[Form], Action]
_Readers = tuple[Reader, ...]
_SMALLEST_NORMAL = {"f16": 2.0**-14, "bf16": 2.0**-126, "f32": 2.0**-126, "f64": 2.0**-1022}


def apply(form: Form, function: Callable[..., Any], result: str, inputs: list[str]) -> Action:
    """The first operand becomes the function of the others, which are read as these types."""
    write = form.writer(form.operands[0], result)
    reads = [reader(form, *pair) for pair in zip(form.operands[1:], inputs, strict=True)]
    run = {1: _run_unary, 2: _run_binary}.get(len(reads), _run_any)
    # A partial leaves the garbage collector fewer objects to visit than a closure does.
    return partial(run, write, _add_flush(form, function, result), tuple(reads))


def _run_unary(write: Writer, function: Any, reads: _Readers, m: Machine, mask: Mask) -> None:
    write(m, mask, function(reads[0](m)))


def _run_binary(write: Writer, function: Any, reads: _Readers, m: Machine, mask: Mask) -> None:
    write(m, mask, function(reads[0](m), reads[1](m)))


def _run_any(write: Writer, function: Any, reads: _Readers, m: Machine, mask: Mask) -> None:
    write(m, mask, function(*[read(m) for read in reads]))


def simple(function: Callable[..., Any], inputs: str, modifiers: str = "") -> Decoder:
    """An instruction with one type, for which "T" stands among its inputs' types."""

    def decode(form: Form) -> Action:
        form.allow(modifiers)
        (own,) = form.types
        return apply(form, function, own, inputs.replace("T", own).split())

    return decode


def fixed(action: Action) -> Decoder:
    """An instruction whose operands and further modifiers do not matter."""
    return lambda form: action


NO_EFFECT = fixed(lambda m, mask: None)
"""An instruction that changes only the timing, or makes an order that always holds here."""


def reader(form: Form, operand: str, type_: str) -> Reader:
    """An operand, with subnormals flushed if the instruction says so."""
    return _add_flush(form, form.reader(operand, type_), type_)


def _add_flush(form: Form, function: Callable[..., Any], type_: str) -> Callable[..., Any]:
    if "ftz" not in form.modifiers or (form.name == "cvt" and type_ != "f32"):
        return function
    smallest = _SMALLEST_NORMAL.get(type_.removesuffix("x2"))
    if smallest is None:
        return function

    def flush(*inputs: Any) -> Array:
        value: Array = function(*inputs)
        return np.asarray(value * (np.abs(value) >= smallest))  # a product keeps the sign of zero

    return flush
