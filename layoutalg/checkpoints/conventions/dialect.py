"""A dialect is the writing half of a convention: which form a weight takes, and the config."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from numpy.typing import NDArray

from layoutalg.checkpoints.config.quantization import Layer, Quantization
from layoutalg.checkpoints.conventions.forms import Form
from layoutalg.checkpoints.files.stored import Entry, Shape

FP8_BLOCK = 128


class Weight(NamedTuple):
    """A quantized weight that is to be written."""

    name: str
    scheme: str
    shape: Shape
    is_transposed: bool
    """Whether its blocks run along the dim before the last."""
    types: set[str]
    """The types of its model."""


class Description(NamedTuple):
    """A model's quantization, in no tool's words."""

    layers: dict[Layer, list[str]]
    """The quantized modules."""
    floats: list[str]
    """The other modules, by names or patterns."""
    cache: str | None
    entries: Mapping[str, Entry]
    """The tensors as they were written."""
    types: set[str]


class Dialect:
    """A subclass sets the first four attributes, and defines `choose_form` and `describe`."""

    name: str
    method: str
    """The `quant_method` of its config."""
    holds: str
    """The weights that it has forms for, in words for an error."""
    layers: Collection[Layer]
    """The layers that its config can describe."""
    caches: Collection[str] = ()
    """The formats of the key-value cache that its config can describe."""
    input_scale = "input_scale"
    """Its name for the scale of an NVFP4 layer's inputs. Scales of other names are reciprocals."""
    scalar: Shape = ()
    """The shape in which it stores one number."""

    def choose_form(self, weight: Weight) -> Form | None:
        raise NotImplementedError

    def describe(self, model: Description) -> dict[str, Any]:
        """Make the `quantization_config`."""
        raise NotImplementedError

    def split(self, weight: Weight) -> dict[str, Any]:
        """Name and index the pieces in which readers expect a tensor. Most stay whole."""
        return {}

    def translate_exclusion(self, pattern: str) -> str | None:
        """Spell a name, a wildcard or a regular expression for the config, if that can be done."""
        return None

    def reshape_fp8_scale(self, scale: NDArray[Any], kind: str) -> NDArray[Any]:
        """Give an FP8 weight's scale this tool's shape. `kind` is from `name_fp8_kind`."""
        return scale.reshape(self.scalar if kind == "fp8" else (len(scale), -1))

    def name_cache_scale(self, attention: str, which: str) -> str:
        """Name the scale of the cached keys or values. `which` is "k" or "v"."""
        return f"{attention}{which}_scale"

    def finish_configs(
        self, config: dict[str, Any], entries: Mapping[str, Entry], kept: Quantization | None
    ) -> tuple[dict[str, dict[str, Any]], list[str]]:
        """Return the config files by name, and notes on them.

        `config` has the `quantization_config`, which is the source's own if that is `kept`.
        """
        return {"config.json": config}, []


def describe_numbers(bits: int, dynamic: bool | str = False, /, **more: Any) -> dict[str, Any]:
    """Describe weights or activations, as both ModelOpt's and compressed-tensors' groups do."""
    return {"dynamic": dynamic, "num_bits": bits, "type": "float", **more}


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
