"""`Linear` and `Experts` as modules: their state survives whatever is done to a model."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

import layoutalg as la
from refkernels import nn
from tests.refkernels.support import normal, stacked, weights


def linear(scheme="nvfp4", **options):
    return nn.Linear.from_float(torch.nn.Linear(41, 7, **options), scheme=scheme)


def experts(scheme="nvfp4"):
    up, down = (
        la.quantize(torch.randn(3, *shape).numpy(), scheme, pad=True)
        for shape in [(10, 41), (41, 5)]
    )
    return nn.Experts(up, down, up_bias=torch.randn(3, 10), down_bias=torch.randn(3, 41))


class Capped(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


def run(layer):
    device = next(layer.parameters()).device
    x, ids = torch.from_numpy(normal(2, 41, dtype=np.float32)), torch.tensor([[0, 2], [1, 2**32]])
    inputs = (x,) if isinstance(layer, nn.Linear) else (x, ids, x[:, :2])
    return layer(*(each.to(device) for each in inputs)).detach().cpu()


each_kind = pytest.mark.parametrize("make", [linear, experts])


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4", "int4"])
def test_from_float_takes_any_k(device, scheme):
    layer = torch.nn.Linear(41, 7, device=device)
    ours, x = nn.Linear.from_float(layer, scheme=scheme), torch.randn(2, 3, 41, device=device)
    q = la.quantize(layer.weight.detach().cpu().numpy(), scheme, pad=True)
    assert np.array_equal(ours.weight.quantized().dequantize(), q.dequantize())
    assert_close(ours(x), x @ torch.from_numpy(q.dequantize()).to(device).T + layer.bias)
    assert (ours.in_features, ours.out_features, ours.bias.requires_grad) == (41, 7, True)


def test_experts_are_a_gated_mlp_each(device):
    layer, x = experts().to(device), torch.from_numpy(normal(2, 41, dtype=np.float32))
    up, down = (torch.from_numpy(s.weight.quantized().dequantize()) for s in (layer.up, layer.down))

    def one(token, e):
        gate, value = (up[e] @ x[token] + layer.up.bias[e].cpu()).chunk(2)
        return down[e] @ (torch.nn.functional.silu(gate) * value) + layer.down.bias[e].cpu()

    expected = torch.stack([x[0, 0] * one(0, 0) + x[0, 1] * one(0, 2), x[1, 0] * one(1, 1)])
    assert_close(run(layer), expected, rtol=1e-4, atol=1e-4)


@each_kind
@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_loads_into_a_layer_of_any_scheme(device, make, assign):
    saved = make().to(device)
    state = safetensors.torch.load(safetensors.torch.save(saved.state_dict()))
    for other in (make().to(device), make("mxfp4").to(device)):
        assert not torch.equal(run(other), run(saved))
        other.load_state_dict(state, assign=assign)
        assert torch.equal(run(other.to(device)), run(saved))


@each_kind
@pytest.mark.filterwarnings("ignore:packed weights that need gradients")
def test_a_layer_that_is_asked_for_gradients_gets_them_even_after_loading(device, make):
    saved, layer = make().to(device), make().to(device).requires_grad_()
    layer.load_state_dict(saved.state_dict())
    assert_close(run(layer), run(saved), rtol=1e-4, atol=1e-4)
    x, ids = torch.randn(2, 41, device=device).bfloat16(), torch.tensor([[0], [1]], device=device)
    y = layer(x) if make is linear else layer(x, ids, x[:, :1])
    y.sum().backward()
    assert y.dtype == x.dtype
    assert all(weight.grad.any() for weight in layer.parameters())


@each_kind
def test_copies_and_pickles(device, make):
    layer = make().to(device)
    expected, copies = run(layer), [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]
    for weight in layer.parameters():
        weight.data.zero_()
    for each in copies:
        assert torch.equal(run(each), expected)


@pytest.mark.parametrize("scheme", ["nvfp4", "int8"])
def test_a_cast_changes_no_code_or_scale(device, scheme):
    layer = linear(scheme)
    before = layer.weight.quantized()
    layer.half().to(device, torch.bfloat16).double().cpu().type(torch.float16)
    assert layer.bias.dtype == layer.weight.dtype == torch.float16
    assert np.array_equal(layer.weight.quantized().dequantize(), before.dequantize())


def test_autocast_casts_x_as_for_a_layer_of_floats(device):
    layer, x = linear().to(device), torch.randn(2, 41, device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        y = layer(x)
        assert layer(x.double()).dtype == torch.float64
    assert_close(y, layer(x.bfloat16()), rtol=0, atol=0)
    assert torch.autograd.grad(y.sum(), x)[0].dtype == torch.float32


def test_int8_activations_reach_the_kernels():
    q, up, down = weights(32, 64, None), stacked(2, 64, 64), stacked(2, 64, 32)
    x, ids, mix = torch.randn(2, 64), torch.tensor([[0], [1]]), torch.ones(2, 1)
    for make, inputs in (
        (partial(nn.Linear, q), (x,)),
        (partial(nn.Experts, up, down), (x, ids, mix)),
    ):
        exact, rounded = (make(activations=each)(*inputs) for each in (None, "int8"))
        assert 1e-4 < (rounded - exact).norm() / exact.norm() < 0.03


def test_adapter_libraries_find_a_linear_layer():
    assert isinstance(linear(), torch.nn.Linear)


@pytest.mark.parametrize("place", ["own", "packed", "skipped"])
def test_a_layer_runs_whatever_weight_and_class_it_is_given(place):
    model = torch.nn.Sequential(*(torch.nn.Linear(32, 32, bias=False) for _ in range(2)))
    nn.quantize(model.bfloat16(), skip="1")
    layers = {"own": nn.Linear.from_float(model[1]), "packed": model[0], "skipped": model[1]}
    layer, x = layers[place], torch.eye(32).bfloat16()
    with torch.no_grad():
        floats, other = layer(x).T, copy.deepcopy(layer)
        replica = layer._replicate_for_data_parallel()
        replica.weight, replica.bias = x, None
        assert torch.equal(replica(x), x)
        torch.nn.utils.parametrize.register_parametrization(layer, "weight", torch.nn.ReLU())
        assert_close(layer(x).T, floats.relu())
        other.__class__ = Capped
        assert_close(other(x).T, floats.tanh())


@pytest.mark.filterwarnings("ignore")
def test_a_quantized_model_is_scripted():
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 8)).bfloat16()
    x = torch.randn(2, 32).bfloat16()
    assert_close(torch.jit.script(nn.quantize(model, skip="1"))(x), model(x))


def test_a_layer_made_on_the_meta_device_takes_a_state():
    saved, empty = linear(), linear().to("meta")
    assert empty(torch.empty(5, 41, device="meta")).shape == (5, 7)
    empty.to_empty(device="cpu").load_state_dict(saved.state_dict())
    assert torch.equal(run(empty), run(saved))


def test_a_layer_from_a_mapped_file_can_be_overwritten(tmp_path):
    la.save(tmp_path / "w.safetensors", {"a.weight": weights(7, 48, None)})
    layer = nn.Linear(la.load(tmp_path / "w.safetensors")["a.weight"])
    layer.load_state_dict(nn.Linear(la.quantize(np.ones((7, 48)))).state_dict())
    assert_close(layer(torch.ones(48)), torch.full((7,), 48.0))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("weight.statement"), "Missing key.*weight.statement"),
        (lambda state: state["weight.statement"].zero_(), "does not state a quantized tensor"),
        (lambda state: state["weight.scales"].fill_(255), "NaN or negative"),
        (lambda s: s.update({"weight.tensor_scale": torch.ones(()).half()}), "must be float32"),
        (lambda s: s.update(nn.Linear(weights(7, 48)).state_dict()), r"\(7, 48\).*\(7, 41\)"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(change, message):
    layer, state = linear(bias=False), linear(bias=False).state_dict()
    before = run(layer)
    change(state)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state)
    assert torch.equal(run(layer), before)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.Linear(np.ones((4, 16))), r"\[n, k\] QuantizedTensor, not a ndarray"),
        (lambda: nn.Linear(weights(4, 16), torch.ones(5)), r"bias has shape \(5,\).*\(4,\)"),
        (lambda: nn.Linear.from_float(torch.nn.ReLU()), "not a ReLU"),
        (lambda: nn.Linear.from_float(linear()), "this one is quantized"),
        (lambda: nn.Linear.from_float(Capped(16, 4)), "Capped has a forward or hooks of its own"),
        (
            lambda: nn.Linear.from_float(torch.nn.utils.spectral_norm(torch.nn.Linear(16, 4))),
            "hooks",
        ),
        (lambda: nn.Linear(weights(4, 16), activations="fp8"), "or 'int8', not 'fp8'"),
        (lambda: linear().to("meta")(torch.ones(41)), "meta"),
        (lambda: experts().to("meta")(torch.ones(1, 41), torch.zeros(1, 1).int(), None), "meta"),
        (lambda: nn.Experts(stacked(2, 4, 16), stacked(3, 4, 16)), "up has 2 experts"),
        (lambda: nn.Experts.from_float(torch.nn.Linear(1, 1)), "not a Linear"),
        (lambda: linear()(torch.ones(2, 40)), "k is 40 on the left and 41"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
