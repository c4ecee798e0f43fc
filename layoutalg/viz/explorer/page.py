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

import numpy as np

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
    held = _around(scene, point, MOST_WEIGHTS)
    note = _note(scene, held)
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
        b'<p id="%b">%b</p>\n' % (name.encode(), b64encode(scene.piece(name)))
        for name in _pieces(scene, point, held)
    ]
    with Path(path).open("wb") as file:
        file.writelines([head.encode(), *pieces, b"</div>\n</html>\n"])
    return note


def _pieces(scene: Scene, point: Sequence[int], held: Held) -> Iterator[str]:
    yield from (f"overview-{matrix}" for matrix in held[0])
    yield from ("codes-{}-{}-{}".format(*patch) for patch in product(*held))
    if scene.original is not None:
        near = _around(scene, point, MOST_ORIGINALS)
        yield from ("original-{}-{}-{}".format(*patch) for patch in product(*near))


def _extents(scene: Scene) -> tuple[int, ...]:
    down, across = (-(-n // size) for n, size in zip(scene.q.shape[-2:], scene.patch, strict=True))
    return scene.matrices, down, across


def _around(scene: Scene, point: Sequence[int], weights: int) -> Held:
    """Patches of about that many weights: whole matrices if they fit, or else whole lines."""
    extents, (*stack, line, k) = _extents(scene), point
    matrix = int(np.ravel_multi_index(stack, scene.q.shape[:-2])) if stack else 0
    middle = matrix, line // scene.patch[0], k // scene.patch[1]
    room = weights * prod(extents) // prod(scene.q.shape)
    room, held = min(room, _MOST_MATRICES * prod(extents[1:])), []
    for at, extent in reversed([*zip(middle, extents, strict=True)]):
        count = min(max(room, 1), extent)
        first = min(max(at - count // 2, 0), extent - count)
        held.append(range(first, first + count))
        room //= extent
    return tuple(reversed(held))


def _note(scene: Scene, held: Held) -> str:
    stack = ("expert", "experts") if scene.q.ndim == 3 else ("matrix", "matrices")
    named = zip(
        (stack, ("line", "lines"), ("k", "k")),
        (1, *scene.patch),
        (scene.matrices, *scene.q.shape[-2:]),
        held,
        strict=True,
    )
    parts = [
        _name_span(nouns, part.start * size, min(part.stop * size, extent) - 1)
        for nouns, size, extent, part in named
        if len(part) * size < extent
    ]
    if not parts:
        return ""
    return (
        f"This page holds the values of {', '.join(parts)}, and the addresses of all. For another "
        "part, write it again with `--at` or the widget's `at` set to a weight there."
    )


def _name_span(nouns: tuple[str, str], first: int, last: int) -> str:
    return f"{nouns[0]} {first}" if first == last else f"{nouns[1]} {first} to {last}"
