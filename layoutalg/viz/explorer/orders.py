"""The orders in which a tensor's memory can be shown, as layouts for the scripts."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from layoutalg import tile_order
from layoutalg.checkpoints.files.stored import Entry
from layoutalg.display import printable
from layoutalg.errors import QuantizationError, integer
from layoutalg.layout import Layout
from layoutalg.operations.views import merge
from layoutalg.quant.blocks import in_rows, in_tiles
from layoutalg.quant.tensor import QuantizedTensor
from layoutalg.scheme import BLOCK
from layoutalg.viz.packing import describe_tile, has_usual_order

Key = tuple[int, int] | str | None
"""A tile's k and lines, None for rows order, "file" for the order of a checkpoint's file, or
"stored" for the tensor's own layout, whatever that is."""

TILES = ((128, 8), (256, 4), (64, 8), (64, 1), (32, 4), (16, 16))
WORDS_PER_LOAD = (1, 2, 4, 8)
_LARGEST_OFFSET = 2**53


def parse_key(asked: Sequence[int] | str | None) -> Key:
    if not isinstance(asked, str):
        return None if asked is None else tile_order.check_tile(asked)
    if asked not in ("none", "file", "stored"):
        raise QuantizationError(f"a tile is (k, lines), 'none', 'file' or 'stored', not {asked!r}")
    return None if asked == "none" else asked


def check_words(words_per_load: Any) -> int:
    if integer(words_per_load, "words_per_load") not in WORDS_PER_LOAD:
        raise QuantizationError(f"words_per_load is one of {WORDS_PER_LOAD}, not {words_per_load}")
    return int(words_per_load)


def encode_layout(layout: Layout) -> dict[str, Any]:
    return {"dims": layout.dims, "base": layout.base}


@dataclass(frozen=True)
class Orders:
    """The orders of a tensor whose blocks run along its last dim."""

    q: QuantizedTensor
    entry: Entry | None
    """The tensor's entry in its checkpoint, if it has one."""

    @property
    def own(self) -> Key:
        """The order that the tensor is in."""
        return self.q.tile if has_usual_order(self.q) else "stored"

    @property
    def usual(self) -> list[Key]:
        tiles = [tile for tile in TILES if tile[0] % self.q.scheme.block_size == 0]
        in_file = ["file"] if self.entry and self.entry.convention else []
        return [*tiles, None, self.own, *in_file]

    def layouts(self, key: Key) -> tuple[Layout, Layout]:
        """The layouts of the codes and of the scales."""
        q = self.q
        if key == "file":
            if not (self.entry and self.entry.convention):
                raise QuantizationError(
                    "only a checkpoint's 4-bit tensor has an order in a file; "
                    "give the checkpoint itself and the tensor's name"
                )
            if self.entry.layouts:
                codes, scales = self.entry.layouts()
                return (codes.T, scales.T) if self.entry.is_transposed else (codes, scales)
        if isinstance(key, str) or key == self.own:
            return q.layout, q.scale_layout
        order = in_rows(q.shape, q.scheme) if key is None else in_tiles(q.shape, key, q.scheme)
        return order.layout, order.scale_layout

    def statement(self, key: Key, words_per_load: int) -> Layout:
        """One matrix's layout: `[line, block of 16, place in it]`, or as stored `[line, k]`."""
        values = self.layouts(key)[0]
        lines, k = values.shape[-2:]
        if isinstance(key, str):
            return Layout(values.dims[-2:], base=values.base)
        if key is None:
            return Layout.row_major((lines, k // BLOCK, BLOCK))
        return tile_order.kernel_values_read(k, lines, key, words_per_load)

    def encode(self, key: Key) -> dict[str, Any]:
        """An order for the scripts. The lines of a stack's matrices count on as one dim."""
        values, scales = self.layouts(key)
        if values.size > _LARGEST_OFFSET:
            raise QuantizationError(
                f"tile {key} pads to {values.size:,} values; a page counts offsets up to 2^53"
            )
        data: dict[str, Any] = {
            "key": key,
            "label": "as stored" if key else "none: rows order",
            "tile": self.q.tile if values == self.q.layout else None,
            "size": values.size,
            "hasPadding": values.size > prod(self.q.shape),
            "statements": {str(w): self.statement(key, w).dims for w in WORDS_PER_LOAD},
        }
        for name, layout in (("values", values), ("scales", scales)):
            lines = layout.shape[-2] if layout.ndim == self.q.ndim else self.q.shape[-2]
            data[name] = encode_layout(merge(layout, 0, -2)) | {"lines": lines}
        if isinstance(key, tuple):
            data |= {"label": describe_tile(key), "tile": key}
        elif key == "file" and self.entry:
            codes = self.entry.parts[0]
            data |= {"label": f"the file's: {self.entry.convention}", "size": 2 * codes.nbytes}
            data["file"] = {"tensor": printable(codes.name), "start": codes.start}
            data["holdsScales"] = data["size"] > values.size
        return data
