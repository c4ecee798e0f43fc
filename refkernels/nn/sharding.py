"""Which part of each of a transformers model's parameters one rank holds."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from layoutalg import CheckpointError, Scheme
from refkernels.nn import parallel
from refkernels.nn.experts import find_stacks, is_llama_4
from refkernels.nn.parallel import Ranks, SplitAlongK, SplitByExpert, SplitByLines

_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
_MLPS = (("gate_proj", "up_proj", "down_proj"), ("up_proj", "down_proj"))
_HEAD_COUNTS = ("num_heads", "num_attention_heads", "num_key_value_heads")


class Sharding:
    """Attention is split by key-value group, an MLP by its inner dim, and experts by expert.

    Every other layer stays whole, and so does one of these that has an unknown part.
    """

    def __init__(self) -> None:
        self.cuts: dict[str, tuple[slice, ...]] = {}
        """By a parameter's name."""
        self._wrappers: dict[str, Callable[[Any], torch.nn.Module]] = {}
        """By a module's name: what makes its part act as the whole."""

    def plan(self, model: Any, ranks: Ranks, schemes: Mapping[str, Scheme | None]) -> None:
        """Choose the cuts of a model that has no weights yet. `schemes` names its packed ones."""
        self._ranks, self._schemes = ranks, schemes
        for name, module in model.named_modules():
            own = {key: p.shape for key, p in module.named_parameters()}
            if find_stacks(module) and not is_llama_4(module):
                self._cut_experts(name, module)
            elif _has_linears(module, _ATTENTION) and hasattr(module, "head_dim"):
                self._cut_attention(name, module, own)
            elif {key.partition(".")[0] for key in own} in map(set, _MLPS):
                layers = _MLPS[not hasattr(module, "gate_proj")]
                # Gemma 3n's sparsity takes a mean over the whole inner dim.
                if _has_linears(module, layers) and not getattr(module, "activation_sparsity", 0):
                    self._cut_pair(name, module, layers, module.down_proj.in_features)
        if not self._wrappers:
            raise CheckpointError(
                f"no layer of {type(model).__name__} is of a kind that can be split, so every "
                "rank would hold the whole model; load it without a mesh"
            )

    def wrap_layers(self, model: Any) -> None:
        """Make each part that was loaded act as the whole layer."""
        for name, wrap in self._wrappers.items():
            model.set_submodule(name, wrap(model.get_submodule(name)))
        if self._wrappers:
            hook = partial(parallel.keep_ranks_in_step, self._ranks)
            model.register_forward_pre_hook(hook, with_kwargs=True)

    def _cut_attention(self, name: str, module: Any, own: dict[str, torch.Size]) -> None:
        others = (key for key in own if key.partition(".")[0] not in (*_ATTENTION, "sinks"))
        if any("." not in key or own[key] != (module.head_dim,) for key in others):
            return  # anything but a norm of each head may mix the heads
        groups = module.k_proj.out_features // module.head_dim
        mine = self._cut_pair(name, module, _ATTENTION, groups)
        if "sinks" in own:
            self.cuts[f"{name}.sinks"] = (_scale_part(mine, own["sinks"][0] // groups),)
        for count in filter(partial(hasattr, module), _HEAD_COUNTS):
            setattr(module, count, getattr(module, count) * (mine.stop - mine.start) // groups)

    def _cut_pair(self, name: str, module: Any, layers: tuple[str, ...], units: int) -> slice:
        """Cut the last layer along k and the others by lines. Gives this rank's units."""
        *firsts, last = layers
        k = getattr(module, last).in_features
        scheme = self._schemes.get(f"{name}.{last}.weight")
        block, width = scheme.block_size if scheme else 1, k // units
        columns = self._ranks.part(k, width, block, what=f"{name}.{last}")
        mine = slice(columns.start // width, columns.stop // width)
        self.cuts[f"{name}.{last}.weight"] = slice(None), columns
        self._wrappers[f"{name}.{last}"] = partial(
            SplitAlongK, part=columns, ranks=self._ranks, k=k
        )
        for layer in firsts:
            lines = _scale_part(mine, getattr(module, layer).out_features // units)
            self.cuts |= {f"{name}.{layer}.{kind}": (lines,) for kind in ("weight", "bias")}
            self._wrappers[f"{name}.{layer}"] = partial(SplitByLines, part=lines, ranks=self._ranks)
        return mine

    def _cut_experts(self, name: str, module: Any) -> None:
        is_packed = all(f"{name}.{stack}" in self._schemes for stack in find_stacks(module))
        if is_packed and not getattr(module, "has_post_expert_norm", False):
            part = self._ranks.part(len(module.down_proj), 1, what=f"the experts of {name}")
            for stack in find_stacks(module):
                self.cuts |= {f"{name}.{stack}{kind}": (part,) for kind in ("", "_bias")}
            self._wrappers[name] = partial(SplitByExpert, part=part, ranks=self._ranks)


def _has_linears(module: torch.nn.Module, layers: tuple[str, ...]) -> bool:
    return all(type(getattr(module, name, None)) is torch.nn.Linear for name in layers)


def _scale_part(part: slice, factor: int) -> slice:
    return slice(part.start * factor, part.stop * factor)
