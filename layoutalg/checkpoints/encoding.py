"""A model's tensors to the arrays and the header that a convention stores."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutalg.checkpoints import architectures, forms, tools
from layoutalg.checkpoints.checkpoint import Checkpoint
from layoutalg.checkpoints.conventions import comfy_kitchen, compressed_tensors, modelopt, native
from layoutalg.checkpoints.grouping import SIGNATURE
from layoutalg.checkpoints.safetensors_file import DTYPES
from layoutalg.checkpoints.stated import FLOATS, KEY, Stated, method_of
from layoutalg.checkpoints.tools import COMPRESSED, HOLDS_ALL, MODELOPT, TOOLS, WRITABLE, Tool
from layoutalg.errors import CheckpointError
from layoutalg.quant.codecs import SCALES
from layoutalg.quant.placement import is_on_gpu
from layoutalg.quant.tensor import QuantizedTensor

Arrays = dict[str, NDArray[Any]]

_FP8_SCALES = ("weight_scale", "weight_scale_inv", "scale", "scale_weight")
_CACHE_SCALE = re.compile(r"(?P<attention>.*?\.)([kv]_proj\.)?(?P<which>[kv])_scale")
_WARNINGS = {
    "inexact": "the conversion is not exact: {convention} stores the reciprocal of the tensor "
    "scale, which changes values of {names} by up to 3e-7 of their size",
    "widened": "safetensors lacks the GGUF type of {names}: saved as float32",
}
_NOTES = {
    "renamed": "renamed {names}, to what {convention} calls them",
    "unmarked": "left behind {names}: ComfyUI's mark of an order that no longer holds",
}


class Encoder:
    """Gives the arrays of one tensor at a time, and notes what changes on the way."""

    def __init__(
        self, tensors: Mapping[str, Any], convention: str, stated: Stated, types: set[str]
    ) -> None:
        """`stated` is what came with the tensors, and `types` are the model's."""
        if convention not in WRITABLE:
            raise CheckpointError(
                f"cannot write the convention {convention!r}; choose from {', '.join(WRITABLE)}"
            )
        self.convention, self.tool, self.stated = convention, TOOLS.get(convention), stated
        self._tensors, self._types = tensors, types
        self._source = tensors if isinstance(tensors, Checkpoint) else None
        self._changed: dict[str, list[str]] = defaultdict(list)
        self._described: dict[str, dict[str, Any]] = {}
        self._names: set[str] = set()
        self.encoded: set[str] = set()
        """The quantized weights so far."""

    @cached_property
    def is_as_stored(self) -> bool:
        """Whether the tensors come from files in this very convention."""
        return self._source is not None and self._source.convention == self.convention

    @cached_property
    def keeps_statement(self) -> bool:
        """Whether the source's own config describes what is written."""
        if self._source is None or method_of(self.stated.in_folder) != self.convention:
            return False
        found = (self._source.convention or native.NAME).split(" and ")
        return all(name.startswith((self.convention, native.NAME)) for name in found)

    def encode(self, name: str) -> Arrays:
        if not isinstance(name, str) or name == "__metadata__":
            raise CheckpointError(f"{name!r} cannot be a tensor's name")
        entry = self._source._entries[name] if self._source is not None else None
        if entry and entry.convention == self.convention and self.tool and entry.parts:
            self.encoded.add(name)
            arrays = {part.name: part.array() for part in entry.parts}
        else:
            arrays = self._anew(name)
        names = {name, *arrays}
        if clash := names & self._names:
            raise CheckpointError(
                f"cannot save {name!r}: another tensor is stored as {min(clash)!r}"
            )
        self._names |= names
        return {key: np.asarray(array, order="C") for key, array in arrays.items()}

    def header(self, held: set[str]) -> dict[str, str]:
        """The metadata of a file with these arrays. The source's own keys stay while they hold."""
        stale = {native.NAME, SIGNATURE}
        if not self.is_as_stored:
            stale |= {KEY, modelopt.LAYER_LIST, *self._tensors_in_torchaos_words}
        header = {key: value for key, value in self.stated.header.items() if key not in stale}
        if ours := {n: d for n, d in self._described.items() if f"{n}.packed" in held}:
            header |= native.metadata(ours)
        if self.tool is MODELOPT and self.encoded:
            header[SIGNATURE] = self.convention
        return header | {"format": "pt"}

    def warnings(self) -> Iterator[str]:
        return self._said(_WARNINGS)

    def notes(self) -> Iterator[str]:
        return self._said(_NOTES)

    def _said(self, messages: dict[str, str]) -> Iterator[str]:
        for change, message in messages.items():
            if names := self._changed[change]:
                yield message.format(convention=self.convention, names=some(names))

    @property
    def _tensors_in_torchaos_words(self) -> list[str]:
        return [n for n in self.stated.header if n in self._tensors and self._is_quantized(n)]

    def _kind(self, name: str) -> tuple[str, tuple[int, ...]]:
        """A tensor's scheme or type, and its shape, whether or not its turn has come."""
        if name not in self._tensors:
            return "", ()
        if self._source is not None:
            return self._source._entries[name].kind, self._source._entries[name].shape
        tensor = self._tensors[name]
        kind = getattr(tensor, "scheme", None) or getattr(tensor, "dtype", "")
        return str(kind), getattr(tensor, "shape", ())

    def _is_quantized(self, name: str) -> bool:
        if self._source is not None:
            return self._source._entries[name].convention is not None
        return isinstance(self._tensors[name], QuantizedTensor)

    @cached_property
    def _restates(self) -> bool:
        """Whether a new config will describe the other layers, under this tool's names."""
        is_new = not (self.keeps_statement or self.is_as_stored)
        return is_new and any(map(self._is_quantized, self._tensors))

    def _anew(self, name: str) -> Arrays:
        if self._source is None:
            tensor = self._tensors[name]
        elif (entry := self._source._entries[name]).is_withheld and not entry.convention:
            tensor = entry.read()  # its scales are copied too
        else:
            tensor = self._source._read(name)
        try:
            if isinstance(tensor, QuantizedTensor):
                return self._weight(name, tensor.to("cpu"))
            array = self._array(name, tensor)
            if name.endswith(comfy_kitchen.MARK) and not self.is_as_stored:
                self._changed["unmarked"].append(name)
                return {}
            new, array = self._restated(name, array, self.tool) if self.tool else (name, array)
        except ValueError as error:
            raise CheckpointError(f"cannot save {name!r}: {error}") from None
        self._changed["renamed"] += [name] * (new != name)
        return {new: array}

    def _weight(self, name: str, q: QuantizedTensor) -> Arrays:
        self.encoded.add(name)
        if self.tool is None:
            self._described[name] = native.description(q)
            return native.written(name, q)
        form = self._form(name, q)
        if q.axis != q.ndim - 1:
            raise CheckpointError(
                f"its blocks run along dim {q.axis}, and {self.convention} needs an [n, k] weight; "
                f"save its transpose{HOLDS_ALL}"
            )
        if q.shape[-1] % q.scheme.block_size:
            raise CheckpointError(
                f"k={q.shape[-1]} is not whole blocks, and {self.convention} cannot record "
                f"padding{HOLDS_ALL}"
            )
        factors = np.unique(q.tensor_scale)
        is_by_expert = q.tensor_scale.shape[1:] == (1, 1) and form is not modelopt.STACK_IN_COLUMNS
        if factors.size == 1:
            q = replace(q, tensor_scale=factors.reshape(()))
        elif not is_by_expert:
            raise CheckpointError(
                f"it has {factors.size} different tensor scales, and {self.convention} holds one; "
                f"save its parts under names of their own{HOLDS_ALL}"
            )
        if q.divides != form.divides:
            q, before = inverted(q), q
            if not _same_values(q, before):
                self._changed["inexact"].append(name)
        return forms.written(form, name, q.to_rows())

    def _form(self, name: str, q: QuantizedTensor) -> forms.Form:
        if self.tool is COMPRESSED:
            held = {("nvfp4", 2): compressed_tensors.NV, ("mxfp4", 2): compressed_tensors.MX}
        else:
            held = {("nvfp4", 2): modelopt.LINEAR, ("nvfp4", 3): self._stack_form(name, q)}
        if (q.scheme.name, q.ndim) not in held:
            kinds = " and ".join(f"{ndim}-D {scheme}" for scheme, ndim in held)
            raise CheckpointError(
                f"it is {q.ndim}-D {q.scheme}, and {self.convention} is written for "
                f"{kinds}{HOLDS_ALL}"
            )
        return held[q.scheme.name, q.ndim]

    def _stack_form(self, name: str, q: QuantizedTensor) -> forms.Form:
        """ModelOpt stores a stack of experts in the order of the model's own parameter."""
        if name.endswith(".weight"):
            return modelopt.LINEAR
        is_unknown = not self._types and np.unique(q.tensor_scale).size == 1
        in_columns = is_unknown or self._types & architectures.STACKS_IN_COLUMNS
        return modelopt.STACK_IN_COLUMNS if in_columns else modelopt.STACK_IN_ROWS

    def _array(self, name: str, tensor: Any) -> NDArray[Any]:
        array = tensor.get() if is_on_gpu(tensor) else tensor
        if not isinstance(array, np.ndarray | np.generic):
            raise CheckpointError(
                f"it is a {type(array).__name__}, not an array or QuantizedTensor"
            )
        if kind := (array.dtype.metadata or {}).get("gguf"):
            from layoutalg.checkpoints import gguf_file  # which imports the gguf package

            array = gguf_file.decoded(np.asarray(array), kind)
            self._changed["widened"].append(name)
        if array.dtype.name not in {dtype.name for dtype in DTYPES.values()}:
            raise CheckpointError(f"safetensors has no type for {array.dtype}")
        return np.asarray(array)

    def _restated(self, name: str, array: NDArray[Any], tool: Tool) -> tuple[str, NDArray[Any]]:
        """The scales of activations, of FP8 weights and of the cache, as the tool stores them."""
        module, dot, last = name.rpartition(".")
        is_of_inputs = last in (MODELOPT.input_scale, COMPRESSED.input_scale)
        if not (is_of_inputs or last in _FP8_SCALES or _CACHE_SCALE.fullmatch(name)):
            return name, array
        if not self._restates:
            return name, array
        kind, shape = self._kind(f"{module}{dot}weight")
        scalar = array.reshape(tool.scalar) if array.size == 1 else array
        said = self.stated.inputs_of(module, 4) if is_of_inputs and kind == "nvfp4" else None
        if said == FLOATS:  # so nothing says what this scale means, and no reader uses it
            return name, array
        if is_of_inputs and kind == "nvfp4" and said != "fp8":
            is_inverted = last != tool.input_scale
            return module + dot + tool.input_scale, _reciprocal(scalar) if is_inverted else scalar
        if is_of_inputs and kind in ("nvfp4", "float8_e4m3fn"):
            return name, scalar
        if last in _FP8_SCALES and kind == "float8_e4m3fn":
            layer = tools.fp8_kind(shape, array.shape)
            if layer and array.dtype.kind not in "iu":
                return f"{module}{dot}weight_scale", _fp8_scale(array, layer, tool)
        if (cache := _CACHE_SCALE.fullmatch(name)) and self.stated.cache == "FP8":
            layer = f"{cache['attention']}{cache['which']}_proj."
            is_on_the_layer = tool is MODELOPT and f"{layer}weight" in self._tensors
            return (layer if is_on_the_layer else cache["attention"]) + last, scalar
        return name, array


