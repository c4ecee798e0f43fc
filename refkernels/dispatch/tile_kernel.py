"""`TileKernel`: your own CUDA kernel, written with tiles over named axes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from html import escape
from typing import Any, NamedTuple, cast

import ml_dtypes
import numpy as np

import layoutalg as la
from layoutalg.quant.placement import is_on_gpu
from refkernels import devices, emulator
from refkernels.codegen.digits import LANES
from refkernels.devices.base import KernelDevice, named
from refkernels.devices.emulated import Emulated
from refkernels.dispatch import tensors
from refkernels.dispatch.calls import operand_key, what
from refkernels.errors import CompileError, MatmulError
from refkernels.kernels.steps import Kernel
from refkernels.kernels.tiles.program import generate
from refkernels.kernels.tiles.proofs import Proof, first_error, proofs_in_use
from refkernels.kernels.tiles.signature import Signature

_MAX_KINDS = 4096
_EMULATOR = "emulator:sm_90"
_C_TYPES = {"int8": "signed char", "int16": "short", "int32": "int", "int64": "long long"}
_C_TYPES |= {f"u{item}": f"unsigned {c.removeprefix('signed ')}" for item, c in _C_TYPES.items()}
_C_TYPES |= {"float16": "struct __half", "bfloat16": "struct __nv_bfloat16"}
_C_TYPES |= {"float32": "float", "float64": "double", "bool": "bool"}


@dataclass(frozen=True, eq=False, repr=False)
class TileLaunch:
    """One call of a `TileKernel`, compiled and not yet run. Printing it gives what was proved.

    `cupy.RawKernel(source, name)(grid, block, args, shared_mem=shared_mem)` makes the same call.
    """

    name: str
    """The kernel's name in `source`."""
    source: str
    """The whole CUDA source: the tile header, the generated layouts and your kernel."""
    grid: tuple[int, ...]
    """A block for each tile of the output, in each matrix of the batch."""
    block: tuple[int, ...]
    """The threads of a block."""
    args: tuple[Any, ...]
    """The extents and strides, the operands' buffers, and then your further arguments."""
    shared_mem: int
    """The bytes of dynamic shared memory."""
    ptx: str
    """The compiled code, as the emulator runs it."""
    cubin: bytes
    """The compiled code, as a GPU runs it."""
    _summary: str
    _proofs: list[Proof] = field(default_factory=list)

    def draw(self, name: str, *, thread: int = 0) -> Any:
        """Which lane of the first warp holds which value of an operand, or of sums such as "M N".

        Gives a `la.viz.Picture`. An operand's values are numbered as a lane loads them.
        """
        drawn = {proof.name: proof for proof in reversed(self._proofs) if proof.held}
        if name not in drawn:
            raise MatmulError(f"{self.name} holds {sorted(drawn)} in registers, and not {name!r}")
        return _picture(drawn[name], thread)

    def __repr__(self) -> str:
        return "\n  ".join([self._summary, *(proof.text for proof in self._proofs)])

    def _repr_html_(self) -> str:
        parts = [f"<pre>{escape(self._summary)}</pre>"]
        for proof in self._proofs:
            parts.append(f"<p>{escape(proof.text)}</p>{_picture(proof).svg if proof.held else ''}")
        return "\n".join(parts)


def _picture(proof: Proof, thread: int = 0) -> Any:
    return la.viz.fragment(cast(la.Layout, proof.held)[:LANES], proof.shape, thread=thread)


class _Compiled(NamedTuple):
    """The kernel for one kind of call."""

    kernel: Kernel
    proofs: list[Proof]
    device: KernelDevice
    safe_distances: dict[str, int]
    """For each input's buffer, the bytes from the start of `out` at which they cannot overlap."""

    def launch(self, args: tuple[Any, ...]) -> TileLaunch:
        k = self.kernel
        stated = k.name, k.source, k.grid, k.block, args, k.shared_mem
        return TileLaunch(*stated, k.ptx, k.cubin, str(k), self.proofs)


