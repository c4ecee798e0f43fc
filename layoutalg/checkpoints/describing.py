"""A new `quantization_config`, from the files as they were written, and what readers will miss."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from layoutalg.checkpoints import architectures, tools
from layoutalg.checkpoints.architectures import EMBEDDING, HEAD, LLAMA_4, TOWERS
from layoutalg.checkpoints.checkpoint import Checkpoint
from layoutalg.checkpoints.encoding import some
from layoutalg.checkpoints.stated import DYNAMIC, Layer, Stated, lineage
from layoutalg.checkpoints.stored import Entry
from layoutalg.checkpoints.tools import COMPRESSED, HOLDS_ALL, MODELOPT, Description, Tool
from layoutalg.errors import CheckpointError

_INPUT_SCALES = (MODELOPT.input_scale, COMPRESSED.input_scale)


def described(
    written: Checkpoint, tool: Tool, source: Stated, types: set[str]
) -> tuple[dict[str, Any], list[str]]:
    """The config and its warnings. The source's statement adds what no tensor shows."""
    entries, warnings = written._entries, []
    layers, unstated = {}, []
    for name, entry in entries.items():
        if entry.convention or entry.is_foreign:
            layers[name], is_whole = _layer(entry, entries, tool, source)
            unstated += [name] * (not is_whole)
    if unstated:
        warnings.append(
            f"the source quantizes the activations of {some(unstated)}, and the new config leaves "
            f"them as floats: their scale is missing, or {tool.name} has no such scheme"
        )
    modules: dict[Layer, dict[str, None]] = defaultdict(dict)
    for name, layer in layers.items():
        modules[layer][_module(entries[name])] = None
    cache = source.cache if source.cache in tool.caches else None
    floats = _floats(entries, layers, source, types, renames=tool is COMPRESSED)
    config = tool.config(Description({k: list(v) for k, v in modules.items()}, floats, cache))
    others = {k: v for k, v in source.settings.items() if not (cache and "kv_cache" in k)}
    if source.method == tool.name:
        config |= others
    else:
        warnings += [f"the new config leaves behind the source's setting {key!r}" for key in others]
    scales = [name for name in entries if name.endswith((".k_scale", ".v_scale"))]
    if scales and not any("kv_cache" in key for key in config):
        warnings.append(
            f"the new config has no quantized key-value cache, so {some(scales)} goes unused"
        )
    warnings += _what_servers_miss(entries, layers)
    if tool is COMPRESSED:
        warnings += _what_transformers_misses(entries, layers, types)
    return config, warnings


def doubts(written: Checkpoint) -> Iterator[str]:
    """What anyone who loads the files should know, whatever their config."""
    entries = written._entries.values()
    if names := [entry.name for entry in entries if entry.problem or entry.is_a_doubtful_weight]:
        first = written._entries[names[0]]
        yield f"{some(names)} may not be read as meant: {first.problem or first.doubt}"
    if names := [entry.name for entry in entries if is_unusable_scale(entry)]:
        yield f"{some(names)} is zero or not finite, which gives NaN in a server"


def is_unusable_scale(entry: Entry) -> bool:
    """Calibration leaves such a scale of the activations in an expert that it never reaches."""
    if not entry.name.endswith(_INPUT_SCALES) or "float" not in entry.kind:
        return False
    scale = np.asarray(entry.read(), np.float32)
    return not (np.isfinite(scale) & (scale > 0)).all()


def _module(entry: Entry) -> str:
    """A stack of experts, such as `experts.down_proj`, is a parameter of its module."""
    module, _, last = entry.name.rpartition(".")
    return module if module and (last == "weight" or len(entry.shape) > 2) else entry.name


def _layer(
    entry: Entry, entries: dict[str, Entry], tool: Tool, source: Stated
) -> tuple[Layer, bool]:
    """What the layer is, and whether that is all that the source said of it."""
    module, weights = _module(entry), None
    if entry.convention == tool.name:
        weights = entry.kind
    elif entry.kind == "float8_e4m3fn" and entry.unapplied == (f"{module}.weight_scale",):
        weights = tools.fp8_kind(entry.shape, entries[entry.unapplied[0]].shape)
    is_fp8 = entry.kind.startswith("float8")
    said = source.inputs_of(module, 8 if is_fp8 else 4)
    starts = (f"{module}.", f"{entry.name}_")
    if any(start + end in entries for start in starts for end in _INPUT_SCALES):
        choices: list[str | None] = ["fp8" if said == "fp8" or weights != "nvfp4" else "nvfp4"]
    else:
        choices = [said, None] if said in DYNAMIC else [None]
    for inputs in choices:
        if (layer := Layer(weights or "", inputs)) in tool.layers:
            return layer, bool(inputs or not said)
    inputs = f"{choices[0] or 'float'} inputs"
    raise CheckpointError(
        f"{min(entry.unapplied, default=entry.name)!r} belongs to a layer in another format "
        f"({weights or entry.kind} weights and {inputs}), which a new {tool.name} config cannot "
        f"describe{HOLDS_ALL}"
    )


