"""PyTorch modules and whole models whose weights stay packed."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ImportError("refkernels.nn needs PyTorch; in the checkout, run: pip install '.[torch]'")

from refkernels.nn.comparison import compare
from refkernels.nn.layers import Experts, Linear
from refkernels.nn.packed import PackedWeight
from refkernels.nn.parallel import split_linear
from refkernels.nn.pretrained import from_pretrained, quantize

__all__ = [
    "Experts",
    "Linear",
    "PackedWeight",
    "compare",
    "from_pretrained",
    "quantize",
    "split_linear",
]
