"""Binaries and tuning results on disk. The cache is a convenience: no failure of it is an error."""

import os
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from uuid import uuid4

_DIGEST_BYTES = 32


def read(kind: str, key: str) -> bytes | None:
    """The entry, unless it is missing or damaged."""
    try:
        data = _path(kind, key).read_bytes()
    except OSError:
        return None
    digest, payload = data[:_DIGEST_BYTES], data[_DIGEST_BYTES:]
    return payload if digest == sha256(payload).digest() else None


def write(kind: str, key: str, payload: bytes) -> None:
    """Other processes see the old entry or the new one, never a part of either."""
    path = _path(kind, key)
    draft = path.with_suffix(f".{uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(sha256(payload).digest() + payload)
        draft.replace(path)
    except OSError:
        with suppress(OSError):
            draft.unlink()


def _path(kind: str, key: str) -> Path:
    folder = os.environ.get("REFKERNELS_CACHE_DIR")
    if not folder:
        from platformdirs import user_cache_dir

        folder = user_cache_dir("refkernels")
    return Path(folder, kind, sha256(key.encode()).hexdigest())
