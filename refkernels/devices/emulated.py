"""The real kernel, run on NumPy arrays by the emulator."""

from collections.abc import Sequence
from typing import Any

from refkernels import emulator
from refkernels.devices.base import KernelDevice
from refkernels.kernels.kernel import Kernel
from refkernels.problem import Hardware

_MAX_STEPS = 2**31 - 2
"""All that the emulator's clocks can count: our kernels' loops are bounded, and k may be long."""


class Emulated(KernelDevice):
    def __init__(self, hardware: Hardware) -> None:
        self.name, self.hardware = f"emulator:{hardware.arch}", hardware

    def launch(self, kernel: Kernel, args: tuple[Any, ...]) -> None:
        emulate(kernel, args)


def emulate(
    kernel: Kernel, args: Sequence[Any], blocks: Sequence[int] | None = None
) -> emulator.Report:
    return emulator.run(
        kernel.ptx,
        kernel.grid,
        kernel.block,
        args,
        kernel.shared_mem,
        blocks=blocks,
        max_steps=_MAX_STEPS,
    )
