"""A dialect is the writing half of a convention: which form a weight takes, and the config."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from numpy.typing import NDArray

from layoutalg.checkpoints.config import patterns
from layoutalg.checkpoints.config.quantization import Layer, Quantization
from layoutalg.checkpoints.files.stored import Entry, Shape
from layoutalg.checkpoints.forms import Form
from layoutalg.errors import CheckpointError

FP8_BLOCK = 128
Entries = Mapping[str, Entry]
Json = dict[str, Any]


class NotHeld(CheckpointError):
    """A convention cannot hold something. The message ends with the way out."""

    def __str__(self) -> str:
        return f"{self.args[0]}; the convention 'layoutalg' holds any tensor"


class Weight(NamedTuple):
    """A tensor to write, and its model's types. A transposed one has k before its last dim."""

    name: str
    scheme: str
    shape: Shape
    is_transposed: bool
    types: set[str]


class Description(NamedTuple):
    """A written model's quantization, in no tool's words."""

    layers: dict[Layer, list[str]]
    """The quantized modules."""
    floats: list[str]
    """The other modules, by names or patterns."""
    cache: str | None
    entries: Entries
    types: set[str]


class Dialect:
    """A subclass sets the first four attributes, and defines `choose_form` and `describe`."""

    name: str
    method: str
    """The `quant_method` of the config."""
    holds: str
    """The weights that have a form, in words for an error."""
    layers: Collection[Layer]
    caches: Collection[str] = ()
    """The layers, and the formats of the key-value cache, that the config can describe."""
    input_scale, cache_scale = "input_scale", "{0}_scale"
    """The names of the scales of an NVFP4 layer's inputs, and of the cached "k" or "v"."""
    scalar: Shape = ()
    """The shape in which one number is stored."""
    translate_exclusion = staticmethod(patterns.to_wildcards)

    def choose_form(self, weight: Weight) -> Form | None:
        raise NotImplementedError

    def describe(self, model: Description) -> Json:
        """Make the `quantization_config`."""
        raise NotImplementedError

    def split(self, weight: Weight) -> dict[str, Any]:
        """Name and index the pieces in which readers expect a tensor. Most stay whole."""
        return {}

    def reshape_fp8_scale(self, scale: NDArray[Any], kind: str) -> NDArray[Any]:
        """Give an FP8 weight's scale this tool's shape. `kind` is from `name_fp8_kind`."""
        return scale.reshape(self.scalar if kind == "fp8" else (len(scale), -1))

    def finish_configs(
        self, config: Json, entries: Entries, said: Quantization, notes: list[str]
    ) -> dict[str, Json]:
        """Return the config files by name, and add to `notes`. `said` describes the weights."""
        return {"config.json": config}

    def can_hold(self, name: str, scheme: str, shape: Shape, types: set[str]) -> bool:
        """Say whether there is a form for a weight, whole or in pieces."""
        weight = Weight(name, scheme, shape, False, types)
        piece = weight._replace(shape=shape[-2:]) if self.split(weight) else weight
        return self.choose_form(piece) is not None


def describe_numbers(bits: int, dynamic: bool | str = False, /, **more: Any) -> Json:
    """Describe weights or activations, as both ModelOpt's and compressed-tensors' groups do."""
    return {"dynamic": dynamic, "num_bits": bits, "type": "float", **more}


FP8_NUMBERS = {
    "fp8-channel": describe_numbers(8, strategy="channel"),
    "fp8-token": describe_numbers(8, True, strategy="token"),
    "fp8-block": describe_numbers(8, strategy="block", block_structure=[FP8_BLOCK, FP8_BLOCK]),
}


def name_fp8_kind(weight: Shape, scale: Shape) -> str | None:
    """Name the FP8 layer that has a weight and a scale of these shapes."""
    if len(weight) != 2:
        return None
    rows, columns = (-(-extent // FP8_BLOCK) for extent in weight)
    if scale in ((weight[0],), (weight[0], 1)) and weight[0] > 1:
        return "fp8-channel"
    if scale in ((rows, columns), (rows, 1, columns, 1)):
        return "fp8-block"
    return "fp8" if set(scale) <= {1} else None
