"""A user's kernel as a whole source: the header, its layouts, a launcher and the user's text.

Python never reads the user's text. It states every layout that the axes allow, and the compiler
takes those that the kernel uses. The launcher is the real kernel: it takes plain pointers and
numbers, makes the tensors of them, and calls the user's function.
"""

from collections.abc import Sequence
from functools import partial
from itertools import permutations
from math import prod
from typing import NamedTuple

import numpy as np

from refkernels.codegen.boxes import parameter_type
from refkernels.codegen.digits import LANES
from refkernels.codegen.scope import Scope
from refkernels.codegen.tensor_maps import TensorMap
from refkernels.errors import MatmulError
from refkernels.hardware import Hardware
from refkernels.kernels.steps import Kernel, shipped
from refkernels.kernels.tiles import header, stages, streams
from refkernels.kernels.tiles.accesses import Access, Memory, plan_access
from refkernels.kernels.tiles.leaves import SCALAR_LEAVES, arch_for, check_card
from refkernels.kernels.tiles.proofs import Proof, prove_access, prove_sums
from refkernels.kernels.tiles.signature import Signature, type_name
from refkernels.kernels.tiles.stages import Ring, Streams
from refkernels.kernels.tiles.tensors import Extents, Strides, Tensor, as_tensor, match_extents
from refkernels.kernels.tiles.tiling import NO_AXIS, Axis, Tiling, order_for_codes
from refkernels.problem import HALVES, VECTOR_BYTES, ceil_div
from refkernels.problem.product import Dense, Quantized

USER_FILE = "kernel.cu"
_WARPGROUP = 4
_MAX_BOX = 256


class Program(NamedTuple):
    kernel: Kernel
    """Its `args` end with the operands' buffers. The user's further arguments follow those."""
    proofs: list[Proof]
    """One for each layout that was stated. The PTX says which of them the kernel uses."""


