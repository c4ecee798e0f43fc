"""The `layoutalg` convention: a tensor's buffers as they are, and the rest in the metadata."""

import json
from functools import partial
from typing import Any

from numpy.typing import NDArray

from layoutalg.checkpoints.files.json_file import parse_object
from layoutalg.checkpoints.files.stored import Entry, File, Stored
from layoutalg.errors import CheckpointError, integer, integers
from layoutalg.layout import Layout
from layoutalg.quant.tensor import QuantizedTensor
from layoutalg.scheme import Scheme

NAME = "layoutalg"
VERSION = 1
MAX_FRAGMENTS = 64
_BUFFERS = ("packed", "scales", "tensor_scale")
_LAYOUTS = ("layout", "scale_layout")


def name_buffers(name: str, q: QuantizedTensor) -> dict[str, NDArray[Any]]:
    return {f"{name}.{buffer}": getattr(q, buffer) for buffer in _BUFFERS}


def describe_tensor(q: QuantizedTensor) -> dict[str, Any]:
    """Describe everything of a tensor but its buffers, as JSON holds it."""
    description = {
        "scheme": q.scheme.name,
        "shape": list(map(int, q.shape)),
        "axis": int(q.axis),
        "divides": bool(q.divides),
        **{key: {"dims": getattr(q, key).dims, "base": getattr(q, key).base} for key in _LAYOUTS},
    }
    parse_description(description)  # what is saved must open
    return description


def parse_description(description: Any) -> dict[str, Any]:
    """Return the arguments of `QuantizedTensor` other than its buffers."""
    return {
        "scheme_name": Scheme.named(description["scheme"]).name,
        "shape": integers(description["shape"], "an extent", least=0),
        "axis": integer(description["axis"], "the axis"),
        "divides": {False: False, True: True}[description["divides"]],
        **{key: _parse_layout(description[key]) for key in _LAYOUTS},
    }


def make_metadata(descriptions: dict[str, dict[str, Any]]) -> dict[str, str]:
    return {NAME: json.dumps({"version": VERSION, "tensors": descriptions})}


def find_entries(files: list[File], tensors: dict[str, Stored]) -> list[Entry]:
    """A file may describe tensors that lie in other shards, as after transformers has split it."""
    descriptions: dict[str, Any] = {}
    for file in (file for file in files if NAME in file.metadata):
        where = f"the {NAME} metadata of {str(file.path)!r}"
        metadata = parse_object(file.metadata[NAME], where)
        if metadata.get("version") != VERSION:
            raise CheckpointError(
                f"{where} has format version {metadata.get('version')!r}, and this release reads "
                f"version {VERSION}; upgrade layoutalg"
            )
        if not isinstance(metadata.get("tensors"), dict):
            raise CheckpointError(f"{where} has no 'tensors'")
        descriptions |= metadata["tensors"]
    return [_make_entry(name, each, tensors) for name, each in descriptions.items()]


def _make_entry(name: str, description: Any, tensors: dict[str, Stored]) -> Entry:
    names = [f"{name}.{buffer}" for buffer in _BUFFERS]
    parts = tuple(tensors[part] for part in names if part in tensors)
    if missing := [part for part in names if part not in tensors]:
        return Entry.for_damage(name, parts, f"its tensor {missing[0]!r} is missing")
    try:
        fields = parse_description(description)
    except (KeyError, TypeError, ValueError) as error:
        return Entry.for_damage(name, parts, f"its description is damaged: {error!r}")
    read = partial(_read, fields, parts)
    return Entry(name, fields["scheme_name"], fields["shape"], parts, read, NAME, True)


def _parse_layout(fields: Any) -> Layout:
    if sum(map(len, fields["dims"])) > MAX_FRAGMENTS:
        raise CheckpointError(f"a saved layout has at most {MAX_FRAGMENTS} fragments")
    return Layout(fields["dims"], base=fields["base"])


def _read(fields: dict[str, Any], parts: tuple[Stored, ...]) -> QuantizedTensor:
    # Floats are copied, since a file need not align them.
    packed, scales, factor = (p.array() if p.dtype == "uint8" else p.array().copy() for p in parts)
    return QuantizedTensor(packed=packed, scales=scales, tensor_scale=factor, **fields)
