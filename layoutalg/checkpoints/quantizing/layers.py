"""The one rule that chooses a model's layers to quantize, from their names and shapes."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from layoutalg.checkpoints.config import architectures
from layoutalg.checkpoints.files.stored import Shape, list_some
from layoutalg.checkpoints.read.unclaimed import find_neighbours
from layoutalg.errors import CheckpointError
from layoutalg.scheme import Scheme

_KEPT_BY_DEFAULT = {
    "a router": architectures.ROUTER,
    "an embedding": architectures.EMBEDDING,
    "an output head": architectures.HEAD,
    "part of a vision or audio tower": architectures.TOWER,
}
_ASKED = "left out as asked"
EXPECTED_REASONS = {_ASKED, *_KEPT_BY_DEFAULT}
"""The reasons for keeping a layer in floats that surprise no user."""


class Choice(NamedTuple):
    axes: dict[str, int]
    """The weights to quantize, and the axis of k in each: -1, or -2 if it is transposed."""
    kept: dict[str, str]
    """The other tensors of two or more dims, and why each stays as floats."""
    notes: list[str]


def choose_layers(
    shapes: Mapping[str, Shape],
    config: Mapping[str, Any],
    scheme: Scheme,
    *,
    skip: Sequence[str] = (),
    only: Sequence[str] = (),
) -> Choice:
    """Choose among a model's float tensors. A pattern matches any part of a name.

    Readers run a fused group as one matrix, and a layer's experts as stacks. So each of those is
    quantized whole or not at all.
    """
    for pattern in (*skip, *only):
        if not any(_matches(name, [pattern]) for name in shapes):
            raise CheckpointError(f"the pattern {pattern!r} matches no tensor's name")
    weights = {name: tuple(shape) for name, shape in shapes.items() if len(shape) > 1}
    units = [*architectures.find_experts(weights), *architectures.find_fused_groups(weights)]
    notes = []

    def extend(option: str, patterns: Sequence[str]) -> set[str]:
        named = {name for name in weights if _matches(name, patterns)}
        added = {name for unit in units if not named.isdisjoint(unit) for name in unit} - named
        if added:
            notes.append(
                f"extended {option} to {list_some(sorted(added))}: a fused group, or a layer's "
                "experts, are quantized together or not at all"
            )
        return named | added

    skipped, wanted = extend("--skip", skip), extend("--only", only)
    types, beside = architectures.list_model_types(config), find_neighbours(shapes, shapes)
    is_transposed = str(config.get("model_type")) in architectures.TRANSPOSED_MODELS
    stacks = {name for unit in units for name in unit if len(weights[name]) == 3}
    axes, kept = {}, {}
    for name, shape in weights.items():
        if name in stacks:
            axes[name] = -2 if _is_in_columns(name, shape, config, types) else -1
        elif len(shape) == 2:
            is_layer = is_transposed and architectures.TRANSPOSED_LAYER.fullmatch(name)
            axes[name] = -2 if is_layer else -1
        if name in skipped or (only and name not in wanted):
            kept[name] = _ASKED
        elif name not in axes or not all(shape):
            kept[name] = "neither a matrix nor a stack of experts"
        elif scheme.block_scale and shape[axes[name]] % scheme.block_size:
            kept[name] = f"not whole blocks of {scheme.block_size} along k"
        elif reason := _keep_by_name(name, only):
            kept[name] = reason
        elif not (only or name in stacks or name.endswith(".weight")):
            kept[name] = "not a linear layer's weight"
        elif is_transposed and not only and axes[name] == -1:
            kept[name] = "not transposed, as the model's other layers are"
        elif beside.get(name):
            kept[name] = "beside a tensor that readers could take for its scale"
    for unit in units:
        if not kept.keys().isdisjoint(unit):
            kept |= {
                name: "run as one with a layer that is kept" for name in unit if name not in kept
            }
    if len(kept) == len(weights):
        why = "".join(f"; {name!r} is {reason}" for name, reason in list(kept.items())[:3])
        raise CheckpointError(f"the model has no layer to quantize{why}")
    return Choice({name: axis for name, axis in axes.items() if name not in kept}, kept, notes)


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, f"*{pattern}*") for pattern in patterns)


def _keep_by_name(name: str, only: Sequence[str]) -> str | None:
    """`only` overrides these reasons. But a router must be asked for by name, not by its module."""
    names_routers = _matches(name, [pattern for pattern in only if re.search("gate|rout", pattern)])
    for reason, pattern in _KEPT_BY_DEFAULT.items():
        is_overridden = names_routers if pattern is architectures.ROUTER else only
        if not is_overridden and pattern.fullmatch(name.removesuffix(".weight")):
            return reason
    return None


def _is_in_columns(name: str, shape: Shape, config: Mapping[str, Any], types: set[str]) -> bool:
    """Qwen3-VL's files have either order, which transformers too tells from the shape."""
    if "qwen3_vl_moe" in types:
        k_dim, n_dim = (2, 1) if name.endswith("down_proj") else (1, 2)
        return bool(
            shape[k_dim] == config.get("text_config", {}).get("hidden_size") != shape[n_dim]
        )
    return bool(types & architectures.STACKS_IN_COLUMNS)
