"""Quantizing a whole model: which layers, and which of them share a tensor scale."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from layoutalg.checkpoints.checkpoint import Checkpoint, quantization_config
from layoutalg.checkpoints.encoding import EMBEDDING, TOWERS
from layoutalg.checkpoints.stored import Entry
from layoutalg.errors import CheckpointError, QuantizationError
from layoutalg.quant.quantizer import FLOAT_NAMES, check_method, largest_magnitude, quantize
from layoutalg.scheme import Scheme

_KEPT = {
    "an embedding": EMBEDDING.pattern,
    "an output head": r"(.*\.)?(lm_head|score|classifier|qa_outputs|proj_out|head)(\..*)?|output"
    r"|cls\..*|vocab_projector",
    "a router": r"(.*\.)?(router(\..*)?|gate|shared_expert_gate|ffn_gate_inp)",
    "part of a vision or audio tower": rf"(.*\.)?({'|'.join(TOWERS)})\..*",
}
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt")
_FUSED = re.compile(r"(.*\.)(?:([qkv]_proj|w[qkv]|attn_[qkv])|(gate_proj|up_proj|w1|w3))\.weight")


def reasons_to_keep(
    model: Checkpoint, scheme: Scheme, skip: Sequence[str], only: Sequence[str]
) -> dict[str, str | None]:
    """For each tensor of two or more dims, why it stays as it is. None where it is quantized."""
    if model.convention or quantization_config(model.config):
        raise CheckpointError(
            "the model is quantized already; start from its float weights, or use `convert`"
        )
    for pattern in (*skip, *only):
        if not any(_matches(name, [pattern]) for name in model):
            raise CheckpointError(f"the pattern {pattern!r} matches no tensor's name")
    transposed = model.config.get("model_type") in _CONV1D_MODELS
    reasons = {
        name: _reason(entry, scheme, skip, only, transposed)
        for name, entry in model._entries.items()
        if len(entry.shape) > 1
    }
    if None not in reasons.values():
        why = "".join(f"; {name!r} is {reason}" for name, reason in list(reasons.items())[:3])
        raise CheckpointError(f"the model has no layer to quantize{why}")
    return reasons


def quantized_tensors(
    model: Checkpoint,
    chosen: Sequence[str],
    scheme: Scheme,
    method: str,
    importance: Mapping[str, Any],
) -> Iterator[tuple[str, Any]]:
    """Every tensor in turn, with the chosen ones quantized."""
    check_method(scheme, method, weighted=bool(importance))
    if unknown := importance.keys() - set(model):
        raise CheckpointError(f"there is an importance for {min(unknown)!r}, and no such weight")
    # Servers run q, k and v as one matrix under one tensor scale, and likewise gate and up.
    groups = defaultdict(list)
    for name in chosen:
        groups[_group(name) if scheme.tensor_scale else name].append(name)
    group_of = {name: group for group in groups.values() for name in group}
    peaks: dict[str, float] = {}
    for name in model:
        if name not in group_of:
            yield name, model[name]
            continue
        culprit = name
        try:
            if name not in peaks and len(group_of[name]) > 1:
                for culprit in group_of[name]:
                    peaks[culprit] = float(largest_magnitude(model[culprit], -1, scheme))
            amax = max(peaks[other] for other in group_of[name]) if name in peaks else None
            culprit, weights = name, importance.get(name)
            yield name, quantize(model[name], scheme, method, importance=weights, amax=amax)
        except QuantizationError as error:
            raise QuantizationError(f"{culprit!r}: {error}") from None


def _group(name: str) -> object:
    match = _FUSED.fullmatch(name)
    return (match[1], bool(match[2])) if match else name


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, f"*{pattern}*") for pattern in patterns)


def _reason(
    entry: Entry, scheme: Scheme, skip: Sequence[str], only: Sequence[str], transposed: bool
) -> str | None:
    name = entry.name
    if _matches(name, skip) or (only and not _matches(name, only)):
        return "left out as asked"
    if entry.kind not in FLOAT_NAMES or len(entry.shape) != 2 or not entry.size:
        return "not a matrix of floats"
    if scheme.block_scale and entry.shape[-1] % scheme.block_size:
        return f"not whole blocks of {scheme.block_size} along k"
    if only:
        return None
    for reason, pattern in _KEPT.items():
        if re.fullmatch(pattern, name.removesuffix(".weight")):
            return reason
    if transposed:
        return "stored as [k, n], which only GPT-2's own layers read"
    return None if name.endswith(".weight") else "not a linear layer's weight"
