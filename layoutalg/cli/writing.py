"""The steps that `quantize` and `convert` share: the checks before writing, and the report."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from rich.console import Console
from rich.filesize import decimal
from rich.progress import Progress

from layoutalg.checkpoints.files import locating
from layoutalg.checkpoints.read.checkpoint import Checkpoint, load
from layoutalg.checkpoints.write import save, targets
from layoutalg.display import printable
from layoutalg.errors import CheckpointError


def open_source(source: str, convention: str | None, target: Path, overwrite: bool) -> Checkpoint:
    """Open the source, if writing the target can lose nothing and gives a model that loads."""
    target = target.expanduser()
    targets.check_no_other_files(target)  # before a download
    targets.check_free(target, overwrite)
    model = load(source, convention)
    first = model.files[0].name if model.files else ""
    if len(locating.list_shards(first)) > len(model.files) == 1 and not model._found.is_whole:
        raise CheckpointError(f"{first!r} is only one shard; name the model's folder")
    if first.lower().endswith(".gguf") and not targets.is_one_file(target):
        raise CheckpointError(
            f"{first!r} has GGUF's names and no config, so no reader would load a folder made of "
            "it; start from the model's safetensors, or give a .safetensors file for its tensors"
        )
    for entry in model._entries.values():
        entry.check()
    targets.check_apart(target, model)
    targets.check_fits_config(target, is_quantized=True)  # before the work of quantizing
    return model


def write(
    target: Path, model: Checkpoint, convention: str, overwrite: bool, notes: list[str]
) -> None:
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Writing", total=sum(e.size for e in model._entries.values()))

        def count(names: Iterable[str]) -> Iterator[str]:
            for name in names:
                yield name
                progress.advance(task, model._entries[name].size)

        path, names = target.expanduser(), count(model)
        nbytes, more = save.write(
            path, model, convention, None, overwrite, names, is_a_command=True
        )
    if any(file.suffix.lower() == ".gguf" for file in model.files):
        notes = [*notes, "left behind the settings and the tokenizer in the GGUF header"]
    sizes = f"{decimal(nbytes)}, from {decimal(model.nbytes)}"
    for line in (*notes, *more, f"wrote {target} as {convention}: {sizes}"):
        print(printable(line))
