"""One way to carry out a product."""

from typing import NamedTuple

from refkernels.kernels.kernel import Gemm, Kernel
from refkernels.planning.strategies import Strategy
from refkernels.problem import Operand


class Route(NamedTuple):
    strategy: Strategy
    steps: tuple[Kernel | Gemm, ...]
    scratch: tuple[Operand, ...] = ()
    """Dense buffers that the steps need beside the operands."""
