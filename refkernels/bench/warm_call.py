"""The Python side of a warm call on the CuPy device, with a CuPy that does nothing."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import count
from types import ModuleType
from types import SimpleNamespace as Fields
from typing import Any
from unittest.mock import patch

import numpy as np

from refkernels import calls
from refkernels.api import linear
from refkernels.bench import median_seconds, random_weights, show
from refkernels.devices import libraries
from refkernels.hardware import CARDS

_REPEATS = 9
_addresses = count(2**32, 2**32)


class _Array:
    """What the package reads of a CuPy array."""

    def __init__(self, like: Any, **_: Any) -> None:
        for name in ("shape", "ndim", "strides", "dtype", "size", "flags"):
            setattr(self, name, getattr(like, name))
        self.data, self.device = Fields(ptr=next(_addresses), device_id=0), Fields(id=0)

    def __setitem__(self, key: Any, value: Any) -> None:
        pass


class _Stream(nullcontext[None]):
    ptr, is_capturing = 0, bool


class _RawKernel:
    def __call__(self, grid: Any, block: Any, args: Any, shared_mem: int) -> None:
        pass


def _inert_cupy() -> ModuleType:
    card, fresh, stream = CARDS["H100"], _Array(np.empty(2**20, np.uint8)), _Stream()
    limits = {
        "MultiProcessorCount": card.multiprocessors,
        "MaxSharedMemoryPerMultiprocessor": card.shared_per_multiprocessor,
    }
    cupy = ModuleType("cupy")
    vars(cupy).update(
        ndarray=_Array,
        asarray=_Array,
        empty=lambda shape, dtype: fresh,
        RawModule=lambda path: Fields(get_function=lambda name: _RawKernel()),
        cuda=Fields(
            is_available=lambda: True,
            get_current_stream=lambda: stream,
            Stream=lambda non_blocking: stream,
            Device=lambda index: Fields(compute_capability="90", attributes=limits),
            runtime=Fields(
                driverGetVersion=lambda: 13000,
                getDevice=int,
                getDeviceProperties=lambda index: {"name": b"inert"},
            ),
        ),
    )
    return cupy


@contextmanager
def _in_place_of_cupy(module: ModuleType) -> Iterator[None]:
    real, sys.modules["cupy"] = sys.modules.get("cupy"), module
    try:
        yield
    finally:
        del sys.modules["cupy"]
        sys.modules.update({"cupy": real} if real else {})


def report(calls_each: int = 2000) -> None:
    """CuPy's own time to allocate and to launch is therefore left out."""
    rows = []
    with (
        _in_place_of_cupy(_inert_cupy()),
        patch.object(libraries, "encode_tensor_map", lambda boxes, address: None),
        patch.object(calls, "_plans", {}),
    ):
        q = random_weights(256, 512).to("cuda")

        def repeat(x: _Array, out: _Array | None) -> None:
            for _ in range(calls_each):
                linear(x, q, out=out)

        for m in (8, 64):
            x, y = (_Array(np.zeros((m, size), np.float16)) for size in (512, 256))
            times = median_seconds([partial(repeat, x, None), partial(repeat, x, y)], _REPEATS)
            rows.append([m, *(f"{1e6 * t / calls_each:.1f}" for t in times)])
    show(
        "The Python side of a warm call, without CuPy's own work:",
        ["m", "us", "us with out="],
        rows,
    )
