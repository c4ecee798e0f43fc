"""Writing tensors to one file or to several, with few of them in memory at once."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutalg.checkpoints.files import safetensors_file
from layoutalg.checkpoints.files.json_file import write_json
from layoutalg.checkpoints.files.locating import INDEX, WEIGHTS
from layoutalg.checkpoints.write.encoding import Encoder

SHARD_BYTES = 5 * 10**9
"""A folder's weights are split into files of at most this size, unless one tensor is larger."""

_HELD_BYTES = 64 * 2**20


class _Shard:
    """The arrays of one file. Past the first few, they wait on disk and not in memory."""

    def __init__(self, path: Path) -> None:
        self.path, self.nbytes = path, 0
        self._spill = path.with_suffix(".waiting")
        self._held: dict[str, NDArray[Any]] = {}
        self._waiting: dict[str, tuple[int, int, np.dtype[Any], tuple[int, ...]]] = {}

    @property
    def names(self) -> list[str]:
        return [*self._held, *self._waiting]

    def add(self, name: str, array: NDArray[Any]) -> None:
        self.nbytes += array.nbytes
        if self.nbytes <= _HELD_BYTES or not array.size or _is_mapped(array):
            self._held[name] = array
            return
        with self._spill.open("ab") as file:
            self._waiting[name] = file.tell(), array.nbytes, array.dtype, array.shape
            file.write(array.reshape(-1).view(np.uint8).data)

    def write(self, metadata: dict[str, str]) -> None:
        safetensors_file.write(self.path, self._held | self._map_waiting(), metadata)
        self._spill.unlink(missing_ok=True)

    def _map_waiting(self) -> dict[str, NDArray[Any]]:
        file = np.memmap(self._spill, mode="r") if self._waiting else np.empty(0, np.uint8)
        return {
            name: file[start : start + size].view(dtype).reshape(shape)
            for name, (start, size, dtype, shape) in self._waiting.items()
        }


def _is_mapped(array: Any) -> bool:
    return isinstance(array, np.memmap) or (
        isinstance(array, np.ndarray) and _is_mapped(array.base)
    )


def write_shards(draft: Path, names: Iterable[str], encoder: Encoder, *, split: bool) -> None:
    done: list[tuple[Path, list[str], int]] = []
    shard = _Shard(draft / "0")

    def close() -> None:
        shard.write(encoder.make_header(set(shard.names)))
        done.append((shard.path, shard.names, shard.nbytes))

    for name in names:
        arrays = encoder.encode(name)
        size = sum(array.nbytes for array in arrays.values())
        if split and shard.nbytes and shard.nbytes + size > SHARD_BYTES:
            close()
            shard = _Shard(draft / str(len(done)))
        for key in list(arrays):
            shard.add(key, arrays.pop(key))
    close()

    weight_map: dict[str, str] = {}
    for i, (path, held, _) in enumerate(done, start=1):
        final = f"model-{i:05}-of-{len(done):05}.safetensors" if len(done) > 1 else WEIGHTS
        path.rename(draft / final)
        weight_map |= dict.fromkeys(held, final)
    if len(done) > 1:
        write_index(draft, weight_map, sum(size for _, _, size in done))


def write_index(draft: Path, weight_map: dict[str, str], nbytes: int) -> None:
    write_json(draft / INDEX, {"metadata": {"total_size": nbytes}, "weight_map": weight_map})
