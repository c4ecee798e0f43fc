"""Runs PTX in NumPy, and checks it as it runs. It knows nothing of layouts or of matmul."""

from refkernels.emulator.faults import KernelFault, PtxError
from refkernels.emulator.launch import run, shuffled
from refkernels.emulator.raw_kernel import RawKernel
from refkernels.emulator.report import Report
from refkernels.emulator.tensor_map import TensorMap

__all__ = ["KernelFault", "PtxError", "RawKernel", "Report", "TensorMap", "run", "shuffled"]
