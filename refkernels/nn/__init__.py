"""PyTorch modules whose weights stay packed, and transformers models that are made of them."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ImportError("refkernels.nn needs PyTorch; in the checkout, run: pip install '.[torch]'")

from refkernels.nn.layers import Experts, Linear
from refkernels.nn.parallel import split_linear
from refkernels.nn.pretrained import from_pretrained

__all__ = ["Experts", "Linear", "from_pretrained", "split_linear"]
