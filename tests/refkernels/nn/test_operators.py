"""PyTorch tensors as operands: the operators, their gradients, and what traces them."""

import gc
import io
import weakref
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

import layoutalg as la
import refkernels as rk
from refkernels import nn
from refkernels.dispatch.tensors import as_array
from refkernels.operators import eager, library
from refkernels.operators.weights import to_operands
from tests.refkernels.support import (
    BF16,
    integers,
    needs_nvrtc,
    normal,
    reference,
    stacked,
    weights,
)

Q, STACK = weights(24, 48, None), stacked(3, 5, 48)
W, EXPERTS = (torch.from_numpy(q.dequantize()) for q in (Q, STACK))
IDS = torch.tensor([[2, 0], [7, 2], [1, 1]], dtype=torch.int32)


def leaves(*shapes, device="cpu", dtype=torch.float32):
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]


def dense_grouped(x, ids, bias, mix):
    known, x = (ids >= 0) & (ids < 3), x if x.ndim == 3 else x[:, None]
    ids, w = ids.clamp(0, 2).long(), EXPERTS.to(x)
    y = ((w[ids] @ x[..., None])[..., 0] + bias[ids]) * known[..., None]
    return y if mix is None else (y * mix[..., None]).sum(1)


def assert_same_with_gradients(ours, theirs, inputs):
    assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    grad = torch.randn_like(ours)
    found, expected = (torch.autograd.grad(y, inputs, grad) for y in (ours, theirs))
    assert_close(found, expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("shape", [(48,), (2, 3, 48), (0, 48)])
def test_the_gradient_flows_to_x_and_the_bias(device, shape):
    x, bias = leaves(shape, 24, device=device)
    q, w = Q.to(device), W.to(device)
    assert_same_with_gradients(rk.linear(x, q, bias), x @ w.T + bias, (x, bias))
    assert_same_with_gradients(x @ q.T, x @ w.T, (x,))


@pytest.mark.parametrize(
    ("shape", "mixed"), [((3, 48), True), ((3, 48), False), ((3, 2, 48), True)]
)
def test_the_gradient_flows_through_experts(device, shape, mixed):
    x, bias, mix = leaves(shape, (3, 5), (3, 2), device=device)
    ids, mix = IDS.to(device), mix if mixed else None
    y = rk.grouped_linear(x, STACK.to(device), ids, bias, mix=mix)
    assert_same_with_gradients(y, dense_grouped(x, ids, bias, mix), (x, bias, mix)[: 2 + mixed])


def test_the_gradient_flows_through_sorted_rows():
    x, bias = leaves((4, 48), (3, 5))
    y = rk.grouped_linear(
        x, STACK, bias=bias, offsets=torch.tensor([0, 1, 1, 3], dtype=torch.int32)
    )
    expected = dense_grouped(x, torch.tensor([[0], [2], [2], [3]]), bias, None)[:, 0]
    assert_same_with_gradients(y, expected, (x, bias))


def test_opcheck(device):
    x, bias, biases, mix = leaves((3, 48), 24, (3, 5), (3, 2), device=device)
    dense = nn.Linear(Q).to(device).weight.operands()
    stack = nn.Experts(STACK, STACK).to(device).up.weight.operands()
    torch.library.opcheck(library.linear, (x, *dense, bias))
    torch.library.opcheck(library.grouped_linear, (x, *stack, biases, IDS.to(device), None, mix))
    torch.library.opcheck(library.decode, (*dense, torch.float16, IDS.to(device)))
    call = '[null, null, false, [null, false, null, null, ["a", "b"], "min-sum", null]]'
    operands = [x.detach(), None, None, x.detach().T, *[None] * 6]
    torch.library.opcheck(
        library.product, (operands, call), test_utils=("test_schema", "test_faketensor")
    )
    torch.library.opcheck(
        library.product_into,
        (torch.empty(3, 3, device=device), operands, call),
        test_utils=("test_schema", "test_faketensor"),
    )


class Block(torch.nn.Module):
    """Our modules, and the functions on tensors that are no module's state."""

    def __init__(self, device):
        super().__init__()
        self.linear = nn.Linear(weights(48, 48, None), normal(48)).to(device)
        self.experts = nn.Experts(stacked(3, 32, 48), stacked(3, 48, 16)).to(device)
        self.q, self.other = Q.to(device), weights(8, 24, None).to(device)

    def forward(self, x, ids, mix):
        y = self.experts(self.linear(x), ids, mix)
        return rk.linear(rk.linear(y, self.q), self.other)


def inputs(tokens, device):
    x, mix = (torch.randn(tokens, n, device=device) for n in (48, 2))
    return x, torch.randint(3, (tokens, 2), device=device), mix


def traced(model, example):
    torch.jit.save(torch.jit.trace(model, example), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


def exported(model, example):
    tokens = {0: torch.export.Dim("tokens")}
    program = torch.export.export(model, example, dynamic_shapes=(tokens,) * 3)
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue())).module()


