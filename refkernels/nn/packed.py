"""`PackedWeight`: a tensor with a float weight's shape and dtype, which holds only its codes.

An operation on one takes the first of these ways that serves. `products` has the first.

1. A product or an embedding runs on the packed buffers.
2. A transpose, one expert, a cast or a move gives another `PackedWeight`.
3. A write decodes the weight, changes the floats and quantizes them again.
4. Anything else is given the decoded floats. A view of those refuses to be written.
"""

import mmap
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import torch
from torch import Tensor

import layoutalg as la
from layoutalg import Layout, QuantizedTensor
from refkernels.conversion import repack
from refkernels.dispatch.calls import check_activations
from refkernels.errors import MatmulError
from refkernels.nn.requantizing import requantize
from refkernels.nn.wrapper import Wrapper
from refkernels.operators import library, weights

aten = torch.ops.aten
BUFFERS = ("packed", "scales", "tensor_scale")
_HUGE_PAGE = 2**21

_HANDLERS: dict[Any, Callable[..., Any]] = {}
"""By PyTorch function or operator. A handler returns NotImplemented to leave a call to the rest."""
_Handler = Callable[..., Any]


def handles(*functions: Any) -> Callable[[_Handler], _Handler]:
    def register(handler: _Handler) -> _Handler:
        _HANDLERS.update(dict.fromkeys(functions, handler))
        return handler

    return register


class PackedWeight(Wrapper):
    """A frozen tensor of quantized values, as `quantize` and `from_pretrained` leave in a model."""

    packed: Tensor
    scales: Tensor
    tensor_scale: Tensor
    statement: str
    rank: int  # `ndim`, which as a plain attribute is several microseconds quicker to read
    last_call: tuple[Any, Any] = None, None  # an eager product's options, and its `Multiplier`
    activations: str | None
    """"int8" lets a product by this weight round x to 8 bits."""

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = False) -> Any:
        """Act as `Parameter(data)`, as accelerate expects. `pack` makes a weight.

        With no data it is the module that stood under this name in old pickles.
        """
        return torch.nn.Module() if data is None else torch.nn.Parameter(data, requires_grad)

    def operands(self, *, transposed: bool = False) -> tuple[Tensor, Tensor, Tensor, str]:
        """The weight, or its transpose, as the operators take it."""
        if transposed:
            factor = weights.transpose_scale(self.tensor_scale)
            return self.packed, self.scales, factor, self._transposed_statement
        return self.packed, self.scales, self.tensor_scale, self.statement

    def quantized(self) -> QuantizedTensor:
        """The codes and scales as a `QuantizedTensor`, copied to the host."""
        packed, scales, tensor_scale = (x.to("cpu", copy=True) for x in self.operands()[:3])
        return weights.from_operands(packed, scales, tensor_scale, self.statement)

    def decode(self) -> Tensor:
        return library.decode(*self.operands(), self.dtype)

    def write(self, function: Any, values: Tensor) -> None:
        if torch.Tag.inplace_view in function.tags:
            raise MatmulError(f"{function} cannot change the shape or memory of a quantized weight")
        if not self.is_meta:
            requantize(self.quantized(), values, *self.operands())

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if handler := _HANDLERS.get(function):
            result = handler(*args, **kwargs)
            if result is not NotImplemented:
                return result
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        if handler := _HANDLERS.get(function):
            result = handler(*args, **kwargs or {})
            if result is not NotImplemented:
                return result
        return super().__torch_dispatch__(function, types, args, kwargs)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return list(BUFFERS), (self.statement, self.dtype, self.activations)

    @staticmethod
    def __tensor_unflatten__(inner: Any, rest: Any, shape: Any, strides: Any) -> Any:
        return wrap(*(inner[name] for name in BUFFERS), *rest)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return wrap, (*self.operands(), self.dtype, self.activations, self._is_param)

    def __deepcopy__(self, memo: Any) -> Any:
        copied = _cast_or_move(self)
        copied._is_param = self._is_param
        return copied

    def __repr__(self) -> str:
        q = weights.read_statement(self.statement)
        return f"PackedWeight({q.scheme_name}, shape={q.shape})"


