"""Writes api.md from the docstrings of the public names. Run it after changing one."""

import ast
import importlib
import inspect
import re
import textwrap
from contextlib import suppress
from pathlib import Path

from layoutalg.caching import cached_property

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """# API reference

Every public name, with its parameters and its docstring. `help()` shows the same text with its
examples, and the [glossary](glossary.md) defines the words. `python docs/write_api.py` writes this
page from the source.
"""
MODULES = {
    "layoutalg": "la",
    "layoutalg.strategies": "la.strategies",
    "layoutalg.viz": "la.viz",
    "refkernels": "rk",
    "refkernels.nn": "nn",
}


def prose(value):
    """Its own docstring, without the examples."""
    paragraphs = inspect.cleandoc(value.__doc__ or "").split("\n\n")
    generated = re.compile(rf"\s*>>>|{getattr(value, '__name__', '>>>')}\(")
    return "\n\n".join(text for text in paragraphs if not generated.match(text))


def call(value, method=False):
    """Its parameters without their types."""
    try:
        parameters = [*inspect.signature(value).parameters.values()][method:]
    except ValueError:  # an exception
        return ""
    public = [p.replace(annotation=p.empty) for p in parameters if not p.name.startswith("_")]
    return re.sub(r"<(?:function|class) '?([\w.]+)[^>]*>", r"\1", str(inspect.Signature(public)))


def find_documented_names(source):
    """The assignments in a body that a string follows, as constants and fields are described."""
    body = source.body
    for statement, after in zip(body, [*body[1:], None], strict=True):
        target = getattr(statement, "target", None) or getattr(statement, "targets", [None])[0]
        text = getattr(after, "value", None) if isinstance(after, ast.Expr) else None
        if isinstance(target, ast.Name) and isinstance(text, ast.Constant):
            yield target.id, inspect.cleandoc(text.value)


def item(name, text):
    first, _, rest = text.partition("\n")
    return f"- `{name}`{': ' if text else ''}{first}\n{textwrap.indent(rest, '  ')}".rstrip()


def members(kind):
    with suppress(OSError):  # a class that goes by another module's name has no source there
        source = ast.parse(inspect.getsource(kind)).body[0]
        yield from (item(*field) for field in find_documented_names(source) if field[0][0] != "_")
    for name, member in vars(kind).items():
        if name.startswith("_") or not member.__doc__:
            continue
        if isinstance(member, property | cached_property):
            yield item(name, prose(member))
        elif inspect.isfunction(function := getattr(member, "__func__", member)):
            yield item(name + call(function, not isinstance(member, staticmethod)), prose(function))


def section(module, alias, listed):
    yield f"## {module.__name__}\n\n{prose(module)}"
    constants = dict(find_documented_names(ast.parse(inspect.getsource(module))))
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            listed.setdefault(value.__name__, f"{alias}.{name}")
        elif inspect.isclass(value) or inspect.isroutine(inspect.unwrap(value)):
            yield f"### {alias}.{name}\n\n`{name}{call(value)}`\n\n{prose(value)}".rstrip()
            if inspect.isclass(value) and (lines := [*members(value)]):
                yield "\n".join(lines)
        else:
            yield f"### {alias}.{name}\n\n{constants.get(name, '')}".rstrip()


def page():
    sections, waiting = {}, dict(MODULES)
    while name := next((each for each in waiting if each not in sections), None):
        sections[name] = [*section(importlib.import_module(name), waiting[name], waiting)]
    contents = " · ".join(f"[{name}](#{name.replace('.', '')})" for name in sorted(sections))
    parts = (part for name in sorted(sections) for part in sections[name])
    return "\n\n".join([INTRODUCTION.rstrip(), contents, *parts]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
