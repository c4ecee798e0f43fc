"""The explorer of a quantized tensor, as a notebook widget or as one HTML page.

Python states every address as a layout, and the scripts in this folder only evaluate them.
"""

import importlib
from collections.abc import Sequence
from typing import Any

from layoutalg.viz.explorer.source import Source


def explore(
    tensor: Any = None,
    *,
    tile: Sequence[int] | str | None = None,
    words_per_load: int = 4,
    at: Sequence[int] | None = None,
    name: str = "",
    original: Any = None,
    plan: Any = None,
) -> Any:
    """A notebook widget: point at a weight to see where it lies, or at memory to see its weights.

    `tensor` has 4-bit codes, or is floats to quantize, or is a checkpoint, of which `name` picks
    the tensor. By default it is a random matrix. It opens on the weight `at`, in tiles of `tile`,
    or with "file" in the order of the checkpoint's file, or else in the tensor's own order.

    With the `original` floats, or a checkpoint of them, it also shows the errors. With a `plan`
    from `refkernels.plan`, it follows each weight into that plan's kernel.
    """
    try:
        widget = importlib.import_module("layoutalg.viz.explorer.widget")
    except ImportError as error:
        raise ImportError(
            f"the explorer needs anywidget ({error}): pip install anywidget"
        ) from None
    return widget.Explorer(Source(tensor, original, plan), name, at, tile, words_per_load)
