"""Feeds a checkpoint to transformers' `from_pretrained`, and packs the weights that come out."""

from collections.abc import Callable, Collection
from copy import deepcopy
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.integrations.accelerate import get_device
from transformers.quantizers import register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

import layoutalg as la
from layoutalg import CheckpointError, QuantizedTensor
from layoutalg.checkpoints.read.checkpoint import Checkpoint
from refkernels.nn import experts, quantizer, states
from refkernels.nn.deferred import Deferred
from refkernels.nn.packed import pack
from refkernels.nn.parallel import Ranks
from refkernels.nn.sharding import Sharding
from refkernels.operators.weights import as_tensor

_ACTIVATION_SCALES = r"[._](input|input_global|output|[qkv]|prob)_scale$"
"""Activations and the key-value cache are not quantized here, so these go unused."""


class _Floats:
    """A tensor that is read when transformers indexes it, as a slice of safetensors is."""

    def __init__(self, read: Callable[[], Tensor]) -> None:
        self._read = read

    def __getitem__(self, _: Any) -> Tensor:
        return self._read()


class _Config(QuantizationConfigMixin):
    """Carries a `Loader` through `from_pretrained`, which makes its quantizer from a config."""

    def __init__(self, loader: Any = None) -> None:
        self.quant_method, self.loader = quantizer.NAME, loader

    def __deepcopy__(self, memo: Any) -> "_Config":
        return _Config()

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": self.quant_method}  # the inherited one would copy the checkpoint


@register_quantizer(quantizer.NAME)
class _Handover(quantizer.Quantizer):
    def __new__(cls, config: _Config, **_: Any) -> Any:
        return config.loader


