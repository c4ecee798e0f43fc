"""A user's kernel as a whole source: the header, its layouts, a launcher and the user's text.

Python never reads the user's text. It states every layout that the axes allow, and the compiler
takes those that the kernel uses. The launcher is the real kernel: it takes plain pointers and
numbers, makes the tensors of them, and calls the user's function.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from itertools import permutations
from math import prod

import numpy as np

from refkernels.codegen.boxes import parameter_type
from refkernels.codegen.digits import LANES
from refkernels.codegen.tensor_maps import TensorMap
from refkernels.errors import Declined, MatmulError
from refkernels.hardware import Hardware
from refkernels.kernels.steps import Kernel, source_of
from refkernels.kernels.tiles import streams
from refkernels.kernels.tiles.accesses import Access, Memory, plan_accesses
from refkernels.kernels.tiles.header import INCLUDES, Header
from refkernels.kernels.tiles.leaves import SCALAR_LEAVES, arch_for, check_card
from refkernels.kernels.tiles.proofs import USER_FILE, Proof
from refkernels.kernels.tiles.signature import Signature, type_name
from refkernels.kernels.tiles.stages import Ring, choose_swizzle
from refkernels.kernels.tiles.tensors import Sizes, Tensor, as_tensor, match_extents
from refkernels.kernels.tiles.tiling import NO_AXIS, Axis, Tiling, order_for_codes
from refkernels.problem import HALVES, VECTOR_BYTES, ceil_div
from refkernels.problem.product import Dense, Quantized

_WARPGROUP = 4
_MAX_BOX = 256


def generate(
    signature: Signature,
    source: str,
    operands: dict[str, Dense | Quantized],
    extras: Sequence[str],
    hardware: Hardware,
) -> tuple[Kernel, list[Callable[[], Proof]]]:
    """The kernel for these operands, and for further arguments of the C types `extras`.

    Its `args` leave those out. Also gives the header's `proofs`.
    """
    writer, name = _Writer(signature, operands, hardware), signature.name
    (launcher, args), tiling, extents = writer.write_launcher(extras), writer.tiling, writer.extents
    text = (
        f"{source_of('tiles/launch.cuh', writer.out, *INCLUDES)}{launcher}"
        "#undef __global__\n#define __global__ __device__ __forceinline__\n"
        "#undef __launch_bounds__\n#define __launch_bounds__(...)\n"
        f"#define {name}(...) {name}_body(__VA_ARGS__)\n"
        f'#line 1 "{USER_FILE}"\n{source}\n#line 1 "launcher"\nDEFINE_CALL({name}_body)\n'
    )
    across = (ceil_div(extents.tiled[a], signature.tile[a]) for a in signature.tiled(signature.out))
    kernel = Kernel(
        name=name,
        arch=arch_for(tiling.leaf, hardware),
        source=sys.intern(text),  # every size that has been called keeps its kernel
        grid=(prod(across) * prod(extents.batch.values()),),
        block=(tiling.threads,),
        args=tuple(args),
        shared_mem=writer.out.ring.nbytes,
        notes=(_describe_tiling(tiling), *writer.notes),
    )
    return kernel, writer.out.proofs


def _default_leaf(operands: dict[str, Dense | Quantized]) -> str:
    """Tensor cores, unless 16 bits would round some operand's float32 block scales."""
    scales = {x.scheme.block_scale for x in operands.values() if isinstance(x, Quantized)}
    return "register" if "f32" in scales else "mma"


