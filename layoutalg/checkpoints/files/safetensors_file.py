"""safetensors files. The library validates and writes them.

Its NumPy API returns copies, and no 8-bit floats, so the views of a file are made here.
"""

import json
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from layoutalg.checkpoints.files.stored import File, Stored
from layoutalg.errors import CheckpointError

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    **{f"U{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"I{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    "C64": np.dtype("<c8"),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
}
TYPE_NAMES = {code: dtype.name for code, dtype in DTYPES.items()}
_LENGTH_BYTES = 8
_LFS_POINTER = b"version https://git-lfs"


def read(path: Path) -> File:
    from safetensors import SafetensorError, safe_open

    with path.open("rb") as stream:
        start = stream.read(len(_LFS_POINTER))
    if start == _LFS_POINTER:
        raise CheckpointError(f"{str(path)!r} is only a Git LFS pointer; run `git lfs pull`")
    try:
        with safe_open(path, "numpy"):
            pass
    except SafetensorError as error:
        raise CheckpointError(
            f"{str(path)!r} is truncated, or not a safetensors file with a header of at most "
            f"100 MB: {error}"
        ) from None
    length = int.from_bytes(start[:_LENGTH_BYTES], "little")
    mapped, data = np.asarray(np.memmap(path, mode="r")), _LENGTH_BYTES + length
    header = json.loads(mapped[_LENGTH_BYTES:data].tobytes())
    metadata, tensors = header.pop("__metadata__", None) or {}, {}
    for name, fields in header.items():
        code, (first, end) = fields["dtype"], fields["data_offsets"]
        kind, shape = (TYPE_NAMES.get(code, code), DTYPES.get(code)), tuple(fields["shape"])
        tensors[name] = Stored(name, *kind, shape, mapped, data + first, end - first)
    return File(path, tensors, metadata)


def write(path: Path, tensors: dict[str, NDArray[Any]], metadata: dict[str, str]) -> None:
    """Write contiguous arrays. Nothing is copied, so mapped ones need no memory."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    path.touch()
    mode = path.stat().st_mode  # the library's files are private, whatever the umask
    try:
        save_file(tensors, path, metadata)
    except SafetensorError as error:
        raise OSError(str(error)) from None
    path.chmod(mode)
