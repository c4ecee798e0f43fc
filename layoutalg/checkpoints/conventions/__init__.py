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
"""Of look-alikes that nothing tells apart, the first is taken."""


def names() -> list[str]:
    return [*sorted({form.convention for form in FORMS}), native.NAME]
