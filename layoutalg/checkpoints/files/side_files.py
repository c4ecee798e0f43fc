"""Side files: the tokenizer, the code and whatever else a model's folder holds beside weights."""

import os
import re
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path

from layoutalg.checkpoints.files import drafts
from layoutalg.checkpoints.files.json_file import read_object
from layoutalg.checkpoints.files.locating import CONFIG, MODELOPT_FILE, PICKLES, READABLE, Found
from layoutalg.errors import CheckpointError

_READ_BY_NAME = (
    "tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json",
    "added_tokens.json", "vocab.json", "vocab.txt", "merges.txt", "spiece.model",
    "sentencepiece.bpe.model", "spm.model", "tiktoken.model", "tekken.json", "normalizer.json",
    "source.spm", "target.spm", "bpe.codes", "chat_template.jinja", "chat_template.json",
    "generation_config.json", "preprocessor_config.json", "video_preprocessor_config.json",
    "processor_config.json", "modules.json", "sentence_bert_config.json",
    "config_sentence_transformers.json",
)  # fmt: skip
"""Loaders open these from a model's folder, so there they are that model's."""

_ALSO_COPIED = (
    "tokenizer*", "vocab*", "*.model", "*.tiktoken", "chat_template*", "*processor_config.json",
    "modeling_*.py", "configuration_*.py", "tokenization_*.py", "processing_*.py",
    "LICENSE*", "LICENCE*", "NOTICE*", "USE_POLICY*",
)  # fmt: skip
"""A user's own files may have such names too, so they are copied and never removed."""

_COPIED_BELOW = ("additional_chat_templates/*.jinja", "[1-9]_[A-Z]*/*")
"""The second is sentence-transformers' later modules, such as `2_Dense`, with their own weights."""
_MOST_IN_A_FOLDER = 50

NOT_READ = "weights that are no part of the model as it loads"


def is_weights(name: str) -> bool:
    return name.endswith((*READABLE, *PICKLES)) and not (name[0] == "." or is_side_file(name))


def is_side_file(name: str) -> bool:
    """`name` is relative to the model's folder."""
    if name.startswith(".") or name.endswith("/" if "/" in name else (*READABLE, *PICKLES)):
        return False
    patterns = _COPIED_BELOW if "/" in name else (*_READ_BY_NAME, *_ALSO_COPIED)
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def may_be_needed(name: str) -> bool:
    """Decide from the name alone, as a download must."""
    is_config = name in (CONFIG, MODELOPT_FILE) or name.endswith(".safetensors.index.json")
    return is_config or is_side_file(name) or name.endswith(".py")


def list_others(found: Found) -> list[str]:
    """List the files of a model's folder that were not opened. A lone file has none."""
    if not (found.is_whole or (found.folder / CONFIG).is_file()):
        return []
    names = {*_list_files(found.folder), *found.elsewhere}
    names -= {file.relative_to(found.folder).as_posix() for file in found.files}
    return sorted(n for n in names if not (found.promised and n.endswith("safetensors.index.json")))


def _list_files(folder: Path) -> list[str]:
    """List the files by relative name. A hidden or large subfolder is one name, as `a/`."""
    names = []
    for path in sorted(folder.iterdir()):
        if not path.is_dir():
            names.append(path.name)
        elif not path.name.startswith(drafts.PREFIX):
            walk = () if path.name.startswith(".") else os.walk(path)
            files = (Path(parent, file) for parent, _, files in walk for file in files)
            below = [f.relative_to(folder).as_posix() for f in islice(files, _MOST_IN_A_FOLDER + 1)]
            names += sorted(below) if 0 < len(below) <= _MOST_IN_A_FOLDER else [f"{path.name}/"]
    return names


def choose_to_copy(folder: Path, names: list[str]) -> list[str]:
    """Choose the side files. A model with code of its own may import any module beside it."""
    chosen = set(filter(is_side_file, names))
    if any(_list_named_modules(config) for config in folder.glob("*config.json")):
        chosen |= {name for name in names if name.endswith(".py") and not name.startswith(".")}
    return sorted(name for name in chosen if (folder / name).is_file())


def list_own_files(folder: Path) -> set[str]:
    """List the side files that a loader opens with the model in this folder, by their names."""
    configs = [folder / name for name in (CONFIG, *_READ_BY_NAME) if name.endswith(CONFIG)]
    modules = {module for config in configs for module in _list_named_modules(config)}
    return {*_READ_BY_NAME, *(f"{module}.py" for module in modules)}


def _list_named_modules(config: Path) -> list[str]:
    """List the modules that transformers is to run. `owner/name--module` is another model's."""
    with suppress(CheckpointError):  # a config that cannot be read names nothing
        fields = read_object(config)
        named = repr([fields.get("auto_map"), fields.get("custom_pipelines")])
        return re.findall(r"'([\w./-]+)\.\w+'", named)
    return []
