"""Comparing and selecting."""

from collections.abc import Callable
from typing import Any

import numpy as np

from refkernels.emulator.arrays import Array, Mask
from refkernels.emulator.instructions.floats import FLOAT_TYPES
from refkernels.emulator.instructions.handlers import Decoder, apply, reader, simple
from refkernels.emulator.machine import Action, Machine
from refkernels.emulator.ptx.operands import Form
from refkernels.emulator.ptx.types import TYPES

_RELATIONS: dict[str, Callable[..., Any]] = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b) if a.dtype.kind == "f" else a != b,
    **dict.fromkeys(["lt", "lo"], np.less),
    **dict.fromkeys(["le", "ls"], np.less_equal),
    **dict.fromkeys(["gt", "hi"], np.greater),
    **dict.fromkeys(["ge", "hs"], np.greater_equal),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "neu": np.not_equal,
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
}
_JOINS = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}
_MODIFIERS = " ".join([*_RELATIONS, *_JOINS, "ftz"])
_CLASSES: dict[str, Callable[[Array], Any]] = {
    "finite": np.isfinite,
    "infinite": np.isinf,
    "number": lambda a: ~np.isnan(a),
    "notanumber": np.isnan,
    "normal": lambda a: np.isfinite(a) & ~_CLASSES["subnormal"](a),
    "subnormal": lambda a: (a != 0) & (np.abs(a) < np.finfo(a.dtype).smallest_normal),
}


def _join(form: Form) -> Callable[..., Any]:
    """The function that combines a comparison with the optional predicate after it."""
    return next((_JOINS[word] for word in form.modifiers if word in _JOINS), lambda holds: holds)


def _set_predicate(form: Form) -> Action:
    """A second predicate gets the opposite, or the upper half's result for a pair."""
    form.allow(_MODIFIERS)
    (own,), relation = form.types, _RELATIONS[form.modifiers[0]]
    if "|" not in form.operands[0] and len(form.operands) == 3:
        return apply(form, relation, "pred", [own] * 2)
    writes, join = form.pair_of_writers("pred"), _join(form)
    a, b = (reader(form, operand, own) for operand in form.operands[1:3])
    others = [form.reader(operand, "pred") for operand in form.operands[3:]]

    def run(m: Machine, mask: Mask) -> None:
        holds, given = relation(a(m), b(m)), [other(m) for other in others]
        for write, each in zip(writes, holds.T if "x2" in own else (holds, ~holds), strict=True):
            write(m, mask, join(each, *given))

    return run


def _set(form: Form) -> Action:
    """True is 1.0 in a float, and all ones in an integer or in its half of one."""
    form.allow(_MODIFIERS)
    (to, own), relation, join = form.types, _RELATIONS[form.modifiers[0]], _join(form)

    def run(a: Array, b: Array, *given: Array) -> Any:
        holds = join(relation(a, b).T, *given).T
        if to in FLOAT_TYPES:
            return holds.astype(np.float32)
        ones = -holds.astype(np.int16 if "x2" in own else TYPES[to], "C")
        return ones.view(TYPES[to]).reshape(-1)

    return apply(form, run, to, [own, own, "pred"][: len(form.operands) - 1])


def _select_by_sign(form: Form) -> Action:
    form.allow("ftz")
    to, own = form.types
    return apply(form, lambda a, b, c: np.where(c >= 0, a, b), to, [to, to, own])


DECODERS: dict[str, Decoder] = {
    "setp": _set_predicate,
    "set": _set,
    "selp": simple(lambda a, b, p: np.where(p, a, b), "T T pred"),
    "slct": _select_by_sign,
    "testp": lambda form: apply(form, _CLASSES[form.modifiers[0]], "pred", form.types),
}
