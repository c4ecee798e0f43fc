"""The explorer in a notebook."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import traitlets
from anywidget import AnyWidget

from layoutalg.layout import Layout
from layoutalg.tile_order import checked_tile
from layoutalg.viz.explorer import Scene, Tile, asset, checked_words, page


class Explorer(AnyWidget):
    """`tile` and `words_per_load` follow the controls, and can be set. None is rows order."""

    _esm = asset("explorer.js")
    _css = asset("explorer.css")
    scene = traitlets.Dict().tag(sync=True)
    tile = traitlets.Any(None).tag(sync=True)
    words_per_load = traitlets.Any(4).tag(sync=True)

    def __init__(self, scene: Scene, tile: Sequence[int] | None, words_per_load: int) -> None:
        self._scene, first = scene, scene.first_tile(tile)
        super().__init__(
            scene=scene.data(first), tile=first, words_per_load=checked_words(words_per_load)
        )

    @property
    def statement(self) -> Layout:
        """The kernel statement that is shown."""
        return self._scene.statement(self.tile, self.words_per_load)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write this view as one HTML file that needs no server."""
        Path(path).write_text(page(self._scene, self.tile, self.words_per_load), encoding="utf-8")

    @traitlets.validate("tile")
    def _with_its_layouts(self, proposal: Any) -> Tile:
        tile = None if proposal.value is None else checked_tile(proposal.value)
        if all(order["tile"] != tile for order in self.scene["orders"]):
            self.scene = self._scene.data(tile)
        return tile

    @traitlets.validate("words_per_load")
    def _one_of_the_widths(self, proposal: Any) -> int:
        return checked_words(proposal.value)

    def __repr__(self) -> str:
        return (
            f"<Explorer of {self._scene.title}, tile={self.tile}; it shows in a running notebook>"
        )
