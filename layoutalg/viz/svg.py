"""Drawing into SVG. Every picture lies on its own pale card, so no page's theme can hide it."""

import os
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

from layoutalg.display import printable
from layoutalg.viz.colours import FAINT, INK, MUTED, PAPER

SIZE = 12
LINE = 17
"""The height of a line of text of that size."""
CHARACTER = 0.61
"""The width of a character over its size, in the widest of the usual fonts."""

WIDEST = 830
"""The pixels that fit a notebook's output of 850. A wider drawing is scaled down to this."""

Pen = tuple[str, float]
"""The colour and the width of a line."""
THIN, HEAVY = (MUTED, 0.7), (INK, 2.2)

_MARGIN = 14
_MONO = "ui-monospace,Menlo,Consolas,'DejaVu Sans Mono',monospace"
_SANS = "system-ui,Helvetica,Arial,sans-serif"
_MAX_LINES = 4


@dataclass(frozen=True, repr=False)
class Picture:
    """A self-contained SVG. A notebook shows it."""

    svg: str
    title: str

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the picture to an .svg file."""
        if Path(path).suffix.lower() != ".svg":
            raise ValueError(f"a picture is saved as .svg, not as {Path(path).name!r}")
        Path(path).write_text(self.svg, encoding="utf-8")

    def _repr_svg_(self) -> str:
        return self.svg

    def __repr__(self) -> str:
        return f"<Picture: {self.title}>"


class Canvas:
    """A drawing that grows to hold what is drawn. Boxes lie under lines, and lines under text."""

    def __init__(self, title: str) -> None:
        self.title, self.right, self.bottom = printable(title), 0.0, 0.0
        self._boxes: dict[str, list[str]] = defaultdict(list)
        self._lines: dict[Pen, list[str]] = defaultdict(list)
        self._texts: dict[str, list[str]] = defaultdict(list)
        self.prose(0, 0, title, 80, size=14, bold=True, fill=INK)

    def box(
        self, x: float, y: float, width: float, height: float, fill: str, edge: Pen | None = None
    ) -> None:
        outline = f"M{_n(x)} {_n(y)}h{_n(width)}v{_n(height)}h{_n(-width)}z"
        self._boxes[fill].append(outline)
        if edge:
            self._lines[edge].append(outline)
        self._reach(x + width, y + height)

    def line(self, x: float, y: float, dx: float, dy: float, pen: Pen) -> None:
        self._lines[pen].append(f"M{_n(x)} {_n(y)}l{_n(dx)} {_n(dy)}")
        self._reach(x + max(dx, 0), y + max(dy, 0))

    def text(
        self,
        x: float,
        y: float,
        content: object,
        anchor: str = "start",
        *,
        size: float = SIZE,
        fill: str = INK,
        bold: bool = False,
        sans: bool = False,
    ) -> None:
        """Draw one line of text, whose middle is at the height `y`."""
        shown = printable(content)
        style = f'font-family="{_SANS if sans else _MONO}" fill="{fill}" text-anchor="{anchor}"'
        self._write(_n(x), y, shown, size, f'{style} font-weight="bold"' if bold else style)
        share = {"start": 1, "middle": 0.5, "end": 0}[anchor]
        width = width_of(shown, size) * (0.86 if sans and not bold else 1)
        self._reach(x + share * width, y + size / 2)

    def characters(
        self, xs: Sequence[float], y: float, content: str, fill: str, size: float
    ) -> None:
        """Centre each character on its own x."""
        style = f'font-family="{_MONO}" fill="{fill}" text-anchor="middle"'
        self._write(" ".join(map(_n, xs)), y, content, size, style)

    def prose(self, x: float, top: float, content: str, columns: int = 110, **style: Any) -> float:
        """Draw a wrapped paragraph with the options of `text`, and return its lower edge."""
        lines = textwrap.wrap(
            printable(content)[:2000], columns, max_lines=_MAX_LINES, placeholder=" …"
        )
        for i, line in enumerate(lines):
            self.text(x, top + (i + 0.5) * LINE, line, **{"fill": MUTED, "sans": True, **style})
        return top + len(lines) * LINE

    def caption(self, content: str, columns: int = 110) -> float:
        """Draw a paragraph under all that is drawn so far, and return its lower edge."""
        return self.prose(0, self.bottom + 6, content, columns)

    def label(self, x: float, y: float, content: object, anchor: str = "middle") -> None:
        self.text(x, y, content, anchor, size=10, fill=MUTED)

    def finish(self) -> Picture:
        width, height = round(self.right) + 2 * _MARGIN, round(self.bottom) + 2 * _MARGIN
        scale = min(WIDEST / width, 1)
        parts = [
            '<svg xmlns="http://www.w3.org/2000/svg" '
            f'width="{round(width * scale)}" height="{round(height * scale)}" '
            f'viewBox="0 0 {width} {height}" role="img" style="max-width:100%;height:auto">',
            f"<title>{escape(self.title)}</title>",
            f'<rect x=".5" y=".5" width="{width - 1}" height="{height - 1}" rx="6" '
            f'fill="{PAPER}" stroke="{FAINT}"/>',
            f'<g transform="translate({_MARGIN} {_MARGIN})">',
            *(f'<path fill="{fill}" d="{"".join(d)}"/>' for fill, d in self._boxes.items()),
            *(
                f'<path fill="none" stroke="{stroke}" stroke-width="{weight}" d="{"".join(d)}"/>'
                for (stroke, weight), d in sorted(self._lines.items(), key=lambda item: item[0][1])
            ),
            *(f"<g {style}>{''.join(texts)}</g>" for style, texts in self._texts.items()),
            "</g></svg>\n",
        ]
        return Picture("\n".join(parts), self.title)

    def _write(self, x: str, y: float, shown: str, size: float, style: str) -> None:
        text = f'<text x="{x}" y="{_n(y + 0.35 * size)}">{escape(shown)}</text>'
        self._texts[f'font-size="{size}" {style}'].append(text)

    def _reach(self, x: float, y: float) -> None:
        self.right, self.bottom = max(self.right, x), max(self.bottom, y)


def width_of(text: object, size: float = SIZE) -> float:
    return len(printable(text)) * size * CHARACTER


def by(shape: Sequence[int]) -> str:
    return " × ".join(f"{extent:,}" for extent in shape)


def _n(number: float) -> str:
    return f"{round(number, 1):g}"
