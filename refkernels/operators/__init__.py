"""The products as `torch.library` operators, so that compiling, exporting and tracing see them.

This package is imported only once a tensor arrives. A program that loads an exported model
imports it to define the operators.
"""

import torch

from refkernels.devices.cpu.threads import POOL
from refkernels.operators import gradients as gradients
from refkernels.operators.calling import multiply

__all__ = ["multiply"]

POOL.use_threads_of(torch._C.__file__, torch.get_num_threads)
