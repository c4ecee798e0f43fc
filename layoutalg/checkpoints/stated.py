"""What a checkpoint says of its own quantization, in any of the places and words that tools use."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, NamedTuple

from layoutalg.checkpoints.json_file import object_at, parse_object
from layoutalg.errors import CheckpointError

KEY = "quantization_config"
MODELOPT_FILE = "hf_quant_config.json"
OUR_METHOD = "layoutalg"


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
"""By ModelOpt's names for them."""


@dataclass(frozen=True)
class Stated:
    config: dict[str, Any] = field(default_factory=dict)
    """config.json."""
    modelopt_file: dict[str, Any] = field(default_factory=dict)
    header: dict[str, str] = field(default_factory=dict)
    """The metadata of the weights files."""
    names: Collection[str] = ()
    """Of the tensors in those files."""

    def before_conversion(self) -> "Stated":
        """The `layoutalg` convention's config holds the statement that it replaced."""
        ours = object_at(self.config, KEY)
        if ours.get("quant_method") != OUR_METHOD:
            return self
        config = with_statement(self.config, object_at(ours, "converted_from"))
        return Stated(config, object_at(ours, MODELOPT_FILE), self.header, self.names)

    @cached_property
    def in_header(self) -> dict[str, Any]:
        with suppress(CheckpointError):  # a header's values are free text
            return _flat(parse_object(self.header.get(KEY, ""), KEY))
        return {}

    @cached_property
    def in_folder(self) -> dict[str, Any]:
        """config.json's statement, completed by ModelOpt's own file unless another tool made it."""
        places = [(KEY,), ("text_config", KEY), *((key,) for key in _older_keys(self.config))]
        stated = _flat(next(filter(None, (object_at(self.config, *at) for at in places)), {}))
        if self.modelopt_file and method_of(stated) in ("", "modelopt"):
            given = {key: value for key, value in stated.items() if value}
            return _flat(self.modelopt_file) | given | {"quant_method": "modelopt"}
        return stated

    @property
    def fields(self) -> dict[str, Any]:
        return self.in_folder or self.in_header

    @property
    def method(self) -> str:
        return method_of(self.fields)

    def is_by(self, tool: str) -> bool:
        return tool in (method_of(self.in_header), method_of(self.in_folder))

    @property
    def ignored(self) -> list[str]:
        """Names and patterns of the modules that are not quantized."""
        keys = ("ignore", "exclude_modules", "exclude", "modules_to_not_convert", "ignored_layers")
        return [each for key in keys for each in _strings(self.fields.get(key))]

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

    @property
    def settings(self) -> dict[str, Any]:
        """Those that are in force, and do not follow from the tensors."""
        return {
            key: value
            for key, value in self.fields.items()
            if value and re.search("kv_cache|sparsity|transform", key)
        }

    @property
    def rotates_activations(self) -> bool:
        """compressed-tensors' rotations that are not folded into weights apply at run time."""
        transforms = repr(self.fields.get("transform_config"))
        return bool(re.search(r"'location': '(input|output)'", transforms))

    def inputs_of(self, module: str, bits: int) -> str | None:
        """How the inputs of a layer are said to be quantized, given the bits of its weights.

        It is `FLOATS` if they are said not to be, and None if nothing is said.
        """
        fields = self.fields
        layers = object_at(fields, "quantized_layers")
        layer = next((object_at(layers, m) for m in lineage(module) if m in layers), fields)
        algorithm = ALGORITHMS.get(str(layer.get("quant_algo")).upper())
        if algorithm and algorithm.weights.startswith("fp8") == (bits == 8):
            return algorithm.inputs or FLOATS
        if self.method == "fp8" and fields.get("activation_scheme", "dynamic") == "dynamic":
            return "fp8-group" if fields.get("weight_block_size") else "fp8-token"
        if "global_quant_config" in fields:
            return _quarks_inputs(fields, module)
        group = object_at(self._group_of(module, bits))
        if numbers := object_at(group, "input_activations"):
            return _inputs_named(numbers)
        return FLOATS if object_at(group, "weights") else None

    def _group_of(self, module: str, bits: int) -> Any:
        """A module's name goes before a pattern, and a pattern before a class such as Linear.

        Failing those, a group may name a module that holds this one, or be the only one that fits.
        """
        groups = [each for each in self._groups if each[0] in (None, bits)]
        found = [group for _, targets, _, group in groups if module in targets]
        found += [g for _, _, patterns, g in groups if any(p.match(module) for p in patterns)]
        found += [group for _, targets, _, group in groups if "Linear" in targets]
        found += [
            group for _, targets, _, group in groups if not targets.isdisjoint(lineage(module))
        ]
        found += [group for *_, group in groups if len(groups) == 1]
        return found[0] if found else None

    @cached_property
    def _groups(self) -> list[tuple[Any, set[str], list[re.Pattern[str]], Any]]:
        """The bits of each one's weights, its targets, the patterns among those, and itself."""
        groups = []
        for group in object_at(self.fields, "config_groups").values():
            targets = _strings(object_at(group).get("targets"))
            try:
                patterns = [re.compile(t[3:]) for t in targets if t.startswith("re:")]
            except re.error as error:
                raise CheckpointError(
                    f"the config's target {error.pattern!r} is not a regular expression: {error}"
                ) from None
            bits = object_at(group, "weights").get("num_bits")
            groups.append((bits, set(targets), patterns, group))
        return groups


