"""`PackedWeight` acts as its decoded floats, and a write to it is never lost."""

import copy
import io
import pickle
from contextlib import nullcontext

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import layoutalg as la
import refkernels as rk
from refkernels import nn
from refkernels.nn.packed import PackedWeight, pack
from refkernels.operators import library

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
SCHEMES = ["nvfp4", "mxfp4", "int4", "int8-tensor"]


def make(*shape, scheme="nvfp4", device="cpu", **options):
    """A packed weight and its floats."""
    q = la.quantize(torch.randn(shape), scheme, pad=True, **options)
    return pack(q, torch.float32, device, None), torch.from_numpy(q.dequantize()).to(device)


def distance(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(("shape", "axis"), [((7, 41), 1), ((41, 7), 0), ((3, 41, 5), 1)])
def test_decoding_gives_dequantizes_values_in_every_layout(device, scheme, shape, axis):
    weight, floats = make(*shape, scheme=scheme, device=device, axis=axis)
    assert torch.equal(weight.clone(), floats)
    for q in (weight.quantized().to_rows(), weight.quantized().to_tile_order()):
        operands = rk.operators.weights.to_operands(q.to(device))
        assert torch.equal(library.decode(*operands, torch.float32), floats)


PRODUCTS = {
    "linear": lambda w, x: F.linear(x, w, x[0, 0, :24]),
    "keywords": lambda w, x: F.linear(input=x, weight=w.data),
    "addmm": lambda w, x: torch.addmm(x[0, 0, :24], x[0], w.T),
    "addmm of a matrix": lambda w, x: torch.addmm(x[0, :, :24], x[0], w.t()),
    "right": lambda w, x: x @ w.transpose(0, 1),
    "left": lambda w, x: w @ x.mT,
    "vector": lambda w, x: torch.mv(w, x[0, 0]),
    "mm": lambda w, x: x[0].mm(w.permute(1, 0)),
    "stack": lambda w, x: torch.bmm(x, w.mT),
    "stack by @": lambda w, x: x @ w.mT,
    "stack's expert": lambda w, x: F.linear(x, w[1]),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_decodes_nothing(device, name, monkeypatch):
    shape = (2, 24, 48) if "stack" in name else (24, 48)
    (weight, floats), product = make(*shape, device=device), PRODUCTS[name]
    x = torch.randn(2, 3, 48, device=device).index_fill(1, torch.tensor(1, device=device), 0)
    monkeypatch.setattr(PackedWeight, "decode", None)
    with torch.inference_mode():
        assert_close(product(weight, x), product(floats, x), **CLOSE)
    x.requires_grad_()
    assert_close(*(torch.autograd.grad(product(w, x).sum(), x) for w in (weight, floats)), **CLOSE)


def test_an_embedding_decodes_only_its_rows(device, monkeypatch):
    (weight, floats), ids = make(20, 41, device=device), torch.tensor([[19, 0], [3, 3]]).to(device)
    monkeypatch.setattr(PackedWeight, "decode", None)
    assert torch.equal(F.embedding(ids, weight), floats[ids])
    for outside in (-1, 20) if device == "cpu" else ():
        with pytest.raises(IndexError):
            F.embedding(torch.tensor([outside]), weight)


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_any_other_operation_is_given_the_floats(device, mode):
    weight, floats = make(24, 48, device=device)
    for operation in [
        lambda w: w * 2 + w.T.T,
        lambda w: w.view(4, -1)[1:].sum(0),
        lambda w: w.T.contiguous().view(-1),
        lambda w: torch.cat([w, w[:2]]),
        lambda w: torch.einsum("nk,mk->nm", w, w),
        lambda w: w @ w.T,
        lambda w: torch.addmm(w[0, :24], floats, w.T, beta=2),
        lambda w: w.double().norm(dim=1),
        lambda w: w.to(torch.int32),
        lambda w: torch.tensor(w[2].tolist()),
        lambda w: torch.tensor(np.asarray(w.cpu())),
        lambda w: torch.from_dlpack(w),
        lambda w: torch.zeros_like(w).add_(0.1),
        lambda w: rk.matmul(floats, w.T),
        lambda w: torch.from_numpy(la.quantize(w).dequantize()),
    ]:
        with mode():
            assert_close(operation(weight).clone(), operation(floats), **CLOSE)


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_a_slice_is_assigned_copied_and_saved_as_floats(mode):
    (weight, floats), other = make(24, 48), torch.nn.Parameter(torch.empty(0))
    with mode():
        other.data = part = weight.data[8:16]
        torch.save(part, file := io.BytesIO())
        for each in (other, copy.deepcopy(part), torch.load(io.BytesIO(file.getvalue()))):
            assert torch.equal(each, floats[8:16])


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_a_packed_weight_is_refused_as_the_data_of_floats(mode):
    (weight, _), other = make(24, 48), torch.nn.Parameter(torch.ones(24, 48))
    with mode():
        for source in (weight, weight.data, weight.T):
            with pytest.raises(ValueError, match="assign the parameter itself"):
                other.data = source
    assert other.eq(1).all()


WRITES = [
    lambda w, d: w.add_(d),
    lambda w, d: w.data.copy_(d * 1000),
    lambda w, d: w.T.mul_(d.T),
    lambda w, d: w.zero_().sub_(d / 1000),
    lambda w, d: w.index_fill_(0, torch.tensor([3], device=w.device), 3.0),
    lambda w, d: torch.mul(d, 2, out=w),
    lambda w, d: torch._foreach_add_([w], [d]),
    lambda w, d: setattr(w, "data", d),
]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_write_quantizes_again(device, scheme):
    for write in WRITES:
        (weight, floats), change = make(24, 41, scheme=scheme, device=device), torch.randn(24, 41)
        alias = weight.detach()
        for each in (weight, floats):
            write(each, change.to(device))
        assert distance(weight, floats) < 0.15
        assert torch.equal(alias, weight)
        assert np.array_equal(weight.quantized().dequantize(), weight.cpu().numpy())


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_a_slice_never_gives_values_from_before_a_write(mode):
    for write in (lambda w: w.data.add_(1), lambda w: w.mul_(2), lambda w: w[1].zero_()):
        stack, _ = make(3, 8, 32)
        with mode():
            parts = stack.view(-1)[256:], stack[1].split(4)[0]
            write(stack)
            for part in parts:
                with pytest.raises(ValueError, match="take the slice again"):
                    part.sum()


def test_a_small_change_survives_on_average_and_none_changes_nothing():
    weight, floats = make(128, 256, method="search")
    scale, change = weight.tensor_scale.clone(), torch.randn(128, 256) * 0.02
    for dtype in (torch.float32, torch.bfloat16):
        assert torch.equal(weight.to(dtype).add_(0).float(), floats)
    weight.data += change
    kept = ((weight - floats) * change).sum() / change.square().sum()
    assert 0.75 < kept < 1.1
    assert distance(weight, floats + change) < 0.08
    assert weight.tensor_scale == scale


def test_scaling_by_a_number_is_exact_and_an_expert_is_written_alone():
    stack, floats = make(3, 8, 32, method="search")
    assert_close(stack.div_(3).mul_(2).clone(), floats / 1.5)
    stack[1].copy_(floats[1] * 100)
    assert_close(stack[::2].clone(), floats[::2] / 1.5)
    assert distance(stack[1], floats[1] * 100) < 0.15


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda w: w[0].zero_(), "aten.zero_.* a part of a quantized weight"),
        (lambda w: w.view(-1)[:5].mul_(2), "aten.mul_.* a part"),
        (lambda w: w.data.__setitem__(0, 1), "a part"),
        (lambda w: w.t_(), "cannot change the shape"),
        (lambda w: w.fill_(torch.nan), "cannot hold NaN"),
        (lambda w: w.numpy().fill(0), "read-only"),
        (lambda w: setattr(w, "data", torch.ones(3)), "only to floats of its shape"),
    ],
)
def test_a_write_that_cannot_be_kept_raises(write, message):
    weight, floats = make(16, 16)
    with pytest.raises(ValueError, match=message):
        write(weight)
    assert torch.equal(weight, floats)


