"""The public names, parameters and flags of the installed packages, as plain data.

At a release, `python -m tests.release.surface > tests/release/COMMIT/surface.json` records them.
"""

import inspect
import json
from types import ModuleType

import typer

import layoutalg
import layoutalg.cli
import refkernels
import refkernels.cli

PACKAGES = ("layoutalg", "refkernels")


def parameters(function):
    """Each as its name, its kind and its default."""
    try:
        stated = inspect.signature(function).parameters.values()
    except ValueError:  # an exception, with no signature of its own
        return []
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in stated
    ]


def _members(owner):
    if hasattr(owner, "__all__"):
        return owner.__all__
    names = [name for name in vars(owner) if not name.startswith("_")]
    if not isinstance(owner, ModuleType):
        return names
    return [
        name
        for name in names
        if name.isupper() or getattr(getattr(owner, name), "__module__", "") == owner.__name__
    ]


def _walk(path, value):
    yield path, parameters(value) if callable(value) else []
    if isinstance(value, ModuleType) or (
        isinstance(value, type) and value.__module__.startswith(PACKAGES)
    ):
        for name in _members(value):
            yield from _walk(f"{path}.{name}", getattr(value, name))


def names():
    roots = layoutalg, layoutalg.strategies, layoutalg.viz, refkernels
    return dict(pair for root in roots for pair in _walk(root.__name__, root))


def flags():
    return {
        f"{package} {name}": [
            [option.param_type_name, *option.opts, *option.secondary_opts]
            for option in command.params
        ]
        for package, app in zip(PACKAGES, (layoutalg.cli.app, refkernels.cli.app), strict=True)
        for name, command in typer.main.get_command(app).commands.items()
    }


if __name__ == "__main__":
    parts = {"names": names(), "flags": flags(), "strategies": {"": refkernels.strategy_names()}}
    lines = (
        f'"{part}": {{\n'
        + ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        + "\n}"
        for part, entries in parts.items()
    )
    print("{" + ",\n".join(lines) + "}")
