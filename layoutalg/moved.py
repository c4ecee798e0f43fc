"""Keeps the paths of released modules that have moved, for old programs and old pickles."""

import sys
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any


def keep_paths(package: str, moves: Mapping[str, str]) -> None:
    """Each key is an old module of the package. Its value lists those that hold its names now."""
    for old, homes in moves.items():
        module = module_from_spec(ModuleSpec(f"{package}.{old}", None))
        vars(module)["__getattr__"] = partial(_find, [f"{package}.{h}" for h in homes.split()])
        sys.modules[module.__name__] = module
        parent, _, name = module.__name__.rpartition(".")
        setattr(import_module(parent), name, module)


def _find(homes: list[str], name: str) -> Any:
    if not name.startswith("__"):  # tools that walk `sys.modules` must not import anything
        for home in map(import_module, homes):
            if hasattr(home, name):
                return getattr(home, name)
    raise AttributeError(f"{name!r} is not in {' or '.join(homes)}")
