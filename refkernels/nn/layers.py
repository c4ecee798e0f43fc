"""`Linear` and `Experts`: modules made from quantized tensors. Pickles name every class here."""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

import layoutalg as la
from layoutalg import QuantizedTensor
from refkernels.errors import MatmulError
from refkernels.nn import products, states
from refkernels.nn.experts import activate, find_stacks, is_llama_4, is_transposed
from refkernels.nn.packed import BUFFERS, PackedWeight, pack
from refkernels.operators import eager, weights

_FEW_ROWS = 32
"""Up to here, our CPU kernel for 16-bit weights is faster than PyTorch's."""
HALVES = torch.bfloat16, torch.float16
_quantize = partial(la.quantize, pad=True)


class _Projection(torch.nn.Module):
    """A packed weight, and a bias for each of its lines. Its state holds the weight flat."""

    _parameters: dict[str, Any]
    _is_hf_initialized = True  # so that transformers does not fill the weight with random numbers

    def __init__(self, q: QuantizedTensor, bias: Any, ndim: int, activations: str | None) -> None:
        torch.nn.Module.__init__(self)  # and not torch.nn.Linear's, which allocates floats
        if not isinstance(q, QuantizedTensor) or q.ndim != ndim:
            wanted = "[n, k]" if ndim == 2 else "[experts, n, k]"
            given = q if isinstance(q, QuantizedTensor) else f"a {type(q).__name__}"
            raise MatmulError(f"the weight must be an {wanted} QuantizedTensor, not {given}")
        device = weights.as_tensor(q.packed).device
        self.weight = pack(q, torch.get_default_dtype(), device, activations)
        *_, self.out_features, self.in_features = q.shape
        if bias is not None:
            if tuple(bias.shape) != q.shape[:-1]:
                raise MatmulError(
                    f"the bias has shape {tuple(bias.shape)}, and a weight of shape {q.shape} "
                    f"needs {q.shape[:-1]}"
                )
            learns = getattr(bias, "requires_grad", False)
            given = bias.detach() if isinstance(bias, Tensor) else weights.as_tensor(bias)
            bias = torch.nn.Parameter(given.to(device, copy=True), learns)
        self.register_parameter("bias", bias)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}\n(weight): {self.weight}"

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if isinstance(self._parameters.get("weight"), PackedWeight) and not keep_vars:
            destination.update(states.flatten_weight(f"{prefix}weight", self.weight))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *reports: Any) -> None:
        states.load_packed_weights(self, state, prefix, *reports)
        super()._load_from_state_dict(state, prefix, *reports)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if (old := self._modules.pop("weight", None)) is not None:  # the weight was once a module
            packed, scales, factor = (getattr(old, name).cpu() for name in BUFFERS)
            q = weights.from_operands(packed, scales, factor, old.statement)
            self._parameters = {
                "weight": pack(q, old.dtype, old.packed.device, None)
            } | self._parameters


class Linear(_Projection, torch.nn.Linear):
    """`x @ q.T + bias` for an `[n, k]` weight, in x's dtype. Gradients reach x and the bias.

    `activations="int8"` allows x to be rounded to 8 bits, as in `refkernels.linear`.
    `layer.weight.quantized()` gives the weight back as a `QuantizedTensor`.
    """

    def __init__(
        self, q: QuantizedTensor, bias: Any = None, *, activations: str | None = None
    ) -> None:
        super().__init__(q, bias, 2, activations)

    @classmethod
    def from_float(
        cls, layer: torch.nn.Module, *, activations: str | None = None, **options: Any
    ) -> Self:
        """Quantize a `torch.nn.Linear` of any k. The options are `layoutalg.quantize`'s."""
        if not isinstance(layer, torch.nn.Linear):
            raise MatmulError(f"from_float takes a torch.nn.Linear, not a {type(layer).__name__}")
        if isinstance(layer.weight, PackedWeight):
            raise MatmulError("from_float takes a layer of floats, and this one is quantized")
        is_standard = type(layer).forward in (torch.nn.Linear.forward, HalfLinear.forward)
        _check_replaceable(layer, is_standard)
        q = _quantize(layer.weight, **options)
        made = cls(q, layer.bias, activations=activations).to(layer.weight.device)
        made.weight.data = made.weight.to(layer.weight.dtype)
        return made.train(layer.training)  # type: ignore[no-any-return]

    def forward(self, x: Tensor, *, out_dtype: torch.dtype | None = None) -> Tensor:
        weight, bias = self.weight, self.bias
        if type(weight) is not PackedWeight:
            bias = None if bias is None else bias.to(x.dtype)
            return torch.nn.functional.linear(x, weight.to(x.dtype), bias).to(out_dtype)
        return products.linear(x, weight, bias, out_dtype)


