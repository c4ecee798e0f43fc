"""Tensors to the arrays and the config that a convention stores."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutalg.checkpoints import forms
from layoutalg.checkpoints.conventions import comfy_kitchen, compressed_tensors, modelopt, native
from layoutalg.checkpoints.safetensors_file import DTYPES
from layoutalg.errors import CheckpointError
from layoutalg.quant.codecs import SCALES
from layoutalg.quant.placement import is_on_gpu
from layoutalg.quant.tensor import QuantizedTensor

_TOOLS = {tool.NAME: tool for tool in (modelopt, compressed_tensors)}
WRITABLE = (*_TOOLS, native.NAME)
_HOLDS_ALL = f"; the convention {native.NAME!r} holds any tensor"
_WEIGHT_SCALES = ("weight_scale", "weight_scale_inv", "weight_packed", "qweight", "_weight_qdata")
_CACHE_SCALES = ("k_scale", "v_scale")
_TIED_HEADS = {
    "lm_head": "",
    "cls.predictions.decoder": "cls.predictions.bias",
    "vocab_projector": "vocab_projector.bias",
}
"""Each with a tensor that shows the model to have it."""
TOWERS = ("vision_tower", "visual", "vision_model", "audio_tower", "multi_modal_projector")
EMBEDDING = re.compile(
    r"(.*\.)?(\w*(embed|embd|emb_|_emb|relative_attention_bias)\w*|wte|wpe|shared)"
)


class Encoder:
    """Takes a model's tensors one at a time, and notes what its config must say."""

    def __init__(self, convention: str, is_nvfp4: Callable[[str], bool]) -> None:
        """`is_nvfp4` tells that of any name, whether or not its tensor has come yet."""
        if convention not in WRITABLE:
            raise CheckpointError(
                f"cannot write the convention {convention!r}; choose from {', '.join(WRITABLE)}"
            )
        self.convention, self._tool = convention, _TOOLS.get(convention)
        self._is_nvfp4 = is_nvfp4
        self.inexact: list[str] = []
        """The tensors whose values change."""
        self.widened: list[str] = []
        """Those in one of GGUF's other block types, which safetensors lacks."""
        self.described: dict[str, dict[str, Any]] = {}
        self._cautions: list[str] = []
        self._schemes: dict[str, str] = {}
        self._matrices: list[str] = []
        self._names: set[str] = set()

    def encode(self, name: str, tensor: Any) -> dict[str, NDArray[Any]]:
        if not isinstance(name, str) or name == "__metadata__":
            raise CheckpointError(f"{name!r} cannot be a tensor's name")
        try:
            if isinstance(tensor, QuantizedTensor):
                arrays = self._weight(name, tensor.to("cpu"))
            else:
                arrays = self._array(name, tensor)
        except ValueError as error:
            raise CheckpointError(f"cannot save {name!r}: {error}") from None
        names = {name, *arrays}
        if clash := names & self._names:
            raise CheckpointError(
                f"cannot save {name!r}: another tensor is stored as {min(clash)!r}"
            )
        self._names |= names
        return {key: np.asarray(array, order="C") for key, array in arrays.items()}

    def config(self, source: dict[str, Any], unchanged: bool) -> dict[str, Any] | None:
        """The `quantization_config`, given the one that came with the tensors."""
        if source.get("quant_method") == native.NAME:
            source = source.get("converted_from") or {}
        if not self._schemes:
            return source if self._foreign_scales() else None
        if self._tool is None:
            return {"quant_method": native.NAME, "converted_from": source if unchanged else {}}
        if unchanged and source.get("quant_method") == self.convention:
            return source
        if foreign := self._foreign_scales():
            raise CheckpointError(
                f"{foreign[0]!r} belongs to a layer in another format, such as FP8, which a new "
                f"{self.convention} config cannot describe{_HOLDS_ALL}"
            )
        modules = defaultdict(list)
        for name, scheme in self._schemes.items():
            module, scale = name.removesuffix(".weight"), self._tool.INPUT_SCALE
            modules[scheme, bool({f"{module}.{scale}", f"{module}_{scale}"} & self._names)].append(
                module
            )
        self._cautions = list(self._what_readers_miss())
        return dict(self._tool.config(modules, self._ignored(self._tool.anywhere)))

    def _ignored(self, anywhere: Callable[[str], str]) -> list[str]:
        """The linear layers that stay floats, as a reader that builds the model will name them."""
        floats = {name.removesuffix(".weight") for name in self._matrices}
        # A tied head has no weight of its own, and transformers renames a tower's modules.
        floats |= {head for head, sign in _TIED_HEADS.items() if not sign or sign in self._names}
        floats |= {
            anywhere(tower)
            for tower in TOWERS
            if any(tower in name for name in floats) and not any(tower in n for n in self._schemes)
        }
        return sorted(module for module in floats if f"{module}.weight" not in self._schemes)

    def _what_readers_miss(self) -> Iterator[str]:
        """Of a config that is written anew."""
        if cache := sorted(n for n in self._names if n.rpartition(".")[2] in _CACHE_SCALES):
            yield f"the new config has no quantized key-value cache, so {_some(cache)} goes unused"
        if tables := [n for n in self._schemes if EMBEDDING.fullmatch(n.removesuffix(".weight"))]:
            yield (
                f"{_some(tables)} is an embedding, and other readers of {self.convention} take "
                "only linear layers as quantized; they will not load it"
            )
        experts = [
            n for n, scheme in self._schemes.items() if scheme == "nvfp4" and ".experts." in n
        ]
        if experts and self._tool is compressed_tensors:
            yield (
                f"transformers 5.27 ignores the tensor scale of experts such as {experts[0]!r}, "
                "and so loads them wrongly; it loads mxfp4 rightly"
            )

    def warnings(self) -> Iterator[str]:
        yield from self._cautions
        if self.inexact:
            yield (
                f"the conversion is not exact: {self.convention} stores the reciprocal of the "
                f"tensor scale, which changes values of {_some(self.inexact)} by up to 3e-7 of "
                "their size"
            )
        if self.widened:
            yield f"safetensors lacks the GGUF type of {_some(self.widened)}: saved as float32"

    def _foreign_scales(self) -> list[str]:
        parts = (name.rpartition(".") for name in self._names)
        return sorted(
            module + dot + last
            for module, dot, last in parts
            if last in _WEIGHT_SCALES and f"{module}{dot}weight" not in self._schemes
        )

    def _weight(self, name: str, q: QuantizedTensor) -> dict[str, NDArray[Any]]:
        self._schemes[name] = q.scheme.name
        if self._tool is None:
            self.described[name] = native.description(q)
            return native.written(name, q)
        form = self._tool.WRITTEN.get((q.scheme.name, q.ndim))
        if form is None:
            held = " and ".join(f"{ndim}-D {scheme}" for scheme, ndim in self._tool.WRITTEN)
            raise CheckpointError(
                f"it is {q.ndim}-D {q.scheme}, and {self.convention} is written for "
                f"{held}{_HOLDS_ALL}"
            )
        if q.axis != q.ndim - 1:
            raise CheckpointError(
                f"its blocks run along dim {q.axis}, and {self.convention} needs an [n, k] weight; "
                f"save its transpose{_HOLDS_ALL}"
            )
        if q.shape[-1] % q.scheme.block_size:
            raise CheckpointError(
                f"k={q.shape[-1]} is not whole blocks, and {self.convention} cannot record "
                f"padding{_HOLDS_ALL}"
            )
        factors = np.unique(q.tensor_scale)
        if factors.size != 1:
            raise CheckpointError(
                f"it has {factors.size} different tensor scales, and {self.convention} holds one; "
                f"save its parts under names of their own{_HOLDS_ALL}"
            )
        q = replace(q.to_rows(), tensor_scale=factors.reshape(()))
        if q.divides != form.divides:
            q, before = inverted(q), q
            if not _same_values(q, before):
                self.inexact.append(name)
        return forms.written(form, name, q)

    def _array(self, name: str, tensor: Any) -> dict[str, NDArray[Any]]:
        array = tensor.get() if is_on_gpu(tensor) else tensor
        if not isinstance(array, np.ndarray | np.generic):
            raise CheckpointError(
                f"it is a {type(array).__name__}, not an array or QuantizedTensor"
            )
        if kind := (array.dtype.metadata or {}).get("gguf"):
            from layoutalg.checkpoints import gguf_file  # which imports the gguf package

            array = gguf_file.decoded(np.asarray(array), kind)
            self.widened.append(name)
        if array.dtype.name not in {dtype.name for dtype in DTYPES.values()}:
            raise CheckpointError(f"safetensors has no type for {array.dtype}")
        if name.endswith(comfy_kitchen.MARK):  # it would make the reordered codes pass for comfy's
            return {}
        if array.ndim == 2 and name.endswith(".weight"):
            self._matrices.append(name)
        # The two tools' scales of a layer's inputs are reciprocals too.
        module, dot, last = name.rpartition(".")
        others = {tool.INPUT_SCALE for tool in _TOOLS.values() if tool is not self._tool}
        if self._tool and last in others and self._is_nvfp4(f"{module}{dot}weight"):
            shape = self._tool.FORMS[0].tensor_scale_shape
            return {module + dot + self._tool.INPUT_SCALE: _reciprocal(array).reshape(shape)}
        return {name: np.asarray(array)}


def inverted(q: QuantizedTensor) -> QuantizedTensor:
    """With a tensor scale that divides in place of one that multiplies, or the reverse."""
    return replace(q, tensor_scale=_reciprocal(q.tensor_scale), divides=not q.divides)


def _some(names: list[str]) -> str:
    return repr(names[0]) + f" and {len(names) - 1} more" * (len(names) > 1)


def _reciprocal(scale: Any) -> NDArray[np.float32]:
    with np.errstate(divide="ignore", over="ignore"):
        result = np.asarray(1 / np.asarray(scale, np.float32), np.float32)
    if not np.isfinite(result).all():
        raise CheckpointError(f"its scale {scale} has no float32 reciprocal{_HOLDS_ALL}")
    return result


def _same_values(a: QuantizedTensor, b: QuantizedTensor) -> bool:
    """For two tensors with the same codes and scale bytes."""
    every = np.arange(len(SCALES["ue4m3"]), dtype=np.uint8)
    first, second = (q._blocks().steps(every, q.tensor_scale, q.divides) for q in (a, b))
    return not any((a.scales == byte).any() for byte in every[first != second][::-1])