class Loader(quantizer.Quantizer):
    """One load of a checkpoint, as the quantizer that transformers calls meanwhile.

    The floats named in `unread` stay `Deferred` in the model.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        ranks: Ranks | None = None,
        activations: str | None = None,
        unread: Collection[str] = (),
    ) -> None:
        super().__init__(_Config(self), pre_quantized=False)
        self.schemes: dict[str, la.Scheme | None] = {}
        """By the name of each parameter that arrives deferred. It is None for floats."""
        self._checkpoint, self._ranks, self._activations = checkpoint, ranks, activations
        self._sharding, self._unread = Sharding(), unread
        self._shapes: dict[str, Any] = {}
        self._failure: ValueError | None = None
        self._scheme_of: dict[str, la.Scheme | None] = {}
        sources = {name: _Floats(partial(self._read_floats, name)) for name in checkpoint}
        states.fold_flat_weights(sources)
        states.rename_experts(sources)
        self._sources = {name: self._defer(name, source) for name, source in sources.items()}

    def load(self, **options: Any) -> Any:
        """The model. The options are those of transformers' `from_pretrained`."""
        folder = self._checkpoint.folder
        config, options = _read_config(self._checkpoint, options)
        if options.get("dtype") in (None, "auto"):
            options["dtype"] = config.dtype or torch.float32
        if (folder / "generation_config.json").is_file():
            generation = transformers.GenerationConfig.from_pretrained(folder)
        else:
            generation = transformers.GenerationConfig.from_model_config(config)
        ours = {"output_loading_info": True, "ignore_mismatched_sizes": True}
        try:
            model, report = _find_model_class(config).from_pretrained(
                None,
                config=config,
                state_dict=self._sources,
                quantization_config=self.quantization_config,
                **{"generation_config": generation} | options | ours,
            )
        except RuntimeError as error:  # transformers keeps only the text of a conversion's error
            raise self._failure or error from None
        self._check_report(model, report, options.get("ignore_mismatched_sizes", False))
        model.name_or_path = model.config.name_or_path = str(folder)
        self._sharding.wrap_layers(model)
        return (model, report) if options.get("output_loading_info") else model

    def validate_environment(self, device_map: Any = None, **_: Any) -> None:
        self._device_map = device_map

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        self._model, self._shapes = model, {n: x.shape for n, x in model.state_dict().items()}
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, _ACTIVATION_SCALES}

    def update_weight_conversions(self, steps: list[Any], *_: Any, **__: Any) -> list[Any]:
        """Note which parameter each deferred tensor is renamed to, and return the steps."""
        model = self._model
        if any(map(experts.is_llama_4, model.modules())):  # quantizers store its experts one by one
            for step in get_checkpoint_conversion_mapping("qwen2_moe"):
                sides = step.source_patterns, step.target_patterns
                sources, targets = ([p.removeprefix("mlp.") for p in side] for side in sides)
                operations = [*step.operations, loading.Transpose(1, 2)]
                steps = [*steps, loading.WeightConverter(sources, targets, operations)]
        renamings = [step for step in steps if isinstance(step, loading.WeightRenaming)]
        converters = [step for step in steps if isinstance(step, loading.WeightConverter)]
        expected, prefix = model.state_dict(), model.base_model_prefix
        for name, scheme in self._scheme_of.items():
            target = loading.rename_source_key(name, renamings, converters, prefix, expected)[0]
            self.schemes[name if name in expected and target not in expected else target] = scheme
        if self._ranks:
            self._sharding.plan(model, self._ranks, self.schemes)
        return steps

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        """Whether this parameter must pass through `convert`."""
        return param_name in self.schemes or param_name in self._sharding.cuts

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        scheme = self.schemes.get(param_name)
        return (scheme.bits + 1) / 8 if scheme else float(param.element_size())

    def get_quantize_ops(self) -> Any:
        return self

    def postprocess_model(self, model: Any, **_: Any) -> None:
        """Leave an ordinary model, since transformers refuses to cast one that `is_quantized`."""
        model.hf_quantizer, model.is_quantized = quantizer.Quantizer(None), False
        del model.config.quantization_config, self._model  # a loader is freed late, by a cycle

    def convert(self, tensors: dict[str, Any], *, model: Any, **_: Any) -> dict[str, Tensor]:
        """The last of transformers' steps for some parameters: read, cut and pack them."""
        try:
            return {
                name: self._finish(model, name, x[0] if isinstance(x, list) else x)
                for name, x in tensors.items()
            }
        except ValueError as error:
            self._failure = self._failure or error
            raise
        finally:
            self._checkpoint._release()

    def _read_floats(self, name: str) -> Tensor:
        checkpoint = self._checkpoint
        applies_scale = f"{name}_scale" in self._shapes  # the model itself, as in BitNet
        floats = as_tensor(checkpoint.stored(name) if applies_scale else checkpoint[name]).clone()
        checkpoint._release()
        return floats

    def _defer(self, name: str, source: Any) -> Any:
        if isinstance(source, QuantizedTensor):
            shape, read, kind = source.shape, lambda: source, source.scheme_name
        elif name not in self._checkpoint:  # the bias of an `Experts`, under its new name
            return source
        elif (entry := self._checkpoint._entries[name]).convention:
            shape, read, kind = entry.shape, partial(self._checkpoint.__getitem__, name), entry.kind
        elif name in self._unread:
            shape, read, kind = entry.shape, partial(self._read_floats, name), None
        else:
            return source
        self._scheme_of[name] = la.Scheme.named(kind) if kind else None
        return Deferred.of(name, shape, read)

    def _finish(self, model: Any, name: str, tensor: Any) -> Tensor:
        wanted, cut = model.get_parameter_or_buffer(name), self._sharding.cuts.get(name)
        dtype = torch.promote_types(tensor.dtype, wanted.dtype)  # some stay in float32
        if isinstance(tensor, Deferred) and self._unread:
            return torch.nn.Parameter(tensor, requires_grad=False)
        values = tensor.read() if isinstance(tensor, Deferred) else tensor
        if isinstance(values, QuantizedTensor) and values.ndim == 3:
            # Files hold a stack as [experts, n, k], whichever way round the model has it.
            k_first = experts.is_transposed(model.get_submodule(name.rpartition(".")[0]))
            fits, fits_flipped = values.shape == wanted.shape, values.T.shape == wanted.shape
            if fits_flipped and not (fits and k_first == (values.axis == 1)):
                values = values.T
        if tuple(values.shape) != wanted.shape:
            raise _make_shape_error(name, values.shape, wanted.shape)
        values = values[cut] if cut else values
        if isinstance(values, QuantizedTensor):
            weight = pack(values, dtype, tensor.device, self._activations)
            # transformers offloads to the disk only what safetensors can hold under one name.
            is_offloaded = self._device_map and get_device(self._device_map, name) == "disk"
            return weight.contiguous() if is_offloaded else weight
        return values.to(tensor.device, dtype, copy=True, memory_format=torch.contiguous_format)

    def _check_report(self, model: Any, report: dict[str, Any], allow_mismatches: bool) -> None:
        for name, x in model.state_dict().items():  # under a quantizer, 5.17 checks no shape
            if x.shape != self._shapes[name] and name not in self._sharding.cuts:
                raise _make_shape_error(name, x.shape, self._shapes[name])
        if report["mismatched_keys"] and not allow_mismatches:
            raise _make_shape_error(*min(report["mismatched_keys"]))
        if missing := sorted(report["missing_keys"]):
            more = f" and {len(missing) - 1} more tensors" if missing[1:] else ""
            raise CheckpointError(f"the checkpoint lacks {missing[0]!r}{more}")
        if unused := self.schemes.keys() & report["unexpected_keys"]:
            raise CheckpointError(
                f"the quantized tensor {min(unused)!r} fits no module of {type(model).__name__}"
            )


def _make_shape_error(name: str, found: Any, wanted: Any) -> CheckpointError:
    return CheckpointError(
        f"the checkpoint gives {name!r} the shape {tuple(found)}, and config.json {tuple(wanted)}"
    )


def _read_config(checkpoint: Checkpoint, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The config with the options that change it applied, and the other options."""
    if not checkpoint.config:
        raise CheckpointError(f"a model needs its config.json, and {checkpoint.folder} has none")
    rest: dict[str, Any] = options | {"trust_remote_code": False}
    dtype, config = rest.pop("dtype", None), rest.pop("config", None)
    if config is None:
        config, rest = transformers.AutoConfig.from_pretrained(
            checkpoint.folder, return_unused_kwargs=True, **rest
        )
    config = deepcopy(config)
    for part in (config, *(getattr(config, name) for name in config.sub_configs)):
        getattr(part, "__dict__", {}).pop("quantization_config", None)
    return config, {name: x for name, x in rest.items() if name in options} | {"dtype": dtype}


def _find_model_class(config: Any) -> Any:
    """The class that the config names, or else the one that generates text."""
    for name in config.architectures or ():
        if hasattr(kind := getattr(transformers, name, None), "_from_config"):
            return kind
    for task in ("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "CAUSAL_LM"):
        if type(config) in (classes := getattr(transformers, f"MODEL_FOR_{task}_MAPPING")):
            return classes[type(config)]
    raise CheckpointError(
        f"config.json names no class of transformers in 'architectures', and no "
        f"{config.model_type!r} model generates text"
    )
