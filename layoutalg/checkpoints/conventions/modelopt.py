"""NVIDIA's ModelOpt. The tensor scale multiplies."""

from dataclasses import replace
from typing import Any

from layoutalg.checkpoints.forms import Arrangement, Codes, Form, Shape
from layoutalg.layout import Layout
from layoutalg.scheme import BLOCK, NVFP4

NAME = "modelopt"
INPUT_SCALE = "input_scale"
OWN_CONFIG = "hf_quant_config.json"


def _pairs_down_columns(shape: Shape) -> Arrangement:
    experts, n, k = shape
    layout = Layout([[(experts, n * k)], [(n, 2)], [(k // 2, 2 * n), (2, 1)]])
    return Arrangement((experts, k // 2, n), layout)


def _transposed(grid: Shape) -> Arrangement:
    stored = Layout.row_major(grid).T.shape
    return Arrangement(stored, Layout.row_major(stored).T)


LINEAR = Form(
    convention=NAME,
    scheme=NVFP4,
    codes="{module}{weight}",
    scales="{module}{weight}_scale",
    scale_type="float8_e4m3fn",
    tensor_scale="{module}{weight}_scale_2",
    hint="; if comfy-kitchen wrote the file, name the convention 'comfy-kitchen'",
)
EXPERTS = replace(
    LINEAR,
    scales="{module}{weight}_weight_scale",
    tensor_scale="{module}{weight}_weight_scale_2",
    code_order=Codes(lambda s: (s[0], s[2], 2 * s[1]), _pairs_down_columns, range(3, 4)),
    scale_orders=(_transposed,),
    hint="",
)
FORMS = (EXPERTS, LINEAR)  # the longer names first
WRITTEN = {("nvfp4", 2): LINEAR, ("nvfp4", 3): EXPERTS}
"""By scheme and number of dims."""


def config(modules: dict[tuple[str, bool], list[str]], ignored: list[str]) -> dict[str, Any]:
    """`modules` are the quantized ones, by their scheme and whether their inputs have a scale."""
    numbers = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": BLOCK}
    inputs = all(scaled for _, scaled in modules)
    group = {"weights": numbers, "targets": ["Linear"]}
    return {
        "quant_method": NAME,
        "quant_algo": "NVFP4" if inputs else "W4A16_NVFP4",
        "group_size": BLOCK,
        "config_groups": {"group_0": group | ({"input_activations": numbers} if inputs else {})},
        "ignore": ignored,
        # Readers take a checkpoint for ModelOpt's by this name.
        "producer": {"name": NAME, "version": "0.49.0", "written_by": "layoutalg"},
    }


def anywhere(module: str) -> str:
    """A pattern for every module that has this one in its name."""
    return f"*{module}*"


def _cache_algorithm(scheme: Any) -> Any:
    if isinstance(scheme, dict):
        return "FP8" if scheme.get("num_bits") == 8 else "NVFP4"
    return scheme


def own_config(stated: dict[str, Any]) -> dict[str, Any]:
    """The same facts, as TensorRT-LLM and vLLM read them from a file of their own."""
    return {
        "producer": stated.get("producer"),
        "quantization": {
            "quant_algo": stated.get("quant_algo"),
            "kv_cache_quant_algo": _cache_algorithm(stated.get("kv_cache_scheme")),
            "group_size": BLOCK,
            "exclude_modules": stated.get("ignore", []),
        },
    }
