"""The explorer's input: one tensor, or a checkpoint to choose from."""

from collections.abc import Mapping
from difflib import get_close_matches
from os import PathLike
from typing import Any

import numpy as np

from layoutalg.checkpoints.read.checkpoint import Checkpoint, load
from layoutalg.errors import CheckpointError, QuantizationError
from layoutalg.viz.explorer.orders import encode_layout
from layoutalg.viz.explorer.scene import Scene
from layoutalg.viz.svg import by

_RANDOM_SHAPE = 192, 576
_RANDOM_NAME = f"np.random.default_rng(0).standard_normal({_RANDOM_SHAPE})"
_SHOWN_KINDS = ("nvfp4", "mxfp4", "int4", "float16", "bfloat16", "float32", "float64")


class Source:
    def __init__(self, tensor: Any = None, original: Any = None, plan: Any = None) -> None:
        self._default_name = _RANDOM_NAME if tensor is None else ""
        if tensor is None:
            tensor = np.random.default_rng(0).standard_normal(_RANDOM_SHAPE)
        self._given, self._original = (
            load(each) if isinstance(each, str | PathLike) else each for each in (tensor, original)
        )
        self._path = None if plan is None else _encode_path(plan)
        entries = self._given._entries.values() if isinstance(self._given, Checkpoint) else ()
        self._matrices = [e for e in entries if len(e.shape) > 1 and e.kind in _SHOWN_KINDS]
        self.names = [entry.name for entry in self._matrices]
        """A checkpoint's tensors that can be shown."""

    def open_first(self, name: str) -> Scene:
        """The tensor of that name. With none, a checkpoint's first weight: a 4-bit one if any."""
        if isinstance(self._given, Checkpoint) and not name:
            if not self._matrices:
                raise CheckpointError("the checkpoint has no matrix to show")
            name = min(self._matrices, key=lambda e: (e.convention is None, "embed" in e.name)).name
        scene = self.open(name or self._default_name)
        if self._path and scene.path is None:
            raise QuantizationError(
                f"the plan is for weights of {by(self._path['shape'])}, and these are "
                f"{by(scene.q.shape[-2:])}"
            )
        return scene

    def open(self, name: str) -> Scene:
        """The scene of one tensor. It follows the plan only if it has the plan's shape."""
        tensor, original, entry = self._given, self._original, None
        if isinstance(tensor, Checkpoint):
            tensor, entry = _look_up(tensor, name, "the checkpoint"), tensor._entries[name]
        if isinstance(original, Mapping):
            original = _look_up(original, name, "the original")
        return Scene(tensor, name, original, entry, self._path)


def _look_up(tensors: Mapping[str, Any], name: str, owner: str) -> Any:
    if name not in tensors:
        near = get_close_matches(str(name), list(tensors), 1, 0.3)
        hint = "".join(f"; did you mean {each!r}?" for each in near)
        raise CheckpointError(f"{owner} has no tensor {name!r}{hint}")
    return tensors[name]


def _encode_path(plan: Any) -> dict[str, Any]:
    """A plan's layouts for its weights, from shared memory to the tensor cores, for the scripts.

    `layoutalg` does not know the kernels. A plan hands over what `refkernels` calls a `WeightPath`.
    """
    if not hasattr(plan, "_weight_path"):
        raise QuantizationError(f"a plan comes from refkernels.plan, not a {type(plan).__name__}")
    kernel, path, shape = plan._weight_path()
    stages = [name for name in path.shared.names if name not in path.weights.names]
    data = {
        "kernel": kernel,
        "shape": shape,
        "instruction": path.instruction,
        "tile": path.tile,
        "stepK": path.weights.extent("k"),
        "start": path.start,
        "stageBytes": path.shared.only(*stages).layout.offset(1) // 2 if stages else 0,
        "atom": encode_layout(path.atom),
    }
    for name in ("weights", "shared", "fragments"):
        index = getattr(path, name)
        data[name] = encode_layout(index.layout) | {"names": index.names}
    return data
