"""The configs of a saved model. They describe the files as they were written and read back."""

import glob
import re
from collections import defaultdict

from layoutalg.checkpoints.config import architectures, patterns, quantization
from layoutalg.checkpoints.config.quantization import FLOATS, INPUT_SCALES, KEY, Layer, Quantization
from layoutalg.checkpoints.conventions import native
from layoutalg.checkpoints.files.json_file import object_at
from layoutalg.checkpoints.files.locating import CONFIG, MODELOPT_FILE
from layoutalg.checkpoints.files.stored import Entry, list_some
from layoutalg.checkpoints.read.inspection import is_unusable_scale
from layoutalg.checkpoints.write.dialects import base
from layoutalg.checkpoints.write.dialects.base import Dialect, Entries, Json, NotHeld
from layoutalg.checkpoints.write.encoding import Encoder


def check_entries(entries: Entries, encoder: Encoder) -> None:
    """Refuse weights that cannot be read back, and what a server would misread."""
    for entry in entries.values():
        if entry.problem and entry.name in encoder.weights:
            raise NotHeld(f"cannot save {entry.name!r}: {entry.problem}")
    if not (encoder.dialect and any(entry.convention for entry in entries.values())):
        return
    for entry in filter(is_unusable_scale, entries.values()):
        if encoder.old.find_inputs(entry.name.rpartition(".")[0], 4) != FLOATS:
            raise NotHeld(f"{entry.name!r} would give NaN in a server, so calibrate that layer")
    for group in architectures.find_fused_groups(entries):
        members = [entries[name] for name in group]
        factors = [part.array() for e in members if e.kind == "nvfp4" for part in e.parts[2:]]
        if len({factor.tobytes() for factor in factors}) > 1:
            cause = "have different tensor scales; quantize them with one amax"
        elif len({e.convention and e.kind for e in members}) > 1 and not encoder.keeps_config:
            cause = "are not quantized alike; quantize all of them or none"
        else:
            continue
        names = " and ".join(map(repr, group))
        raise NotHeld(f"servers run {names} as one matrix, and they {cause}")


def make_configs(
    config: Json, entries: Entries, encoder: Encoder, losses: list[str]
) -> dict[str, Json]:
    """Return the config files by name. Add to `losses` each thing that they lose or change."""
    old, dialect = encoder.old, encoder.dialect
    fields, bare = object_at(old.config, KEY), quantization.without_quantization(config)
    own = {MODELOPT_FILE: old.modelopt_file} if old.modelopt_file else {}
    if not encoder.weights:
        if not any(e.is_quantized or e.kind.startswith("float8") for e in entries.values()):
            return {CONFIG: bare}
        return {CONFIG: config | {KEY: fields} if fields else config, **own}
    if dialect is None:
        # transformers refuses a config with no quant_method. With one that it does not know, it
        # would fill the quantized layers with random weights.
        ours = {"convention": native.NAME, "note": "load it with refkernels.nn"}
        theirs = {"converted_from": fields or ({} if old.in_folder else old.in_header)}
        return {CONFIG: config | {KEY: ours | theirs | own}}
    if encoder.keeps_config:
        config = quantization.with_quantization(config, fields)
        return dialect.finish_configs(config, entries, old, losses)
    types = architectures.list_model_types(config)
    config = bare | {KEY: _describe(entries, dialect, old, types, losses)}
    return dialect.finish_configs(config, entries, Quantization(config), losses)


