"""Each tool's way of storing quantized weights. A weight is `[..., n, k]`, with blocks along k."""

from layoutalg.checkpoints.conventions import (
    comfy_kitchen,
    compressed_tensors,
    deepseek,
    ggml,
    gpt_oss,
    mlx,
    modelopt,
    native,
    quark,
    torchao,
)

FORMS = [
    *quark.FORMS,
    *modelopt.FORMS,
    *comfy_kitchen.FORMS,
    *compressed_tensors.FORMS,
    *torchao.FORMS,
    *gpt_oss.FORMS,
    *ggml.FORMS,
    *deepseek.FORMS,
    *mlx.FORMS,
]
"""The forms that are read."""

DIALECTS = [compressed_tensors.CompressedTensors(), gpt_oss.GptOss(), modelopt.ModelOpt()]
"""The conventions that are written, beside our own. The default is the first that holds a model."""


def list_readable() -> list[str]:
    return [*sorted({form.convention for form in FORMS}), native.NAME]


def list_writable() -> list[str]:
    return [*(dialect.name for dialect in DIALECTS), native.NAME]
