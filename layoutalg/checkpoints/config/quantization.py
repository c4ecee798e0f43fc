"""A checkpoint's quantization config, in any of the places and words that tools use."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from layoutalg.caching import cached_property
from layoutalg.checkpoints.config import patterns
from layoutalg.checkpoints.files.json_file import object_at, parse_object
from layoutalg.checkpoints.files.locating import MODELOPT_FILE
from layoutalg.errors import CheckpointError

KEY, LAYER_LIST, COMFY_MARK = "quantization_config", "_quantization_metadata", ".comfy_quant"
SIGNATURE = "layoutalg.convention"
"""The header's key under which `save` names the convention that it wrote."""
INPUT_SCALES = ("input_scale", "input_global_scale")


class Layer(NamedTuple):
    """How a layer is quantized.

    Weights are "nvfp4", "mxfp4", "fp8" (one scale), "fp8-channel" or "fp8-block" (128 x 128).
    Inputs are None for floats, "nvfp4" or "fp8" with a stored scale, or one of `DYNAMIC`.
    """

    weights: str
    inputs: str | None = None


DYNAMIC = ("fp8-token", "fp8-group", "mxfp4")
"""The kinds of inputs whose scales are found at run time."""

FLOATS = "float"
"""Inputs that are said not to be quantized, as opposed to those of which nothing is said."""

ALGORITHMS = {
    "NVFP4": Layer("nvfp4", "nvfp4"),
    "W4A16_NVFP4": Layer("nvfp4"),
    "W4A8_NVFP4_FP8": Layer("nvfp4", "fp8"),
    "MXFP4": Layer("mxfp4", "mxfp4"),
    "W4A16_MXFP4": Layer("mxfp4"),
    "W4A8_MXFP4_FP8": Layer("mxfp4", "fp8"),
    "FP8": Layer("fp8", "fp8"),
    "FP8_PER_CHANNEL_PER_TOKEN": Layer("fp8-channel", "fp8-token"),
    "FP8_PB_WO": Layer("fp8-block"),
}
"""ModelOpt's names for layers."""


@dataclass(frozen=True)
class Quantization:
    """Everything that a checkpoint says of how it was quantized."""

    config: dict[str, Any] = field(default_factory=dict)
    modelopt_file: dict[str, Any] = field(default_factory=dict)
    header: dict[str, str] = field(default_factory=dict)
    """The metadata of the weights files."""
    names: Collection[str] = ()
    """The names of the tensors in those files."""

    def undo_conversion(self) -> "Quantization":
        """Restore the config that a conversion to the `layoutalg` convention has put aside."""
        ours = object_at(self.config, KEY)
        if "layoutalg" not in (ours.get("convention"), ours.get("quant_method")):
            return self
        config = with_quantization(self.config, object_at(ours, "converted_from"))
        return replace(self, config=config, modelopt_file=object_at(ours, MODELOPT_FILE))

    @cached_property
    def in_header(self) -> dict[str, Any]:
        with suppress(CheckpointError):  # a header's values are free text
            return _flatten(parse_object(self.header.get(KEY, ""), KEY))
        return {}

    @cached_property
    def in_folder(self) -> dict[str, Any]:
        """config.json's fields, completed by ModelOpt's own file unless another tool wrote them."""
        places = [(KEY,), ("text_config", KEY), *((key,) for key in _find_older_keys(self.config))]
        fields = _flatten(next(filter(None, (object_at(self.config, *at) for at in places)), {}))
        if self.modelopt_file and name_method(fields) in ("", "modelopt"):
            given = {key: value for key, value in fields.items() if value}
            return _flatten(self.modelopt_file) | given | {"quant_method": "modelopt"}
        return fields

    @property
    def fields(self) -> dict[str, Any]:
        return self.in_folder or self.in_header

    @property
    def method(self) -> str:
        return name_method(self.fields)

    def list_marks(self) -> set[str]:
        """List the conventions that the configs, the headers and the tensors' names point to."""
        marks = {name_method(self.in_header), name_method(self.in_folder)}
        if "modelopt" in marks:
            marks.add("modelopt-swizzled")
        # ComfyUI adds a tensor to each layer, or a list of layers, which ModelOpt may write too.
        is_listed = LAYER_LIST in self.header and name_method(self.in_header) != "modelopt"
        if is_listed or any(name.endswith(COMFY_MARK) for name in self.names):
            marks.add("comfy-kitchen")
        return marks

    @property
    def may_be_swizzled(self) -> bool:
        """ModelOpt's step that may swizzle leaves these keys, whether it did so or not."""
        return KEY in self.header or LAYER_LIST in self.header

    @property
    def excluded(self) -> list[str]:
        """Names and patterns of the modules that are not quantized."""
        keys = ("ignore", "exclude_modules", "exclude", "modules_to_not_convert", "ignored_layers")
        return [each for key in keys for each in _list_strings(self.fields.get(key))]

    @property
    def cache(self) -> str | None:
        """The key-value cache's format: "FP8" for one stored scale, or some other name."""
        scheme = self.fields.get("kv_cache_quant_algo") or self.fields.get("kv_cache_scheme")
        if not isinstance(scheme, dict):
            return None if not scheme or str(scheme).lower() == "none" else str(scheme).upper()
        is_plain = scheme.get("strategy") in (None, "tensor") and not scheme.get("dynamic")
        if is_plain and scheme.get("type", "float") == "float":
            return "FP8" if scheme.get("num_bits", 8) == 8 else "NVFP4"
        return str(scheme)

    @cached_property
    def fp8_block(self) -> list[Any]:
        """The lines and columns that share a scale in an FP8 layer. Empty if none are given."""
        blocks = [object_at(group, "weights").get("block_structure") for group in self._groups]
        given = (self.fields.get("weight_block_size"), *blocks)
        return next((block for block in given if isinstance(block, list)), [])

    @cached_property
    def rotates_activations(self) -> bool:
        """compressed-tensors' rotations that are not folded into weights apply at run time."""
        transforms = repr(self.fields.get("transform_config"))
        return bool(re.search(r"'location': '(input|output)'", transforms))

    def find_inputs(self, module: str, bits: int) -> str | None:
        """Find how the inputs of a layer are quantized, given the bits of its weights.

        The result is `FLOATS` if they are said not to be, and None if nothing is said.
        """
        fields = self.fields
        layers = object_at(fields, "quantized_layers")
        layer = next((object_at(layers, m) for m in list_holders(module) if m in layers), fields)
        algorithm = ALGORITHMS.get(str(layer.get("quant_algo")).upper())
        if algorithm and algorithm.weights.startswith("fp8") == (bits == 8):
            return algorithm.inputs or FLOATS
        if self.method == "fp8" and fields.get("activation_scheme", "dynamic") == "dynamic":
            return "fp8-group" if fields.get("weight_block_size") else "fp8-token"
        if "global_quant_config" in fields:
            return _find_quarks_inputs(fields, module)
        group = self._find_group(module, bits)
        if numbers := object_at(group, "input_activations"):
            return _name_inputs(numbers)
        return FLOATS if object_at(group, "weights") else None

    def _find_group(self, module: str, bits: int) -> Any:
        """A module's name goes before a pattern, and a pattern before a class such as Linear.

        Failing those, a group may name a module that holds this one, or be the only one that fits.
        """
        groups = [each for each in self._targets if each[0] in (None, bits)]
        found = [group for _, names, _, group in groups if module in names]
        for _, _, regexes, group in groups:
            if any(patterns.matches_any(regex, [module]) for regex in regexes):
                found.append(group)
        for wanted in (["Linear"], list_holders(module)):
            found += [group for _, names, _, group in groups if not names.isdisjoint(wanted)]
        found += [group for *_, group in groups if len(groups) == 1]
        return found[0] if found else None

    @property
    def _groups(self) -> list[Any]:
        return list(object_at(self.fields, "config_groups").values())

    @cached_property
    def _targets(self) -> list[tuple[Any, set[str], list[str], Any]]:
        """For each group, its weights' bits, its targets, the patterns among those, and itself."""
        found = []
        for group in self._groups:
            names = _list_strings(object_at(group).get("targets"))
            regexes = [name for name in names if name.startswith(patterns.REGEX)]
            if bad := [regex for regex in regexes if not patterns.to_regex(regex)]:
                raise CheckpointError(f"the config's target {bad[0]!r} is not a regular expression")
            found.append((object_at(group, "weights").get("num_bits"), set(names), regexes, group))
        return found


