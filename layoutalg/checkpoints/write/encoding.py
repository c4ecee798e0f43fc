"""Turns a model's tensors into the arrays and the header that a convention stores."""

import re
from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutalg.caching import cached_property
from layoutalg.checkpoints.config import quantization
from layoutalg.checkpoints.config.architectures import STACKS_IN_COLUMNS
from layoutalg.checkpoints.config.quantization import INPUT_SCALES, SIGNATURE, Quantization
from layoutalg.checkpoints.conventions import native
from layoutalg.checkpoints.files.safetensors_file import TYPE_NAMES
from layoutalg.checkpoints.files.stored import Shape, Tensor, list_some
from layoutalg.checkpoints.read.checkpoint import Checkpoint
from layoutalg.checkpoints.write.dialects import find_dialect
from layoutalg.checkpoints.write.dialects.base import Dialect, NotHeld, Weight, name_fp8_kind
from layoutalg.errors import CheckpointError
from layoutalg.quant.codecs import SCALES
from layoutalg.quant.placement import is_on_gpu, to_numpy
from layoutalg.quant.tensor import QuantizedTensor

Arrays = dict[str, NDArray[Any]]

_FP8_SCALES = ("weight_scale", "weight_scale_inv", "scale", "scale_weight")
_CACHE_SCALE = re.compile(r"(?P<attention>.*?\.)([kv]_proj\.)?(?P<which>[kv])_scale")
_INEXACT = (
    "the conversion is not exact: {convention} stores the reciprocal of the tensor scale, "
    "which changes values of {names} by up to 3e-7 of their size"
)


