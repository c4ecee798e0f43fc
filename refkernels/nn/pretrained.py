"""`from_pretrained`."""

import os
import re
import warnings
from collections import defaultdict
from typing import Any

import torch

import layoutalg as la
from layoutalg import CheckpointError
from refkernels.dispatch import tensors
from refkernels.nn import layers
from refkernels.nn.parallel import Ranks
from refkernels.nn.sharding import Sharding
from refkernels.nn.skeleton import Cut, Skeleton
from refkernels.problem.product import float_type

_PLAIN_LINEARS = ("FalconLinear", "Conv1D")
"""Those that compute what `torch.nn.Linear` does, with a `forward` of their own."""
_NOT_WEIGHTS = re.compile(r".*[._]((input|input_global|output|[qkv]|prob)_scale|inv_freq)")
"""Activations and the key-value cache are not quantized here, so their scales have no use."""


def from_pretrained(
    path: str | os.PathLike[str],
    *,
    dtype: Any = None,
    device: Any = None,
    mesh: Any = None,
    convention: str | None = None,
    revision: str | None = None,
) -> Any:
    """The transformers model of a checkpoint, with its quantized weights left packed.

    `path`, `convention` and `revision` are `layoutalg.load`'s. The tensors that are not quantized
    take `dtype`, by default the config's. With a `mesh` of `torch.distributed`, each rank keeps
    its share of the attention heads, the MLPs and the experts, and all get the same logits.
    """
    ranks = None if mesh is None else Ranks(mesh)
    device = device if device is not None else ranks.device if ranks else "cpu"
    if dtype not in (None, "auto"):
        dtype = getattr(torch, float_type(tensors.as_dtype(dtype), "dtype").name)
    checkpoint = la.load(path, convention, revision=revision)
    skeleton = Skeleton(checkpoint, None if dtype == "auto" else dtype, device)
    _check_unused(skeleton)
    sharding = Sharding(skeleton, ranks) if ranks else None
    cuts, model = sharding.cuts if sharding else {}, skeleton.model

    packed = defaultdict(list)
    for target in skeleton.sources:
        if skeleton.is_quantized(target):
            owner, _, name = target.rpartition(".")
            packed[owner].append(name)
        else:
            skeleton.fill(target, cuts.get(target, ()))
    skeleton.tie()
    for owner, names in packed.items():
        model.set_submodule(owner, _replacement(skeleton, owner, names, cuts).to(device))
    _check_missing(skeleton)
    for owner, wrapped in sharding.wrappers.items() if sharding else ():
        model.set_submodule(owner, wrapped(model.get_submodule(owner)))
    if any(map(skeleton.is_quantized, model.all_tied_weights_keys)):
        model.config.tie_word_embeddings, model.all_tied_weights_keys = False, {}
    return model.eval()


def _replacement(
    skeleton: Skeleton, owner: str, names: list[str], cuts: dict[str, Cut]
) -> torch.nn.Module:
    module = skeleton.model.get_submodule(owner)

    def weight(name: str) -> la.QuantizedTensor:
        return skeleton.quantized(f"{owner}.{name}", cuts.get(f"{owner}.{name}", ()))

    if empty := [n for n, value in module.state_dict().items() if value.is_meta and n not in names]:
        raise CheckpointError(f"the checkpoint lacks '{owner}.{empty[0]}'")
    kind = type(module)
    if names == ["weight"] and (
        kind.forward is torch.nn.Linear.forward or kind.__name__ in _PLAIN_LINEARS
    ):
        linear = layers.Linear(weight("weight"), module.bias)
        linear.weight.dtype = module.weight.dtype
        return linear
    stacks = layers.stacks_of(module)
    if stacks and sorted(names) == sorted(stacks):
        return layers.like(module, *map(weight, stacks))
    why = "its other stack is not quantized" if stacks else f"it belongs to a {kind.__name__}"
    raise CheckpointError(
        f"the quantized tensor {skeleton.sources[f'{owner}.{names[0]}'].every[0]!r} fits no "
        f"module: {why}, and only linear layers and whole layers of experts stay packed"
    )


def _check_unused(skeleton: Skeleton) -> None:
    entries, model = skeleton.checkpoint._entries, skeleton.model
    spare = "|".join(model._keys_to_ignore_on_load_unexpected or ())
    unused = [
        name
        for name in skeleton.unused
        if not (_NOT_WEIGHTS.fullmatch(name) or (spare and re.search(spare, name)))
    ]
    for name in unused:
        if entries[name].convention:
            raise CheckpointError(
                f"the quantized tensor {name!r} fits no module of {type(model).__name__}"
            )
    if unused:
        warnings.warn(f"{type(model).__name__} has no use for {_some(unused)}", stacklevel=3)


def _check_missing(skeleton: Skeleton) -> None:
    if missing := [name for name, value in skeleton.model.state_dict().items() if value.is_meta]:
        raise CheckpointError(f"the checkpoint lacks {_some(missing)}")


def _some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:3])) + f" and {len(names) - 3} more" * (len(names) > 3)
