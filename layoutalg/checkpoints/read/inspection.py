"""The tensors of a checkpoint, and the anomalies in them."""

from typing import Any

import numpy as np

from layoutalg.checkpoints.config.quantization import INPUT_SCALES
from layoutalg.checkpoints.files import side_files
from layoutalg.checkpoints.files.stored import Entry
from layoutalg.checkpoints.read.checkpoint import Checkpoint
from layoutalg.quant.blocks import BOX_VALUES
from layoutalg.quant.codecs import scale_values
from layoutalg.quant.tensor import QuantizedTensor
from layoutalg.strided.boxes import boxes


def inspect(checkpoint: Checkpoint) -> dict[str, Any]:
    """Report as JSON would. "ok" is false if a weight cannot be read or is not finite."""
    others = side_files.list_others(checkpoint._found) if checkpoint._found.is_whole else []
    unread = [n for n in others if n.endswith(".safetensors") and side_files.is_weights(n)]
    rows, is_ok = [], True
    for entry in checkpoint._entries.values():
        fault, oddity = _examine(entry)
        is_ok = is_ok and not fault
        rows.append({
            "name": entry.name,
            "scheme": entry.kind,
            "quantized": entry.is_quantized,
            "shape": list(entry.shape),
            "bytes": entry.nbytes,
            "anomalies": list(filter(None, (fault, oddity))),
        })  # fmt: skip
    return {
        "ok": is_ok,
        "convention": checkpoint.convention,
        "bytes": checkpoint.nbytes,
        "anomalies": [f"{name!r} holds {side_files.NOT_READ}" for name in unread],
        "tensors": rows,
    }


def is_unusable_scale(entry: Entry) -> bool:
    """Calibration leaves such a scale of the activations in an expert that it never reaches."""
    if not entry.name.endswith(INPUT_SCALES) or "float" not in entry.kind:
        return False
    scale = np.asarray(entry.read(), np.float32)
    return not (np.isfinite(scale) & (scale > 0)).all()


@np.errstate(all="ignore")
def _examine(entry: Entry) -> tuple[str | None, str | None]:
    """Return why an entry's values are unreadable or not finite, and what else is odd in them."""
    if entry.problem:
        return entry.problem, None
    try:
        tensor = entry.read()
    except ValueError as error:
        return str(error), None
    oddity = "this scale of the activations gives NaN" if is_unusable_scale(entry) else None
    if isinstance(tensor, QuantizedTensor):
        if entry.size and tensor.scheme.block_scale != "ue8m0" and not tensor.scales.any():
            oddity = "every block scale is zero"
        if (tensor.tensor_scale == 0).any():
            oddity = "a tensor scale is zero"
        tensor = tensor.dequantize() if entry.size and _may_overflow(tensor) else np.zeros(0)
    count = 0
    if "float" in tensor.dtype.name and "mask" not in entry.name:
        for box in boxes(tensor.shape, BOX_VALUES):
            count += int(np.count_nonzero(~np.isfinite(tensor[box])))
    return f"{count:,} values are NaN or infinite" if count else None, oddity


def _may_overflow(q: QuantizedTensor) -> bool:
    """Decide from the scales alone, since decoding every weight would take minutes."""
    block = scale_values(q.scheme.block_scale, q.scales.max())
    factors = 1 / q.tensor_scale if q.divides else q.tensor_scale
    return not np.isfinite(np.float32(128) * block * factors).all()
