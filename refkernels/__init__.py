"""NVFP4 matmul for CuPy, with kernels whose every address is generated from a layout."""

from layoutalg import DeviceError
from refkernels import emulator
from refkernels.api import linear, matmul, plan
from refkernels.errors import CompileError, MatmulError
from refkernels.planning.splitting import FewRows

__all__ = [
    "CompileError",
    "DeviceError",
    "FewRows",
    "MatmulError",
    "emulator",
    "linear",
    "matmul",
    "plan",
]
