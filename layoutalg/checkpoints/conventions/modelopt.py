"""NVIDIA's ModelOpt. The tensor scale multiplies."""

from dataclasses import replace

from layoutalg.checkpoints import forms
from layoutalg.checkpoints.conventions import quark
from layoutalg.checkpoints.forms import Arrangement, Codes, Form, Shape
from layoutalg.checkpoints.stated import KEY, Stated
from layoutalg.layout import Layout
from layoutalg.scheme import NVFP4

NAME = "modelopt"
LAYER_LIST = "_quantization_metadata"


def _pairs_down_columns(shape: Shape) -> Arrangement:
    experts, n, k = shape
    layout = Layout([[(experts, n * k)], [(n, 2)], [(k // 2, 2 * n), (2, 1)]])
    return Arrangement((experts, k // 2, n), layout)


def _transposed(grid: Shape) -> Arrangement:
    stored = Layout.row_major(grid).T.shape
    return Arrangement(stored, Layout.row_major(stored).T)


def _padded(grid: Shape) -> Shape:
    """The exporter's "row_col" padding gives a line a multiple of 16 scales."""
    return (*grid[:-1], grid[-1] + -grid[-1] % 16)


def _evidence(stated: Stated) -> int:
    return forms.MARKED if stated.is_by(NAME) else forms.UNMARKED


def _evidence_of_swizzling(stated: Stated) -> int:
    """The step that may swizzle leaves these keys in the header, whether it did or not."""
    may_have = KEY in stated.header or LAYER_LIST in stated.header
    return min(_evidence(stated), forms.MARKED if may_have else forms.POSSIBLE)


LINEAR = Form(
    convention=NAME,
    scheme=NVFP4,
    codes="{module}{weight}",
    scales="{module}{weight}_scale",
    scale_type="float8_e4m3fn",
    scale_orders=(forms.in_rows, lambda grid: forms.in_rows(_padded(grid))),
    tensor_scale="{module}{weight}_scale_2",
    evidence=_evidence,
)
STACK_IN_ROWS = replace(
    LINEAR, scales="{module}{weight}_weight_scale", tensor_scale="{module}{weight}_weight_scale_2"
)
STACK_IN_COLUMNS = replace(
    STACK_IN_ROWS,
    code_order=Codes(lambda s: (s[0], s[2], 2 * s[1]), _pairs_down_columns, range(3, 4)),
    scale_orders=(_transposed,),
)
_SWIZZLED = replace(
    LINEAR,
    convention="modelopt-swizzled",
    code_order=forms.LOW_NIBBLE_FIRST._replace(ranks=range(2, 3)),
    scale_orders=(forms.swizzled, lambda grid: forms.swizzled(_padded(grid))),
    evidence=_evidence_of_swizzling,
)
_MX = replace(quark.FORM, convention=NAME, evidence=_evidence)
FORMS = (STACK_IN_COLUMNS, STACK_IN_ROWS, LINEAR, _SWIZZLED, _MX)  # the longer names first
