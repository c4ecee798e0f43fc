"""GGUF files, through the `gguf` package's reader."""

import struct
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from gguf import (
    GGMLQuantizationType,
    GGUFEndian,
    GGUFReader,
    GGUFValueType,
    ReaderTensor,
    dequantize,
)
from numpy.typing import NDArray

from layoutalg.checkpoints.files.stored import Entry, File, Stored
from layoutalg.errors import CheckpointError

MAX_ITEMS = 2**22
"""The most strings and arrays under one key. A large vocabulary has a tenth as many."""
MAX_DEPTH = 32


class _Reader(GGUFReader):
    """Notices the end of the file, and steps over the arrays, which are the tokenizer's.

    The package's own reader loops without end in a cut array, and takes seconds over a vocabulary.
    """

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if offset + np.dtype(dtype).itemsize * int(count) > self.data.size:
            raise EOFError
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        self._items_left = MAX_ITEMS
        return self._end_of_array(orig_offs, 1) - orig_offs, [], [], [GGUFValueType.ARRAY]

    def _end_of_array(self, start: int, depth: int) -> int:
        order, data = "<>"[self.endianess], self.data.data
        item, count = struct.unpack_from(f"{order}IQ", data, start)
        end = start + struct.calcsize("<IQ")
        if item not in (GGUFValueType.STRING, GGUFValueType.ARRAY):
            return end + int(count) * np.dtype(self.gguf_scalar_to_np[GGUFValueType(item)]).itemsize
        self._items_left -= count
        if self._items_left < 0:
            raise ValueError(f"its header has an array of {count:,} items; the limit is 2^22")
        if depth > MAX_DEPTH:
            raise ValueError(f"its header nests arrays too deeply; the limit is {MAX_DEPTH}")
        length = struct.Struct(f"{order}Q")
        for _ in range(count):
            if item == GGUFValueType.ARRAY:
                end = self._end_of_array(end, depth + 1)
            else:
                end += length.size + length.unpack_from(data, end)[0]
        return end


def read(path: Path) -> File:
    try:
        reader = _Reader(path)
    except (EOFError, struct.error, OverflowError):
        raise CheckpointError(
            f"{str(path)!r} is truncated: its header describes more than its "
            f"{path.stat().st_size:,} bytes"
        ) from None
    except (ValueError, KeyError, IndexError) as error:
        raise CheckpointError(f"{str(path)!r} is not a readable GGUF file: {error}") from None
    tensors = {tensor.name: _map_tensor(tensor, reader) for tensor in reader.tensors}
    fields = (reader.get_field(key) for key in ("split.no", "split.count"))
    part = tuple(field.contents() for field in fields if field and field.data)
    is_split = len(part) == 2 and all(isinstance(number, int) for number in part)
    decoders = {
        tensor.name: _block_entry(tensors[tensor.name], tensor)
        for tensor in reader.tensors
        if tensors[tensor.name].type_name == tensor.tensor_type.name
    }
    return File(path, tensors, {}, (part[0], part[1]) if is_split else (0, 1), decoders)


def _map_tensor(tensor: ReaderTensor, reader: GGUFReader) -> Stored:
    """Map a tensor. One in a block type, such as Q8_0, is its bytes under that type's name."""
    kind, shape = tensor.tensor_type.name, tensor.data.shape
    place = np.asarray(reader.data), tensor.data_offset, tensor.n_bytes
    dtype, is_big = tensor.data.dtype.newbyteorder("<"), reader.endianess == GGUFEndian.BIG
    if kind == "BF16":
        dtype, shape = np.dtype(ml_dtypes.bfloat16), (*shape[:-1], shape[-1] // 2)
    if dtype != np.uint8:
        return Stored(tensor.name, dtype.name, np.dtype(dtype.type), shape, *place, is_big)
    if is_big and kind not in ("MXFP4", "NVFP4"):  # the others have wider numbers among their bytes
        return Stored(tensor.name, f"big-endian {kind}", None, shape, *place)
    return Stored(tensor.name, kind, np.dtype(np.uint8), shape, *place)


def _block_entry(part: Stored, tensor: ReaderTensor) -> Entry:
    shape = tuple(map(int, reversed(tensor.shape)))
    read = partial(_decode_blocks, part)
    return Entry(part.name, part.type_name, shape, (part,), read, is_quantized=True)


def _decode_blocks(part: Stored) -> NDArray[np.float32]:
    try:
        values = dequantize(part.array(), GGMLQuantizationType[part.type_name])
    except NotImplementedError:
        raise CheckpointError(f"the gguf package cannot decode {part.type_name}") from None
    return np.asarray(values, np.float32)
