"""Apple's MLX: eight codes to a 32-bit word, the first in the lowest bits, and no tensor scale."""

from layoutalg.checkpoints.conventions.forms import Arrangement, Codes, Form
from layoutalg.layout import Layout
from layoutalg.scheme import MXFP4, NVFP4

_EIGHT_TO_A_WORD = Codes(
    lambda stored: (*stored[:-1], 8 * stored[-1]),
    lambda shape: Arrangement((*shape[:-1], shape[-1] // 8), Layout.row_major(shape)),
)

# Its MXFP8 has the same names and types. The number of scales tells the three apart.
FORMS = tuple(
    Form(
        convention="mlx",
        scheme=scheme,
        codes="{module}weight",
        codes_type="uint32",
        code_order=_EIGHT_TO_A_WORD,
        scales="{module}scales",
        scale_type="uint8",
        must_fit=True,
    )
    for scheme in (NVFP4, MXFP4)
)
