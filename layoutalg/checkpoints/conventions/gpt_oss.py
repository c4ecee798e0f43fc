"""OpenAI's gpt-oss: MXFP4 experts, with a dim for the bytes of a block."""

from dataclasses import replace
from typing import Any

from layoutalg.checkpoints.config import patterns
from layoutalg.checkpoints.config.quantization import Layer
from layoutalg.checkpoints.conventions.dialect import Description, Dialect, Weight
from layoutalg.checkpoints.conventions.forms import Arrangement, Codes, Form
from layoutalg.layout import Layout
from layoutalg.scheme import MXFP4

NAME = "gpt-oss"

_FORM = Form(
    convention=NAME,
    scheme=MXFP4,
    codes="{module}{weight}_blocks",
    scales="{module}{weight}_scales",
    scale_type="uint8",
    code_order=Codes(
        lambda stored: (*stored[:-2], 32 * stored[-2]),
        lambda shape: Arrangement((*shape[:-1], shape[-1] // 32, 16), Layout.row_major(shape)),
        range(2, 9),
    ),
)
# The names that transformers uses, and OpenAI's own.
FORMS = (_FORM, replace(_FORM, codes="{module}{weight}.blocks", scales="{module}{weight}.scales"))


class GptOss(Dialect):
    name, method = NAME, "mxfp4"
    holds = "the mxfp4 experts of a gpt-oss model"
    layers = (Layer("mxfp4"),)

    def choose_form(self, weight: Weight) -> Form | None:
        is_held = (weight.scheme, len(weight.shape), weight.is_transposed) == ("mxfp4", 3, False)
        return _FORM if is_held and "gpt_oss" in weight.types else None

    def translate_exclusion(self, pattern: str) -> str | None:
        return patterns.to_wildcards(pattern)

    def describe(self, model: Description) -> dict[str, Any]:
        """Unless it is told to dequantize, transformers downloads kernels for the experts."""
        fields = {"quant_method": self.method, "dequantize": True}
        return fields | {"modules_to_not_convert": model.floats}
