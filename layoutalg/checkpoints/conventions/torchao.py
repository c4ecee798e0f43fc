"""torchao's flattened tensors. Plain and swizzled scales never have the same shape."""

from dataclasses import replace
from math import prod

from layoutalg.atoms import scales_128x4
from layoutalg.checkpoints.conventions.forms import Arrangement, Form, in_rows
from layoutalg.checkpoints.files.json_file import parse_object
from layoutalg.checkpoints.files.stored import Shape
from layoutalg.scheme import MXFP4, NVFP4


def _swizzled(grid: Shape) -> Arrangement:
    """Experts are swizzled as one tall matrix, and a tile's 512 bytes are shaped 32 x 16."""
    layout = scales_128x4(prod(grid[:-1]) or 1, grid[-1] or 1)
    rows, blocks = layout.shape
    return Arrangement((*grid[:-2], rows // 4 // (prod(grid[:-2]) or 1), 4 * blocks), layout)


NV = Form(
    convention="torchao",
    scheme=NVFP4,
    codes="{module}_{weight}_qdata",
    scales="{module}_{weight}_scale",
    scale_type="float8_e4m3fn",
    scale_orders=(in_rows, _swizzled),
    tensor_scale="{module}_{weight}_per_tensor_scale",
    tensor_scale_is_optional=True,
)
FORMS = (NV, replace(NV, scheme=MXFP4, scale_type="float8_e8m0fnu", tensor_scale=None))


def _fields(weight: str, header: dict[str, str]) -> dict[str, object]:
    if '"_tensor_data_names"' not in header.get(weight, ""):
        return {}
    return parse_object(header[weight], f"the metadata of {weight!r}")


def is_another_type(weight: str, header: dict[str, str]) -> bool:
    """torchao gives its integer and 6-bit tensors the same names."""
    kind = _fields(weight, header).get("_type", "NVFP4Tensor")
    return kind != "NVFP4Tensor" and (kind != "MXTensor" or "e2m1" not in header[weight])


def has_a_tensor_scale(weight: str, header: dict[str, str]) -> bool:
    """A tensor scale is optional, so only the header shows that one has gone."""
    return "per_tensor_scale" in str(_fields(weight, header).get("_tensor_data_names"))
