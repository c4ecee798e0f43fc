"""GGUF files, through the `gguf` package's reader."""

import struct
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from gguf import GGMLQuantizationType, GGUFReader, GGUFValueType, dequantize
from numpy.typing import NDArray

from layoutalg.checkpoints.stored import File, Stored
from layoutalg.errors import CheckpointError

MAX_ITEMS = 2**22
"""The most strings in one array of the header. A large vocabulary has a tenth as many."""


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
        order, data = "<>"[self.endianess], self.data.data
        item, count = struct.unpack_from(f"{order}IQ", data, orig_offs)
        end = orig_offs + struct.calcsize("<IQ")
        if item != GGUFValueType.STRING:
            end += count * np.dtype(self.gguf_scalar_to_np[GGUFValueType(item)]).itemsize
        elif count > MAX_ITEMS:
            raise ValueError(f"its header has an array of {count:,} strings; the limit is 2^22")
        else:
            length = struct.Struct(f"{order}Q")
            for _ in range(count):
                end += length.size + length.unpack_from(data, end)[0]
        return end - orig_offs, [], [], [GGUFValueType.ARRAY]


def read(path: Path) -> File:
    """A tensor in one of GGUF's block types is its raw bytes, with the type's name on its dtype."""
    try:
        reader = _Reader(path)
    except (EOFError, struct.error, OverflowError):
        raise CheckpointError(
            f"{str(path)!r} is truncated: its header describes more than its "
            f"{path.stat().st_size:,} bytes"
        ) from None
    except (ValueError, KeyError, IndexError) as error:
        raise CheckpointError(f"{str(path)!r} is not a readable GGUF file: {error}") from None
    tensors, mapped = {}, np.asarray(reader.data)
    for tensor in reader.tensors:
        kind, dtype, shape = tensor.tensor_type.name, tensor.data.dtype, tensor.data.shape
        if kind == "BF16":
            dtype, shape = np.dtype(ml_dtypes.bfloat16), (*shape[:-1], shape[-1] // 2)
        if dtype == np.uint8:
            dtype = np.dtype(np.uint8, metadata={"gguf": kind})
        else:
            kind = dtype.name
        place = mapped, tensor.data_offset, tensor.n_bytes
        tensors[tensor.name] = Stored(tensor.name, kind, dtype, shape, *place)
    return File(path, tensors, {})


def decoded(raw: NDArray[np.uint8], kind: str) -> NDArray[np.float32]:
    """The values of a tensor in one of GGUF's block types."""
    try:
        return np.asarray(dequantize(raw, GGMLQuantizationType[kind]), np.float32)
    except NotImplementedError:
        raise CheckpointError(
            f"it is GGUF's {kind}, which the gguf package cannot decode"
        ) from None