class HalfLinear(torch.nn.Linear):
    """A layer of 16-bit floats, such as an output head. A few rows on the CPU run on our kernel."""

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a whole `if`)
            if (
                eager.can_skip_dispatcher(input, weight, bias)
                and input.dtype == weight.dtype in HALVES
                and 0 < input.numel() <= _FEW_ROWS * weight.shape[1]
            ):
                return eager.find_multiplier(weight).run(input, bias)
        return torch.nn.functional.linear(input, weight, bias)


class _Stack(_Projection):
    def forward(self, x: Tensor, ids: Tensor, mix: Any = None, out_dtype: Any = None) -> Tensor:
        return products.grouped_linear(x, self.weight, ids, self.bias, mix, out_dtype)


def _swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


class Experts(torch.nn.Module):
    """A layer's experts: each token goes up, through `activation` and down, and is then mixed.

    `up` and `down` are `[experts, n, k]` stacks, and their biases are `[experts, n]`. By default
    the first half of `up`'s lines are gates for the second half, under SiLU. The module is called
    as transformers calls its own: with x `[tokens, k]`, and ids and weights `[tokens, top_k]`.
    `activations` is as for `Linear`.
    """

    def __init__(
        self,
        up: QuantizedTensor,
        down: QuantizedTensor,
        *,
        up_bias: Any = None,
        down_bias: Any = None,
        activation: Callable[[Tensor], Tensor] = _swiglu,
        activations: str | None = None,
    ) -> None:
        super().__init__()
        self.up = _Stack(up, up_bias, 3, activations)
        self.down = _Stack(down, down_bias, 3, activations)
        if up.shape[0] != down.shape[0]:
            raise MatmulError(f"up has {up.shape[0]} experts, and down has {down.shape[0]}")
        self.num_experts, self.activation = up.shape[0], activation

    @classmethod
    def from_float(
        cls, experts: torch.nn.Module, *, activations: str | None = None, **options: Any
    ) -> "Experts":
        """Quantize the experts of a transformers layer. The options are `layoutalg.quantize`'s."""
        names = find_stacks(experts)
        if not names:
            raise MatmulError(
                f"from_float takes a transformers layer's experts, not a {type(experts).__name__}"
            )
        is_standard = hasattr(type(experts).forward, "__wrapped__") or is_llama_4(experts)
        _check_replaceable(experts, is_standard and not getattr(experts, "has_post_expert_norm", 0))
        stacks = [getattr(experts, name) for name in names]
        up, down = (
            la.stack(_quantize(w, **options) for w in stack)
            for stack in (s.mT if is_transposed(experts) else s for s in stacks)
        )
        made = (_RowsForEveryExpert if is_llama_4(experts) else Experts)(
            up,
            down,
            up_bias=getattr(experts, f"{names[0]}_bias", None),
            down_bias=getattr(experts, f"{names[1]}_bias", None),
            activation=_OwnActivation(experts),
            activations=activations,
        )
        made.to(stacks[0].device, stacks[0].dtype).train(experts.training)
        return made

    def forward(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
        *,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        inner = self.activation(self.up(hidden_states, top_k_index))
        return self.down(inner, top_k_index, top_k_weights, out_dtype or hidden_states.dtype)


class _RowsForEveryExpert(Experts):
    """Llama 4 passes every token to every expert, as zeros where it is not sent there."""

    def forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        ids = products.find_owners(hidden_states.unflatten(0, (self.num_experts, -1)))
        return super().forward(hidden_states, ids, hidden_states.new_ones(ids.shape))


class _OwnActivation(torch.nn.Module):
    """The activation of a transformers module of experts, which is kept without its stacks."""

    def __init__(self, experts: torch.nn.Module) -> None:
        super().__init__()
        self.experts = copy(experts)
        self.experts._parameters = {
            name: parameter
            for name, parameter in experts._parameters.items()
            if name.removesuffix("_bias") not in find_stacks(experts)
        }

    def forward(self, inner: Tensor) -> Tensor:
        return activate(self.experts, inner)


def _check_replaceable(layer: torch.nn.Module, is_standard: bool) -> None:
    has_hooks = layer._forward_hooks or layer._forward_pre_hooks
    if not is_standard or "forward" in vars(layer) or has_hooks:
        raise MatmulError(
            f"this {type(layer).__name__} has a forward or hooks of its own, which from_float "
            "would drop; nn.quantize keeps the module and quantizes its weight"
        )
