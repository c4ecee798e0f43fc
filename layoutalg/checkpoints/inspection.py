"""What a checkpoint holds, and what is wrong with it."""

from typing import Any

import numpy as np

from layoutalg.checkpoints import carrying
from layoutalg.checkpoints.checkpoint import Checkpoint, config_problem
from layoutalg.checkpoints.describing import is_unusable_scale
from layoutalg.checkpoints.stored import Entry
from layoutalg.quant.blocks import BOX_VALUES
from layoutalg.quant.tensor import QuantizedTensor
from layoutalg.strided.boxes import boxes


def inspect(checkpoint: Checkpoint) -> dict[str, Any]:
    """As JSON holds it. Every scale and every float is read."""
    others = carrying.other_files(checkpoint) if checkpoint._found.is_whole else []
    unread = [name for name in others if name.endswith(".safetensors") and name[0] != "."]
    return {
        "convention": checkpoint.convention,
        "bytes": checkpoint.nbytes,
        "anomalies": [
            *filter(None, [config_problem(checkpoint)]),
            *checkpoint._assumptions,
            *(f"{name!r} holds {carrying.NOT_READ}" for name in unread),
        ],
        "tensors": [
            {
                "name": entry.name,
                "scheme": entry.kind,
                "quantized": entry.convention is not None or entry.is_foreign,
                "shape": list(entry.shape),
                "bytes": entry.nbytes,
                "unapplied": list(entry.unapplied),
                "anomalies": [*filter(None, [entry.doubt, entry.remark]), *_anomalies(entry)],
            }
            for entry in checkpoint._entries.values()
        ],
    }


def _anomalies(entry: Entry) -> list[str]:
    try:
        tensor = entry.read()
    except ValueError as error:
        return [str(error)]
    if isinstance(tensor, QuantizedTensor):
        return _of_scales(tensor) if entry.size else []
    if "float" not in entry.kind:
        return []
    with np.errstate(invalid="ignore"):
        parts = boxes(tensor.shape, BOX_VALUES)
        count = sum(int(np.count_nonzero(~np.isfinite(tensor[box]))) for box in parts)
    if count:
        return [f"{count:,} values are NaN or infinite"]
    return ["this scale of the activations is zero or negative"] * is_unusable_scale(entry)


def _of_scales(q: QuantizedTensor) -> list[str]:
    if (q.tensor_scale == 0).any():
        return ["a tensor scale is zero"]
    if q.scheme.block_scale != "ue8m0" and not q.scales.any():
        return ["every block scale is zero"]
    return []
