"""comfy-kitchen: ModelOpt's names, with the high nibble first and swizzled scales."""

from dataclasses import replace

from layoutalg.checkpoints.config.quantization import Quantization, name_method
from layoutalg.checkpoints.conventions import forms, modelopt
from layoutalg.checkpoints.conventions.forms import Arrangement, Codes
from layoutalg.checkpoints.files.stored import Shape
from layoutalg.layout import Layout

MARK = ".comfy_quant"


def _high_nibble_first(shape: Shape) -> Arrangement:
    n, k = shape
    return Arrangement((n, k // 2), Layout([[(n, k)], [(k // 2, 2), (2, -1)]], base=1))


def _evidence(quantization: Quantization) -> int:
    """ComfyUI adds a tensor to each layer, or a list of layers, which ModelOpt may write too."""
    is_listed = modelopt.LAYER_LIST in quantization.header
    is_listed &= name_method(quantization.in_header) != modelopt.NAME
    is_marked = is_listed or any(name.endswith(MARK) for name in quantization.names)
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
