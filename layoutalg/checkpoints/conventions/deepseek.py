"""DeepSeek-V4's experts: MXFP4 codes in signed bytes, under the names of its FP8 layers."""

from dataclasses import replace

from layoutalg.checkpoints.conventions.forms import Form
from layoutalg.scheme import MXFP4

_FORM = Form(
    convention="deepseek",
    scheme=MXFP4,
    codes="{module}weight",
    codes_type="int8",
    scales="{module}scale",
    scale_type="float8_e8m0fnu",
    must_fit=True,
)
# DeepSeek's own names, and those that transformers gives them.
FORMS = (_FORM, replace(_FORM, codes="{module}{weight}", scales="{module}{weight}_scale_inv"))
