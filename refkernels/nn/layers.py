"""`Linear` and `Experts`."""

from collections.abc import Callable
from copy import copy
from typing import Any, Self, cast

import torch
from torch import Tensor

import layoutalg as la
from layoutalg import QuantizedTensor
from refkernels.dispatch import tensors
from refkernels.errors import MatmulError
from refkernels.nn.packed import PackedWeight
from refkernels.operators import library, weights


class _Projection(torch.nn.Module):
    """Frozen weights, and a bias for each of their lines."""

    _is_hf_initialized = True  # so that transformers does not fill the weight with random numbers

    def __init__(self, q: QuantizedTensor, bias: Any, ndim: int) -> None:
        torch.nn.Module.__init__(self)  # and not torch.nn.Linear's, which allocates floats
        self.weight = PackedWeight(q, ndim)
        *_, self.out_features, self.in_features = q.shape
        if bias is not None:
            if tuple(bias.shape) != q.shape[:-1]:
                raise MatmulError(
                    f"the bias has shape {tuple(bias.shape)}, and a weight of shape {q.shape} "
                    f"needs {q.shape[:-1]}"
                )
            learns = getattr(bias, "requires_grad", False)
            given = bias.detach() if isinstance(bias, Tensor) else weights.as_tensor(bias)
            bias = torch.nn.Parameter(given.to(self.weight.device, copy=True), learns)
        self.register_parameter("bias", bias)


class Linear(_Projection, torch.nn.Linear):
    """`x @ q.T + bias` for an `[n, k]` weight, in x's dtype. Gradients reach x and the bias.

    It is a `torch.nn.Linear`, so that libraries such as PEFT find it, but its weight is no tensor:
    `layer.weight.quantized()` gives that back as a `QuantizedTensor`.
    """

    def __init__(self, q: QuantizedTensor, bias: Any = None) -> None:
        super().__init__(q, bias, 2)

    @classmethod
    def from_float(cls, layer: torch.nn.Module, **options: Any) -> Self:
        """Quantize a `torch.nn.Linear` of any k. The options are `layoutalg.quantize`'s."""
        if not isinstance(layer, torch.nn.Linear):
            raise MatmulError(f"from_float takes a torch.nn.Linear, not a {type(layer).__name__}")
        if isinstance(layer, Linear):
            raise MatmulError("from_float takes a layer of floats, and this one is quantized")
        made = cls(_quantized(layer.weight, options), layer.bias)
        made.weight.dtype = layer.weight.dtype
        return cast(Self, made.to(layer.weight.device).train(layer.training))

    def forward(self, x: Tensor, *, out_dtype: torch.dtype | None = None) -> Tensor:
        weight = self._modules["weight"].operands()  # `self.weight` costs a microsecond more
        bias = self._parameters["bias"]
        return library.call(library.linear, _autocast(x), *weight, bias, out_dtype)


class _Stack(_Projection):
    def forward(self, x: Tensor, ids: Tensor, mix: Any = None, out_dtype: Any = None) -> Tensor:
        x, weight = _autocast(x), self.weight.operands()
        return library.call(
            library.grouped_linear, x, *weight, self.bias, ids, None, mix, out_dtype
        )


def _autocast(x: Tensor) -> Tensor:
    """What `torch.autocast` would give a layer of floats."""
    kind = "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(kind) and x.is_floating_point() and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(kind))
    return x


def _swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


