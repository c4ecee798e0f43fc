"""A `QuantizedTensor` as a module's state."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from layoutalg import QuantizedTensor
from refkernels.errors import MatmulError
from refkernels.operators import library, weights

_BUFFERS = ("packed", "scales", "tensor_scale")


class PackedWeight(torch.nn.Module):
    """The buffers `packed`, `scales` and `tensor_scale`, which no cast touches.

    A state dict also holds `statement`, the scheme and layouts as the bytes of a JSON text. So a
    layer loads the weights of any layer of its shape, whatever their scheme or order.
    """

    def __init__(self, q: QuantizedTensor, ndim: int) -> None:
        if not isinstance(q, QuantizedTensor) or q.ndim != ndim:
            wanted = "[n, k]" if ndim == 2 else "[experts, n, k]"
            given = q if isinstance(q, QuantizedTensor) else f"a {type(q).__name__}"
            raise MatmulError(f"the weight must be an {wanted} QuantizedTensor, not {given}")
        super().__init__()
        self.statement = weights.written(q)
        self.dtype = torch.get_default_dtype()
        """What a weight of floats would have here. Models cast their activations to it."""
        for name in _BUFFERS:  # a copy, since a checkpoint's own bytes cannot be written
            self.register_buffer(name, weights.as_tensor(getattr(q, name)).clone())

    @property
    def shape(self) -> torch.Size:
        return torch.Size(weights.read(self.statement).shape)

    @property
    def device(self) -> torch.device:
        return self.packed.device

    def operands(self) -> tuple[Tensor, Tensor, Tensor, str]:
        """As the operators take them."""
        held = self._buffers
        return held["packed"], held["scales"], held["tensor_scale"], self.statement

    def quantized(self) -> QuantizedTensor:
        """A copy on the host."""
        arrays = (tensor.to("cpu", copy=True).numpy() for tensor in self.operands()[:3])
        return weights.holding(self.statement, *arrays)

    def __matmul__(self, other: Tensor) -> Tensor:
        """Mamba's layers multiply by the weight, and never call the module that holds it."""
        if other.ndim == 1:
            return library.linear(other, *self.operands())
        return library.linear(other.mT, *self.operands()).mT

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        raise MatmulError(
            f"{function.__name__} was given a packed weight, and needs floats; call the layer "
            "itself, or leave it unquantized with `layoutalg quantize --skip`"
        )

    def extra_repr(self) -> str:
        return f"{weights.read(self.statement).scheme_name}, shape={tuple(self.shape)}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def without_casting(tensor: Tensor) -> Tensor:
            changed = fn(tensor)
            return changed if changed.dtype == tensor.dtype else tensor.to(changed.device)

        self.dtype = fn(self.packed.new_empty(0, dtype=self.dtype)).dtype
        return super()._apply(without_casting, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        text = bytearray(self.statement.encode())
        destination[f"{prefix}statement"] = torch.frombuffer(text, dtype=torch.uint8)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *reports: Any) -> None:
        *_, missing, _, errors = reports
        keys = [prefix + name for name in (*_BUFFERS, "statement")]
        if absent := [key for key in keys if key not in state]:
            missing += absent  # and the rest would mean nothing without them
            return
        *tensors, text = (state[key] for key in keys)
        try:
            statement, on_host = bytes(text.tolist()).decode(), [t.cpu() for t in tensors]
            shape = weights.holding(statement, *map(tensors.as_array, on_host)).shape
            if shape != self.shape:
                raise MatmulError(f"it has shape {shape}, and the layer {tuple(self.shape)}")
        except (ValueError, TypeError) as error:
            errors.append(f"cannot load the quantized weight {prefix[:-1]!r}: {error}")
            return
        self.statement = statement
        for name, new in zip(_BUFFERS, tensors, strict=True):
            if (new.shape, new.dtype) != (self._buffers[name].shape, self._buffers[name].dtype):
                self._buffers[name] = torch.empty_like(new, device=self.device)
        rest = {key: value for key, value in state.items() if key != keys[-1]}
        super()._load_from_state_dict(rest, prefix, *reports)
