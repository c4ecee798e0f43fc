"""Showing values and text. Pictures are built on values, so they load only when drawn."""

import importlib
from typing import Any


def draw_value(module: str, function: str, value: object) -> str:
    """Draw a value with a function of `layoutalg.viz`, and return the SVG or HTML."""
    result: Any = getattr(importlib.import_module(f"layoutalg.viz.{module}"), function)(value)
    return str(getattr(result, "svg", result))


def printable(text: object) -> str:
    """Spell out control characters, so that none reaches a terminal or a document."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def count_of(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
