"""Which part of each of a transformers model's parameters one rank holds."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from refkernels.nn.layers import is_llama_4, stacks_of
from refkernels.nn.parallel import Ranks, SplitAlongK, SplitByExpert, SplitByLines
from refkernels.nn.skeleton import Skeleton

_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
_MLPS = (("gate_proj", "up_proj", "down_proj"), ("up_proj", "down_proj"))
_HEAD_COUNTS = ("num_heads", "num_attention_heads", "num_key_value_heads")


class Sharding:
    """Attention is split by key-value group, an MLP by its inner dim, and experts by expert.

    Whatever else a model has, and any of those with parts that it does not know, stays whole.
    """

    def __init__(self, skeleton: Skeleton, ranks: Ranks) -> None:
        self.cuts: dict[str, tuple[slice, ...]] = {}
        """By a parameter's name."""
        self.wrappers: dict[str, Callable[[Any], torch.nn.Module]] = {}
        """By a module's name: what makes its part act as the whole."""
        self._skeleton, self._ranks = skeleton, ranks
        for name, module in skeleton.model.named_modules():
            own = {key: p.shape for key, p in module.named_parameters()}
            if stacks_of(module) and not is_llama_4(module):
                self._experts(name, module)
            elif _has(module, _ATTENTION) and hasattr(module, "head_dim"):
                self._attention(name, module, own)
            elif {key.partition(".")[0] for key in own} in map(set, _MLPS):
                layers = _MLPS[not hasattr(module, "gate_proj")]
                # Gemma 3n's sparsity takes a mean over the whole inner dim.
                if _has(module, layers) and not getattr(module, "activation_sparsity", 0):
                    self._pair(name, module, layers, module.down_proj.in_features)
        if not self.wrappers:
            warnings.warn(
                f"no layer of {type(skeleton.model).__name__} is of a kind that can be split, "
                "so every rank holds the whole model",
                stacklevel=3,
            )

    def _attention(self, name: str, module: Any, own: dict[str, torch.Size]) -> None:
        others = (key for key in own if key.partition(".")[0] not in (*_ATTENTION, "sinks"))
        if any("." not in key or own[key] != (module.head_dim,) for key in others):
            return  # anything but a norm of each head may mix the heads
        groups = module.k_proj.out_features // module.head_dim
        mine = self._pair(name, module, _ATTENTION, groups)
        if "sinks" in own:
            self.cuts[f"{name}.sinks"] = (_scaled(mine, own["sinks"][0] // groups),)
        for count in filter(partial(hasattr, module), _HEAD_COUNTS):
            setattr(module, count, getattr(module, count) * (mine.stop - mine.start) // groups)

    def _pair(self, name: str, module: Any, layers: tuple[str, ...], units: int) -> slice:
        """Cut the last layer along k and the others by lines. Gives this rank's units."""
        *firsts, last = layers
        k = getattr(module, last).in_features
        block, width = self._skeleton.block_size(f"{name}.{last}.weight"), k // units
        columns = self._ranks.part(k, width, block, what=f"{name}.{last}")
        mine = slice(columns.start // width, columns.stop // width)
        self.cuts[f"{name}.{last}.weight"] = slice(None), columns
        self.wrappers[f"{name}.{last}"] = partial(SplitAlongK, part=columns, ranks=self._ranks, k=k)
        for layer in firsts:
            lines = _scaled(mine, getattr(module, layer).out_features // units)
            self.cuts |= {f"{name}.{layer}.{kind}": (lines,) for kind in ("weight", "bias")}
            self.wrappers[f"{name}.{layer}"] = partial(SplitByLines, part=lines, ranks=self._ranks)
        return mine

    def _experts(self, name: str, module: Any) -> None:
        if self._skeleton.is_quantized(f"{name}.down_proj"):
            part = self._ranks.part(len(module.down_proj), 1, what=f"the experts of {name}")
            for stack in stacks_of(module):
                self.cuts |= {f"{name}.{stack}{kind}": (part,) for kind in ("", "_bias")}
            self.wrappers[name] = partial(SplitByExpert, part=part, ranks=self._ranks)


def _has(module: torch.nn.Module, layers: tuple[str, ...]) -> bool:
    return all(type(getattr(module, name, None)) is torch.nn.Linear for name in layers)


def _scaled(part: slice, factor: int) -> slice:
    return slice(part.start * factor, part.stop * factor)
