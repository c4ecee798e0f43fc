"""A new `quantization_config`, from the files as they were written, and what readers will miss."""

import glob
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from layoutalg.checkpoints import architectures, patterns, tools
from layoutalg.checkpoints.architectures import EMBEDDING, HEAD, LLAMA_4, TOWERS
from layoutalg.checkpoints.checkpoint import Checkpoint
from layoutalg.checkpoints.encoding import some
from layoutalg.checkpoints.stated import DYNAMIC, FLOATS, Layer, Stated, lineage
from layoutalg.checkpoints.stored import Entry
from layoutalg.checkpoints.tools import COMPRESSED, HOLDS_ALL, MODELOPT, Description, Tool
from layoutalg.errors import CheckpointError

_INPUT_SCALES = (MODELOPT.input_scale, COMPRESSED.input_scale)


def described(
    written: Checkpoint, tool: Tool, source: Stated, types: set[str]
) -> tuple[dict[str, Any], list[str]]:
    """The config and its warnings. The source's statement adds what no tensor shows."""
    entries = written._entries
    weights = {name: e for name, e in entries.items() if e.convention or e.is_foreign}
    said = {
        name: source.inputs_of(_module(entry), 8 if entry.kind.startswith("float8") else 4)
        for name, entry in weights.items()
    }
    layers = {name: _layer(entry, entries, tool, said[name]) for name, entry in weights.items()}
    warnings = [*_about_activations(entries, layers, said, tool)]
    modules: dict[Layer, dict[str, None]] = defaultdict(dict)
    for name, layer in layers.items():
        modules[layer][_module(entries[name])] = None
    cache = source.cache if source.cache in tool.caches else None
    quantized = {holder for name in layers for holder in lineage(_module(entries[name]))}
    floats = _floats(entries, layers, quantized, types, renames=tool is COMPRESSED)
    excluded, losses = _excluded(source, tool, floats, quantized)
    warnings += losses
    by_layer = {layer: list(names) for layer, names in modules.items()}
    config = tool.config(Description(by_layer, sorted(floats | excluded), cache))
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


def _input_scales(entry: Entry, entries: dict[str, Entry]) -> list[str]:
    starts = (f"{_module(entry)}.", f"{entry.name}_")
    return [start + end for start in starts for end in _INPUT_SCALES if start + end in entries]


def _layer(entry: Entry, entries: dict[str, Entry], tool: Tool, said: str | None) -> Layer:
    """Its inputs are as the source has `said`, if they can be, or else as its tensors show."""
    module, weights = _module(entry), None
    if entry.convention == tool.name:
        weights = entry.kind
    elif entry.kind == "float8_e4m3fn" and entry.unapplied == (f"{module}.weight_scale",):
        weights = tools.fp8_kind(entry.shape, entries[entry.unapplied[0]].shape)
    choices: list[str | None] = [said] if said in DYNAMIC else [None] if said == FLOATS else []
    if _input_scales(entry, entries):
        choices.append("fp8" if said == "fp8" or weights != "nvfp4" else "nvfp4")
    else:
        choices.append(None)
    for inputs in choices:
        if (layer := Layer(weights or "", inputs)) in tool.layers:
            return layer
    inputs = f"{choices[0] or 'float'} inputs"
    raise CheckpointError(
        f"{min(entry.unapplied, default=entry.name)!r} belongs to a layer in another format "
        f"({weights or entry.kind} weights and {inputs}), which a new {tool.name} config cannot "
        f"describe{HOLDS_ALL}"
    )


def _about_activations(
    entries: dict[str, Entry], layers: dict[str, Layer], said: dict[str, str | None], tool: Tool
) -> Iterator[str]:
    changed, unused = defaultdict(list), list[str]()
    for name, layer in layers.items():
        inputs = layer.inputs or FLOATS
        if said[name] not in (None, inputs):
            changed[said[name], inputs].append(name)
        if inputs in (FLOATS, *DYNAMIC):
            unused += _input_scales(entries[name], entries)
    for (before, after), names in changed.items():
        yield (
            f"the activations of {some(names)} are {before} in the source's config, and {after} in "
            f"the new one: their scale is missing, or {tool.name} has no such scheme"
        )
    if unused:
        yield (
            f"{some(unused)} is kept and goes unused: in the source's config, as in the new one, "
            "that layer's activations have no stored scale"
        )


def _excluded(
    source: Stated, tool: Tool, floats: set[str], quantized: set[str]
) -> tuple[set[str], list[str]]:
    """The source's exclusions in the tool's syntax, and warnings of those that cannot cross.

    They may name what has no tensor here, such as a layer in a file of its own.
    """
    kept, lost = set[str](), defaultdict(list)
    for pattern in dict.fromkeys(source.ignored):
        spelt = _spelt(pattern, source, tool, floats)
        true = [each for each in spelt if not patterns.matches_any(each, quantized)]
        kept.update(true)
        if not spelt:
            lost[f"{tool.name} has no such pattern"].append(pattern)
        elif true != spelt:
            lost["it would exclude layers that are quantized"].append(pattern)
    return kept, [
        f"the new config leaves behind the source's exclusion {', '.join(names)}: {cause}; each "
        "float layer in these files is excluded by name"
        for cause, names in lost.items()
    ]


def _spelt(pattern: str, source: Stated, tool: Tool, floats: set[str]) -> list[str]:
    if not patterns.is_well_formed(pattern):
        return []
    if pattern.startswith(patterns.REGEX):
        return [pattern] if tool is COMPRESSED else patterns.as_wildcards(pattern)
    if pattern in floats or pattern.endswith("*") or source.method == tool.name:
        return [pattern]
    if source.method == COMPRESSED.name:  # which also takes the name of a class
        return [] if re.fullmatch("[A-Z][A-Za-z0-9]+", pattern) else [pattern]
    return [pattern, f"{pattern}.*"]  # the other tools exclude all that a module holds


def _floats(
    entries: dict[str, Entry],
    layers: dict[str, Layer],
    quantized: set[str],
    types: set[str],
    *,
    renames: bool,
) -> set[str]:
    """The layers that stay floats, as a reader that builds the model will name them.

    A reader that `renames` modules, as transformers does, keeps the ends of their names.
    """
    ends = {end for module in quantized for end in _ends(module)} if renames else set()
    floats = set(architectures.tied_heads(entries, types))
    if any(module.endswith(".lm_head") for module in quantized):
        floats.remove("lm_head")  # servers would take it for that head
    for name, entry in entries.items():
        if name in layers or len(entry.shape) < 2 or (entry.doubt and not entry.unapplied):
            continue
        if len(entry.shape) == 2 and name.endswith(".weight"):
            floats.add(module := glob.escape(_module(entry)))
            if renames and not module.endswith((".embed_tokens", "lm_head")):
                floats.update(islice((f"*.{e}" for e in _ends(module) if e not in ends), 1))
        elif len(entry.shape) == 3 and re.search("expert|moe", name) and "scale" not in name:
            # Servers ask after the module of a stack, or after each expert in it.
            floats |= {_module(entry), f"{_module(entry)}.*"}
    floats |= {match[0] for name in floats if (match := re.match(r".*\.experts(?=\.\d)", name))}
    # transformers renames a tower's modules.
    floats |= {f"*{tower}*" for tower in TOWERS if any(tower in name for name in floats)}
    return {name for name in floats if not patterns.matches_any(name, quantized)}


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
