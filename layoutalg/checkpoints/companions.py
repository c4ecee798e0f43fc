"""The files of a model's folder other than its weights: which to carry, and which may go."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path

from layoutalg.checkpoints.finding import CONFIG, PICKLES, READABLE
from layoutalg.checkpoints.json_file import object_at, read_object
from layoutalg.checkpoints.stated import MODELOPT_FILE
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

_ALSO_CARRIED = (
    "tokenizer*", "vocab*", "*.model", "*.tiktoken", "chat_template*", "*processor_config.json",
    "modeling_*.py", "configuration_*.py", "tokenization_*.py", "processing_*.py",
    "LICENSE*", "LICENCE*", "NOTICE*", "USE_POLICY*",
)  # fmt: skip
"""A user's own files may have such names too, so they are copied and never removed."""

_CARRIED_BELOW = ("additional_chat_templates/*.jinja", "[0-9]_Pooling/config.json")
_RELATIVE_IMPORT = re.compile(rb"^\s*from\s+\.(\.*)([\w.]*)\s+import\s+(\([^)]*|.*)", re.MULTILINE)
_MOST_IN_A_FOLDER = 50


def is_companion(name: str) -> bool:
    """`name` is relative to the model's folder."""
    if name.startswith(".") or name.endswith(("/", *READABLE, *PICKLES)):
        return False
    patterns = _CARRIED_BELOW if "/" in name else (*_READ_BY_NAME, *_ALSO_CARRIED)
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def may_be_needed(name: str) -> bool:
    """From the name alone, as it must be decided before a download."""
    is_config = name in (CONFIG, MODELOPT_FILE) or fnmatchcase(name, "*.safetensors.index.json")
    return is_config or is_companion(name) or name.endswith(".py")


def listing(folder: Path) -> list[str]:
    """Every file, by its relative name. A hidden or a large subfolder is one name, with a slash."""
    names = []
    for path in sorted(folder.iterdir()):
        if not path.is_dir():
            names.append(path.name)
            continue
        below = [] if path.name.startswith(".") else [*islice(_below(path), _MOST_IN_A_FOLDER + 1)]
        is_short = 0 < len(below) <= _MOST_IN_A_FOLDER
        names += sorted(below) if is_short else [f"{path.name}/"]
    return names


def _below(folder: Path) -> Iterator[str]:
    for parent, _, files in os.walk(folder):
        yield from (Path(parent, file).relative_to(folder.parent).as_posix() for file in files)


def to_carry(folder: Path, names: list[str]) -> list[str]:
    """A model with code of its own may import any module beside it."""
    code = _code(folder, "*config.json")
    code |= {name for name in names if code and re.fullmatch(r"[^./][^/]*\.py", name)}
    return sorted(code | {n for n in names if is_companion(n) and (folder / n).is_file()})


def provably_its_own(folder: Path) -> set[str]:
    """The companions that the model in this folder would be loaded with."""
    configs = (name for name in (CONFIG, *_READ_BY_NAME) if name.endswith(CONFIG))
    code = _code(folder, *configs, only_local=True)
    return {name for name in (*_READ_BY_NAME, *code) if "/" not in name}


def _code(folder: Path, *configs: str, only_local: bool = False) -> set[str]:
    """The modules that these configs name for transformers to run, and those that they import.

    `owner/name--module.Class` names another repository's module, of which a copy may lie here.
    """
    waiting: list[Path] = []
    for file in (file for pattern in configs for file in folder.glob(pattern)):
        with suppress(CheckpointError):  # a config that cannot be read names nothing
            config = read_object(file)
            named = repr([config.get("auto_map"), object_at(config, "custom_pipelines")])
            modules = re.findall(r"(?:'|--)(\w[\w.-]*?)\.\w+'", named)
            modules = [m for m in modules if f"'{m}." in named or not only_local]
            waiting += [folder / m.rpartition("--")[2].replace(".", "/") for m in modules]
    found: set[Path] = set()
    while waiting:
        module = waiting.pop()
        for file in filter(Path.is_file, {Path(f"{module}.py"), module / "__init__.py"} - found):
            found.add(file)
            waiting += [file.parent] * (file.parent != folder)  # its package
            for up, imported, members in _RELATIVE_IMPORT.findall(file.read_bytes()):
                packages = [p for p in file.parents if p.is_relative_to(folder)]
                for package in packages[len(up) :][:1]:
                    base = package.joinpath(*imported.decode().split("."))
                    names = re.findall(rb"\w+", re.sub(rb"#.*|\bas\s+\w+", b"", members))
                    waiting += [base / name.decode() for name in names]
                    waiting += [base] * bool(imported)
    return {file.relative_to(folder).as_posix() for file in found}
