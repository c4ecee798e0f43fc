"""What the explorer shows, as data. `explorer.js` only evaluates these layouts.

A window of the tensor has its codes here. Every address is that of the whole tensor.
"""

import importlib
import json
from collections.abc import Sequence
from html import escape
from importlib.resources import files
from typing import Any

import numpy as np

from layoutalg import tile_order
from layoutalg.display import printable
from layoutalg.errors import QuantizationError, integer, integers
from layoutalg.layout import Layout
from layoutalg.operations.inverses import right_inverse
from layoutalg.operations.views import merge
from layoutalg.quant.blocks import in_rows, in_tiles
from layoutalg.quant.codecs import LARGEST, VALUES, scale_values
from layoutalg.quant.quantizer import quantize
from layoutalg.quant.tensor import QuantizedTensor, permuted
from layoutalg.scheme import BLOCK, WORD
from layoutalg.viz.colours import GROUPS, signed
from layoutalg.viz.packing import checked
from layoutalg.viz.svg import by

Tile = tuple[int, int] | None

WINDOW = 16, 256
TILES = ((128, 8), (256, 4), (64, 8), (64, 1), (32, 4), (16, 16))
WORDS_PER_LOAD = (1, 2, 4, 8)
_LANES = 32
_LARGEST_OFFSET = 2**53


def explore(
    tensor: Any = None,
    *,
    tile: Sequence[int] | None = None,
    words_per_load: int = 4,
    at: Sequence[int] | None = None,
    name: str = "",
) -> Any:
    """A notebook widget: point at a value to see where it lies, or at memory to see its value.

    `tensor` has 4-bit codes, or is floats to quantize, or by default a random matrix. It opens in
    `tile`, or else in the tensor's own order, on the window that holds the coordinate `at`.
    """
    try:
        widget = importlib.import_module("layoutalg.viz.widget")
    except ImportError as error:
        raise ImportError(
            f"the explorer needs anywidget ({error}): pip install anywidget"
        ) from None
    return widget.Explorer(Scene(tensor, at, name), tile, words_per_load)


