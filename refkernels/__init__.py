"""NVFP4 matmul for CuPy, with kernels whose every address is generated from a layout."""

from layoutalg import DeviceError
from layoutalg.quant.tensor import multiply_with
from refkernels import emulator
from refkernels.api import contract, grouped_linear, linear, matmul, plan
from refkernels.compile.nvrtc import compile_source
from refkernels.conversion import dequantize, quantize, repack
from refkernels.dispatch.tile_kernel import TileKernel, TileLaunch
from refkernels.errors import CompileError, MatmulError
from refkernels.kernels.cuda.block_scaled.choices import BlockScaled
from refkernels.kernels.cuda.few_rows.choices import FewRows
from refkernels.kernels.cuda.many_rows.choices import ManyRows
from refkernels.kernels.cuda.staged.blueprint import Staged
from refkernels.kernels.registry import strategy_names
from refkernels.problem.product import placeholder

__all__ = [
    "BlockScaled",
    "CompileError",
    "DeviceError",
    "FewRows",
    "ManyRows",
    "MatmulError",
    "Staged",
    "TileKernel",
    "TileLaunch",
    "compile_source",
    "contract",
    "dequantize",
    "emulator",
    "grouped_linear",
    "linear",
    "matmul",
    "placeholder",
    "plan",
    "quantize",
    "repack",
    "strategy_names",
]

multiply_with(matmul)