@pytest.mark.parametrize("write", [lambda w: w.data.add_(1), lambda w: w.mul_(2)])
def test_backward_refuses_a_weight_that_has_changed(write):
    weight, _ = make(2, 16, 16)
    y = F.linear(torch.ones(16, requires_grad=True), weight[1])
    write(weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_weight_stays_a_frozen_parameter_through_casts_and_copies(device):
    layer = nn.quantize(torch.nn.Sequential(torch.nn.Linear(32, 8)), activations="int8")
    floats = layer[0].weight.clone()
    layer.requires_grad_(False).half().to(device).share_memory()
    layer[0].weight.data = layer[0].weight.data.float()
    torch.save(layer.state_dict(keep_vars=True), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))["0.weight"]
    copies = [copy.deepcopy(layer)[0].weight, pickle.loads(pickle.dumps(layer))[0].weight, loaded]
    layer[0].weight.zero_()
    for weight in copies:
        assert isinstance(weight, PackedWeight)
        assert isinstance(weight, torch.nn.Parameter)
        assert (weight.requires_grad, weight.activations) == (False, "int8")
        assert torch.equal(weight.cpu(), floats)


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
@pytest.mark.parametrize(
    "ask", [lambda w: w.requires_grad_(), lambda w: setattr(w, "requires_grad", True)]
)
def test_a_parameter_that_is_asked_for_gradients_learns_as_floats(device, ask, mode):
    (weight, floats), x = make(24, 48, device=device), torch.randn(48, device=device)
    optimizer = torch.optim.SGD([weight], lr=1e-3)
    F.linear(x, weight)
    with mode(), pytest.warns(UserWarning, match="turned into floats"):
        ask(weight)
    F.linear(x, weight).sum().backward()
    optimizer.step()
    assert_close(weight, floats - 1e-3 * x)


