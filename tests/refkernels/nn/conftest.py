from functools import cache

import pytest
import torch

from layoutalg.quant.placement import has_gpu
from tests.refkernels.nn import tiny


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and not (has_gpu() and torch.cuda.is_available()):
        pytest.skip("there is no GPU")
    return request.param


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def packed(tmp_path_factory):
    """Gives the folder of a kind of tiny model, quantized by the command."""
    return cache(lambda kind: tiny.packed(kind, tmp_path_factory.mktemp(kind)))