def generate(
    signature: Signature,
    source: str,
    operands: dict[str, Dense | Quantized],
    extras: Sequence[str],
    hardware: Hardware,
) -> Program:
    """The program for these operands, and for further arguments of the C types `extras`."""
    leaf = signature.leaf or _default_leaf(operands)
    check_card(leaf, hardware)
    extents = match_extents(signature, operands)
    tensors = [as_tensor(signature, leaf, *each, extents) for each in operands.items()]
    writer = _Writer(
        signature, _choose_tiling(signature, leaf, tensors), tensors, extents, hardware
    )
    launcher = writer.launcher(extras)
    name, tiling = signature.name, writer.tiling
    includes = "include/ptx.cuh", "include/nvfp4.cuh", *header.INCLUDES
    text = (
        f"{''.join(map(shipped, includes))}{writer.out}{shipped('tiles/launch.cuh')}{launcher}"
        "#undef __global__\n#define __global__ __device__ __forceinline__\n"
        "#undef __launch_bounds__\n#define __launch_bounds__(...)\n"
        f"#define {name}(...) {name}_body(__VA_ARGS__)\n"
        f'#line 1 "{USER_FILE}"\n{source}\n#line 1 "launcher"\nDEFINE_CALL({name}_body)\n'
    )
    across = (ceil_div(extents.tiled[a], signature.tile[a]) for a in signature.tiled(signature.out))
    kernel = Kernel(
        name=name,
        arch=arch_for(leaf, hardware),
        source=text,
        grid=(prod(across) * prod(extents.batch.values()),),
        block=(tiling.threads,),
        args=tuple(writer.args),
        shared_mem=writer.ring.nbytes,
        notes=(_describe_tiling(tiling), *writer.notes),
    )
    return Program(kernel, writer.proofs)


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
    is_wide = any(t.factor.values.dtype == "float64" for t in tensors)
    return Tiling(leaf, tuple(axes), wide_sums=is_wide and leaf in SCALAR_LEAVES)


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
        self,
        signature: Signature,
        tiling: Tiling,
        tensors: list[Tensor],
        extents: Extents,
        hardware: Hardware,
    ) -> None:
        self.signature, self.tiling, self.tensors, self.extents = (
            signature,
            tiling,
            tensors,
            extents,
        )
        self.axes = {axis.name: axis for axis in tiling.axes}
        self.out, self.strides = Scope(), Strides([])
        self.proofs: list[Proof] = []
        self.notes: list[str] = []
        self.args: list[np.generic | str | TensorMap] = []
        self.maps: dict[str, TensorMap] = {}
        inputs = [t.factor.exact_in for t in tensors if t.name != signature.out]
        self.half = HALVES[1] if HALVES[1:] in inputs else HALVES[0]
        self.ring = self._plan_ring(hardware)
        self._state_axes()
        for number, tensor in enumerate(tensors, 1):
            self._state_tensor(tensor, number)
            if tensor.name in signature.shared:
                self._state_shared(tensor)

    def _axes_of(self, tensor: Tensor) -> tuple[Axis, Axis]:
        first, second, *_ = *map(self.axes.__getitem__, tensor.axes), NO_AXIS
        return first, second

    def _plan_ring(self, hardware: Hardware) -> Ring:
        shared = [t for t in self.tensors if t.name in self.signature.shared]
        operands = {type_name(t.name): self._plan_streams(t, hardware) for t in shared}
        ring = Ring(self.tiling, operands, self.signature.stages, mbarriers_each=len(shared))
        if ring.nbytes > hardware.shared_per_block:
            raise MatmulError(
                f"{ring.stages} stages of the shared tiles need {ring.nbytes} bytes, "
                f"and a block of {hardware.arch} has {hardware.shared_per_block}"
            )
        return ring

    def _plan_streams(self, tensor: Tensor, hardware: Hardware) -> Streams:
        (name, factor, *_), leaf, threads = tensor, self.tiling.leaf, self.tiling.threads
        loader, decoded_to = self.signature.shared[name], None
        if loader == "decode" and factor.quantized:
            decoded_to = self.half if self.tiling.uses_tensor_cores else "float32"
            if decoded_to not in (*factor.exact_in, "float32"):
                raise MatmulError(
                    f"{decoded_to} would round {name}'s {factor.scheme}; use leaf='register'"
                )
        elif factor.quantized and factor.block_dim is None:
            raise MatmulError(
                f"{name}'s blocks do not lie within a tile, so its loader must be 'decode'"
            )
        if loader == "decode" or not factor.values.layout.size * factor.values.batch.size:
            loader = "sync_cyclic"  # an empty tensor has no tensor map
        streams.check_loader(loader, hardware)
        i, j = self._axes_of(tensor)
        most, major = [i.tile, j.tile], int(streams.is_k_major(factor))
        bits = 16 if decoded_to else factor.values.bits
        if leaf == "cmma" and bits == 16:  # a longer row would only add bank conflicts
            most = [16, 16]
        elif loader == "tma" or leaf == "wgmma":
            most = [_MAX_BOX, _MAX_BOX]
            most[major] = 8 * streams.BANK_ROW_BYTES // bits
            if bits < 16 and (order := (i, j)[major].order):  # a warp then reads whole rows
                most[major] = max(order.size, 8 * VECTOR_BYTES // bits)
        values = streams.values_stream(
            name,
            factor,
            shape=(i.tile, j.tile),
            tile=(min(i.tile, most[0]), min(j.tile, most[1])),
            lines_first=True,
            loader=loader,
            threads=threads,
            decoded_to=decoded_to,
            row_alignment=VECTOR_BYTES,
        )
        if decoded_to or not factor.quantized:
            return Streams(values)
        raw = self.tiling.uses_tensor_cores and factor.values.dtype == "e2m1"
        together = {"block_scaled": 4, "mma": 16}.get(leaf, 1)  # those that a warp reads at once
        return Streams(
            values,
            streams.scales_stream(factor, (i.tile, j.tile), threads, raw=raw, together=together),
        )

    def _state_axes(self) -> None:
        out, tiling, ring = self.out, self.tiling, self.ring
        options = {"scratch": ring.scratch, "async_proxy": ring.uses_async_proxy}
        header.state_header(out, tiling, self.signature.name, half=self.half, **options)
        for number, axis in enumerate(tiling.axes):
            extent = f"extent_argument<{number}>()"
            header.state_axis(out, tiling, axis, extent, in_output=self._is_output(axis))
        used = [axis for axis in tiling.axes if any(axis.name in t.axes for t in self.tensors)]
        for rows, columns in (*permutations(used, 2), *((axis, NO_AXIS) for axis in used)):
            if tiling.sums(rows, columns):
                self.proofs.append(prove_sums(tiling, rows, columns))
                header.state_sums(out, tiling, rows, columns, number=len(self.proofs))
            for access in self._accesses(Memory("NotStored", rows, columns), "AB"):
                if not access.is_flipped:
                    header.state_access(out, tiling, access)

    def _is_output(self, axis: Axis) -> bool:
        return axis.name in self.signature.operands[self.signature.out]

    def _accesses(self, memory: Memory, roles: str) -> list[Access]:
        """All that the leaf allows. The likeliest come first: factors with no output axis as k."""
        if memory.stream is None:  # these instructions take such a factor only from a stage
            from_stage = {"wgmma": "B", "block_scaled": "AB"}.get(self.tiling.leaf, "")
            roles = "".join(role for role in roles if role not in from_stage)
        pairs = permutations((memory.i, memory.j)) if memory.j != NO_AXIS else [(memory.i, NO_AXIS)]
        planned = (
            plan_access(self.tiling, memory, role, *pair) for pair in pairs for role in roles
        )
        return sorted(filter(None, planned), key=lambda a: (a.role == "C", self._is_output(a.k)))

    def _state_tensor(self, tensor: Tensor, number: int) -> None:
        (name, factor, *_), axes = tensor, self._axes_of(tensor)
        prefix, listed = type_name(name), self.signature.tiled(name)
        ids = {axis: number for number, axis in enumerate(self.axes, 1)}
        header.state_tensor(
            self.out,
            f"{prefix}_tensor",
            factor,
            axes,
            partial(self.strides.offset, factor),
            number=number,
            batch_axes=len(self.extents.batch),
            listed=[ids[axis] for axis in listed],
            indexed=[ids[axis] for axis in tensor.indexed],
        )
        stated = f"Tensor<{prefix}_tensor, {', '.join(listed)}>"
        if name == self.signature.out:
            self.out.text(_output_type(prefix, stated, listed))
        else:
            self.out.text(f"using {prefix}Tensor = {stated};")
        j_major = streams.is_k_major(factor)
        edge = self.extents.tiled.get(axes[j_major].name, 1)
        memory = header.in_global(prefix, factor, axes, self.tiling, j_major=j_major, edge=edge)
        for access in self._accesses(memory, "AB" if factor.quantized else "ABC"):
            self.proofs.append(prove_access(name, factor, access))
            header.state_access(self.out, self.tiling, access, number=len(self.proofs))

    def _state_shared(self, tensor: Tensor) -> None:
        (name, factor, *_), (i, j), prefix = tensor, self._axes_of(tensor), type_name(tensor.name)
        values, scales = self.ring.operands[prefix]
        accesses = self._accesses(
            self.ring.memory(prefix, (i, j)), "AB" if factor.quantized else "ABC"
        )
        swizzle = (
            None if self.tiling.leaf == "cmma" else stages.choose_swizzle(name, values, accesses)
        )
        has_scale = header.with_true_tensor_scale(factor).tensor_scale is not None
        boxes = stages.state_streams(
            self.out,
            self.ring,
            prefix,
            factor,
            swizzle,
            (self.extents.tiled[i.name], self.extents.tiled.get(j.name, 1)),
            [f"p.outer[{d}]" for d in range(factor.values.batch.ndim)],
            mbarriers=list(self.ring.operands).index(prefix),
            owes_scale=has_scale and self.tiling.uses_tensor_cores,
        )
        if boxes:
            self.maps[name] = boxes
        self.notes.append(f"{name}'s shared tile: {stages.describe_stream(values, swizzle)}")
        for access in accesses:
            self.proofs.append(prove_access(name, factor, access, swizzle, scales))
            number = len(self.proofs)
            header.state_access(
                self.out, self.tiling, access, swizzle=swizzle, scales=scales, number=number
            )

    def launcher(self, extras: Sequence[str]) -> str:
        """The kernel that is launched. Its blocks count the output's tiles, and then the batch."""
        signature, batch = self.signature, self.extents.batch
        counts = [f"{axis}().count()" for axis in signature.tiled(signature.out)]
        extents = [*self.extents.tiled.values(), *reversed(batch.values())]
        counts += [f"extent_{i}" for i in range(len(self.axes), len(extents))]
        digits = _block_digits(counts)[len(counts) - len(batch) :]
        strides = [f"stride_{i}" for i in range(len(self.strides.values))]
        declarations = [f"unsigned extent_{i}" for i in range(len(extents))]
        declarations += [f"long long {stride}" for stride in strides]
        self.args += [*map(np.uint32, extents), *map(np.int64, self.strides.values)]
        arguments = []
        for name, factor, *_ in self.tensors:
            parts = ("values", "scales", "tensor_scale")[: 3 if factor.quantized else 1]
            declarations += [f"const char* {name}_{part}_" for part in parts]
            self.args += factor.buffers[: len(parts)]
            given = [*[*(f"{name}_{part}_" for part in parts), "nullptr", "nullptr"][:3], "batch"]
            if name in self.maps:
                declarations.append(f"{parameter_type(by_tma=True)} {name}_map_")
                self.args.append(self.maps[name])
                given.append(f"&{name}_map_")
            arguments.append(f"{type_name(name)}Tensor({', '.join(given)})")
        declarations += [f"{kind} extra_{i}" for i, kind in enumerate(extras)]
        arguments += [f"extra_{i}" for i in range(len(extras))]
        return (
            f'extern "C" __global__ void __launch_bounds__(THREADS) {signature.name}('
            f"{', '.join(declarations)}) {{\n"
            f"  const long long strides[] = {{{', '.join(strides) or 0}}};\n"
            f"  const Point batch = {{{{{', '.join(reversed(digits))}}}, 0, 0, strides}};\n"
            f"  call_kernel({', '.join(arguments)});\n}}\n"
        )


def _block_digits(counts: list[str]) -> list[str]:
    """C for the digits of the block's index, finest first, in a radix of these counts."""
    return [
        f"{' / '.join(['blockIdx.x', *counts[:d]])} % {count}" for d, count in enumerate(counts)
    ]


def _output_type(prefix: str, stated: str, axes: list[str]) -> str:
    """The type of the operand that has `my_tile`."""
    digits = reversed(_block_digits([f"{axis}().count()" for axis in reversed(axes)]))
    tiles = ", ".join(f"::{axis}({digit})" for axis, digit in zip(axes, digits, strict=True))
    members = " ".join(f"::{axis} tile_{axis};" for axis in axes)
    return (
        f"struct {prefix}Tensor : {stated} {{\n  using Tensor::Tensor;\n"
        f"  struct MyTile {{ {members} }};\n"
        f"  __device__ MyTile my_tile() const {{ return {{{tiles}}}; }}\n}};"
    )
