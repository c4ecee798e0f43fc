import pytest
import torch

from layoutalg.quant.placement import has_gpu


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and not (has_gpu() and torch.cuda.is_available()):
        pytest.skip("there is no GPU")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    return request.param
