"""NVFP4 matmul for CuPy, with kernels whose every address is generated from a layout."""

from layoutalg import DeviceError
from layoutalg.moved import keep_paths
from layoutalg.quant.tensor import multiply_with
from refkernels import emulator
from refkernels.api import contract, grouped_linear, linear, matmul, plan
from refkernels.compiler import compile_source
from refkernels.conversion import dequantize, quantize
from refkernels.errors import CompileError, MatmulError
from refkernels.kernels.block_scaled.choices import BlockScaled
from refkernels.kernels.few_rows.choices import FewRows
from refkernels.kernels.many_rows.choices import ManyRows
from refkernels.kernels.registry import strategy_names
from refkernels.kernels.staged.blueprint import Staged
from refkernels.problem.product import placeholder

__all__ = [
    "BlockScaled",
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
    "grouped_linear",
    "linear",
    "matmul",
    "placeholder",
    "plan",
    "quantize",
    "strategy_names",
]

keep_paths(
    __name__,
    {
        "kernels.blueprint": "kernels.staged.blueprint",
        "kernels.design": "kernels.staged.design",
        "kernels.indexing": "codegen.digits",
        "kernels.kernel": "kernels.steps",
        "kernels.leaves": "kernels.staged.leaves",
        "kernels.loaders": "kernels.staged.loaders",
        "kernels.prelude": "codegen.prelude",
        "kernels.tensor_maps": "codegen.tensor_maps",
        "planning.contraction": "problem.contraction",
        "planning.lowering": "problem.lowering",
        "planning.product": "problem.product",
        "planning.route": "kernels.routine",
        "planning.strategies": (
            "kernels.registry kernels.few_rows.choices kernels.many_rows.choices"
        ),
    },
)

multiply_with(matmul)
