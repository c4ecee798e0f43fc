"""torchao's flattened tensors. Plain and swizzled scales never have the same shape."""

from dataclasses import replace
from math import prod

from layoutalg.atoms import scales_128x4
from layoutalg.checkpoints.forms import Arrangement, Form, Shape, in_rows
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
