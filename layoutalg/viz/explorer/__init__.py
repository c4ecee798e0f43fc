"""The explorer of a quantized tensor, as a notebook widget or as one HTML page.

Python states every address as a layout, and the scripts in this folder only evaluate them.
"""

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

    `tensor` has 4-bit codes, or is floats to quantize, or is a checkpoint or its path, of which
    `name` picks the tensor. The default is a random matrix. The widget opens on the weight `at`, in
    the order `tile`: `(k, lines)`, "none" for rows, "file" for the checkpoint's, or else its own.

    With the `original` floats, or a checkpoint of them, it also shows the errors. With a `plan`
    from `refkernels.plan`, it follows each weight into that plan's kernel.
    """
    try:
        from layoutalg.viz.explorer.widget import Explorer
    except ImportError as error:
        raise ImportError(
            f"the explorer needs anywidget ({error}): pip install anywidget"
        ) from None
    return Explorer(Source(tensor, original, plan), name, at, tile, words_per_load)
