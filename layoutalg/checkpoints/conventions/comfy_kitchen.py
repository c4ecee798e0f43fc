"""comfy-kitchen: ModelOpt's names, with the high nibble first and swizzled scales."""

from dataclasses import replace

from layoutalg.atoms import scales_128x4
from layoutalg.checkpoints.conventions import modelopt
from layoutalg.checkpoints.forms import Arrangement, Codes, Shape, two_to_a_byte
from layoutalg.layout import Layout

NAME = "comfy-kitchen"
MARK = ".comfy_quant"


def _high_nibble_first(shape: Shape) -> Arrangement:
    n, k = shape
    return Arrangement((n, k // 2), Layout([[(n, k)], [(k // 2, 2), (2, -1)]], base=1))


def _swizzled(grid: Shape) -> Arrangement:
    layout = scales_128x4(*(extent or 1 for extent in grid))
    return Arrangement(layout.shape, layout)


FORMS = (
    replace(
        modelopt.LINEAR,
        convention=NAME,
        code_order=Codes(two_to_a_byte, _high_nibble_first, range(2, 3)),
        scale_orders=(_swizzled,),
        hint="",
    ),
)


def is_marked(names: list[str], metadata: dict[str, str]) -> bool:
    """ComfyUI adds one of these marks. comfy-kitchen alone leaves none."""
    return "_quantization_metadata" in metadata or any(n.endswith(MARK) for n in names)