def _floats(
    entries: dict[str, Entry],
    layers: dict[str, Layer],
    source: Stated,
    types: set[str],
    *,
    renames: bool,
) -> list[str]:
    """The layers that stay floats, as a reader that builds the model will name them.

    A reader that `renames` modules, as transformers does, keeps the ends of their names.
    """
    quantized = {holder for name in layers for holder in lineage(_module(entries[name]))}
    ends = {end for module in quantized for end in _ends(module)} if renames else set()
    floats = set(architectures.tied_heads(entries, types))
    if any(module.endswith(".lm_head") for module in quantized):
        floats.remove("lm_head")  # servers would take it for that head
    for name, entry in entries.items():
        if name in layers or len(entry.shape) < 2 or (entry.doubt and not entry.unapplied):
            continue
        if len(entry.shape) == 2 and name.endswith(".weight"):
            floats.add(module := _module(entry))
            if renames and not module.endswith((".embed_tokens", "lm_head")):
                floats.update(islice((f"*.{e}" for e in _ends(module) if e not in ends), 1))
        elif len(entry.shape) == 3 and re.search("expert|moe", name) and "scale" not in name:
            # Servers ask after the module of a stack, or after each expert in it.
            floats |= {_module(entry), f"{_module(entry)}.*"}
    floats |= {match[0] for name in floats if (match := re.match(r".*\.experts(?=\.\d)", name))}
    # transformers renames a tower's modules.
    floats |= {f"*{tower}*" for tower in TOWERS if any(tower in name for name in floats)}
    # The source may name what has no tensor here, such as a layer in a file of its own.
    floats.update(filter(None, map(tools.as_wildcards, source.ignored)))
    return sorted(
        name
        for name in floats - quantized
        if "*" not in name or not fnmatch.filter(quantized, name.replace("[", "[[]"))
    )


def _ends(module: str) -> Iterator[str]:
    """What follows each dot, shortest first, and then the whole name."""
    parts = module.split(".")
    return (".".join(parts[start:]) for start in reversed(range(len(parts))))


def _what_servers_miss(entries: dict[str, Entry], layers: dict[str, Layer]) -> Iterator[str]:
    modules = {name: _module(entries[name]) for name in layers}
    if tables := [
        n for n, m in modules.items() if EMBEDDING.fullmatch(m) and not HEAD.fullmatch(m)
    ]:
        yield (
            f"{some(tables)} is an embedding, and other readers take only linear layers as "
            "quantized; they will not load it"
        )
    unlike, apart = [], []
    for group in architectures.fused_groups(entries):
        if len({layers.get(name) for name in group}) > 1:
            unlike.append(group)
        elif entries[group[0]].kind == "nvfp4":
            factors = {entries[name].parts[-1].array().tobytes() for name in group}
            apart += [group] * (len(factors) > 1)
    for groups, cause, way_out in (
        (unlike, "are not quantized alike", "quantize all of them or none"),
        (apart, "have different tensor scales", "quantize them with one tensor_scale"),
    ):
        if groups:
            more = f" (as do {len(groups) - 1} more groups)" * (len(groups) > 1)
            yield (
                f"{' and '.join(map(repr, groups[0]))} {cause}{more}, and a server that runs "
                f"them as one matrix will misread them; {way_out}"
            )


def _what_transformers_misses(
    entries: dict[str, Entry], layers: dict[str, Layer], types: set[str]
) -> Iterator[str]:
    experts = [name for name in entries if ".experts." in name]
    if types & LLAMA_4:
        if stacks := [name for name in experts if len(entries[name].shape) == 3]:
            yield (
                f"transformers 5.27 discards Llama 4's stacks of experts such as {stacks[0]!r} "
                "under this convention; `layoutalg quantize` and `convert` split them"
            )
    elif scaled := [name for name in experts if name in layers and layers[name].weights == "nvfp4"]:
        yield (
            f"transformers 5.27 ignores the tensor scale of experts such as {scaled[0]!r}, "
            "and so loads them wrongly; it loads mxfp4 rightly"
        )
    if parts := [name for name in entries if name.endswith(".q_conv1d.weight")]:
        yield (
            f"transformers 5.27 fails to join convolutions such as {parts[0]!r} in a compressed "
            "model; have it save the floats with save_original_format=False, and quantize those"
        )
    for fault, users in architectures.TRANSFORMERS_FAULTS.items():
        is_avoided = fault.endswith("mxfp4") and all(k.weights != "nvfp4" for k in layers.values())
        if (failing := types.intersection(users.split())) and not is_avoided:
            yield f"transformers 5.27 does not load a compressed {min(failing)} model: {fault}"