def method_of(statement: dict[str, Any]) -> str:
    method = str(statement.get("quant_method") or "").lower().replace("_", "-")
    is_modelopt = method.startswith("modelopt") or (not method and "quant_algo" in statement)
    return "modelopt" if is_modelopt else method


def with_statement(config: dict[str, Any], statement: dict[str, Any]) -> dict[str, Any]:
    """The config with this `quantization_config`, or with none if it is empty."""
    return {k: v for k, v in (config | {KEY: statement}).items() if k != KEY or statement}


def without_statements(config: dict[str, Any]) -> dict[str, Any]:
    gone = {KEY, *_older_keys(config)}
    rest = {key: value for key, value in config.items() if key not in gone}
    if KEY in object_at(config, "text_config"):
        rest["text_config"] = with_statement(config["text_config"], {})
    return rest


def lineage(module: str) -> list[str]:
    """A module, then those that hold it."""
    parts = module.split(".")
    return [".".join(parts[:end]) for end in range(len(parts), 0, -1)]


def _older_keys(config: dict[str, Any]) -> list[str]:
    """Early compressed-tensors' and MLX's. Something else of the user's may have such a name."""
    signs = {"quant_method", "quant_algo", "bits"}
    return [
        k for k in ("compression_config", "quantization") if signs & object_at(config, k).keys()
    ]


def _flat(statement: dict[str, Any]) -> dict[str, Any]:
    """ModelOpt's own file, and some copies of it, nest the fields."""
    return statement | object_at(statement, "quantization")


def _strings(value: Any) -> list[str]:
    values = value if isinstance(value, list) else [value]
    return [each for each in values if isinstance(each, str) and each]


def _quarks_inputs(fields: dict[str, Any], module: str) -> str:
    layers = object_at(fields, "layer_quant_config")
    own = (object_at(layers, pattern) for pattern in layers if fnmatchcase(module, pattern))
    numbers = object_at(next(own, object_at(fields, "global_quant_config")), "input_tensors")
    names = {"fp4": "mxfp4", "fp8_e4m3": "fp8-token" if numbers.get("is_dynamic") else "fp8"}
    kind = str(numbers.get("dtype"))
    return names.get(kind, kind) if numbers else FLOATS


def _inputs_named(numbers: dict[str, Any]) -> str:
    kind, bits, group = numbers.get("type"), numbers.get("num_bits"), numbers.get("group_size")
    if (kind, bits) == ("float", 4):
        return "mxfp4" if group == 32 else "nvfp4"
    if (kind, bits) == ("float", 8) and group in (None, 128):
        return "fp8-group" if group else "fp8-token" if numbers.get("dynamic") else "fp8"
    return f"{bits}-bit {kind}"
