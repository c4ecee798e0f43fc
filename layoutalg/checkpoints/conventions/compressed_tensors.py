"""compressed-tensors, which llm-compressor writes. The tensor scale divides."""

from typing import Any

from layoutalg.checkpoints.forms import Form
from layoutalg.scheme import MXFP4, NVFP4, Scheme

NAME = "compressed-tensors"
INPUT_SCALE = "input_global_scale"

NV = Form(
    convention=NAME,
    scheme=NVFP4,
    codes="{module}{weight}_packed",
    scales="{module}{weight}_scale",
    scale_type="float8_e4m3fn",
    tensor_scale="{module}{weight}_global_scale",
    tensor_scale_shape=(1,),
    divides=True,
)
MX = Form(convention=NAME, scheme=MXFP4, codes=NV.codes, scales=NV.scales, scale_type="uint8")
FORMS = (NV, MX)
WRITTEN = {("nvfp4", 2): NV, ("mxfp4", 2): MX}
"""By scheme and number of dims."""


def config(modules: dict[tuple[str, bool], list[str]], ignored: list[str]) -> dict[str, Any]:
    """`modules` are the quantized ones, by their scheme and whether their inputs have a scale."""
    groups = [
        _group(scheme, inputs, names if len(modules) > 1 else ["Linear"])
        for (scheme, inputs), names in modules.items()
    ]
    formats = {group["format"] for group in groups}
    return {
        "quant_method": NAME,
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{i}": group for i, group in enumerate(groups)},
        "ignore": ignored,
    }


def anywhere(module: str) -> str:
    """A pattern for every module that has this one in its name."""
    return f"re:.*{module}.*"


def _group(scheme: str, inputs: bool, targets: list[str]) -> dict[str, Any]:
    numbers = {
        "type": "float",
        "num_bits": 4,
        "symmetric": True,
        "dynamic": False,
        "group_size": Scheme.named(scheme).block_size,
        "strategy": "tensor_group" if scheme == "nvfp4" else "group",
        "scale_dtype": f"torch.{WRITTEN[scheme, 2].scale_type}",
    }
    return {
        "format": f"{scheme}-pack-quantized",
        "targets": targets,
        "weights": numbers,
        "input_activations": numbers | {"dynamic": "local"} if inputs else None,
    }
