"""Packed weights in a state dict, and the flat form of one, which is only plain tensors.

A flat weight is its buffers and its statement's bytes, under `<name>.packed`, `<name>.scales`,
`<name>.tensor_scale` and `<name>.statement`. `Linear` and `Experts` save it, so that safetensors
takes their state.
"""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from layoutalg import QuantizedTensor
from refkernels.errors import MatmulError
from refkernels.nn.experts import is_transposed
from refkernels.nn.packed import BUFFERS, PackedWeight, is_stored_alike, pack, unpack
from refkernels.operators import weights

_PARTS = (*BUFFERS, "statement")


def flatten_weight(name: str, weight: PackedWeight) -> dict[str, Tensor]:
    """The name itself gets an empty tensor, so that a loader of floats refuses the state for its
    shape. transformers would otherwise fill the missing weight at random."""
    text = torch.frombuffer(bytearray(weight.statement.encode()), dtype=torch.uint8)
    parts = zip(_PARTS, (*weight.operands()[:3], text), strict=True)
    return {name: torch.empty(0)} | {f"{name}.{part}": tensor for part, tensor in parts}


def fold_flat_weights(state: dict[str, Any], prefix: str = "") -> None:
    """Replace each flat weight in a state by its `QuantizedTensor`."""
    ends = (key.rpartition(".") for key in state if key.startswith(prefix))
    names = [name for name, _, part in ends if part == "tensor_scale" and f"{name}.packed" in state]
    for name in names:
        try:
            if missing := [part for part in _PARTS if f"{name}.{part}" not in state]:
                raise MatmulError(f"Missing key {name}.{missing[0]}")
            packed, scales, factor, text = (state.pop(f"{name}.{p}")[...].cpu() for p in _PARTS)
            statement = bytes(text.tolist()).decode()
            state[name] = weights.from_operands(packed, scales, factor, statement)
        except (ValueError, TypeError) as error:
            raise MatmulError(f"cannot load the quantized weight {name!r}: {error}") from None


def rename_experts(state: dict[str, Any], kept: Mapping[str, Any] = {}) -> None:
    """Give the folded stacks of each `Experts` the names that transformers' own module has."""
    for key, up in list(state.items()):
        owner = key.removesuffix("up.weight")
        if isinstance(up, QuantizedTensor) and up.ndim == 3 and owner != key and key not in kept:
            gated = up.shape[1] != state[f"{owner}down.weight"].shape[2]
            for old, new in ("up", "gate_up_proj" if gated else "up_proj"), ("down", "down_proj"):
                state[owner + new] = state.pop(f"{owner}{old}.weight")
                if f"{owner}{old}.bias" in state:
                    state[f"{owner}{new}_bias"] = state.pop(f"{owner}{old}.bias")


def _would_round(old: Tensor, new: Any) -> bool:
    """Whether `old` is a packed weight, and `new` holds floats other than its own."""
    if not isinstance(old, PackedWeight) or isinstance(new, PackedWeight):
        return False
    fits = isinstance(new, Tensor) and new.shape == old.shape and not (old.is_meta or new.is_meta)
    return fits and not torch.equal(old.clone(), new.to(old.device, old.dtype))


def load_packed_weights(
    module: torch.nn.Module, state: dict[str, Any], prefix: str, *reports: Any
) -> None:
    """A hook before `load_state_dict`, by which a layer takes a weight of any scheme or layout."""
    errors, own = reports[-1], dict(module.named_parameters(prefix[:-1], remove_duplicate=False))
    try:
        fold_flat_weights(state, prefix)
    except MatmulError as error:
        errors.append(str(error))
    rename_experts(state, own)
    for key, old in own.items():
        new, (path, _, name) = state.get(key), key.removeprefix(prefix).rpartition(".")
        owner = module.get_submodule(path)
        if isinstance(new, PackedWeight) and not (is_stored_alike(old, new) and not old.is_meta):
            device, q = new.device, new.quantized()
        elif isinstance(new, QuantizedTensor):
            device, q = "cpu", new.T if is_transposed(owner) else new
        else:
            if _would_round(old, new):  # such as the trained copy of a layer in a PEFT adapter
                warnings.warn("packed weights that load other floats become floats", stacklevel=1)
                unpack(old, requires_grad=False)
            continue
        if q.shape != old.shape:
            errors.append(f"{key!r} has shape {q.shape}, and the layer {tuple(old.shape)}")
            state[key] = old
            continue
        activations = getattr(old, "activations", None)
        state[key] = pack(q, old.dtype, device if old.is_meta else old.device, activations)
        # A weight that learns stays in floats, and PyTorch copies the values into it.
        if old.is_meta or not (old.requires_grad or is_stored_alike(old, state[key])):
            setattr(owner, name, state[key])