class TileKernel:
    """A CUDA kernel of your own, written with tiles. See docs/your-own-kernel.md.

    `operands` gives each operand's axes, in the order of the kernel's parameters, and `tile` a
    block's part of each axis. There is a block for each tile of the operand `out`, whose axes
    `warps` shares out among the block's warps. `leaf` is the instruction that multiplies. `shared`
    gives the loader of each operand that has `stages` tiles in shared memory.

    >>> source = '''extern "C" __global__ void decode(QTensor q, YTensor y) {
    ...   const auto [n, k] = y.my_tile();
    ...   y(n, k) = q(n, k);
    ... }'''
    >>> axes = dict(q="N K", y="N K")
    >>> TileKernel(source, "decode", tile=dict(N=16, K=32), operands=axes, out="y")
    TileKernel decode(q: N K, y: N K), not yet called
    """

    def __init__(
        self,
        source: str,
        name: str,
        *,
        tile: Mapping[str, int],
        operands: Mapping[str, str],
        out: str,
        warps: Mapping[str, int] | None = None,
        leaf: str | None = None,
        shared: Mapping[str, str] | None = None,
        stages: int = 1,
    ) -> None:
        if not isinstance(source, str):
            raise CompileError(f"the source must be text, not a {type(source).__name__}")
        dicts = {"tile": tile, "operands": operands, "warps": warps, "shared": shared}
        self._source, self._signature = source, Signature(name, out, leaf, stages, **dicts)
        self._prefixes = [f"{operand}." for operand in operands]
        self._out = list(operands).index(out)
        self._compiled: dict[Any, _Compiled] = {}
        self._latest: _Compiled | None = None

    def __call__(self, *arguments: Any, device: str | None = None) -> emulator.Report | None:
        """Run on the operands, and on any numbers or arrays that follow them.

        CuPy arrays run on the GPU. NumPy arrays run on the emulator, which returns its report;
        `device` may name another architecture than "emulator:sm_90".
        """
        if tensors.is_tensor(arguments[self._out] if len(arguments) > self._out else None):
            with tensors.on_stream_of(arguments[self._out]):
                return self(*map(tensors.as_array, arguments), device=device)
        (kernel, _, runner, _), args = self._bind(arguments, device)
        if not kernel.grid[0]:
            return None
        if type(runner) is Emulated:
            return runner.run(kernel, args, repeated_stores=True)
        runner.launch(kernel, args)
        return None

    def plan(self, *arguments: Any, device: str | None = None) -> TileLaunch:
        """Compile for the same arguments as a call takes, and run nothing."""
        compiled, args = self._bind(tuple(map(tensors.as_array, arguments)), device)
        return compiled.launch(args)

    def __repr__(self) -> str:
        """What was proved for the latest call."""
        if self._latest:
            return repr(self._latest.launch(()))
        operands = (f"{name}: {' '.join(axes)}" for name, axes in self._signature.operands.items())
        return f"TileKernel {self._signature.name}({', '.join(operands)}), not yet called"

    def _repr_html_(self) -> str | None:
        return self._latest and self._latest.launch(())._repr_html_()

    def _bind(self, arguments: tuple[Any, ...], device: Any) -> tuple[_Compiled, tuple[Any, ...]]:
        count = len(self._prefixes)
        extras = [*map(_as_argument, arguments[count:])]
        key: Any
        try:
            key = (device, *map(operand_key, arguments[:count]), *map(_extra_key, extras))
            compiled = self._compiled.get(key)
        except (TypeError, AttributeError):  # not an operand, which `_compile` names
            key = compiled = None
        if compiled is None or not compiled.device.is_current():
            if tensors.is_tensor(*arguments):
                raise MatmulError(f"with PyTorch's tensors, {self._signature.out} must be one too")
            compiled = self._compile(arguments[:count], extras, device)
            if len(self._compiled) >= _MAX_KINDS:
                self._compiled.clear()
            self._compiled[key or object()] = compiled
        self._latest, runner, buffers = compiled, compiled.device, self._buffers(arguments)
        start = runner.address(buffers[self._prefixes[self._out]])
        for name, distance in compiled.safe_distances.items():
            if abs(runner.address(buffers[name]) - start) < distance:
                self._check_in_place(arguments, runner)
                break
        return compiled, (*runner.arguments(compiled.kernel, buffers), *extras)

    def _buffers(self, arguments: tuple[Any, ...]) -> dict[str, Any]:
        buffers = {}
        for prefix, operand in zip(self._prefixes, arguments, strict=False):
            buffers.update(named(prefix, operand))
        return buffers

    def _check_in_place(self, arguments: tuple[Any, ...], device: KernelDevice) -> None:
        """An operand may share memory with `out` only if both have the same tiles there."""
        signature, out = self._signature, arguments[self._out]
        if not _is_array(out):  # a quantized `out` gives only the grid, and is never written
            return
        for (name, axes), x in zip(signature.operands.items(), arguments, strict=False):
            if name == signature.out or not device.overlaps(out, [*named(name, x).values()]):
                continue
            same_shape = operand_key(x) == operand_key(out)
            same_array = same_shape and device.address(x) == device.address(out)
            same_rows = signature.gathered.get(name) == signature.gathered.get(signature.out)
            if not (same_array and same_rows and axes == signature.operands[signature.out]):
                raise MatmulError(
                    f"{signature.out} shares memory with {name}, which would change while it is "
                    "read; only the same array with the same axes can be both"
                )

    def _compile(self, given: tuple[Any, ...], extras: list[Any], device: Any) -> _Compiled:
        signature = self._signature
        if len(given) < len(signature.operands):
            raise MatmulError(
                f"{signature.name} takes the operands {', '.join(signature.operands)}, "
                f"and was given {len(given)}"
            )
        operands = dict(zip(signature.operands, given, strict=True))
        for name, x in operands.items():
            if not (_is_array(x) or isinstance(x, la.QuantizedTensor)):
                raise MatmulError(f"{name} must be an array or a QuantizedTensor, not {what(x)}")
        numbered = {f"argument {i}": x for i, x in enumerate(extras, len(given))}
        types = [_c_type(name, x) for name, x in numbered.items()]
        arrays = operands | {name: x for name, x in numbered.items() if _is_array(x)}
        runner = devices.resolve(device, arrays)
        if device is None and not isinstance(runner, KernelDevice):
            runner = devices.resolve(_EMULATOR, arrays)
        if not isinstance(runner, KernelDevice):
            raise la.DeviceError(f"a TileKernel runs on 'cuda' or an emulator, not on {device!r}")
        described = {name: runner.describe(x) for name, x in operands.items()}
        kernel, proofs = generate(signature, self._source, described, types, runner.hardware)
        spans = {name: _span(array) for name, array in self._buffers(given).items()}
        out_span = spans.pop(self._prefixes[self._out])
        distances = {name: span + out_span for name, span in spans.items()}
        try:
            return _Compiled(kernel, proofs_in_use(proofs, kernel.ptx), runner, distances)
        except CompileError as error:
            raise CompileError(first_error(str(error), kernel.name, self._source)) from None