def inverted(q: QuantizedTensor) -> QuantizedTensor:
    """With a tensor scale that divides in place of one that multiplies, or the reverse."""
    return replace(q, tensor_scale=_reciprocal(q.tensor_scale), divides=not q.divides)


def some(names: list[str]) -> str:
    return repr(names[0]) + f" and {len(names) - 1} more" * (len(names) > 1)


def _fp8_scale(scale: NDArray[Any], layer: str, tool: Tool) -> NDArray[Any]:
    rows = len(scale) if scale.ndim else 1
    if tool is MODELOPT or scale.dtype.itemsize == 1:
        scale = scale.astype(np.float32)
    if layer == "fp8":
        return scale.reshape(tool.scalar)
    if tool is COMPRESSED:
        return scale.reshape(rows, -1)
    return scale.reshape(rows) if layer == "fp8-channel" else scale.reshape(rows, 1, -1, 1)


def _reciprocal(scale: Any) -> NDArray[np.float32]:
    with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
        result = np.asarray(1 / np.asarray(scale, np.float32), np.float32)
    if not (np.isfinite(result) & (result > 0)).all():
        raise CheckpointError(
            f"its scale {scale} has no float32 reciprocal that a server can use; a layer that "
            f"calibration never reached has such a scale, and needs a real one{HOLDS_ALL}"
        )
    return result


def _same_values(a: QuantizedTensor, b: QuantizedTensor) -> bool:
    """For two tensors with the same codes and scale bytes."""
    every = np.arange(len(SCALES["ue4m3"]), dtype=np.uint8)
    first, second = (
        q._blocks().steps(every, q.tensor_scale.reshape(-1, 1), q.divides) for q in (a, b)
    )
    return not any((a.scales == byte).any() for byte in every[(first != second).any(0)][::-1])
