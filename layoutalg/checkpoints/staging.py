"""Replacing files so that a failure leaves the old ones as they were."""

import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import mkdtemp

PREFIX = ".layoutalg-"


@contextmanager
def staged(folder: Path, stale: Collection[str] = ()) -> Iterator[Path]:
    """Gives an empty folder. If nothing is raised, its files then take their places in `folder`.

    The files named in `stale` go at the same time. `folder` is made if need be.
    """
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    work = Path(mkdtemp(prefix=PREFIX, dir=folder))
    new, old = work / "new", work / "old"
    try:
        new.mkdir()
        old.mkdir()
        yield new
        _swap(new, folder, old, stale)
        shutil.rmtree(old)
        made = []
    finally:
        shutil.rmtree(new, ignore_errors=True)
        for path in (old, work, *made):  # if old files could not be put back, they stay in `old`
            with suppress(OSError):
                path.rmdir()


def _swap(new: Path, folder: Path, old: Path, stale: Collection[str]) -> None:
    names = sorted(path.name for path in new.iterdir())
    leaving = [p.name for p in folder.iterdir() if p.name in names or p.name in stale]
    for name in leaving:
        if (folder / name).is_dir():
            raise IsADirectoryError(
                f"{str(folder / name)!r} is a folder, and a file is to go there"
            )
    for path in filter(Path.is_file, new.rglob("*")):
        with path.open("r+b") as file:
            os.fsync(file.fileno())
    if len(names) == 1 and set(leaving) <= set(names):
        os.replace(new / names[0], folder / names[0])
        return
    # All the old files go first, so a reader never finds some of each.
    try:
        for name in leaving:
            os.replace(folder / name, old / name)
        for name in names:
            os.replace(new / name, folder / name)
    except BaseException:
        for name in names:
            if not (new / name).exists():
                os.replace(folder / name, new / name)
        for path in list(old.iterdir()):
            os.replace(path, folder / path.name)
        raise
