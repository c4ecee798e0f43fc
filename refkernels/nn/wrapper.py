"""`Wrapper`: a tensor that decodes its floats for each operation, and its read-only views."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from refkernels.errors import MatmulError


class Wrapper(Tensor):
    """A tensor whose floats `decode` makes when they are needed.

    Its own memory is one NaN, with strides of zero. So code that needs the floats' memory calls
    `contiguous()`, which decodes them, and C++ that passes over subclasses reads nothing amiss.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def make(cls, shape: Any, dtype: torch.dtype, device: Any, **fields: Any) -> Any:
        with (
            torch.inference_mode(False),  # or it could not be a view of an ordinary tensor
            torch._C.DisableTorchFunction(),
            torch._C._DisableTorchDispatch(),
        ):
            filler = torch.nan if dtype.is_floating_point else 0
            memory = torch.full((), filler, dtype=dtype, device=device)
            made = Tensor._make_subclass(cls, memory.expand(shape))
        vars(made).update(fields)
        return made

    def decode(self) -> Tensor:
        raise NotImplementedError

    def write(self, function: Any, values: Tensor) -> None:
        raise MatmulError(
            f"{function} would write to a part of a quantized weight; write to the whole weight, "
            "which quantizes it again, or leave it in floats with `skip`"
        )

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (result := function.decompose(*args, **kwargs)) is not NotImplemented:
            return result  # under inference mode, composite operators arrive whole
        floats, named = tree_map_only(Wrapper, lambda x: x.decode(), (args, kwargs))
        result = function(*floats, **named)
        for place, argument in enumerate(function._schema.arguments):
            if argument.is_write:
                both = [(kwargs, named), (args, floats)][place < len(args)]
                key = place if place < len(args) else argument.name
                for target, values in zip(*(tree_leaves(x[key]) for x in both), strict=True):
                    if isinstance(target, Wrapper):
                        target.write(function, values)
        if not function.is_view:
            return result
        return tree_map_only(Tensor, lambda x: _ReadOnly.wrap(x, args[0]), result)

    def numpy(self, *, force: bool = False) -> Any:
        array = self.clone().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.clone().tolist()

    def __dlpack__(self, **options: Any) -> Any:
        return self.clone().__dlpack__(**options)


class _ReadOnly(Wrapper):
    """A view of decoded floats. A write to it would never reach the weight, so it raises."""

    floats: Tensor
    packed: Tensor | None = None
    version: int
    """The weight's codes had this version when they were decoded."""

    @classmethod
    def wrap(cls, floats: Tensor, source: Any = None) -> Any:
        view = cls.make(floats.shape, floats.dtype, floats.device, floats=floats)
        packed = getattr(source, "packed", None)
        if packed is not None and not packed.is_inference():
            view.packed, view.version = packed, packed._version
        if type(floats) is Tensor:  # `other.data = view` takes the memory, and asks no subclass
            with torch.inference_mode(False), torch._C._DisableTorchDispatch():
                view.set_(floats)
        return view

    def decode(self) -> Tensor:
        if self.packed is not None and self.packed._version != self.version:
            raise MatmulError("this slice's quantized weight has changed; take the slice again")
        return self.floats

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["floats"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *_: Any) -> Any:
        return _ReadOnly.wrap(inner["floats"])

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.decode().clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.decode().clone()

    def __repr__(self) -> str:
        return repr(self.floats)
