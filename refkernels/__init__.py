"""NVFP4 matmul for CuPy, with kernels whose every address is generated from a layout."""

from layoutalg import DeviceError
from layoutalg.quant.tensor import multiply_with
from refkernels import emulator
from refkernels.api import contract, linear, matmul, plan
from refkernels.compiler import compile_source
from refkernels.conversion import dequantize, quantize
from refkernels.errors import CompileError, MatmulError
from refkernels.kernels.blueprint import Staged
from refkernels.planning.product import placeholder
from refkernels.planning.strategies import FewRows, ManyRows, strategy_names

__all__ = [
    "CompileError",
    "DeviceError",
    "FewRows",
    "ManyRows",
    "MatmulError",
    "Staged",
    "compile_source",
    "contract",
    "dequantize",
    "emulator",
    "linear",
    "matmul",
    "placeholder",
    "plan",
    "quantize",
    "strategy_names",
]

multiply_with(matmul)
