"""Quantizing a checkpoint, a weight at a time as it is written."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import partial
from typing import Any, NamedTuple

from numpy.typing import NDArray

from layoutalg.checkpoints.config.architectures import list_model_types
from layoutalg.checkpoints.config.quantization import KEY, Quantization
from layoutalg.checkpoints.conventions import native
from layoutalg.checkpoints.files.stored import Entry, Shape
from layoutalg.checkpoints.quantizing.layers import Choice, choose_layers
from layoutalg.checkpoints.quantizing.scales import TensorScales, naming_errors
from layoutalg.checkpoints.read.checkpoint import Checkpoint
from layoutalg.checkpoints.write import dialects
from layoutalg.checkpoints.write.dialects.base import NotHeld
from layoutalg.checkpoints.write.encoding import invert_scale
from layoutalg.errors import CheckpointError
from layoutalg.quant.quantizer import FLOAT_NAMES, quantize
from layoutalg.quant.tensor import QuantizedTensor
from layoutalg.scheme import MXFP4, NVFP4, Scheme

_COMPRESSED = "compressed-tensors"


class Plan(NamedTuple):
    """The decisions about a model that come before any weight is quantized."""

    scheme: Scheme
    convention: str
    choice: Choice
    scales: TensorScales

    @property
    def divides(self) -> bool:
        """Whether the convention stores the reciprocals of the tensor scales."""
        return self.convention == _COMPRESSED and bool(self.scheme.tensor_scale)


def plan_model(
    model: Checkpoint,
    scheme: Scheme | None,
    convention: str | None,
    skip: Sequence[str],
    only: Sequence[str],
) -> Plan:
    """Plan for a checkpoint of floats."""
    sign = next((e.name for e in model._entries.values() if e.is_quantized), None)
    if sign or Quantization(model.config).fields:
        raise CheckpointError(
            f"the model is quantized already, as {repr(sign) if sign else 'its config'} shows; "
            "start from its float weights, or use `convert`"
        )
    shapes = {name: e.shape for name, e in model._entries.items() if e.kind in FLOAT_NAMES}
    return plan_weights(shapes, model.__getitem__, model.config, scheme, convention, skip, only)


def plan_weights(
    shapes: Mapping[str, Shape],
    read: Callable[[str], NDArray[Any]],
    config: Mapping[str, Any],
    scheme: Scheme | None,
    convention: str | None,
    skip: Sequence[str],
    only: Sequence[str],
) -> Plan:
    """By default, take the scheme and the convention that the most readers load."""
    types = list_model_types(config)
    if "gpt_oss" in types and not (convention or only) and scheme in (None, MXFP4):
        convention = "gpt-oss"  # transformers reads its quantized experts from no other
    scheme = scheme or (MXFP4 if convention == "gpt-oss" else NVFP4)
    choice = choose_layers(shapes, config, scheme, skip=skip, only=only)
    chosen = {name: shapes[name] for name in choice.axes}
    convention = convention or dialects.default_convention(scheme, chosen, config)
    if dialect := dialects.find_dialect(convention):
        for name, shape in chosen.items():
            if not dialect.can_hold(name, scheme.name, shape, types):
                del choice.axes[name]
                choice.kept[name] = f"{convention} holds only {dialect.holds}"
        if not choice.axes:
            raise NotHeld(f"{convention} holds only {dialect.holds}, and no such layer is {scheme}")
    unit = convention == _COMPRESSED
    scales = TensorScales(read, choice.axes, scheme, config, unit_experts=unit)
    return Plan(scheme, convention, choice, scales)


def quantize_lazily(
    model: Checkpoint,
    plan: Plan,
    method: str,
    importance: Mapping[str, Any],
    done: Mapping[str, QuantizedTensor],
) -> Checkpoint:
    """Return the model with each chosen weight quantized at lookup, unless it is `done` already."""
    if unknown := importance.keys() - set(model):
        raise CheckpointError(f"there is an importance for {min(unknown)!r}, and no such weight")

    def read(name: str) -> QuantizedTensor:
        round_to = partial(
            quantize, importance=importance.get(name), tensor_scale=plan.scales.get(name)
        )
        with naming_errors(name):
            q = done.get(name) or round_to(model[name], plan.scheme, method, plan.choice.axes[name])
        q = q.T if q.ndim == 3 and q.axis == 1 else q
        return invert_scale(q) if plan.divides else q

    result, kind = copy(model), plan.scheme.name
    result._entries = model._entries | {
        name: Entry(
            name, kind, model._entries[name].shape, (), partial(read, name), native.NAME, True
        )
        for name in plan.choice.axes
    }
    header = {key: value for key, value in model._quantization.header.items() if key != KEY}
    result._quantization = Quantization(model.config, {}, header)
    return result