def compiled(model, example, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(
        model, fullgraph=True, backend="inductor" if example[0].is_cuda else backend
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "capture",
    [
        compiled,
        exported,
        traced,
        # Inductor adds a minute of compiling C++ to what aot_eager traces.
        pytest.param(partial(compiled, backend="inductor"), marks=pytest.mark.slow, id="inductor"),
    ],
)
def test_a_captured_model_matches_eager_on_new_inputs(device, capture):
    model = Block(device)
    with torch.no_grad():
        captured = capture(model, inputs(3, device))
        for tokens in (3, 5):
            new = inputs(tokens, device)
            assert_close(captured(*new), model(*new), rtol=1e-4, atol=1e-2)


def test_a_compiled_function_follows_the_weight_that_it_is_given():
    def product(x, q):
        return rk.linear(x, q), rk.matmul(q, x.T), rk.matmul(x, x.T, out=torch.empty(3, 3))

    compiled, x = torch.compile(product, fullgraph=True, backend="aot_eager"), torch.randn(3, 48)
    for q in (Q, la.quantize(normal(24, 48))):
        assert_close(compiled(x, q), product(x, q))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_cuda_graph_follows_new_inputs_and_ids(device):
    model, held, graph = Block(device).bfloat16(), inputs(3, device), torch.cuda.CUDAGraph()
    held = held[0].bfloat16(), *held[1:]
    with torch.no_grad():
        model(*held)
        with torch.cuda.graph(graph):
            y = model(*held)
        for old, new in zip(held, inputs(3, device), strict=True):
            old.copy_(new)
        graph.replay()
        assert torch.equal(y, model(*held))


def test_every_other_call_with_tensors(device):
    x, q, w = torch.randn(3, 48, device=device), Q.to(device), W.to(device)
    close = {"rtol": 1e-4, "atol": 1e-3}
    assert_close(q @ x.T, w @ x.T, **close)
    assert_close(rk.contract("M K, N K -> N M", x, q), w @ x.T, **close)
    assert_close(rk.matmul(x, x.T, semiring="max-sum"), (x[:, None] + x).amax(-1))
    out = torch.ones(24, 3, device=device).T
    assert rk.matmul(x, q.T, out=out, accumulate=True) is out
    assert_close(out, x @ w.T + 1, **close)
    assert rk.linear(x, q, out_dtype=torch.bfloat16).dtype == torch.bfloat16
    assert rk.linear(x.bfloat16(), q, out_dtype=np.float16).dtype == torch.float16


def test_out_tells_autograd_that_it_has_changed(device):
    out, (p,) = torch.ones(3, 24, device=device), leaves((3, 24), device=device)
    loss = (p * out).sum()
    rk.linear(torch.ones(3, 48, device=device), Q.to(device), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_forward_mode_raises_on_a_warm_call_too():
    x = torch.randn(3, 48)
    for call in (
        partial(rk.linear, q=Q),
        partial(rk.grouped_linear, q=STACK, experts=IDS),
        Q.T.__rmatmul__,
    ):
        call(x)
        with pytest.raises(ValueError, match="no forward-mode"):
            torch.func.jvp(call, (x,), (x,))
        with forward_ad.dual_level(), pytest.raises(ValueError, match="no forward-mode"):
            call(forward_ad.make_dual(x, x))


def test_lazily_negated_views_are_resolved(device):
    x, w, close = torch.randn(3, 48, device=device), W.to(device), {"rtol": 1e-4, "atol": 1e-3}
    negated, out = torch.complex(x, x).conj().imag, torch.zeros(3, 24, device=device) * 1j
    assert_close(rk.matmul(negated, w.T), -x @ w.T, **close)
    assert_close(rk.linear(negated, Q.to(device), negated[0, :24]), -x @ w.T - x[0, :24], **close)
    rk.matmul(x, w.T, out=out.conj().imag)
    assert_close(out.imag, -x @ w.T, **close)


def test_arrays_beside_tensors():
    x, bias = normal(3, 48, dtype=BF16), torch.ones(24)
    expected = reference(x, Q.T) + 1
    assert np.allclose(rk.linear(x[::-1], Q, bias, out_dtype="float32"), expected[::-1], atol=1e-3)
    out = np.empty((3, 24), np.float32)[::-1]
    assert rk.linear(x, Q, bias, out=out) is out
    assert np.allclose(out, expected, atol=1e-3)


@needs_nvrtc
def test_a_blueprint_and_a_device_reach_the_operator():
    x, q = integers(3, 24, 160)
    y = rk.linear(torch.from_numpy(x), q, strategy=rk.FewRows(), device="emulator:sm_90")
    assert np.array_equal(y, reference(x, q.T).astype(np.float16))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: rk.linear(x.to(torch.float8_e4m3fn), Q), "float8_e4m3fn"),
        (lambda x: rk.linear(x.long(), Q), "x is int64"),
        (lambda x: rk.linear(x, Q, [1] * 24), "bias must be a tensor.*not a list"),
        (lambda x: rk.linear(x, Q, torch.ones(5)), r"bias has shape \(5,\)"),
        (lambda x: rk.linear(x, Q, device=0), "unknown device 0"),
        (lambda x: rk.linear(x, Q, strategy=3), "a strategy is None"),
        (lambda x: rk.linear(x, Q, out_dtype=torch.int8), "out_dtype must be"),
        (lambda x: rk.grouped_linear(x, STACK, IDS.long()), "experts is int64"),
        (lambda x: rk.matmul(x.requires_grad_(), x.T), "no_grad"),
        (lambda x: rk.linear(x.requires_grad_(), Q, out=torch.empty(3, 24)), "no_grad"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.randn(3, 48))


def test_no_call_keeps_a_weight_alive():
    q, layer = la.quantize(normal(8, 48)), nn.Linear(Q)
    rk.linear(torch.ones(48), q), layer(torch.ones(48))
    kept = weakref.ref(q.packed), weakref.ref(layer.weight.packed)
    del q, layer
    gc.collect()
    assert [each() for each in kept] == [None, None]


class OnGpu(torch.Tensor):
    """It says that it is on the GPU, which for CuPy's stand-in is true of host memory."""

    is_cuda, device = True, torch.device("cuda", 0)


@needs_nvrtc
@pytest.mark.parametrize("pointer", [0, 1234])
def test_a_gpus_tensors_go_as_pointers_on_pytorchs_stream(stand_in, monkeypatch, pointer):
    monkeypatch.setattr(
        torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=pointer)
    )
    x, q = integers(3, 24, 160)
    *parts, statement = to_operands(q)
    tensors = [t.as_subclass(OnGpu) for t in (torch.from_numpy(x).bfloat16(), *parts)]
    with stand_in.cuda.Stream():
        stand_in.log.clear()
        y = eager.linear(*tensors, statement).as_subclass(torch.Tensor)
    assert np.array_equal(as_array(y), reference(x, q.T).astype(BF16))
    assert {what for what, _ in stand_in.log} == {"load", "launch"}
    assert {stream.ptr for _, stream in stand_in.log if stream} == {pointer or 1}


