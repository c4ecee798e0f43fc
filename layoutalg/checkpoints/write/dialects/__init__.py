"""The conventions that are written, and the choice among them."""

from collections.abc import Mapping
from typing import Any

from layoutalg.checkpoints.config.architectures import list_model_types
from layoutalg.checkpoints.config.quantization import Layer
from layoutalg.checkpoints.conventions import GPT_OSS, native
from layoutalg.checkpoints.files.stored import Shape
from layoutalg.checkpoints.forms import Form
from layoutalg.checkpoints.write.dialects.base import Description, Dialect, Json, Weight
from layoutalg.checkpoints.write.dialects.compressed_tensors import CompressedTensors
from layoutalg.checkpoints.write.dialects.modelopt import ModelOpt
from layoutalg.errors import CheckpointError
from layoutalg.scheme import Scheme


class GptOss(Dialect):
    name, method = "gpt-oss", "mxfp4"
    holds, layers = "the mxfp4 experts of a gpt-oss model", (Layer("mxfp4"),)

    def choose_form(self, weight: Weight) -> Form | None:
        is_held = (weight.scheme, len(weight.shape), weight.is_transposed) == ("mxfp4", 3, False)
        return GPT_OSS if is_held and "gpt_oss" in weight.types else None

    def describe(self, model: Description) -> Json:
        """Unless it is told to dequantize, transformers downloads kernels for the experts."""
        return {"quant_method": "mxfp4", "dequantize": True, "modules_to_not_convert": model.floats}


DIALECTS = [CompressedTensors(), GptOss(), ModelOpt()]
"""Our own convention has no dialect, because it stores each tensor as it is."""


def list_writable() -> list[str]:
    return [*(dialect.name for dialect in DIALECTS), native.NAME]


def find_dialect(convention: str) -> Dialect | None:
    if convention not in list_writable():
        raise CheckpointError(
            f"cannot write the convention {convention!r}; choose from {', '.join(list_writable())}"
        )
    return next((each for each in DIALECTS if each.name == convention), None)


def default_convention(
    scheme: Scheme, shapes: Mapping[str, Shape], config: Mapping[str, Any]
) -> str:
    """Name the first convention that holds all of these quantized weights."""
    types = list_model_types(config)
    for dialect in DIALECTS:
        if all(dialect.can_hold(name, scheme.name, shape, types) for name, shape in shapes.items()):
            return dialect.name
    return native.NAME
