"""PyTorch tensors as operands: real ones where PyTorch is installed, and always a stand-in."""

import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import refkernels as rk
from layoutalg.quant.placement import has_gpu
from tests.refkernels.support import BF16, F32, integers, needs_nvrtc, reference

X, Q = integers(3, 24, 160)


class Tensor:
    """A CUDA tensor, as far as the package looks at one."""

    is_cuda, requires_grad, device = True, False, SimpleNamespace(index=0)

    def __init__(self, array):
        self.array, self.dtype = array, array.dtype

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def detach(self):
        return self

    def view(self, dtype):
        return Tensor(self.array.view(dtype))

    def new_empty(self, size, dtype):
        return Tensor(np.full(size, np.nan, dtype))


@needs_nvrtc
@pytest.mark.parametrize("pointer", [0, 1234])
def test_tensors_run_on_pytorchs_stream_with_no_copy(stand_in, monkeypatch, pointer):
    torch = SimpleNamespace(
        Tensor=Tensor, bfloat16=BF16, int16=np.int16, is_grad_enabled=lambda: True
    )
    torch.cuda = SimpleNamespace(current_stream=lambda device: SimpleNamespace(cuda_stream=pointer))
    monkeypatch.setitem(sys.modules, "torch", torch)
    x, q = Tensor(X.astype(BF16)), Q.to("cuda")
    with stand_in.cuda.Stream():
        stand_in.log.clear()
        y = rk.linear(x, q)
    assert np.array_equal(y.array, reference(X, Q.T).astype(BF16))
    assert {what for what, _ in stand_in.log} == {"from_dlpack", "load", "launch"}
    assert {stream.ptr for _, stream in stand_in.log if stream} == {pointer}
    x.requires_grad = True
    with pytest.raises(rk.MatmulError, match="no_grad"):
        rk.linear(x, q)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_manuals_module(device):
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    if device == "cuda" and not (has_gpu() and torch.cuda.is_available()):
        pytest.skip("there is no GPU")
    page = (Path(__file__).parents[2] / "docs/matmul.md").read_text()
    exec(re.search(r"```python\n(import torch.*?)```", page, re.DOTALL)[1], namespace := {})
    layer = torch.nn.Linear(160, 24, dtype=torch.bfloat16, device=device)
    x = torch.from_numpy(X.astype(F32)).to(device).bfloat16()[None, :, :]
    replaced = namespace["QuantizedLinear"](layer)
    y = replaced(x)
    assert (y.dtype, y.device, y.shape) == (x.dtype, x.device, (1, 3, 24))
    expected = reference(X, replaced.weight.to("cpu").T) + layer.bias.detach().float().cpu().numpy()
    assert np.allclose(y.float().cpu().numpy()[0], expected, rtol=1e-2, atol=1e-2)


def test_pytorchs_dtypes():
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    x = torch.from_numpy(X)
    assert rk.linear(x, Q, out_dtype=torch.bfloat16).dtype == torch.bfloat16
    with pytest.raises(rk.MatmulError, match="float8_e4m3fn"):
        rk.linear(x.to(torch.float8_e4m3fn), Q)
