"""GGUF's two 4-bit float types. Scales and codes alternate in one tensor.

A group is its blocks' scale bytes, then their codes. Byte j of a block holds its value j in the low
nibble, and value j of its second half in the high one.
"""

from layoutalg.checkpoints.conventions.forms import Arrangement, Codes, Form
from layoutalg.checkpoints.files.stored import Shape
from layoutalg.layout import Layout
from layoutalg.scheme import MXFP4, NVFP4, Scheme


def _form(scheme: Scheme, blocks: int, tensor_scale: str | None) -> Form:
    """For groups of this many blocks."""
    half = scheme.block_size // 2
    group_values, group_bytes = blocks * scheme.block_size, blocks * (1 + half)

    def codes(shape: Shape) -> Arrangement:
        groups = shape[-1] // group_values
        *lines, _ = Layout.row_major((*shape[:-1], 2 * groups * group_bytes)).dims
        k = [(groups, 2 * group_bytes), (blocks, 2 * half), (2, 1), (half, 2)]
        layout = Layout([*lines, k], base=2 * blocks)
        return Arrangement((*shape[:-1], groups * group_bytes), layout)

    def scales(grid: Shape) -> Arrangement:
        stored = (*grid[:-1], grid[-1] // blocks * group_bytes)
        *lines, _ = Layout.row_major(stored).dims
        return Arrangement(
            stored, Layout([*lines, [(grid[-1] // blocks, group_bytes), (blocks, 1)]])
        )

    return Form(
        convention="gguf",
        scheme=scheme,
        codes="{module}{weight}",
        scales="{module}{weight}",
        codes_type=scheme.name.upper(),
        scale_type=scheme.name.upper(),
        code_order=Codes(lambda s: (*s[:-1], s[-1] // group_bytes * group_values), codes),
        scale_orders=(scales,),
        tensor_scale=tensor_scale,
        tensor_scale_is_optional=True,
    )


FORMS = (_form(MXFP4, 1, None), _form(NVFP4, 4, "{module}scale"))
