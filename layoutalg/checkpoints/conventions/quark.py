"""AMD Quark's MXFP4. Its MXFP6 has the same names and types, and more bytes to a scale."""

from dataclasses import replace

from layoutalg.checkpoints.conventions.forms import Form
from layoutalg.scheme import MXFP4

FORM = Form(
    convention="quark",
    scheme=MXFP4,
    codes="{module}{weight}",
    scales="{module}{weight}_scale",
    scale_type="uint8",
    must_fit=True,
)
FORMS = (FORM, replace(FORM, scale_type="float8_e8m0fnu"))