def test_a_packed_state_is_assigned_to_an_empty_layer_and_says_that_it_is_frozen():
    (weight, floats), layer = make(24, 48), torch.nn.Linear(48, 24, bias=False, device="meta")
    with pytest.warns(UserWarning, match="stays frozen"):
        layer.load_state_dict({"weight": weight.detach()}, assign=True)
    assert isinstance(layer.weight, PackedWeight)
    assert torch.equal(layer.weight, floats)


def test_a_state_of_floats_loads_exactly():
    floats = torch.nn.Sequential(torch.nn.Linear(32, 8))
    model = nn.quantize(copy.deepcopy(floats))
    model.load_state_dict({name: x.clone() for name, x in model.state_dict().items()})
    assert isinstance(model[0].weight, PackedWeight)
    with pytest.warns(UserWarning, match="become floats"):
        model.load_state_dict(floats.state_dict())
    assert torch.equal(model[0].weight, floats[0].weight)


def test_a_weight_of_several_huge_pages_is_copied_and_shared():
    codes = np.random.default_rng(0).integers(0, 256, (1040, 2048), np.uint8)
    q = la.QuantizedTensor.from_packed(codes, np.full((1040, 256), 56, np.uint8), 1.0)
    layer, x = nn.Linear(q), torch.randint(-8, 8, (4096,)).float()
    expected = rk.linear(x, q)
    assert layer.weight.packed.nbytes == codes.nbytes > 2**21
    for change in (copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), nn.Linear.share_memory):
        assert_close(layer(x), expected)
        assert_close(change(layer)(x), expected)


def test_layoutalg_saves_parameters_and_a_packed_weights_floats(tmp_path):
    layer = torch.nn.Linear(32, 8, dtype=torch.bfloat16)
    given = {
        "a.bias": layer.bias,
        "b.weight": make(8, 32)[0],
        "c.weight": make(8, 32)[0].bfloat16(),
    }
    la.save(tmp_path / "w.safetensors", given | {"a.weight": la.quantize(layer.weight)})
    found = safetensors.torch.load_file(tmp_path / "w.safetensors")
    assert all(torch.equal(found[name], tensor) for name, tensor in given.items())


def test_safetensors_refuses_a_packed_weight():
    with pytest.raises(ValueError, match="non contiguous"):
        safetensors.torch.save({"weight": make(16, 16)[0]})


def test_forward_mode_and_torch_func_are_right(device):
    (weight, floats), x = make(24, 48, device=device), torch.randn(3, 48, device=device)
    for transform in [
        lambda f: torch.func.jvp(f, (x,), (x * 2,)),
        lambda f: torch.func.grad(lambda x: f(x).sum())(x),
        lambda f: torch.func.vmap(f)(x),
    ]:
        found, expected = (transform(lambda x, w=w: F.linear(x, w)) for w in (weight, floats))
        assert_close(found, expected, **CLOSE)


@pytest.mark.filterwarnings("ignore")
def test_a_warm_call_notices_whatever_has_changed():
    (weight, floats), x, bias = make(24, 48), torch.randn(3, 48), torch.randn(24)
    learned = torch.nn.Parameter(bias.clone())

    def after_a_warm_call(bias, call):
        with torch.no_grad():
            F.linear(x, weight, bias), F.linear(x, weight, bias)
        return call(lambda x, bias=bias: F.linear(x, weight, bias))

    def with_autocast(linear):
        with torch.autocast("cpu", torch.bfloat16):
            return linear(x)

    assert after_a_warm_call(learned, lambda linear: linear(x)).requires_grad
    assert after_a_warm_call(None, with_autocast).dtype == torch.bfloat16
    assert "refkernels.linear" in after_a_warm_call(None, lambda f: make_fx(lambda x: f(x))(x)).code
    assert "refkernels::linear" in str(
        after_a_warm_call(None, lambda f: torch.jit.trace(f, x)).graph
    )
    assert_close(
        after_a_warm_call(None, lambda f: torch.vmap(f)(x[None]))[0], x @ floats.T, **CLOSE
    )
    for before, after in (None, bias), (bias, None), (bias, bias * 2), (bias, bias[:1].expand(24)):
        found = after_a_warm_call(before, lambda linear, after=after: linear(x, after))
        assert_close(found, F.linear(x, floats, after), **CLOSE)
    tangent = after_a_warm_call(None, lambda linear: torch.func.jvp(linear, (x,), (x,))[1])
    assert_close(tangent, x @ floats.T, **CLOSE)
    assert_close(F.linear(x, weight.share_memory_()), x @ floats.T, **CLOSE)


def test_a_lazily_negated_x_is_resolved_on_a_warm_call():
    (weight, floats), x = make(24, 48), torch.randn(3, 48)
    both = torch.complex(x, x)
    for view, sign in (both.imag, 1), (both.imag, 1), (both.conj().imag, -1):
        assert_close(F.linear(view, weight), sign * x @ floats.T, **CLOSE)
