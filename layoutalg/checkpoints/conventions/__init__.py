"""The table of the ways in which tools store quantized weights."""

from dataclasses import replace
from typing import Any

from layoutalg.checkpoints.conventions import native, orders
from layoutalg.checkpoints.forms import LOW_NIBBLE_FIRST, Form, in_rows, swizzled
from layoutalg.scheme import MXFP4, NVFP4

M, W, AO = "{module}", "{module}{weight}", "{module}_{weight}"
U8, E4M3, E8M0 = "uint8", "float8_e4m3fn", "float8_e8m0fnu"
_COLUMNS: dict[str, Any] = {"scale_orders": (orders.in_columns,)}
_TORCHAO = in_rows, orders.swizzled_by_torchao

# fmt: off
# Each row is the convention, the scheme, the codes, the scales, their type and the tensor scale.
MODELOPT = Form("modelopt", NVFP4, W, W + "_scale", E4M3, W + "_scale_2",
                scale_orders=orders.allow_padding())
MODELOPT_STACK = replace(MODELOPT, scales=W + "_weight_scale", tensor_scale=W + "_weight_scale_2")
MODELOPT_COLUMNS = replace(MODELOPT_STACK, code_order=orders.PAIRS_DOWN_COLUMNS, **_COLUMNS)
GPT_OSS = Form("gpt-oss", MXFP4, W + "_blocks", W + "_scales", U8,
               code_order=orders.A_DIM_FOR_BLOCKS)
_COMPRESSED = [
    Form("compressed-tensors", NVFP4, W + "_packed", W + "_scale", E4M3, W + "_global_scale",
         divides=True),
    Form("compressed-tensors", MXFP4, W + "_packed", W + "_scale", U8),
]
FORMS = [
    Form("quark", MXFP4, W, W + "_scale", U8, must_fit=True),  # MXFP6 has these names too
    Form("quark", MXFP4, W, W + "_scale", E8M0, must_fit=True),
    MODELOPT_COLUMNS, MODELOPT_STACK, MODELOPT,  # the longer names first
    Form("modelopt", MXFP4, W, W + "_scale", U8, must_fit=True),
    replace(MODELOPT, convention="modelopt-swizzled", scale_orders=orders.allow_padding(swizzled),
            code_order=LOW_NIBBLE_FIRST._replace(ranks=orders.MATRICES)),
    replace(MODELOPT, convention="comfy-kitchen", scale_orders=(swizzled,),
            code_order=orders.HIGH_NIBBLE_FIRST),
    *_COMPRESSED,
    *(replace(form, code_order=orders.PAIRS_ALONG_N, is_transposed=True, must_fit=True, **_COLUMNS)
      for form in _COMPRESSED),  # for GPT-2's layers
    Form("torchao", NVFP4, AO + "_qdata", AO + "_scale", E4M3, AO + "_per_tensor_scale",
         scale_orders=_TORCHAO, tensor_scale_is_optional=True),
    Form("torchao", MXFP4, AO + "_qdata", AO + "_scale", E8M0, scale_orders=_TORCHAO),
    GPT_OSS, replace(GPT_OSS, codes=W + ".blocks", scales=W + ".scales"),  # OpenAI's own names
    Form("gguf", MXFP4, W, W, "MXFP4", None, "MXFP4", *orders.interleave(32, blocks=1)),
    Form("gguf", NVFP4, W, W, "NVFP4", M + "scale", "NVFP4", *orders.interleave(16, blocks=4),
         tensor_scale_is_optional=True),
    Form("deepseek", MXFP4, M + "weight", M + "scale", E8M0, codes_type="int8", must_fit=True),
    Form("deepseek", MXFP4, W, W + "_scale_inv", E8M0, codes_type="int8", must_fit=True),
    *(Form("mlx", scheme, M + "weight", M + "scales", U8, codes_type="uint32", must_fit=True,
           code_order=orders.EIGHT_TO_A_WORD) for scheme in (NVFP4, MXFP4)),
]
# fmt: on


def list_readable() -> list[str]:
    return [*sorted({form.convention for form in FORMS}), native.NAME]
