"""Where a product runs: on the CPU, on a GPU through CuPy, or on the emulator."""

from typing import Any

from layoutalg import DeviceError, QuantizedTensor
from layoutalg.quant.placement import cupy_with_gpu, is_on_gpu
from refkernels.devices.base import Device
from refkernels.devices.cpu.device import Cpu
from refkernels.devices.cuda import device as cuda
from refkernels.devices.emulated import Emulated
from refkernels.hardware import BY_ARCH, CARDS
from refkernels.kernels.cpu.instructions import INSTRUCTION_SETS

_HOSTED: dict[str, Device] = {
    device.name: device
    for device in (Cpu(), *map(Cpu, INSTRUCTION_SETS), *map(Emulated, reversed(BY_ARCH.values())))
}


def resolve(name: str | None, operands: dict[str, Any]) -> Device:
    """The device that was asked for, or the operands' own. Data never moves implicitly."""
    buffers = {
        key: operand.packed if isinstance(operand, QuantizedTensor) else operand
        for key, operand in operands.items()
    }
    on_gpu = [key for key, buffer in buffers.items() if is_on_gpu(buffer)]
    on_host = [key for key in buffers if key not in on_gpu]
    if name is not None and (not isinstance(name, str) or name not in ("cuda", *_HOSTED)):
        raise DeviceError(
            f"unknown device {name!r}; the devices are {['cuda', *_HOSTED]}, "
            f"and plan also takes the cards {list(CARDS)}"
        )
    if name == "cuda" or (name is None and on_gpu):
        if on_host:
            cupy_with_gpu()
            key = on_host[0]
            move = (
                f"{key}.to('cuda')" if buffers[key] is not operands[key] else f"cupy.asarray({key})"
            )
            other = f"{on_gpu[0]} is on the GPU" if on_gpu else "the device is 'cuda'"
            raise DeviceError(f"{other}, but {key} is on the host; move it with {move}")
        return cuda.current(buffers)
    if on_gpu:
        key = on_gpu[0]
        move = f"{key}.to('cpu')" if buffers[key] is not operands[key] else f"{key}.get()"
        raise DeviceError(
            f"{name!r} runs on the host, but {key} is on the GPU; move it with {move}"
        )
    return _HOSTED[name or "cpu"]
