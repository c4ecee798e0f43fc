"""The `layoutalg` convention: a tensor's buffers as they are, and the rest in the metadata."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

from numpy.typing import NDArray

from layoutalg.checkpoints.json_file import parse_object
from layoutalg.checkpoints.stored import Entry, File, Stored
from layoutalg.errors import CheckpointError, integer, integers
from layoutalg.layout import Layout
from layoutalg.quant.tensor import QuantizedTensor
from layoutalg.scheme import Scheme

NAME = "layoutalg"
VERSION = 1
MAX_FRAGMENTS = 64
_BUFFERS = ("packed", "scales", "tensor_scale")
_LAYOUTS = ("layout", "scale_layout")


def written(name: str, q: QuantizedTensor) -> dict[str, NDArray[Any]]:
    return {f"{name}.{buffer}": getattr(q, buffer) for buffer in _BUFFERS}


def description(q: QuantizedTensor) -> dict[str, Any]:
    layouts = {
        key: {"dims": getattr(q, key).dims, "base": getattr(q, key).base} for key in _LAYOUTS
    }
    for stated in layouts.values():
        _layout(stated)
    shape, divides = list(map(int, q.shape)), bool(q.divides)
    return {
        "scheme": q.scheme.name,
        "shape": shape,
        "axis": int(q.axis),
        "divides": divides,
    } | layouts


def metadata(descriptions: dict[str, dict[str, Any]]) -> dict[str, str]:
    return {NAME: json.dumps({"version": VERSION, "tensors": descriptions})}


def entries(file: File) -> Iterator[Entry]:
    if NAME not in file.metadata:
        return
    where = f"the {NAME} metadata of {str(file.path)!r}"
    stated = parse_object(file.metadata[NAME], where)
    if stated.get("version") != VERSION:
        raise CheckpointError(
            f"{where} has format version {stated.get('version')!r}, and this release reads "
            f"version {VERSION}; upgrade layoutalg"
        )
    if not isinstance(stated.get("tensors"), dict):
        raise CheckpointError(f"{where} has no 'tensors'")
    for name, fields in stated["tensors"].items():
        yield _entry(name, fields, file.tensors)


def _entry(name: str, stated: Any, tensors: dict[str, Stored]) -> Entry:
    names = [f"{name}.{buffer}" for buffer in _BUFFERS]
    parts = tuple(tensors[part] for part in names if part in tensors)
    if missing := [part for part in names if part not in tensors]:
        return Entry.broken(name, parts, NAME, f"its tensor {missing[0]!r} is missing")
    try:
        fields: dict[str, Any] = {
            "scheme_name": Scheme.named(stated["scheme"]).name,
            "shape": integers(stated["shape"], "an extent", least=0),
            "axis": integer(stated["axis"], "the axis"),
            "divides": {False: False, True: True}[stated["divides"]],
            **{key: _layout(stated[key]) for key in _LAYOUTS},
        }
    except (KeyError, TypeError, ValueError) as error:
        return Entry.broken(name, parts, NAME, f"its description is damaged: {error!r}")
    read = partial(_read, fields, parts)
    return Entry(name, fields["scheme_name"], fields["shape"], parts, read, NAME)


def _layout(stated: Any) -> Layout:
    if sum(map(len, stated["dims"])) > MAX_FRAGMENTS:
        raise CheckpointError(f"a saved layout has at most {MAX_FRAGMENTS} fragments")
    return Layout(stated["dims"], base=stated["base"])


def _read(fields: dict[str, Any], parts: tuple[Stored, ...]) -> QuantizedTensor:
    # Floats are copied, since a file need not align them.
    packed, scales, factor = (p.array() if p.dtype == "uint8" else p.array().copy() for p in parts)
    return QuantizedTensor(packed=packed, scales=scales, tensor_scale=factor, **fields)
