"""Replacing files so that neither a failure nor a kill loses the old ones.

A draft is a hidden folder inside the target. The files are written to its `new`. Then comes the
swap: a journal records the new files, the old ones move to `old`, and the new ones move out.
Renaming `old` to `replaced` ends the swap. A lock shows that the draft's process is still alive.
"""

import os
import shutil
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from layoutalg.checkpoints.files.json_file import read_object, write_json
from layoutalg.errors import CheckpointError

PREFIX = ".layoutalg-"
_JOURNAL = "journal.json"
_CONTENTS = {"new", "old", "replaced", "lock", _JOURNAL}


@contextmanager
def open_draft(folder: Path, stale: Collection[str] = ()) -> Iterator[Path]:
    """Give an empty folder. If nothing is raised, its files then take their places in `folder`.

    The files named in `stale` go at the same time. `folder` is made if need be.
    """
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    draft = Path(mkdtemp(prefix=PREFIX, dir=folder))
    try:
        with _lock(draft):
            (draft / "new").mkdir()
            try:
                yield draft / "new"
                _swap(draft, stale)
                made = []
            finally:
                _undo_swap(draft)
    finally:
        _remove(draft)
        for path in made:
            with suppress(OSError):
                path.rmdir()


def remove_killed_drafts(folder: Path) -> None:
    """Put back the files that killed saves were replacing, and remove their drafts."""
    for draft in _list_drafts(folder):
        with suppress(TimeoutError):  # another process is writing it
            with _lock(draft):
                _undo_swap(draft)
            if not _remove(draft):
                message = f"{str(draft / 'old')!r} stays: it may be the only copy of an old model"
                warnings.warn(message, stacklevel=2)


def undo_killed_swaps(folder: Path) -> None:
    """Make sure, before it is read, that a folder does not hold some files of each of two saves."""
    for draft in filter(_is_swapping, _list_drafts(folder)):
        try:
            with _lock(draft):
                _undo_swap(draft)
        except OSError:
            raise CheckpointError(
                f"a save to {str(folder)!r} has not finished; its old files are in {draft.name}/old"
            ) from None


def _list_drafts(folder: Path) -> list[Path]:
    """An empty draft may be so new that its process has not locked it yet, or another user's."""
    held = {path: {file.name for file in path.glob("*")} for path in folder.glob(f"{PREFIX}*")}
    return [path for path, names in held.items() if names - {"lock"} and names <= _CONTENTS]


def _lock(draft: Path) -> Any:
    from filelock import FileLock

    return FileLock(draft / "lock", timeout=0)


def _is_swapping(draft: Path) -> bool:
    return (draft / _JOURNAL).exists() and (draft / "old").exists()


def _identify(path: Path) -> list[int]:
    """Return what a rename keeps of a file, and a later write changes."""
    return [path.lstat().st_size, path.lstat().st_mtime_ns]


def _rank(name: str) -> tuple[bool, bool]:
    """Loaders start from the config and the weights, so those arrive last and leave first."""
    return name == "config.json", name.endswith(".safetensors")


def _swap(draft: Path, stale: Collection[str]) -> None:
    folder, new, old = draft.parent, draft / "new", draft / "old"
    names = sorted(os.listdir(new), key=_rank)
    leaving = [name for name in os.listdir(folder) if name in names or name in stale]
    if folders := [name for name in leaving if (folder / name).is_dir()]:
        raise CheckpointError(f"{str(folder / folders[0])!r} is a folder, where a file is to go")
    write_json(draft / _JOURNAL, {name: _identify(new / name) for name in names})
    for path in filter(Path.is_file, [*new.rglob("*"), draft / _JOURNAL]):
        with path.open("r+b") as file:
            os.fsync(file.fileno())
    if len(names) == 1 and set(leaving) <= set(names):
        os.replace(new / names[0], folder / names[0])
        return
    old.mkdir()
    for name in sorted(leaving, key=_rank, reverse=True):
        os.replace(folder / name, old / name)
    for name in names:
        os.replace(new / name, folder / name)
    os.replace(old, draft / "replaced")


def _undo_swap(draft: Path) -> None:
    """If another program has written to the folder since, move nothing."""
    if not _is_swapping(draft):
        return
    folder, new, old = draft.parent, draft / "new", draft / "old"
    journal, present = read_object(draft / _JOURNAL), set(os.listdir(folder))
    arrived = (journal.keys() & present) - set(os.listdir(new))
    is_changed = any(_identify(folder / name) != journal[name] for name in arrived)
    if not is_changed and (present - arrived).isdisjoint(os.listdir(old)):
        for name in sorted(arrived, key=_rank, reverse=True):
            os.replace(folder / name, new / name)
        for name in sorted(os.listdir(old), key=_rank):
            os.replace(old / name, folder / name)
    (draft / _JOURNAL).unlink()


def _remove(draft: Path) -> bool:
    """Remove a draft, unless it holds old files that were neither replaced nor put back."""
    holds_old_files = any(draft.glob("old/*"))
    if not _is_swapping(draft):
        shutil.rmtree(draft / "new" if holds_old_files else draft, ignore_errors=True)
    return not holds_old_files
