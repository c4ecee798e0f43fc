"""The explorer in a notebook. The browser asks for the pieces that it shows."""

import os
from collections.abc import Sequence
from typing import Any

import traitlets
from anywidget import AnyWidget

from layoutalg.layout import Layout
from layoutalg.viz.explorer.orders import Key, check_words, parse_key
from layoutalg.viz.explorer.page import join_script, read_asset, write_page
from layoutalg.viz.explorer.source import Source


class Explorer(AnyWidget):
    """`at`, `name`, `tile` and `words_per_load` follow the controls, and can be set.

    A `tile` of None is rows order, "file" a checkpoint's order, and "stored" the tensor's own.
    """

    _esm = join_script("widget")
    _css = read_asset("explorer.css")
    scene = traitlets.Dict().tag(sync=True)
    names = traitlets.List(traitlets.Unicode()).tag(sync=True)
    point = traitlets.List(traitlets.Int()).tag(sync=True)
    tile = traitlets.Any(None).tag(sync=True)
    words_per_load = traitlets.Any(4).tag(sync=True)

    def __init__(
        self,
        source: Source,
        name: str,
        at: Sequence[int] | None,
        tile: Sequence[int] | str | None,
        words_per_load: int,
    ) -> None:
        self._source, self._scene = source, source.open_first(name)
        first = self._scene.choose_order(tile)
        super().__init__(
            scene=self._scene.encode(first),
            names=source.names,
            point=self._scene.find_point(at),
            tile=first,
            words_per_load=check_words(words_per_load),
        )
        self.on_msg(self._answer)

    @property
    def at(self) -> tuple[int, ...]:
        """The selected weight's coordinate."""
        return self._scene.find_coordinate(self.point)

    @at.setter
    def at(self, coordinate: Sequence[int]) -> None:
        self.point = self._scene.find_point(coordinate)

    @property
    def name(self) -> str:
        """Which of a checkpoint's tensors is shown."""
        return self._scene.name

    @name.setter
    def name(self, name: str) -> None:
        scene = self._source.open(name)
        key = self.tile if self.tile in scene.orders.usual else scene.choose_order(None)
        self._scene, data = scene, scene.encode(key)
        with self.hold_sync():
            self.scene, self.point, self.tile = data, scene.find_point(None), key

    @property
    def statement(self) -> Layout:
        """The statement that is shown."""
        return self._scene.orders.statement(self.tile, self.words_per_load)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write this tensor and view as one HTML file that needs no server."""
        write_page(path, self._scene, self.point, self.tile, self.words_per_load)

    def _answer(self, _: Any, request: dict[str, Any], buffers: Any) -> None:
        """Answer every request, since the browser takes silence for a restarted kernel."""
        pieces = []
        try:
            if "choose" in request:
                self.name = request["choose"]
            elif request["scene"] == self._scene.id:
                pieces = [self._scene.read_piece(name) for name in request["pieces"]]
        except (ValueError, OSError) as error:
            request = request | {"error": str(error)}
        self.send(request, pieces)

    @traitlets.validate("tile")
    def _check_tile(self, proposal: Any) -> Key:
        key = parse_key(proposal.value)
        if all(order["key"] != key for order in self.scene["orders"]):
            self.scene = self._scene.encode(key)
        return key

    @traitlets.validate("words_per_load")
    def _check_width(self, proposal: Any) -> int:
        return check_words(proposal.value)

    def __repr__(self) -> str:
        return (
            f"<Explorer of {self._scene.title}, tile={self.tile}; it shows in a running notebook>"
        )