def _choose_tiling(signature: Signature, leaf: str, tensors: list[Tensor]) -> Tiling:
    workers, out = _count_workers(signature, leaf), signature.tiled(signature.out)
    loaders = {t.name: signature.shared.get(t.name) for t in tensors}
    packed = {
        t.axes[t.factor.block_dim]
        for t in tensors
        if leaf == "mma" and t.factor.block_dim is not None and loaders[t.name] != "decode"
    }
    boxed = {
        a for t in tensors for a in t.axes if loaders[t.name] == "tma" and not t.factor.quantized
    }
    axes = []
    for name, tile in signature.tile.items():
        share, order = tile // workers[name], None
        if name in packed and share >= 16:
            # A lane's run is at most 16 bytes of codes, and TMA swizzles only 64 floats of a row.
            period = 64 if name in boxed else 256 if name in out else 128
            order = order_for_codes(min(share, period), contracted=name not in out)
        axes.append(Axis(name, tile, workers[name], order=order))
    wide = [t.name for t in tensors if t.factor.values.dtype == "float64"]
    if wide and leaf not in SCALAR_LEAVES:
        raise MatmulError(
            f"{wide[0]} is float64, and the {leaf} leaf has float32 sums; "
            "cast it, or use leaf='register'"
        )
    return Tiling(leaf, tuple(axes), wide_sums=bool(wide))


