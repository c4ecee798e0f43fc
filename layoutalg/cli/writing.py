"""What `quantize` and `convert` share: the checks before writing, and the report after it."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from layoutalg.checkpoints import carrying, finding, models, saving, targets
from layoutalg.checkpoints.checkpoint import Checkpoint, load, readable_size
from layoutalg.checkpoints.encoding import some
from layoutalg.checkpoints.tools import COMPRESSED
from layoutalg.cli import printing
from layoutalg.display import printable
from layoutalg.errors import CheckpointError


def source_for(target: Path, source: str, convention: str | None, overwrite: bool) -> Checkpoint:
    """Opens the source, if writing the target can lose nothing."""
    targets.check_free(target.expanduser(), overwrite)  # before a download
    model = load(source, convention)
    first = model.files[0].name if model.files else ""
    if len(finding.whole_set(first)) > len(model.files) == 1 and not model._found.is_whole:
        raise CheckpointError(f"{first!r} is only one shard; name the model's folder")
    targets.check_apart(target.expanduser(), model)
    carrying.check_is_no_part(model, target.expanduser())
    return model


def nothing_to_convert(source: str, model: Checkpoint) -> str:
    if others := [name for name, entry in model._entries.items() if entry.is_foreign]:
        return (
            f"{source!r} has no 4-bit weights that can be read: {some(others)} is in another format"
        )
    return f"{source!r} has no 4-bit weights to convert; use `quantize`"


def arranged(model: Checkpoint, convention: str) -> tuple[Checkpoint, list[str]]:
    """With its layers as the convention's readers build them, and a note of what that changed."""
    if convention != COMPRESSED.name or model.convention == convention:
        return model, []
    model, stacks = models.with_experts_apart(model)
    return model, [f"split {name} into a layer for each expert" for name in stacks]


def write(target: Path, model: Checkpoint, convention: str, doing: str, notes: list[str]) -> None:
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Copying", total=None)

        def counted(names: Iterable[str]) -> Iterator[str]:
            total = sum(entry.size for entry in model._entries.values())
            progress.update(task, description=doing, total=total)
            for name in names:
                yield name
                progress.advance(task, model._entries[name].size)
            progress.update(task, description="Writing")

        outcome = saving.write(
            target.expanduser(), model, convention, as_a_whole=True, progress=counted
        )
    notes = [*notes, *outcome.notes, *printing.left_behind(outcome.left_behind)]
    if any(file.suffix.lower() == ".gguf" for file in model.files):
        notes.append("left behind the settings and the tokenizer in the GGUF header")
    sizes = f"{readable_size(outcome.nbytes)}, from {readable_size(model.nbytes)}"
    for line in (*notes, f"wrote {target} as {convention}: {sizes}"):
        print(printable(line))