def wrap(
    packed: Tensor, scales: Tensor, tensor_scale: Tensor, statement: str, dtype: torch.dtype,
    activations: str | None = None, is_parameter: bool = False,
) -> Any:  # fmt: skip
    """The weight that shares these buffers. Pickles name this function and its arguments."""
    shape = weights.read_statement(statement).shape
    weight = PackedWeight.make(shape, dtype, packed.device, statement=statement, rank=len(shape))
    weight.packed, weight.scales, weight.tensor_scale = packed, scales, tensor_scale
    weight.activations, weight._is_param = activations, is_parameter
    weight._transposed_statement = weights.transpose_statement(statement)  # Dynamo cannot trace it
    return weight


torch.serialization.add_safe_globals([wrap])


def pack(q: QuantizedTensor, dtype: torch.dtype, device: Any, activations: str | None) -> Any:
    """A parameter that holds a copy of q on a device, in the layout that is fastest there."""
    check_activations(activations)
    fast = repack(q, "cuda" if torch.device(device).type == "cuda" else "cpu")
    packed, scales, factor, statement = weights.to_operands(fast)
    if q.ndim == 3 and q.axis and factor.shape[:1] != q.shape[:1]:
        factor = factor.expand(q.shape[0], *factor.shape[1:] or (1, 1))  # each can be written alone
    with torch.inference_mode(False):
        packed, scales, factor = (_copy_to(x, device) for x in (packed, scales, factor))
        weight = wrap(packed, scales, factor, statement, dtype, activations, True)
    if packed.is_cpu:  # Made during the first prompt, these views would fragment the heap.
        weights.borrow(*weight.operands())
    return weight


