"""Quantizing a whole model: which layers, and which of them share a tensor scale."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutalg.checkpoints import architectures
from layoutalg.checkpoints.architectures import model_types
from layoutalg.checkpoints.checkpoint import Checkpoint
from layoutalg.checkpoints.conventions import native
from layoutalg.checkpoints.encoding import inverted
from layoutalg.checkpoints.stated import KEY, MODELOPT_FILE, Stated
from layoutalg.checkpoints.stored import Entry
from layoutalg.errors import CheckpointError, QuantizationError
from layoutalg.quant import recipes
from layoutalg.quant.quantizer import FLOAT_NAMES, check_method, largest_magnitude, quantize
from layoutalg.quant.tensor import QuantizedTensor
from layoutalg.scheme import Scheme

Quantizer = Callable[[str, float | None], QuantizedTensor]
"""Supplies the weight of that name, given the tensor scale that its fused group shares.

The scale multiplies. It is None for a weight that is free to take its own.
"""

_KEPT = {
    "an embedding": architectures.EMBEDDING,
    "an output head": architectures.HEAD,
    "a router": architectures.ROUTER,
    "part of a vision or audio tower": re.compile(
        rf"(.*\.)?({'|'.join(architectures.TOWERS)})\..*"
    ),
}
_LLAMA_4_STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def reasons_to_keep(
    model: Checkpoint, scheme: Scheme, skip: Sequence[str], only: Sequence[str]
) -> dict[str, str | None]:
    """For each tensor of two or more dims, why it stays as it is. None where it is quantized."""
    sign = next((e.name for e in model._entries.values() if e.convention or e.is_foreign), None)
    if sign or Stated(model.config).fields:
        raise CheckpointError(
            f"the model is quantized already, as {repr(sign) if sign else 'its config'} shows; "
            "start from its float weights, or use `convert`"
        )
    for pattern in (*skip, *only):
        if not any(_matches(name, [pattern]) for name in model):
            raise CheckpointError(f"the pattern {pattern!r} matches no tensor's name")
    transposed = model.config.get("model_type") in tuple(architectures.TRANSPOSED_LAYERS)
    reasons = {
        name: _reason(entry, scheme, skip, only, transposed)
        for name, entry in model._entries.items()
        if len(entry.shape) > 1
    }
    if None not in reasons.values():
        why = "".join(f"; {name!r} is {reason}" for name, reason in list(reasons.items())[:3])
        raise CheckpointError(f"the model has no layer to quantize{why}")
    return reasons


def rounding(
    model: Checkpoint, scheme: Scheme, method: str, importance: Mapping[str, Any]
) -> Quantizer:
    """The quantizer that looks at one weight at a time, and at no inputs."""
    check_method(scheme, method, weighted=bool(importance))
    if unknown := importance.keys() - set(model):
        raise CheckpointError(f"there is an importance for {min(unknown)!r}, and no such weight")
    return lambda name, shared: quantize(
        model[name], scheme, method, importance=importance.get(name), tensor_scale=shared
    )


def shared_scales(
    model: Checkpoint, chosen: Collection[str], scheme: Scheme
) -> Callable[[str], float | None]:
    """Gives a weight's tensor scale for a `Quantizer`. A group is read when first asked for."""
    names = set(chosen) if scheme.tensor_scale else set()
    groups = [tuple(n for n in group if n in names) for group in architectures.fused_groups(model)]
    group_of = {name: group for group in groups if len(group) > 1 for name in group}

    def peak(name: str) -> np.float32:
        with blaming(name):
            return largest_magnitude(model[name], -1, scheme)

    @cache
    def scale(group: tuple[str, ...]) -> float:
        return float(recipes.tensor_scale(scheme, max(map(peak, group))))

    return lambda name: scale(group_of[name]) if name in group_of else None


def quantized_tensors(
    model: Checkpoint,
    chosen: Collection[str],
    scheme: Scheme,
    quantizer: Quantizer,
    *,
    divides: bool = False,
) -> Checkpoint:
    """The model with the chosen weights quantized, each when it is looked up.

    With `divides`, a tensor scale is stored as its reciprocal.
    """
    shared = shared_scales(model, chosen, scheme)

    def read(name: str) -> QuantizedTensor:
        scale = shared(name)
        with blaming(name):
            q = quantizer(name, scale)
        return inverted(q) if divides and scheme.tensor_scale else q

    made = {
        name: Entry(name, scheme.name, model._entries[name].shape, (), partial(read, name))
        for name in chosen
    }
    result = model._with(
        model._entries | {name: replace(e, convention=native.NAME) for name, e in made.items()}
    )
    header = {key: value for key, value in model._stated.header.items() if key != KEY}
    result._stated = Stated(model.config, {}, header, model._stated.names)
    return result


def outdated(model: Checkpoint) -> list[str]:
    """A note, if a model of floats still has the statement of a quantized one beside it."""
    where = MODELOPT_FILE if model._stated.in_folder else f"the header's {KEY}"
    return [f"left behind {where}: it does not describe the new weights"] * bool(
        model._stated.fields
    )


def with_experts_apart(model: Checkpoint) -> tuple[Checkpoint, list[str]]:
    """Llama 4's float stacks as a linear layer for each expert, and the names of those stacks.

    transformers builds its experts so under any compressed-tensors config, and discards a stack.
    """
    if not model_types(model.config) & architectures.LLAMA_4:
        return model, []
    entries, stacks = dict(model._entries), []
    for name, stack in model._entries.items():
        module, _, last = name.rpartition(".")
        layers = _LLAMA_4_STACKS.get(last) if module.endswith("experts") else None
        if not layers or stack.kind not in FLOAT_NAMES or len(stack.shape) != 3 or stack.unapplied:
            continue
        experts, k, lines = stack.shape
        if lines % len(layers):
            continue
        n = lines // len(layers)
        for expert, i in np.ndindex(experts, len(layers)):
            part = f"{module}.{expert}.{layers[i]}.weight"
            if part in entries:
                raise CheckpointError(f"the model holds both {name!r} and {part!r}")
            read = partial(_columns, stack, expert, slice(i * n, (i + 1) * n))
            entries[part] = Entry(part, stack.kind, (n, k), (), read)
        stacks.append(entries.pop(name).name)
    return model._with(entries), stacks


def _columns(stack: Entry, expert: int, columns: slice) -> NDArray[Any]:
    return np.asarray(stack.read())[expert, :, columns].T


@contextmanager
def blaming(name: str) -> Iterator[None]:
    try:
        yield
    except QuantizationError as error:
        raise QuantizationError(f"{name!r}: {error}") from None


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, f"*{pattern}*") for pattern in patterns)


def _reason(
    entry: Entry, scheme: Scheme, skip: Sequence[str], only: Sequence[str], transposed: bool
) -> str | None:
    name = entry.name
    if _matches(name, skip) or (only and not _matches(name, only)):
        return "left out as asked"
    if entry.kind not in FLOAT_NAMES or len(entry.shape) != 2 or not entry.size:
        return "not a matrix of floats"
    if entry.unapplied:
        return "beside a scale that would not be applied"
    if scheme.block_scale and entry.shape[-1] % scheme.block_size:
        return f"not whole blocks of {scheme.block_size} along k"
    if only:
        return None
    for reason, pattern in _KEPT.items():
        if pattern.fullmatch(name.removesuffix(".weight")):
            return reason
    if transposed:
        return "stored as [k, n], which only GPT-2's own layers read"
    return None if name.endswith(".weight") else "not a linear layer's weight"
