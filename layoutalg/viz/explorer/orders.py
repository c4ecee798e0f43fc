"""The orders in which a tensor's memory can be shown, as layouts for the scripts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from layoutalg import tile_order
from layoutalg.checkpoints.files.stored import Entry
from layoutalg.display import printable
from layoutalg.errors import QuantizationError, integer
from layoutalg.layout import Layout
from layoutalg.operations.views import merge
from layoutalg.quant.blocks import in_rows, in_tiles
from layoutalg.quant.tensor import QuantizedTensor
from layoutalg.scheme import BLOCK

Key = tuple[int, int] | Literal["file"] | None
"""A tile's k and lines, the order of the checkpoint's file, or None for rows order."""

TILES = ((128, 8), (256, 4), (64, 8), (64, 1), (32, 4), (16, 16))
WORDS_PER_LOAD = (1, 2, 4, 8)
_LARGEST_OFFSET = 2**53


def checked_key(asked: Sequence[int] | str | None) -> Key:
    if isinstance(asked, str):
        if asked != "file":
            raise QuantizationError(f"a tile is (k, lines), None or 'file', not {asked!r}")
        return "file"
    return None if asked is None else tile_order.checked_tile(asked)


def checked_words(words_per_load: Any) -> int:
    if integer(words_per_load, "words_per_load") not in WORDS_PER_LOAD:
        raise QuantizationError(f"words_per_load is one of {WORDS_PER_LOAD}, not {words_per_load}")
    return int(words_per_load)


def stated(layout: Layout) -> dict[str, Any]:
    return {"dims": layout.dims, "base": layout.base}


@dataclass(frozen=True)
class Orders:
    """Those of a tensor whose blocks run along its last dim."""

    q: QuantizedTensor
    entry: Entry | None
    """What its checkpoint knows of it."""

    @property
    def usual(self) -> list[Key]:
        tiles = [tile for tile in TILES if tile[0] % self.q.scheme.block_size == 0]
        in_file: list[Key] = ["file"] if self.entry and self.entry.convention else []
        return [*tiles, None, self.q.tile, *in_file]

    def layouts(self, key: Key) -> tuple[Layout, Layout]:
        """Those of the codes and of the scales."""
        q = self.q
        if key == "file":
            if not (self.entry and self.entry.convention):
                raise QuantizationError(
                    "only a checkpoint's 4-bit tensor has an order in a file; "
                    "give the checkpoint itself and the tensor's name"
                )
            if self.entry.layouts:
                return self.entry.layouts()
        if key == "file" or key == q.tile:
            return q.layout, q.scale_layout
        order = in_rows(q.shape, q.scheme) if key is None else in_tiles(q.shape, key, q.scheme)
        return order.layout, order.scale_layout

    def statement(self, key: Key, words_per_load: int) -> Layout:
        """Of one matrix: `[line, block of 16, place in it]`, or a file's `[line, k]`."""
        values = self.layouts(key)[0]
        lines, k = values.shape[-2:]
        if key == "file":
            return Layout(values.dims[-2:], base=values.base)
        if key is None:
            return Layout.row_major((lines, k // BLOCK, BLOCK))
        return tile_order.kernel_values_read(k, lines, key, words_per_load)

    def data(self, key: Key) -> dict[str, Any]:
        """In both layouts the lines of a stack's matrices count on as one dim, `lines` to each."""
        values, scales = self.layouts(key)
        if values.size > _LARGEST_OFFSET:
            raise QuantizationError(
                f"tile {key} pads to {values.size:,} values; a page counts offsets up to 2^53"
            )
        data: dict[str, Any] = {
            "key": key,
            "label": "none: rows order",
            "size": values.size,
            "statements": {str(w): self.statement(key, w).dims for w in WORDS_PER_LOAD},
        }
        for name, layout in (("values", values), ("scales", scales)):
            lines = layout.shape[-2] if layout.ndim == self.q.ndim else self.q.shape[-2]
            data[name] = stated(merge(layout, 0, -2)) | {"lines": lines}
        if isinstance(key, tuple):
            data |= {"label": f"{key[0]} k × {key[1]} lines", "tile": key}
        elif key and self.entry:
            codes = self.entry.parts[0]
            data |= {"label": f"the file's: {self.entry.convention}", "size": 2 * codes.nbytes}
            data["file"] = {"tensor": printable(codes.name), "start": codes.start}
        return data
