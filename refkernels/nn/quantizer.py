"""Saving packed weights through transformers' quantizer interface. `loader` loads them."""

import warnings
from copy import copy, deepcopy
from functools import partial, wraps
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.quantizers import HfQuantizer

import layoutalg as la
from layoutalg import CheckpointError, QuantizedTensor
from layoutalg.checkpoints.write.dialects import default_convention
from refkernels.nn import experts, states
from refkernels.nn.deferred import Deferred
from refkernels.nn.packed import PackedWeight, unpack
from refkernels.nn.parallel import Split

NAME = "refkernels"
ALL_EXPERTS_FUNCTIONS.register(NAME, experts.run_experts)


class Quantizer(HfQuantizer):
    """The `hf_quantizer` of a model with packed weights, which saves and dequantizes it."""

    is_trainable = is_compileable = True
    prepared: tuple[dict[str, Tensor], dict[str, str]] | None = None
    """The tensors and the header of one save."""

    def is_serializable(self, **_: Any) -> bool:
        return True

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        for weight in model.parameters():
            if isinstance(weight, PackedWeight):
                unpack(weight, requires_grad=True)
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        if self.prepared is None:
            raise CheckpointError("save a model with packed weights by its own save_pretrained")
        return self.prepared


_save_plainly = PreTrainedModel.save_pretrained


@wraps(_save_plainly)
def _save_pretrained(
    self: Any, save_directory: Any, is_main_process: bool = True, state_dict: Any = None,
    *rest: Any, **options: Any,
) -> Any:  # fmt: skip
    if isinstance(getattr(self, "hf_quantizer", None), Quantizer):
        self = _prepare_copy(self, state_dict)
    return _save_plainly(self, save_directory, is_main_process, state_dict, *rest, **options)


# transformers shows a quantizer neither the `state_dict` argument nor the end of a save. The class
# gets the wrapper, because a method stored on a model would keep its weights alive by a cycle.
PreTrainedModel.save_pretrained = _save_pretrained


def _prepare_copy(original: Any, given: dict[str, Any] | None) -> Any:
    """Make a shallow copy of a model, which transformers saves as `layoutalg.save` would.

    The copy has its own config to describe the files in, since other models may share the original.
    """
    model = copy(original)
    model.config, model.hf_quantizer = deepcopy(original.config), None
    vars(model.config).pop("quantization_config", None)
    if getattr(model, "_hf_peft_config_loaded", False):
        return model  # only the adapter is saved
    tensors = revert_names(model, _gather_state(model, given))
    packed = {name: q for name, q in tensors.items() if isinstance(q, QuantizedTensor)}
    if not packed:
        return model
    config = model.config.to_dict() | {"dtype": str(model.dtype).removeprefix("torch.")}
    shapes = {name: q.shape for name, q in packed.items()}
    scheme = la.Scheme.named(packed[min(packed)].scheme_name)
    convention = default_convention(scheme, shapes, config)
    state: dict[str, Tensor] = {}
    metadata: dict[str, str] = {}
    with TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        try:
            la.save(folder, tensors, convention, config=config)
        except CheckpointError as error:  # as after a write that changed a shared tensor scale
            la.save(folder, tensors, "layoutalg", config=config)
            warnings.warn(f"saved in a form that only refkernels loads: {error}", stacklevel=3)
        written = la.load(folder)
        model.config.quantization_config = written.config["quantization_config"]
        for path in written.files:
            with safe_open(path, "pt") as file:
                state |= {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
                metadata |= file.metadata() or {}
    model._weight_conversions = []  # the names are already reverted
    model.hf_quantizer = Quantizer(None)
    model.hf_quantizer.prepared = state, metadata
    return model


def attach(model: Any) -> None:
    """Make a transformers model run its packed experts on our kernels, and save through us."""
    if not isinstance(getattr(model, "hf_quantizer", None), Quantizer):
        model.hf_quantizer = Quantizer(None)
    # The copy shares the model's layers. The model itself would make a cycle, and be freed late.
    vars(model).pop("get_memory_footprint", None)
    model.get_memory_footprint = partial(_count_bytes, copy(model))
    for module in model.modules():
        stacks = experts.find_stacks(module) if hasattr(module, "has_gate") else ()
        if any(isinstance(getattr(module, name), PackedWeight) for name in stacks):
            module.config._experts_implementation_internal = NAME


def _count_bytes(model: torch.nn.Module, return_buffers: bool = True) -> int:
    """transformers' `get_memory_footprint`, which would count a packed weight's floats."""
    held = *model.parameters(), *(model.buffers() if return_buffers else ())
    parts = (x.operands()[:3] if isinstance(x, PackedWeight) else [x] for x in held)
    return sum(x.nbytes for part in parts for x in part)


def revert_names(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """The model's tensors as its checkpoint names and cuts them. Quantized ones stay so."""

    def defer(name: str, q: QuantizedTensor) -> Any:
        return Deferred.of(name, q.shape, lambda: q)

    given = {n: defer(n, x) if isinstance(x, QuantizedTensor) else x for n, x in state.items()}
    reverted = revert_weight_conversion(model, given)
    return {name: x.read() if isinstance(x, Deferred) else x for name, x in reverted.items()}


def _gather_state(model: Any, given: dict[str, Any] | None) -> dict[str, Any]:
    """The state with each packed weight as a `QuantizedTensor`, and each tied weight once."""
    if any(isinstance(module, Split) for module in model.modules()):
        raise CheckpointError("a rank holds only its share of this model; save the whole one")
    own, tied = model.state_dict(keep_vars=True), model.all_tied_weights_keys
    state = own if given is None else given
    if offloaded := [name for name, x in state.items() if x.is_meta]:
        raise CheckpointError(f"{offloaded[0]!r} is offloaded; save a model that is in memory")
    dropped = {name for name in tied if own.get(name) is own.get(tied[name])}
    dropped.update(model._keys_to_ignore_on_save or ())
    state = {
        name: x.quantized().to_rows() if isinstance(x, PackedWeight) else x.detach().cpu()
        for name, x in state.items()
        if name not in dropped
    }
    states.fold_flat_weights(state)
    states.rename_experts(state)
    return state
