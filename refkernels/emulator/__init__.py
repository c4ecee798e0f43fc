"""A PTX interpreter in NumPy that checks kernels as they run. Independent of layouts and matmul."""

from refkernels.emulator.faults import KernelFault, PtxError
from refkernels.emulator.launch.raw_kernel import RawKernel, RawModule
from refkernels.emulator.launch.running import run, shuffled
from refkernels.emulator.report import Report
from refkernels.emulator.tensor_map import TensorMap

__all__ = [
    "KernelFault",
    "PtxError",
    "RawKernel",
    "RawModule",
    "Report",
    "TensorMap",
    "run",
    "shuffled",
]
