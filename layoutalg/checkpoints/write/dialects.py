"""Choosing the convention to write."""

from collections.abc import Mapping
from typing import Any

from layoutalg.checkpoints import conventions
from layoutalg.checkpoints.config.architectures import list_model_types
from layoutalg.checkpoints.conventions import native
from layoutalg.checkpoints.conventions.dialect import Dialect, Weight
from layoutalg.checkpoints.files.stored import Shape
from layoutalg.errors import CheckpointError
from layoutalg.scheme import Scheme

HOLDS_ALL = f"the convention {native.NAME!r} holds any tensor"


def find_dialect(convention: str) -> Dialect | None:
    """Our own convention has no dialect, because it stores each tensor as it is."""
    if convention not in (names := conventions.list_writable()):
        raise CheckpointError(
            f"cannot write the convention {convention!r}; choose from {', '.join(names)}"
        )
    return next((each for each in conventions.DIALECTS if each.name == convention), None)


def can_hold(dialect: Dialect, name: str, scheme: Scheme, shape: Shape, types: set[str]) -> bool:
    """Say whether a dialect has a form for a weight, whole or in pieces."""
    weight = Weight(name, scheme.name, shape, False, types)
    if dialect.split(weight):
        weight = weight._replace(shape=shape[-2:])
    return dialect.choose_form(weight) is not None


def default_convention(
    scheme: Scheme, shapes: Mapping[str, Shape], config: Mapping[str, Any]
) -> str:
    """Name the first convention that holds all of these quantized weights."""
    types = list_model_types(config)
    for dialect in conventions.DIALECTS:
        if all(can_hold(dialect, name, scheme, shape, types) for name, shape in shapes.items()):
            return dialect.name
    return native.NAME
