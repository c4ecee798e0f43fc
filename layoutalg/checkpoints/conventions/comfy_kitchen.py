"""comfy-kitchen: ModelOpt's names, with the high nibble first and swizzled scales."""

from dataclasses import replace

from layoutalg.checkpoints import forms
from layoutalg.checkpoints.conventions import modelopt
from layoutalg.checkpoints.forms import Arrangement, Codes, Shape
from layoutalg.checkpoints.stated import Stated, method_of
from layoutalg.layout import Layout

MARK = ".comfy_quant"


def _high_nibble_first(shape: Shape) -> Arrangement:
    n, k = shape
    return Arrangement((n, k // 2), Layout([[(n, k)], [(k // 2, 2), (2, -1)]], base=1))


def _evidence(stated: Stated) -> int:
    """ComfyUI adds a tensor to each layer, or a list of layers, which ModelOpt may write too."""
    is_listed = modelopt.LAYER_LIST in stated.header
    is_listed &= method_of(stated.in_header) != modelopt.NAME
    is_marked = is_listed or any(name.endswith(MARK) for name in stated.names)
    return forms.MARKED if is_marked else forms.UNMARKED


FORMS = (
    replace(
        modelopt.LINEAR,
        convention="comfy-kitchen",
        code_order=Codes(forms.two_to_a_byte, _high_nibble_first, range(2, 3)),
        scale_orders=(forms.swizzled,),
        evidence=_evidence,
    ),
)