class Encoder:
    """Gives the arrays of one tensor at a time, and notes what changes on the way."""

    def __init__(
        self, tensors: Mapping[str, Any], convention: str, old: Quantization, types: set[str]
    ) -> None:
        """`old` came with the tensors, and `types` are the model's."""
        self.convention, self.dialect = convention, find_dialect(convention)
        self.old, self._tensors, self._types = old, tensors, types
        self._entries = tensors._entries if isinstance(tensors, Checkpoint) else {}
        self._found = {entry.convention for entry in self._entries.values() if entry.convention}
        self._changes: dict[str, list[str]] = defaultdict(list)
        self._descriptions: dict[str, dict[str, Any]] = {}
        self._names: set[str] = set()
        self.weights: set[str] = set()
        """The quantized weights so far."""
        self.keeps_config = (
            bool(self.dialect and quantization.name_method(old.in_folder) == self.dialect.method)
            and bool(self._found)
            and all(name.startswith((convention, native.NAME)) for name in self._found)
        )
        """Whether the source's own config describes what is written."""

    def encode(self, name: str) -> Arrays:
        if not isinstance(name, str) or name == "__metadata__":
            raise CheckpointError(f"{name!r} cannot be a tensor's name")
        entry, arrays = self._entries.get(name), Arrays()
        parts = entry.parts if entry and entry.is_quantized else ()
        if entry and parts and entry.convention == self.convention and self.keeps_config:
            entry.check()
            self.weights.add(name)
            arrays = {part.name: part.array() for part in parts}
        elif entry and parts and not entry.convention and entry.kind in TYPE_NAMES.values():
            for part in parts:  # a layer in another format stays in it
                arrays |= self._encode_tensor(part.name, part.array())
        else:
            arrays = self._encode_tensor(name, self._tensors[name])
        if clash := min({name, *arrays} & self._names, default=None):
            raise CheckpointError(f"cannot save {name!r}: another tensor is stored as {clash!r}")
        self._names |= {name, *arrays}
        return {key: np.asarray(array, order="C") for key, array in arrays.items()}

    def make_header(self, held: Container[str]) -> dict[str, str]:
        """Make the metadata of a file with these arrays. The source's keys stay while true."""
        stale = {native.NAME, SIGNATURE}
        if self._found != {self.convention}:  # torchao describes each weight under its name
            stale |= {quantization.KEY, quantization.LAYER_LIST}
            stale |= {name for name, entry in self._entries.items() if entry.convention}
        header = {key: value for key, value in self.old.header.items() if key not in stale}
        if ours := {n: d for n, d in self._descriptions.items() if f"{n}.packed" in held}:
            header |= native.make_metadata(ours)
        if self.dialect and self.weights:
            header[SIGNATURE] = self.convention
        return header | {"format": "pt"}

    def list_changes(self) -> tuple[list[str], list[str]]:
        """Return the warnings and the notes."""
        said = {
            message: message.format(convention=self.convention, names=list_some(names))
            for message, names in self._changes.items()
        }
        return [said.pop(_INEXACT)] if _INEXACT in said else [], list(said.values())

    def _look_ahead(self, name: str) -> tuple[str, Shape]:
        """Return a tensor's scheme or type, and its shape, whether or not its turn has come."""
        if entry := self._entries.get(name):
            return entry.kind, entry.shape
        tensor = self._tensors.get(name)
        kind = getattr(tensor, "scheme", None) or getattr(tensor, "dtype", "")
        return str(kind).removeprefix("torch."), tuple(getattr(tensor, "shape", ()))

    @cached_property
    def _gets_a_new_config(self) -> bool:
        kinds = (self._look_ahead(name)[0] for name in self._tensors)
        return not self.keeps_config and any(kind in ("nvfp4", "mxfp4") for kind in kinds)

    def _encode_tensor(self, name: str, given: Any) -> Arrays:
        try:
            tensor = given.to("cpu") if isinstance(given, QuantizedTensor) else _to_array(given)
            if name.endswith(quantization.COMFY_MARK):
                self._changes["left behind {names}: ComfyUI's mark of its own order"].append(name)
                return {}
            if self.dialect:
                return self._encode_for(self.dialect, name, tensor)
            if not isinstance(tensor, QuantizedTensor):
                return {name: tensor}
            self.weights.add(name)
            self._descriptions[name] = native.describe_tensor(tensor)
            return native.name_buffers(name, tensor)
        except ValueError as error:
            raise CheckpointError(f"cannot save {name!r}: {error}") from None

    def _encode_for(self, dialect: Dialect, name: str, tensor: Tensor) -> Arrays:
        # A stack that lies as its model's parameter does is first made [experts, n, k].
        in_columns = tensor.ndim == 3 and bool(self._types & STACKS_IN_COLUMNS)
        lines: Tensor
        if isinstance(tensor, QuantizedTensor):
            tensor = lines = tensor.T if in_columns and tensor.axis == 1 else tensor
            kind, is_transposed = tensor.scheme.name, tensor.axis != tensor.ndim - 1
        else:
            lines = tensor.swapaxes(1, 2) if in_columns else tensor
            kind, is_transposed = tensor.dtype.name, False
        weight = Weight(name, kind, lines.shape, is_transposed, self._types)
        if (pieces := dialect.split(weight)) and self._gets_a_new_config:
            starts = f"{name}_", name.removesuffix("weight")
            if "float8" in kind or any(
                a + b in self._tensors for a in starts for b in INPUT_SCALES
            ):
                raise NotHeld(f"{dialect.name} needs it split, and its other scales cannot be")
            self._changes["split {names} into the layers that readers build"].append(name)
            encoded = (self._encode_for(dialect, part, lines[at]) for part, at in pieces.items())
            return {key: array for arrays in encoded for key, array in arrays.items()}
        if isinstance(tensor, QuantizedTensor):
            return self._encode_weight(dialect, weight, tensor)
        new, array = self._restate_scale(dialect, name, tensor)
        if new != name:
            self._changes["renamed {names}, to what {convention} calls them"].append(name)
        return {new: array}

    def _encode_weight(self, dialect: Dialect, weight: Weight, q: QuantizedTensor) -> Arrays:
        self.weights.add(weight.name)
        form, tool, factors = dialect.choose_form(weight), dialect.name, np.unique(q.tensor_scale)
        if weight.is_transposed and not (form and form.is_transposed):
            raise NotHeld(f"{tool} needs its blocks along the last dim, so save its transpose")
        if form is None:
            raise NotHeld(f"it is {q.ndim}-D {q.scheme}, and {tool} holds {dialect.holds}")
        q = q.T if form.is_transposed else q
        if q.shape[-1] % q.scheme.block_size:
            raise NotHeld(f"k={q.shape[-1]} is not whole blocks, and {tool} cannot record padding")
        if factors.size == 1:
            q = replace(q, tensor_scale=factors.reshape(()))
        elif q.tensor_scale.shape[1:] != (1, 1):
            raise NotHeld(f"it has {factors.size} different tensor scales, and {tool} holds one")
        if q.scheme.tensor_scale and q.divides != form.divides:
            q, before = invert_scale(q), q
            if not _have_same_values(q, before):
                self._changes[_INEXACT].append(weight.name)
        return form.arrange(weight.name, q.to_rows(), dialect.scalar)

    def _restate_scale(
        self, dialect: Dialect, name: str, array: NDArray[Any]
    ) -> tuple[str, NDArray[Any]]:
        """Name and shape a scale of activations, FP8 weights or the cache as the dialect does."""
        module, dot, last = name.rpartition(".")
        cache = _CACHE_SCALE.fullmatch(name)
        if not ((last in (*INPUT_SCALES, *_FP8_SCALES) or cache) and self._gets_a_new_config):
            return name, array
        kind, shape = self._look_ahead(f"{module}{dot}weight")
        scalar = array.reshape(dialect.scalar) if array.size == 1 else array
        if last in INPUT_SCALES and kind == "nvfp4":
            inputs = self.old.find_inputs(module, 4)
            if inputs == quantization.FLOATS:  # so no reader uses this scale
                return name, array
            if inputs != "fp8" and last != dialect.input_scale:
                return module + dot + dialect.input_scale, _take_reciprocal(scalar)
        if last in INPUT_SCALES and kind in ("nvfp4", "float8_e4m3fn"):
            return name, scalar
        is_of_fp8 = last in _FP8_SCALES and kind == "float8_e4m3fn" and array.dtype.kind not in "iu"
        if is_of_fp8 and (layer := name_fp8_kind(shape, array.shape)):
            wide = array.astype(np.float32) if array.itemsize == 1 else array
            return f"{module}{dot}weight_scale", dialect.reshape_fp8_scale(wide, layer)
        if cache and self.old.cache == "FP8":
            attention, which = cache["attention"], cache["which"]
            has_its_layer = f"{attention}{which}_proj.weight" in self._tensors
            return attention + (
                dialect.cache_scale.format(which) if has_its_layer else last
            ), scalar
        return name, array