def name_method(fields: dict[str, Any]) -> str:
    method = str(fields.get("quant_method") or "").lower().replace("_", "-")
    is_modelopt = method.startswith("modelopt") or (not method and "quant_algo" in fields)
    return "modelopt" if is_modelopt else method


def with_quantization(config: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    """Return the config with this `quantization_config`, or with none if it is empty."""
    return {key: value for key, value in (config | {KEY: fields}).items() if key != KEY or fields}


def without_quantization(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config with no word of quantization in any place."""
    gone = {KEY, *_find_older_keys(config)}
    rest = {key: value for key, value in config.items() if key not in gone}
    if KEY in object_at(config, "text_config"):
        rest["text_config"] = with_quantization(config["text_config"], {})
    return rest


def list_holders(module: str) -> list[str]:
    """List a module, and then the modules that hold it."""
    parts = module.split(".")
    return [".".join(parts[:end]) for end in range(len(parts), 0, -1)]


def _find_older_keys(config: dict[str, Any]) -> list[str]:
    """Find early compressed-tensors' key and MLX's. A user's own field may have such a name."""
    signs, keys = {"quant_method", "quant_algo", "bits"}, ("compression_config", "quantization")
    return [key for key in keys if signs & object_at(config, key).keys()]


def _flatten(fields: dict[str, Any]) -> dict[str, Any]:
    """ModelOpt's own file, and some copies of it, nest the fields."""
    return fields | object_at(fields, "quantization")


def _list_strings(value: Any) -> list[str]:
    values = value if isinstance(value, list) else [value]
    return [each for each in values if isinstance(each, str) and each]


def _find_quarks_inputs(fields: dict[str, Any], module: str) -> str:
    layers = object_at(fields, "layer_quant_config")
    own = (object_at(layers, pattern) for pattern in layers if fnmatchcase(module, pattern))
    numbers = object_at(next(own, object_at(fields, "global_quant_config")), "input_tensors")
    names = {"fp4": "mxfp4", "fp8_e4m3": "fp8-token" if numbers.get("is_dynamic") else "fp8"}
    kind = str(numbers.get("dtype"))
    return names.get(kind, kind) if numbers else FLOATS


def _name_inputs(numbers: dict[str, Any]) -> str:
    kind, bits, group = numbers.get("type"), numbers.get("num_bits"), numbers.get("group_size")
    if (kind, bits) == ("float", 4):
        return "mxfp4" if group == 32 else "nvfp4"
    if (kind, bits, group) == ("float", 8, 128):
        return "fp8-group"
    if (kind, bits, group) == ("float", 8, None):
        return "fp8-token" if numbers.get("dynamic") else "fp8"
    return f"{bits}-bit {kind}"
