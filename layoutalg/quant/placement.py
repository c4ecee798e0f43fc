"""Arrays of other libraries. CuPy is imported only to reach a GPU, and PyTorch never is."""

import importlib
import sys
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from layoutalg.errors import QuantizationError


class DeviceError(ValueError):
    """The data is on the wrong device for a call, or the device is not there."""


def is_on_gpu(array: Any) -> bool:
    """Whether this is a CuPy array. None can exist before the caller has imported CuPy."""
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(array, cupy.ndarray)


def to_numpy(value: Any, name: str, error: type[ValueError] = QuantizationError) -> NDArray[Any]:
    """`np.asarray`, which also takes any dense PyTorch tensor, and shares a CPU tensor's memory.

    bfloat16 and float8 become ml_dtypes' types. A tensor that cannot be read raises `error`.
    """
    torch = sys.modules.get("torch")  # no tensor exists before the caller has imported PyTorch
    if torch is None or not isinstance(value, torch.Tensor):
        return np.asarray(value)
    try:
        tensor = value.detach().cpu().resolve_conj().resolve_neg()
        type_name = str(tensor.dtype).removeprefix("torch.")
        if tensor.is_floating_point() and hasattr(ml_dtypes, type_name):
            bits = tensor.view(torch.int16 if tensor.element_size() == 2 else torch.uint8)
            return np.asarray(bits.numpy().view(getattr(ml_dtypes, type_name)))
        return np.asarray(tensor.numpy())
    except (RuntimeError, TypeError) as cause:
        raise error(
            f"cannot read {name}, a {value.dtype} tensor on {value.device}: "
            + str(cause).partition("\n")[0]
        ) from cause


def cupy_with_gpu() -> Any:
    """The `cupy` module, or an error that says what is missing."""
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        raise DeviceError(
            f"a GPU needs CuPy, which did not import ({error}); "
            "in the checkout, run: pip install '.[cuda]', or '.[cuda12]' under a CUDA 12 driver"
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