def _is_array(x: Any) -> bool:
    return isinstance(x, np.ndarray) or is_on_gpu(x)


def _span(array: Any) -> int:
    """The bytes from an array's lowest address to the end of its highest element."""
    steps = zip(array.shape, array.strides, strict=True)
    return int(array.dtype.itemsize + sum((extent - 1) * abs(stride) for extent, stride in steps))


def _as_argument(x: Any) -> Any:
    """A number as the scalar that holds it. The launcher converts that to the parameter's type."""
    if isinstance(x, int | np.integer | np.bool_) and -(2**63) <= int(x) < 2**63:
        return np.int32(x) if -(2**31) <= int(x) < 2**31 else np.int64(x)
    if isinstance(x, float):
        return np.float64(x)
    return np.float32(x) if isinstance(x, np.floating | ml_dtypes.bfloat16) else x


def _extra_key(x: Any) -> Any:
    return type(x) if isinstance(x, np.generic) else operand_key(x)


def _c_type(name: str, x: Any) -> str:
    if isinstance(x, np.int32 | np.int64 | np.float32 | np.float64):
        return _C_TYPES[str(x.dtype)]
    if not _is_array(x) or str(x.dtype) not in _C_TYPES:
        raise MatmulError(
            f"{name} must be a real number of at most 64 bits or an array of them, not {what(x)}"
        )
    if not x.flags.c_contiguous:
        raise MatmulError(f"{name} becomes a plain pointer, so it must be contiguous")
    return f"{_C_TYPES[str(x.dtype)]}*"