class Scene:
    """One matrix of a tensor, as `[line, k]`."""

    def __init__(self, tensor: Any, at: Sequence[int] | None, name: str) -> None:
        if tensor is None:
            tensor = np.random.default_rng(0).standard_normal(WINDOW)
        floats = None if isinstance(tensor, QuantizedTensor) else np.asarray(tensor)
        q = checked(tensor if floats is None else quantize(floats, pad=True))
        if q.scheme.bits != 4 or q.ndim < 2:
            raise QuantizationError(f"the explorer shows a matrix of 4-bit codes, and not {q}")
        point = (0,) * q.ndim if at is None else integers(at, "a coordinate")
        q.locate(*point)  # refuses one outside the tensor
        *matrix, line, k = (point[d] for d in q._axis_last)
        self.q, self.matrix, self.point = permuted(q, q._axis_last), tuple(matrix), (line, k)
        self.floats = None if floats is None else floats[self.matrix]
        self.title = f"{printable(name)}: " * bool(name) + f"{q.scheme} {by(self.q.shape)}"
        self.title += "" if floats is None else f", quantized here from {floats.dtype}"
        self.title += f", matrix {matrix}" * bool(matrix)

    def first_tile(self, asked: Sequence[int] | None) -> Tile:
        if asked is not None:
            return tile_order.checked_tile(asked)
        return self.q.tile if self.floats is None else TILES[0]

    def data(self, tile: Tile) -> dict[str, Any]:
        """With `tile` among the orders."""
        q, block = self.q, self.q.scheme.block_size
        corner = [i - i % size for i, size in zip(self.point, WINDOW, strict=True)]
        window = tuple(slice(i, i + size) for i, size in zip(corner, WINDOW, strict=True))
        part = q[self.matrix + window].to_rows()
        scales = np.broadcast_to(part.scales, part.scale_layout.shape)
        usual = [each for each in TILES if each[0] % block == 0]
        numbers, most = VALUES[q.scheme.value].tolist(), LARGEST[q.scheme.value]
        return {
            "title": self.title,
            "shape": q.shape[-2:],
            "matrix": self.matrix,
            "corner": corner,
            "point": self.point,
            "block": block,
            "codes": ["".join(f"{code:x}" for code in line) for line in part.codes().tolist()],
            "numbers": [f"{number:g}" for number in numbers],
            "colours": {"code": [signed(number / most) for number in numbers], "group": GROUPS},
            "scales": scale_values(q.scheme.block_scale, scales).tolist()
            if q.scheme.block_scale
            else None,
            "factors": np.broadcast_to(part.tensor_scale, (part.shape[0], 1))[:, 0].tolist(),
            "divides": bool(q.divides),
            "originals": None if self.floats is None else _rounded(self.floats[window]),
            "orders": [self._order(each) for each in dict.fromkeys([*usual, None, q.tile, tile])],
        }

    def layouts(self, tile: Tile) -> tuple[Layout, Layout]:
        """Those of the codes and of the scales."""
        q = self.q
        if tile == q.tile:
            return q.layout, q.scale_layout
        order = in_rows(q.shape, q.scheme) if tile is None else in_tiles(q.shape, tile, q.scheme)
        return order.layout, order.scale_layout

    def statement(self, tile: Tile, words_per_load: int) -> Layout:
        """The kernel statement, `[line, block of 16, place in it]`, of one matrix."""
        lines, k = self.layouts(tile)[0].shape[-2:]
        if tile is None:
            return Layout.row_major((lines, k // BLOCK, BLOCK))
        return tile_order.kernel_values_read(k, lines, tile, words_per_load)

    def _order(self, tile: Tile) -> dict[str, Any]:
        """The lines of all the matrices of a stack count on as one dim."""
        stack = self.layouts(tile)[0].shape[:-1]
        values, scales = (merge(layout, 0, -2) for layout in self.layouts(tile))
        (_, k), size = values.shape, values.size
        if size > _LARGEST_OFFSET:
            raise QuantizationError(
                f"tile {tile} pads to {size:,} values; a page counts offsets up to 2^53"
            )

        def counting(unit: int, period: int = size) -> Layout:
            """From an offset to the number of its unit, which starts again after `period` units."""
            return Layout([[(size, 0), (period, 1), (unit, 0)]])

        inverse = right_inverse(values)
        by_value = Layout([scales.dims[0], [*scales.dims[1], (self.q.scheme.block_size, 0)]])
        layouts = {"offset": values, "scale": by_value, "element": inverse}
        layouts |= {"line": counting(k), "k": counting(1, k)}
        layouts |= {"word": counting(WORD), "byte": counting(2), "nibble": counting(1, 2)}
        layouts["tile"] = counting(tile[0] * tile[1] if tile else k)
        loads = {
            words: {
                "lane": counting(words * WORD, _LANES).dims,
                "load": counting(words * WORD * _LANES).dims,
                "statement": self.statement(tile, words).dims,
            }
            for words in WORDS_PER_LOAD
        }
        stated = {name: layout.dims for name, layout in layouts.items()}
        return {
            "tile": tile,
            "size": size,
            "firstLine": Layout.row_major(stack).offset(*self.matrix, 0),
            "lines": stack[-1],
            "layouts": stated,
            "loads": {str(w): v for w, v in loads.items()},
        }


def checked_words(words_per_load: Any) -> int:
    if integer(words_per_load, "words_per_load") not in WORDS_PER_LOAD:
        raise QuantizationError(f"words_per_load is one of {WORDS_PER_LOAD}, not {words_per_load}")
    return int(words_per_load)


def asset(name: str) -> str:
    return files("layoutalg.viz").joinpath(name).read_text("utf-8")


def page(scene: Scene, tile: Tile, words_per_load: int) -> str:
    """The explorer as one HTML file that loads nothing."""
    state = {
        "scene": scene.data(tile),
        "tile": tile,
        "words_per_load": checked_words(words_per_load),
    }
    stated = json.dumps(state, separators=(",", ":")).replace("<", "\\u003c")
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<title>{escape(scene.title)}</title>
<style>{asset("explorer.css")}</style>
<main style="max-width:1180px;margin:auto"></main>
<script type="application/json" id="state">{stated}</script>
<script type="module">
{asset("explorer.js")}
const state = JSON.parse(document.getElementById("state").textContent);
render({{ model: plainModel(state), el: document.querySelector("main") }});
</script>
</html>
"""


def _rounded(floats: Any) -> list[list[float]]:
    return [[float(f"{x:.5g}") for x in line] for line in floats.astype(np.float64).tolist()]
