"""Layers split over the ranks of a device mesh."""

from hashlib import sha256
from math import lcm
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from layoutalg import QuantizedTensor
from refkernels.errors import MatmulError
from refkernels.nn import products
from refkernels.nn.experts import run_experts
from refkernels.nn.layers import Linear
from refkernels.nn.packed import PackedWeight


class Ranks:
    """The ranks that share each layer: a mesh of one dim, or the dim "tp" of a larger one."""

    def __init__(self, mesh: Any) -> None:
        if mesh.ndim > 1:
            if "tp" not in (mesh.mesh_dim_names or ()):
                raise MatmulError(f"a mesh of shape {tuple(mesh.shape)} needs a dim named 'tp'")
            mesh = mesh["tp"]
        self.group, self.rank, self.size = mesh.get_group(), mesh.get_local_rank(), mesh.size()
        self.device = torch.device(mesh.device_type)

    def part(self, extent: int, *units: int, what: str) -> slice:
        """This rank's share, as even as it can be with its ends at multiples of every unit."""
        unit = lcm(*units)
        pieces = -(-extent // unit)
        if pieces < self.size:
            raise MatmulError(
                f"cannot split {what} over {self.size} ranks: its {extent} values are only "
                f"{pieces} whole pieces of {unit}"
            )
        start, stop = (rank * pieces // self.size * unit for rank in (self.rank, self.rank + 1))
        return slice(start, min(stop, extent))


def keep_ranks_in_step(ranks: Ranks, model: Any, args: Any, named: Any) -> None:
    """A hook before a split model's `forward`. It refuses tokens that differ between the ranks, and
    gives every rank the first one's random state, so that all sample the same next token."""
    device = model.device
    on_gpu = device.type == "cuda"
    if torch.compiler.is_compiling() or (on_gpu and torch.cuda.is_current_stream_capturing()):
        return  # an earlier, eager call has put them in step
    generator = torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
    tokens = named.get("input_ids", args[0] if args else None)
    digest = sha256(b"" if tokens is None else tokens.cpu().numpy().tobytes()).digest()
    mine = torch.cat([torch.tensor(list(digest), dtype=torch.uint8), generator.get_state()])
    everyones = [torch.empty_like(mine, device=device) for _ in range(ranks.size)]
    dist.all_gather(everyones, mine.to(device), group=ranks.group)
    if any(bytes(theirs[: len(digest)].tolist()) != digest for theirs in everyones):
        raise MatmulError("the ranks of a split model were given different tokens")
    generator.set_state(everyones[0][len(digest) :].cpu().clone())


def _sum_ranks(tensor: Tensor, group: Any) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


class _Sum(torch.autograd.Function):
    """Every rank gets the sum, and goes on to compute the same gradient."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, group: Any) -> Tensor:
        return _sum_ranks(part, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _Shared(torch.autograd.Function):
    """A value that every rank uses for its own part, so its gradient is the sum of theirs."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return value.view_as(value)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _sum_ranks(grad, ctx.group), None


class Split(torch.nn.Module):
    """A layer whose module `local` holds `part` of the whole."""

    def __init__(self, local: torch.nn.Module, part: slice, ranks: Ranks) -> None:
        super().__init__()
        self.local, self.part, self._group = local, part, ranks.group

    def extra_repr(self) -> str:
        return f"part={self.part.start}:{self.part.stop}"

    def _share(self, x: Tensor) -> Tensor:
        return _Shared.apply(x, self._group) if x.requires_grad else x


class SplitByLines(Split):
    """A layer that gives this rank's lines of the result, and sends nothing."""

    def forward(self, x: Tensor) -> Tensor:
        return self.local(self._share(x))


class SplitAlongK(Split):
    """A layer that takes this rank's part of x, or all of x, and adds the ranks' unrounded sums."""

    def __init__(self, local: torch.nn.Module, part: slice, ranks: Ranks, k: int) -> None:
        super().__init__(local, part, ranks)
        self.bias, local.bias, self.in_features = local.bias, None, k

    def forward(self, x: Tensor) -> Tensor:
        mine = self._share(x)[..., self.part] if x.shape[-1] == self.in_features else x
        wide = torch.promote_types(x.dtype, torch.float32)
        if isinstance(self.local.weight, PackedWeight):
            part = products.linear(mine, self.local.weight, None, wide)
        else:
            part = self.local(mine).to(wide)
        total = _Sum.apply(part, self._group)
        return (total if self.bias is None else total + self.bias).to(x.dtype)


class SplitByExpert(Split):
    """Another rank's expert is out of range here, and so adds zeros."""

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, mix = self._share(hidden_states), self._share(top_k_weights)
        wide = torch.promote_types(x.dtype, torch.float32)
        part = run_experts(self.local, x, top_k_index - self.part.start, mix, out_dtype=wide)
        return _Sum.apply(part, self._group).to(x.dtype)


def split_linear(q: QuantizedTensor, bias: Any = None, *, mesh: Any, along: str) -> torch.nn.Module:
    """This rank's part of `Linear(q, bias)`, cut `along` "lines" or "k" at whole blocks.

    Only that part of `q` is copied, and the module's `part` says which it is. Split by lines, it
    gives those lines of the result. Split along k, it takes either those columns of x or all of
    them, and gives the whole result on every rank. Lines are cut where a k of the same length
    would be, so the first kind feeds the second with nothing sent in between.
    """
    if along not in ("lines", "k"):
        raise MatmulError(f"a layer is split along 'lines' or 'k', not {along!r}")
    if not isinstance(q, QuantizedTensor) or q.ndim != 2:
        raise MatmulError("split_linear takes an [n, k] QuantizedTensor")
    ranks, extent = Ranks(mesh), q.shape[along == "k"]
    part = ranks.part(extent, q.scheme.block_size, what=f"a weight of shape {q.shape} by {along}")
    if along == "k":
        return SplitAlongK(Linear(q[:, part], bias), part, ranks, extent).to(ranks.device)
    local = Linear(q[part], None if bias is None else bias[part])
    return SplitByLines(local, part, ranks).to(ranks.device)
