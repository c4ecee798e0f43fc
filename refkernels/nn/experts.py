"""How transformers holds a layer's experts: two stacks in one module, and an activation between."""

from typing import Any

import torch
from torch import Tensor

from refkernels.nn import products
from refkernels.nn.packed import PackedWeight


def find_stacks(module: torch.nn.Module) -> tuple[str, ...]:
    """The names of the module's two stacks, or none if it is not a module of experts."""
    known = hasattr(module, "_apply_gate") or is_llama_4(module)
    names = "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"
    held = *module._parameters, *module._modules.get("parametrizations", ())  # as PEFT adds them
    return names if known and all(name in held for name in names) else ()


def find_weights(module: torch.nn.Module) -> tuple[str, ...]:
    """The names of the weights that a linear layer or a module of experts multiplies by."""
    is_linear = isinstance(module, torch.nn.Linear) or is_transposed(module)
    return find_stacks(module) or (("weight",) if is_linear else ())


def is_llama_4(module: torch.nn.Module) -> bool:
    return type(module).__name__ == "Llama4TextExperts"


def is_transposed(module: torch.nn.Module) -> bool:
    """Whether the module's weights are `[..., k, n]`, as in gpt-oss, Llama 4 and GPT-2."""
    by_name = is_llama_4(module) or type(module).__name__ == "Conv1D"
    return bool(getattr(module, "is_transposed", by_name))


def activate(experts: torch.nn.Module, inner: Tensor) -> Tensor:
    rows = inner.reshape(-1, inner.shape[-1])
    if is_llama_4(experts):
        gate, up = rows.chunk(2, dim=-1)
        rows = experts.act_fn(gate) * up
    else:
        rows = experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows)
    return rows.reshape(*inner.shape[:-1], rows.shape[-1])


def run_experts(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor,
    *, out_dtype: Any = None,
) -> Any:  # fmt: skip
    """The `forward` of a module of experts, as transformers' `experts_implementation` calls it."""
    up, down = (
        (getattr(experts, n), getattr(experts, f"{n}_bias", None)) for n in find_stacks(experts)
    )
    # A rank gives `out_dtype`, and ids that are out of range, which transformers does not take.
    if out_dtype is None and not type(up[0]) is type(down[0]) is PackedWeight:
        from transformers.integrations.moe import grouped_mm_experts_forward

        return grouped_mm_experts_forward(experts, hidden_states, top_k_index, top_k_weights)
    ids, flipped, dtype = top_k_index, experts.is_transposed, out_dtype or hidden_states.dtype
    inner = products.grouped_linear(hidden_states, up[0], ids, up[1], transposed=flipped)
    rest = activate(experts, inner), down[0], ids, down[1]
    has_norm = getattr(experts, "has_post_expert_norm", False)
    if not has_norm and (out_dtype or not hidden_states.is_cpu):
        return products.grouped_linear(*rest, top_k_weights, dtype, transposed=flipped)
    # Mixing in the kernel saves nothing on a CPU, and here each output is rounded as transformers'.
    each = products.grouped_linear(*rest, transposed=flipped)
    if has_norm:
        each = experts._apply_post_expert_norm(each.flatten(0, 1), ids.flatten()).view_as(each)
    return (each * top_k_weights[..., None]).sum(1).to(dtype)