def test_the_released_manuals_module(device):
    class QuantizedLinear(torch.nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.weight = rk.quantize(layer.weight.detach(), pad=True, tile=(128, 8))
            self.bias = None if layer.bias is None else layer.bias.detach()

        def forward(self, x):
            return rk.linear(x.detach(), self.weight, self.bias)

    layer = torch.nn.Linear(160, 24, dtype=torch.bfloat16, device=device)
    x, replaced = torch.randn(1, 3, 160, device=device).bfloat16(), QuantizedLinear(layer)
    w = torch.from_numpy(replaced.weight.to("cpu").dequantize()).to(device)
    assert_close(replaced(x), (x.float() @ w.T + layer.bias).bfloat16())


def test_a_repeated_call_on_the_cpu_follows_its_operands():
    layer, other = (
        nn.Linear(Q, torch.zeros(24)),
        nn.Linear(weights(24, 48).to_rows()[::-1], normal(24)),
    )
    x, square = torch.randn(48, 48), {"rtol": 1e-4, "atol": 1e-3}
    for rows in (x, x, x.T, x.T, x[:3], x[3:6], x.double(), x.double()):
        assert_close(layer(rows), rows @ W.T.to(rows), **square)
    assert (
        layer(x, out_dtype=torch.float16).dtype
        == layer(x, out_dtype=torch.float16).dtype
        != x.dtype
    )
    layer.load_state_dict(other.state_dict())
    assert_close(layer(x), x @ W.flip(0).T + other.bias, **square)