def _copy_to(buffer: Tensor, device: Any) -> Tensor:
    """Copy a buffer. A large one gets Linux's huge pages, which PyTorch does not ask for.

    A model's weights are all read for each token, and in small pages they would empty the TLB.
    """
    size = buffer.nbytes
    is_real = type(buffer) is Tensor  # and not a compiler's stand-in
    if not (is_real and str(device) == "cpu" and sys.platform == "linux" and size >= _HUGE_PAGE):
        return buffer.to(device, copy=True)
    room = mmap.mmap(-1, size + -size % _HUGE_PAGE, mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel may be built without them
        room.madvise(mmap.MADV_HUGEPAGE, 0, size - size % _HUGE_PAGE)
    flat = torch.frombuffer(room, dtype=buffer.dtype, count=buffer.numel())
    return flat.view(buffer.shape).detach().copy_(buffer)


def _wrap_like(weight: Any, operands: Any, dtype: Any = None) -> Any:
    packed, scales, factor, statement = operands
    return wrap(packed, scales, factor, statement, dtype or weight.dtype, weight.activations)


@handles(aten.detach.default, aten.alias.default)
def _alias(weight: Any) -> Any:
    return _wrap_like(weight, weight.operands())


@handles(aten.t.default, aten.transpose.int, aten.permute.default)
def _transpose(weight: Any, *dims: Any) -> Any:
    order = list(range(weight.ndim))
    swapped = [*order[:-2], order[-1], order[-2]]
    if len(dims) == 1:
        is_last_two = [order[d] for d in dims[0]] == swapped
    else:
        is_last_two = sorted(order[d] for d in dims or (0, 1)) == order[-2:]
    if not is_last_two:
        return NotImplemented
    return _wrap_like(weight, weight.operands(transposed=True))


@handles(aten.select.int)
def _select_expert(weight: Any, dim: int, index: int) -> Any:
    q = weights.read_statement(weight.statement)
    if weight.ndim != 3 or dim % 3 or not q.axis or not -len(weight) <= index < len(weight):
        return NotImplemented
    parts = [Layout(layout.dims[1:], base=layout.base) for layout in (q.layout, q.scale_layout)]
    if not la.is_contiguous(parts[0]) or weight.tensor_scale.shape[:1] != weight.shape[:1]:
        return NotImplemented
    # Only with this key does a view share its base's version, by which a write is noticed.
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
        packed, scales = (
            x.view(len(weight), -1)[index] if x.numel() > 1 else x
            for x in (weight.packed, weight.scales)
        )
    one = weights.Statement(q.scheme_name, q.shape[1:], q.axis - 1, q.divides, *parts)
    operands = packed, scales, weight.tensor_scale[index], weights.write_statement(one)
    return _wrap_like(weight, operands)


@handles(aten._to_copy.default)
def _cast_or_move(weight: Any, *, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    dtype, device = dtype or weight.dtype, torch.device(device or weight.device)
    if not dtype.is_floating_point or dtype.itemsize < 2:
        return NotImplemented
    if {device.type, weight.device.type} == {"cpu", "cuda"}:
        operands = pack(weight.quantized(), dtype, device, None).operands()
    else:
        operands = *(_copy_to(x, device) for x in weight.operands()[:3]), weight.statement
    return _wrap_like(weight, operands, dtype)


@handles(aten.copy_.default)
def _copy(weight: Any, source: Any, non_blocking: bool = False) -> Any:
    if not is_stored_alike(weight, source):
        return NotImplemented
    for name in BUFFERS:
        getattr(weight, name).copy_(getattr(source, name), non_blocking)
    torch.autograd.graph.increment_version(weight.packed)
    return weight


def is_stored_alike(a: Any, b: Any) -> bool:
    """Whether both are packed weights, and one's buffers can be copied into the other's."""
    return (
        type(a) is type(b) is PackedWeight
        and a.statement == b.statement
        and all(getattr(a, name).shape == getattr(b, name).shape for name in BUFFERS)
    )


@handles(aten.mul_.Tensor)
def _multiply(weight: Any, factor: Any) -> Any:
    """A positive number goes into the tensor scale, with no new rounding of the codes."""
    if not (type(weight) is PackedWeight and isinstance(factor, int | float)):
        return NotImplemented
    q = weights.read_statement(weight.statement)
    if not (la.Scheme.named(q.scheme_name).tensor_scale and 2.0**-32 < factor < 2.0**32):
        return NotImplemented
    weight.tensor_scale.mul_(1 / factor if q.divides else factor)
    torch.autograd.graph.increment_version(weight.packed)
    return weight


@handles(aten.div_.Tensor)
def _divide(weight: Any, divisor: Any) -> Any:
    is_number = isinstance(divisor, int | float) and divisor
    return _multiply(weight, 1 / divisor) if is_number else NotImplemented


@handles(Tensor.data.__set__)
def _set_data(weight: Any, new: Any) -> Any:
    if type(weight) is not PackedWeight:
        return NotImplemented
    if type(new) is PackedWeight:
        with torch._C.DisableTorchFunctionSubclass():
            weight.data = new
        own = {"_is_param": weight._is_param, "last_call": (None, None)}
        cast(Any, vars(weight)).update(vars(new) | own)
    elif (new.shape, new.dtype, new.device) == (weight.shape, weight.dtype, weight.device):
        weight.copy_(new.detach())
    else:
        raise MatmulError(
            f"the data of {weight} can be set only to floats of its shape, dtype and device; "
            "replace the parameter, or leave it in floats with `skip`"
        )
    return None


def _check_data_source(target: Tensor, source: Tensor) -> bool:
    """PyTorch asks this before `target.data = source`, which then takes the source's own memory."""
    if type(source) is PackedWeight and type(target) is not PackedWeight:
        raise MatmulError(
            f"{source} cannot be the data of a tensor of floats; assign the parameter itself to "
            "share it, or its `clone()` to get the floats"
        )
    with torch._C.DisableTorchFunction():
        return bool(aten._has_compatible_shallow_copy_type.default.decompose(target, source))


# That operator never reaches `__torch_dispatch__`. Plain tensors lack this key, and so skip ours.
_ATEN = torch.library.Library("aten", "IMPL")
_ATEN.impl("_has_compatible_shallow_copy_type", _check_data_source, "PythonTLSSnapshot")


def unpack(weight: PackedWeight, *, requires_grad: bool) -> None:
    """Turn this very object into a parameter of floats, so that all who hold it see the change."""
    with torch.inference_mode(False):
        torch.utils.swap_tensors(weight, torch.nn.Parameter(weight.clone(), requires_grad))


@handles(Tensor.requires_grad_, Tensor.requires_grad.__set__)
def _ask_for_gradients(weight: Any, requires_grad: bool = True) -> Any:
    """Codes cannot follow an optimizer's small steps, so a parameter that learns becomes floats."""
    if requires_grad and weight._is_param:
        warnings.warn("packed weights that need gradients are turned into floats", stacklevel=3)
        unpack(weight, requires_grad=True)
    elif requires_grad:  # `Parameter(weight)`, by which loaders assign, must get a packed one back
        warnings.warn(
            "a packed weight stays frozen; to train it, call requires_grad_() on it once it is "
            "a module's parameter",
            stacklevel=3,
        )
    return weight


@handles(Tensor.share_memory_)
def _share_memory(weight: Any) -> Any:
    for buffer in weight.operands()[:3]:
        buffer.share_memory_()
    return weight