class Experts(torch.nn.Module):
    """A layer's experts: each token goes up, through `activation` and down, and is then mixed.

    `up` and `down` are `[experts, n, k]` stacks, and their biases are `[experts, n]`. By default
    the first half of `up`'s lines are gates for the second half, under SiLU. It is called as
    transformers calls its own: with x `[tokens, k]`, and ids and weights `[tokens, top_k]`.
    """

    def __init__(
        self,
        up: QuantizedTensor,
        down: QuantizedTensor,
        *,
        up_bias: Any = None,
        down_bias: Any = None,
        activation: Callable[[Tensor], Tensor] = _swiglu,
    ) -> None:
        super().__init__()
        self.up, self.down = _Stack(up, up_bias, 3), _Stack(down, down_bias, 3)
        if up.shape[0] != down.shape[0]:
            raise MatmulError(f"up has {up.shape[0]} experts, and down has {down.shape[0]}")
        self.num_experts, self.activation = up.shape[0], activation

    @classmethod
    def from_float(cls, experts: torch.nn.Module, **options: Any) -> "Experts":
        """Quantize the experts of a transformers layer. The options are `layoutalg.quantize`'s."""
        names = stacks_of(experts)
        if not names:
            raise MatmulError(
                f"from_float takes a transformers layer's experts, not a {type(experts).__name__}"
            )
        stacks = (getattr(experts, name) for name in names)
        up, down = (
            la.stack(_quantized(w, options) for w in (s.mT if is_transposed(experts) else s))
            for s in stacks
        )
        made = like(experts, up, down).to(experts.down_proj.device)
        return cast(Experts, made.train(experts.training))

    def forward(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
        *,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        ids = top_k_index
        if ids.dtype == torch.int64:  # as topk gives them. One out of range must stay so.
            ids = ids.clamp(-1, self.num_experts).int()
        inner = self.activation(self.up(hidden_states, ids))
        return self.down(inner, ids, top_k_weights, out_dtype or hidden_states.dtype)


class _RowsForEveryExpert(Experts):
    """Llama 4 passes every token to every expert, as zeros where it is not sent there."""

    def forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        rows = len(hidden_states)
        owner = torch.arange(rows, device=hidden_states.device) // (rows // self.num_experts)
        ids = torch.where(hidden_states.any(-1), owner, -1)[:, None]
        return super().forward(hidden_states, ids, hidden_states.new_ones(ids.shape))


class _OwnActivation(torch.nn.Module):
    """That of a transformers module of experts, which is kept without its stacks."""

    def __init__(self, experts: torch.nn.Module) -> None:
        super().__init__()
        self.experts = copy(experts)
        self.experts._parameters = {
            name: parameter
            for name, parameter in experts._parameters.items()
            if name.removesuffix("_bias") not in stacks_of(experts)
        }

    def forward(self, inner: Tensor) -> Tensor:
        return activated(self.experts, inner)


def stacks_of(module: torch.nn.Module) -> tuple[str, ...]:
    """The names of its two stacks, if this is a transformers module that `Experts` can replace."""
    known = hasattr(module, "_apply_gate") or is_llama_4(module)
    names = "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"
    plain = known and not getattr(module, "has_post_expert_norm", False)
    return names if plain and all(name in module._parameters for name in names) else ()


def is_llama_4(module: torch.nn.Module) -> bool:
    return type(module).__name__ == "Llama4TextExperts"


def is_transposed(experts: torch.nn.Module) -> bool:
    """Whether its stacks are `[experts, k, n]`."""
    return bool(getattr(experts, "is_transposed", is_llama_4(experts)))


def activated(experts: torch.nn.Module, inner: Tensor) -> Tensor:
    rows = inner.reshape(-1, inner.shape[-1])
    if is_llama_4(experts):
        gate, up = rows.chunk(2, dim=-1)
        rows = experts.act_fn(gate) * up
    else:
        rows = experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows)
    return rows.reshape(*inner.shape[:-1], rows.shape[-1])


def like(experts: torch.nn.Module, up: QuantizedTensor, down: QuantizedTensor) -> Experts:
    """What replaces a transformers module: its biases and activation around these stacks."""
    up_bias, down_bias = (getattr(experts, f"{name}_bias", None) for name in stacks_of(experts))
    kind = _RowsForEveryExpert if is_llama_4(experts) else Experts
    return kind(up, down, up_bias=up_bias, down_bias=down_bias, activation=_OwnActivation(experts))


def _quantized(weight: Tensor, options: dict[str, Any]) -> QuantizedTensor:
    on_host = {k: v.detach().cpu() if isinstance(v, Tensor) else v for k, v in options.items()}
    weight = weight.detach().cpu()
    arrays = {name: tensors.as_array(value) for name, value in ({"pad": True} | on_host).items()}
    return la.quantize(tensors.as_array(weight), **arrays)