def _describe(
    entries: Entries, dialect: Dialect, old: Quantization, types: set[str], losses: list[str]
) -> Json:
    """Make a new `quantization_config`. The old one adds what no tensor shows."""
    layers: dict[Layer, dict[str, None]] = defaultdict(dict)
    widened = []
    for entry in (entry for entry in entries.values() if entry.is_quantized):
        said = old.find_inputs(_name_module(entry), 4 if entry.convention else 8)
        layer = _describe_layer(entry, entries, dialect, said)
        layers[layer][_name_module(entry)] = None
        if said not in (None, layer.inputs or FLOATS):
            widened.append(entry.name)
    quantized = {
        h for names in layers.values() for n in names for h in quantization.list_holders(n)
    }
    floats, lost = _list_floats(entries, quantized, types), []
    excluded = old.excluded
    if old.method != "compressed-tensors":  # the other tools exclude all that a module holds
        excluded += [
            f"{name}.*" for name in excluded if patterns.is_a_name(name) and name not in floats
        ]
    for pattern in dict.fromkeys(excluded):
        spelt = dialect.translate_exclusion(pattern)
        if spelt and not patterns.matches_any(spelt, quantized):
            floats.add(spelt)
        else:
            lost.append(pattern)
    cache = old.cache if old.cache in dialect.caches else None
    by_layer = {layer: list(names) for layer, names in layers.items()}
    fields = dialect.describe(base.Description(by_layer, sorted(floats), cache, entries, types))

    settings = "sparsity|transform" if cache else "sparsity|transform|kv_cache"
    others = {key: value for key, value in old.fields.items() if value and re.search(settings, key)}
    if old.method == dialect.method:
        fields, others = fields | others, {}
    losses += [f"the new config leaves behind the source's setting {key!r}" for key in others]
    if lost:
        losses.append(
            f"the new config leaves behind the exclusion {list_some(lost)}; each float layer in "
            "these files is excluded by name"
        )
    if widened:
        losses.append(
            f"the activations of {list_some(widened)} are no longer quantized as they were: their "
            f"scale is missing, or {dialect.name} has no such scheme"
        )
    return fields


def _name_module(entry: Entry) -> str:
    """A stack of experts, such as `experts.down_proj`, is a parameter of its module."""
    module, _, last = entry.name.rpartition(".")
    return module if module and (last == "weight" or len(entry.shape) > 2) else entry.name


def _describe_layer(entry: Entry, entries: Entries, dialect: Dialect, said: str | None) -> Layer:
    """The inputs are as the source has `said`, if they can be, or else as the tensors show."""
    weights, part_names = entry.kind, [part.name for part in entry.parts[1:]]
    if entry.convention and entry.is_transposed:
        weights += "-transposed"
    elif entry.kind == "float8_e4m3fn" and part_names == [f"{entry.name}_scale"]:
        weights = base.name_fp8_kind(entry.shape, entry.parts[1].shape) or weights
    starts = f"{_name_module(entry)}.", f"{entry.name}_"
    choices: list[str | None] = [said] if said in quantization.DYNAMIC else []
    if said != FLOATS and any(start + end in entries for start in starts for end in INPUT_SCALES):
        choices.append("fp8" if said == "fp8" or weights != "nvfp4" else "nvfp4")
    else:
        choices.append(None)
    for inputs in choices:
        if Layer(weights, inputs) in dialect.layers:
            return Layer(weights, inputs)
    raise NotHeld(
        f"a new {dialect.name} config cannot describe {entry.name!r}, which has {weights} weights "
        f"and {choices[0] or 'float'} inputs"
    )


def _list_floats(entries: Entries, quantized: set[str], types: set[str]) -> set[str]:
    """List the layers that stay floats, as a reader that builds the model will name them."""
    floats = set(architectures.list_tied_heads(entries, types))
    if any(module.endswith(".lm_head") for module in quantized):
        floats.remove("lm_head")  # servers would take it for that head
    for name, entry in entries.items():
        module = glob.escape(_name_module(entry))
        if not entry.is_quantized and len(entry.shape) == 2 and name.endswith(".weight"):
            floats.add(module)
        elif not entry.is_quantized and len(entry.shape) == 3 and re.search("expert|moe", name):
            # Servers ask after the module of a stack, or after each expert in it.
            floats |= {module, f"{module}.*"}
    floats |= {m["experts"] for m in map(architectures.ONE_EXPERT.fullmatch, floats) if m}
    # Readers rename a tower's modules.
    floats |= {f"*{tower}*" for tower in architectures.TOWERS if any(tower in n for n in floats)}
    return {name for name in floats if not patterns.matches_any(name, quantized)}