def _count_workers(signature: Signature, leaf: str) -> dict[str, int]:
    """Along each axis: warps, but warpgroups under wgmma and threads under the register leaf."""
    tile, out = signature.tile, signature.tiled(signature.out)
    workers = dict.fromkeys(tile, 1) | signature.warps
    if leaf == "wgmma" and signature.warps:
        rows, warps = next(iter(signature.warps.items()))
        if warps < _WARPGROUP:
            raise MatmulError(
                f"wgmma takes warps in fours along the sums' first axis, which `warps` must list "
                f"first, and {rows} has {warps}"
            )
        workers[rows] //= _WARPGROUP
    if leaf == "register":
        for _ in range(LANES.bit_length() - 1):  # each bit of the lane halves the longest share
            longest = max(reversed(out), key=lambda axis: tile[axis] // workers[axis])
            workers[longest] *= 2
            if workers[longest] > tile[longest]:
                raise MatmulError(
                    f"the register leaf needs {LANES} values of {signature.out}'s tile for each "
                    "warp; widen the tile, or use leaf='interleaved'"
                )
    return workers


def _describe_tiling(tiling: Tiling) -> str:
    tiles = ", ".join(f"{axis.name} = {axis.tile}" for axis in tiling.axes)
    orders = (
        f"; {a.name} is in the order that makes a lane's codes one run"
        for a in tiling.axes
        if a.order
    )
    return f"the {tiling.leaf} leaf, on tiles of {tiles}{''.join(orders)}"


class _Writer:
    """Writes the header and the layouts, and collects the parameters that they read."""

    def __init__(
        self, signature: Signature, operands: dict[str, Dense | Quantized], hardware: Hardware
    ) -> None:
        leaf = signature.leaf or _default_leaf(operands)
        check_card(leaf, hardware)
        self.signature, self.extents = signature, match_extents(signature, operands)
        self.tensors = [as_tensor(signature, leaf, *x, self.extents) for x in operands.items()]
        self.tiling, self.sizes = _choose_tiling(signature, leaf, self.tensors), Sizes()
        self.notes: list[str] = []
        self.maps: dict[str, TensorMap | None] = {}
        inputs = [t.factor.exact_in for t in self.tensors if t.name != signature.out]
        half = HALVES[1] if HALVES[1:] in inputs else HALVES[0]
        shared = [t for t in self.tensors if t.name in signature.shared]
        planned = {t.name: self._plan_streams(t, half, hardware) for t in shared}
        ring = Ring(self.tiling, planned, signature.stages, mbarriers_each=len(shared))
        ring.check_size(hardware, " and ".join(planned))
        self.out = Header(signature.name, ring, half)
        self._state_axes()
        for tensor in self.tensors:
            self._state_tensor(tensor)
        for tensor in shared:
            self._state_shared(tensor)

    def _axes_of(self, tensor: Tensor) -> tuple[Axis, Axis]:
        by_name = {axis.name: axis for axis in self.tiling.axes}
        first, second, *_ = *(by_name[name] for name in tensor.axes), NO_AXIS
        return first, second

    def _plan_streams(self, tensor: Tensor, half: str, hardware: Hardware) -> streams.Streams:
        (name, factor, *_), tiling, axes = tensor, self.tiling, self._axes_of(tensor)
        loader, decoded_to = self.signature.shared[name], None
        if loader == "decode" and factor.quantized:
            decoded_to = half if tiling.uses_tensor_cores else "float32"
            if decoded_to not in (*factor.exact_in, "float32"):
                raise MatmulError(
                    f"{decoded_to} would round {name}'s {factor.scheme}; use leaf='register'"
                )
        elif factor.quantized and factor.block_dim is None:
            raise MatmulError(
                f"{name}'s blocks do not lie within a tile, so its loader must be 'decode'"
            )
        if tensor.rows is not None and (loader == "tma" or not streams.is_k_major(factor)):
            raise MatmulError(
                f"a shared tile can gather {name} only by whole rows that lie together in memory, "
                "and not with the loader 'tma'"
            )
        if loader == "decode" or not factor.values.layout.size * factor.values.batch.size:
            loader = "sync_cyclic"  # an empty tensor has no tensor map
        streams.check_loader(loader, hardware)
        most, major = [axis.tile for axis in axes], int(streams.is_k_major(factor))
        bits = 16 if decoded_to else factor.values.bits
        if tiling.leaf == "cmma" and bits == 16:  # a longer row would only add bank conflicts
            most = [16, 16]
        elif loader == "tma" or tiling.leaf == "wgmma":
            most = [_MAX_BOX, _MAX_BOX]
            most[major] = 8 * streams.BANK_ROW_BYTES // bits
        if order := axes[major].order:  # a warp then reads whole rows
            most[major] = min(most[major], max(order.size, 8 * VECTOR_BYTES // bits))
        tile = min(axes[0].tile, most[0]), min(axes[1].tile, most[1])
        return streams.plan_streams(
            name, factor, tiling, axes, tile=tile, loader=loader, decoded_to=decoded_to
        )

    def _state_axes(self) -> None:
        out, tiling = self.out, self.tiling
        for number, axis in enumerate(tiling.axes):
            out.state_axis(axis, f"extent_argument<{number}>()", in_output=self._is_output(axis))
        used = [axis for axis in tiling.axes if any(axis.name in t.axes for t in self.tensors)]
        for rows, columns in (*permutations(used, 2), *((axis, NO_AXIS) for axis in used)):
            out.state_sums(rows, columns)
            for access in plan_accesses(tiling, Memory("", rows, columns), "AB"):
                if not access.is_flipped:
                    out.state_access(access)

    def _is_output(self, axis: Axis) -> bool:
        return axis.name in self.signature.operands[self.signature.out]

    def _accesses(self, tensor: Tensor, memory: Memory) -> list[Access]:
        """The likeliest come first: factors whose k is not an axis of the output."""
        planned = plan_accesses(self.tiling, memory, "AB" if tensor.factor.quantized else "ABC")
        return sorted(planned, key=lambda access: (access.role == "C", self._is_output(access.k)))

    def _state_tensor(self, tensor: Tensor) -> None:
        (name, factor, *_), axes, out = tensor, self._axes_of(tensor), self.out
        listed, offset = self.signature.tiled(name), partial(self.sizes.offset, factor)
        rows = None if tensor.rows is None else self.sizes.add(tensor.rows)
        stated = out.state_tensor(name, factor, axes, offset, listed, len(self.extents.batch), rows)
        if name == self.signature.out:
            out.text(_output_type(type_name(name), stated, listed))
        else:
            out.text(f"using {type_name(name)} = {stated};")
        j_major = streams.is_k_major(factor)
        # Gathered rows do not follow one another, so no run crosses them.
        edge = 1 if rows and not j_major else self.extents.tiled.get(axes[j_major].name, 1)
        memory = Memory.in_global(name, factor, axes, self.tiling, j_major=j_major, edge=edge)
        for access in self._accesses(tensor, memory):
            out.state_access(access)

    def _state_shared(self, tensor: Tensor) -> None:
        (name, factor, *_), (i, j), ring = tensor, self._axes_of(tensor), self.out.ring
        values = ring.operands[name].values
        accesses = self._accesses(tensor, ring.memory(name, (i, j)))
        swizzle = None if self.tiling.leaf == "cmma" else choose_swizzle(name, values, accesses)
        extents = self.extents.tiled[i.name], self.extents.tiled.get(j.name, 1)
        outer = [f"p.outer[{d}]" for d in range(factor.values.batch.ndim)]
        try:
            self.maps[name] = self.out.state_shared(
                name, accesses, swizzle, extents, outer, owes_scale=self.tiling.uses_tensor_cores
            )
        except Declined as reason:
            raise MatmulError(f"{name} cannot have the loader 'tma': {reason}") from None
        self.notes.append(f"{name}'s shared tile: {values.describe(swizzle)}")

    def write_launcher(self, extras: Sequence[str]) -> tuple[str, list[object]]:
        """Its text and its arguments. Its blocks count the output's tiles, and then the batch."""
        signature, batch = self.signature, self.extents.batch
        counts = [f"{axis}().count()" for axis in signature.tiled(signature.out)]
        extents = [*self.extents.tiled.values(), *reversed(batch.values())]
        counts += [f"extent_{i}" for i in range(len(signature.tile), len(extents))]
        digits = _block_digits(counts)[len(counts) - len(batch) :]
        sizes = [f"size_{i}" for i in range(len(self.sizes.values))]
        declarations = [f"unsigned extent_{i}" for i in range(len(extents))]
        declarations += [f"long long {size}" for size in sizes]
        args: list[object] = [*map(np.uint32, extents), *map(np.int64, self.sizes.values)]
        passed = []
        for name, factor, *_ in self.tensors:
            parts = ("values", "scales", "tensor_scale")[: 3 if factor.quantized else 1]
            declarations += [f"const char* {name}_{part}_" for part in parts]
            args += factor.buffers[: len(parts)]
            given = [*[*(f"{name}_{part}_" for part in parts), "nullptr", "nullptr"][:3], "batch"]
            if boxes := self.maps.get(name):
                declarations.append(f"{parameter_type(by_tma=True)} {name}_map_")
                args.append(boxes)
                given.append(f"&{name}_map_")
            passed.append(f"{type_name(name)}({', '.join(given)})")
        declarations += [f"{kind} extra_{i}" for i, kind in enumerate(extras)]
        passed += [f"extra_{i}" for i in range(len(extras))]
        text = (
            f'extern "C" __global__ void __launch_bounds__(THREADS) {signature.name}('
            f"{', '.join(declarations)}) {{\n"
            f"  const long long sizes[] = {{{', '.join(sizes) or 0}}};\n"
            f"  const Point batch = {{{{{', '.join(reversed(digits))}}}, 0, 0, sizes}};\n"
            f"  call_kernel({', '.join(passed)});\n}}\n"
        )
        return text, args


def _block_digits(counts: list[str]) -> list[str]:
    """C for the digits of the block's index, finest first, in a radix of these counts."""
    return [
        f"{' / '.join(['blockIdx.x', *counts[:d]])} % {count}" for d, count in enumerate(counts)
    ]


def _output_type(name: str, stated: str, axes: list[str]) -> str:
    """The type of the operand that has `my_tile`."""
    digits = reversed(_block_digits([f"::{axis}().count()" for axis in reversed(axes)]))
    tiles = ", ".join(f"::{axis}({digit})" for axis, digit in zip(axes, digits, strict=True))
    members = " ".join(f"::{axis} tile_{axis};" for axis in axes)
    return (
        f"struct {name} : {stated} {{\n  using Tensor::Tensor;\n"
        f"  struct MyTile {{ {members} }};\n"
        f"  __device__ MyTile my_tile() const {{ return {{{tiles}}}; }}\n}};"
    )
