"""A checkpoint as a table, in the colours of the page."""

import re
from collections import defaultdict
from html import escape

from rich.filesize import decimal

from layoutalg.checkpoints.read.checkpoint import Checkpoint
from layoutalg.display import count_of, printable
from layoutalg.viz.svg import by

_MAX_ROWS = 40


def checkpoint(tensors: Checkpoint) -> str:
    """Tensors whose names differ only in a layer's or an expert's number share a row."""
    groups = defaultdict(list)
    for entry in tensors._entries.values():
        groups[re.sub(r"(?<=\.)\d+(?=\.)", "*", entry.name), entry.kind, entry.shape].append(entry)
    rows = []
    for (pattern, kind, shape), entries in list(groups.items())[:_MAX_ROWS]:
        size = sum(entry.nbytes for entry in entries)
        name = pattern if entries[1:] else entries[0].name
        numbers = len(entries), decimal(size), f"{size / max(tensors.nbytes, 1):.0%}"
        rows.append(_row("td", (name, kind, by(shape)), numbers))
    left_out = len(groups) - _MAX_ROWS
    more = f"<p>and {count_of(left_out, 'more row')}</p>" if left_out > 0 else ""
    head = _row("th", ("tensor", "scheme", "shape"), ("count", "size", "share"))
    return (
        f"<div><p><b>{escape(repr(tensors).strip('<>'))}</b></p>"
        f"<table><thead>{head}</thead><tbody>{''.join(rows)}</tbody></table>{more}</div>"
    )


def _row(tag: str, words: tuple[object, ...], numbers: tuple[object, ...]) -> str:
    """`code` keeps a notebook from reading dollar signs as mathematics."""
    cells = [("left", cell) for cell in words] + [("right", cell) for cell in numbers]
    shown = [(side, escape(printable(cell))) for side, cell in cells]
    if tag == "td":
        shown[0] = "left", f"<code>{shown[0][1]}</code>"
    return (
        "<tr>" + "".join(f'<{tag} style="text-align:{s}">{t}</{tag}>' for s, t in shown) + "</tr>"
    )
