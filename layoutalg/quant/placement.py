"""Where an array lives. CuPy is imported only when something is to go to a GPU."""

import importlib
import sys
from typing import Any


class DeviceError(ValueError):
    """The data is on the wrong device for a call, or the device is not there."""


def is_on_gpu(array: Any) -> bool:
    """Whether this is a CuPy array. None can exist before the caller has imported CuPy."""
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(array, cupy.ndarray)


def cupy_with_gpu() -> Any:
    """The `cupy` module, or an error that says what is missing."""
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        raise DeviceError(
            f"a GPU needs CuPy, which did not import ({error}); "
            "install it with: pip install 'cupy-cuda13x[ctk]', or under a CUDA 12 driver: "
            "pip install 'cupy-cuda12x[ctk]' 'cuda-bindings<13'"
        ) from error
    if not cupy.cuda.is_available():
        raise DeviceError(
            "CuPy finds no CUDA GPU or driver; keep the data in NumPy, "
            "and multiply on the CPU or with device='emulator:sm_90'"
        )
    return cupy


def has_gpu() -> bool:
    """Whether CuPy is installed and finds a GPU."""
    try:
        cupy_with_gpu()
    except DeviceError:
        return False
    return True