def invert_scale(q: QuantizedTensor) -> QuantizedTensor:
    """Make a tensor scale that multiplies into one that divides, or the reverse."""
    return replace(q, tensor_scale=_take_reciprocal(q.tensor_scale), divides=not q.divides)


def _to_array(tensor: Any) -> NDArray[Any]:
    if not hasattr(tensor, "dtype"):
        raise CheckpointError(f"it is a {type(tensor).__name__}, not an array or QuantizedTensor")
    is_cupy = not hasattr(tensor, "detach") and is_on_gpu(tensor)
    array = to_numpy(tensor.get() if is_cupy else tensor, "it", CheckpointError)
    if array.dtype.name not in TYPE_NAMES.values():
        raise CheckpointError(f"safetensors has no type for {array.dtype}")
    return array


@np.errstate(all="ignore")
def _take_reciprocal(scale: Any) -> NDArray[np.float32]:
    result = np.asarray(1 / np.asarray(scale, np.float32), np.float32)
    if not (np.isfinite(result) & (result > 0)).all():
        raise NotHeld(f"its scale {scale} has no float32 reciprocal that a server can use")
    return result


def _have_same_values(a: QuantizedTensor, b: QuantizedTensor) -> bool:
    """Compare two tensors that have the same codes and scale bytes."""
    every = np.arange(len(SCALES["ue4m3"]), dtype=np.uint8)
    first, second = (
        q._blocks().steps(every, q.tensor_scale.reshape(-1, 1), q.divides) for q in (a, b)
    )
    return not any((a.scales == byte).any() for byte in every[(first != second).any(0)][::-1])
