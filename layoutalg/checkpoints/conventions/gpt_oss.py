"""OpenAI's gpt-oss: MXFP4 experts, with a dim for the bytes of a block."""

from dataclasses import replace

from layoutalg.checkpoints.forms import Arrangement, Codes, Form
from layoutalg.layout import Layout
from layoutalg.scheme import MXFP4

_FORM = Form(
    convention="gpt-oss",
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
