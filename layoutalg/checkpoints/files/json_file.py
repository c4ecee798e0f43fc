"""JSON files that hold one object: configs and indexes."""

import json
from pathlib import Path
from typing import Any

from layoutalg.errors import CheckpointError

MAX_BYTES = 100_000_000


def read_object(path: Path) -> dict[str, Any]:
    """Read a file's object. A missing file gives an empty one."""
    if not path.is_file():
        return {}
    if path.stat().st_size > MAX_BYTES:
        raise CheckpointError(f"{str(path)!r} is over the limit of 100 MB for a JSON file")
    return parse_object(path.read_bytes(), repr(str(path)))


def parse_object(text: str | bytes, what: str) -> dict[str, Any]:
    try:
        found = json.loads(text)
    except ValueError as error:
        raise CheckpointError(f"{what} is not valid JSON: {error}") from None
    except RecursionError:
        raise CheckpointError(f"{what} is nested too deeply") from None
    if not isinstance(found, dict):
        raise CheckpointError(f"{what} must hold a JSON object, not a {type(found).__name__}")
    return found


def object_at(value: Any, *keys: str) -> dict[str, Any]:
    """Return the object under these keys, or an empty one if anything else is there."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def write_json(path: Path, content: dict[str, Any]) -> None:
    try:
        text = json.dumps(content, indent=2)
    except (TypeError, ValueError, RecursionError) as error:
        raise CheckpointError(f"cannot write {path.name} as JSON: {error}") from None
    path.write_text(text + "\n", encoding="utf-8")
