"""The explorer as one HTML file that loads nothing."""

import json
import os
import time
from base64 import b64encode
from collections.abc import Iterator, Sequence
from html import escape
from importlib.resources import files
from itertools import product
from math import prod
from pathlib import Path

from layoutalg.layout import Layout, unravel
from layoutalg.viz.explorer.orders import Key, check_words
from layoutalg.viz.explorer.scene import Scene

MOST_WEIGHTS = 2**26
MOST_ORIGINALS = 2**21
_MOST_MATRICES = 2**12
_SCRIPTS = ("dom", "addresses", "grids", "overview", "readout", "kernel", "controls", "main")
"""The scripts share one scope. Each uses only the ones before it."""

Held = tuple[range, ...]
"""The patches that a page holds: a range of matrices, and in each a range down and across."""


def read_asset(name: str) -> str:
    return files("layoutalg.viz.explorer").joinpath(name).read_text("utf-8")


def join_script(host: str) -> str:
    """The whole script, for "page" or "widget"."""
    return "\n".join(read_asset(f"{name}.js") for name in (*_SCRIPTS, host))


def write_page(
    path: str | os.PathLike[str], scene: Scene, point: Sequence[int], key: Key, words_per_load: int
) -> str:
    """Write the page, and return a sentence on the weights that it leaves out, if any."""
    held = _choose_patches(scene, point, MOST_WEIGHTS)
    note = _describe_held(scene, held)
    state = {
        "scene": scene.encode(key) | {"note": note},
        "point": point,
        "tile": key,
        "words_per_load": check_words(words_per_load),
        "written": time.time(),
    }
    encoded = json.dumps(state, separators=(",", ":")).replace("<", "\\u003c")
    head = f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<title>{escape(scene.title)}</title>
<style>{read_asset("explorer.css")}</style>
<main style="max-width:1220px;margin:auto"></main>
<script type="application/json" id="state">{encoded}</script>
<script>
{join_script("page")}</script>
<div hidden>
"""
    # The script comes first, so that the page is drawn while the browser still reads the pieces.
    pieces = [
        b'<p id="%b">%b</p>\n' % (name.encode(), b64encode(scene.read_piece(name)))
        for name in _name_pieces(scene, point, held)
    ]
    with Path(path).open("wb") as file:
        file.writelines([head.encode(), *pieces, b"</div>\n</html>\n"])
    return note


def _name_pieces(scene: Scene, point: Sequence[int], held: Held) -> Iterator[str]:
    yield from (f"overview-{matrix}" for matrix in held[0])
    yield from ("codes-{}-{}-{}".format(*patch) for patch in product(*held))
    if scene.original is not None:
        near = _choose_patches(scene, point, MOST_ORIGINALS)
        yield from ("original-{}-{}-{}".format(*patch) for patch in product(*near))


def _count_patches(scene: Scene) -> tuple[int, ...]:
    down, across = (-(-n // size) for n, size in zip(scene.q.shape[-2:], scene.patch, strict=True))
    return scene.matrices, down, across


def _choose_patches(scene: Scene, point: Sequence[int], weights: int) -> Held:
    """Patches of about that many weights: whole matrices if they fit, or else whole lines."""
    extents, (*stack, line, k) = _count_patches(scene), point
    matrix = Layout.row_major(scene.q.shape[:-2]).offset(*stack)
    middle = matrix, line // scene.patch[0], k // scene.patch[1]
    room = weights * prod(extents) // prod(scene.q.shape)
    room, held = min(room, _MOST_MATRICES * prod(extents[1:])), []
    for at, extent in reversed([*zip(middle, extents, strict=True)]):
        count = min(max(room, 1), extent)
        first = min(max(at - count // 2, 0), extent - count)
        held.append(range(first, first + count))
        room //= extent
    return tuple(reversed(held))


def _describe_held(scene: Scene, held: Held) -> str:
    if tuple(map(len, held)) == _count_patches(scene):
        return ""
    (matrices, down, across), (height, width) = held, scene.patch
    *stack, lines, k = scene.q.shape
    first = [*unravel(matrices[0], stack), down[0] * height, across[0] * width]
    last = [*unravel(matrices[-1], stack), min(down.stop * height, lines) - 1]
    last.append(min(across.stop * width, k) - 1)
    return (
        f"This page holds the values of the weights {first} to {last}, and the addresses of all. "
        "For another part, write it again with `--at` or the widget's `at` set to a weight there."
    )
