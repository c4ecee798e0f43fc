"""Writing tensors to one file or to several, with few of them in memory at once."""

from collections.abc import Iterable
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np

from layoutalg.checkpoints.files import safetensors_file
from layoutalg.checkpoints.files.json_file import write_json
from layoutalg.checkpoints.files.locating import INDEX, WEIGHTS
from layoutalg.checkpoints.write.encoding import Arrays, Encoder

SHARD_BYTES = 5 * 10**9
"""A folder's weights are split into files of at most this size, unless one tensor is larger."""
_HELD_BYTES = 64 * 2**20


def write_shards(draft: Path, names: Iterable[str], encoder: Encoder, *, split: bool) -> None:
    sizes = [0]

    def choose_shard(arrays: Arrays) -> int:
        size = sum(array.nbytes for array in arrays.values())
        if split and sizes[-1] and sizes[-1] + size > SHARD_BYTES:
            sizes.append(0)
        sizes[-1] += size
        return len(sizes)

    groups = groupby(map(encoder.encode, names), choose_shard)
    held = [_write_shard(draft / str(i), tensors, encoder) for i, tensors in groups]
    weight_map: dict[str, str] = {}
    for i, keys in enumerate(held or [_write_shard(draft / "1", [], encoder)], start=1):
        final = f"model-{i:05}-of-{len(held):05}.safetensors" if len(held) > 1 else WEIGHTS
        (draft / str(i)).rename(draft / final)
        weight_map |= dict.fromkeys(keys, final)
    if len(held) > 1:
        write_index(draft, weight_map, sum(sizes))


def write_index(draft: Path, weight_map: dict[str, str], nbytes: int) -> None:
    write_json(draft / INDEX, {"metadata": {"total_size": nbytes}, "weight_map": weight_map})


def _write_shard(path: Path, tensors: Iterable[Arrays], encoder: Encoder) -> list[str]:
    """Write one file, and list its names. Past the first few, arrays wait on disk."""
    ready, waiting, nbytes = Arrays(), dict[str, Any](), 0
    with TemporaryFile(dir=path.parent) as spool:
        for name, array in (arrays.popitem() for arrays in tensors for _ in range(len(arrays))):
            nbytes += array.nbytes
            if nbytes <= _HELD_BYTES or not array.size or _is_mapped(array):
                ready[name] = array
            else:
                waiting[name] = array.shape, array.dtype, spool.tell()
                spool.write(array.reshape(-1).view(np.uint8).data)
        spool.flush()
        mapped = np.memmap(spool, mode="r") if waiting else None
        ready |= {n: np.ndarray(shape, dt, mapped, at) for n, (shape, dt, at) in waiting.items()}
        safetensors_file.write(path, ready, encoder.make_header(ready))
    return list(ready)


def _is_mapped(array: Any) -> bool:
    return isinstance(array, np.ndarray) and (type(array) is np.memmap or _is_mapped(array.base))
