"""Reads a compiled kernel's machine code."""

import importlib
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from refkernels.compile.nvrtc import can_compile
from refkernels.errors import CompileError
from refkernels.kernels.cuda.many_rows.shape import CONSUMER_WARPS
from refkernels.kernels.scheduler import Schedule

_WEIGHTS_PER_LANE_AND_MMA = 16 * 16 // 32
_LINE = re.compile(r"^\s*(?:/\*[0-9a-f]+\*/\s+(?:@\S+\s+)?([^;]*);|(\.L\w+):)", re.MULTILINE)


@dataclass(frozen=True)
class Sass:
    """Instructions without their predicates. A loop includes its branches, however rare."""

    registers: int
    instructions: list[str]
    loops: list[slice]

    @property
    def inner_loop(self) -> list[str]:
        """The shortest loop with the widest tensor-core instruction, or else everything."""
        loops = [self.instructions[loop] for loop in self.loops]
        loops = [loop for loop in loops if _has(loop, "MMA")] or [self.instructions]
        return min(loops, key=lambda loop: (-_widest_wgmma(loop), len(loop)))

    @property
    def producer_loops(self) -> list[list[str]]:
        """The shortest loops that wait for a pipeline's stage and fill it."""
        taken: list[slice] = []
        for loop in sorted(self.loops, key=lambda loop: loop.stop - loop.start):
            apart = all(loop.stop <= other.start or other.stop <= loop.start for other in taken)
            if apart and _has(self.instructions[loop], "TRYWAIT", "ARRIVE"):
                taken.append(loop)
        loops = (self.instructions[loop] for loop in taken)
        return [loop for loop in loops if not _has(loop, "MMA")]

    def per_weight(self, schedule: Schedule) -> float:
        """The instructions of the main loop and of any producer, for each weight of each lane.

        Each producer's loop runs in one warp, but for the one that reorders x, which runs in two.
        """
        mmas = [text for text in self.inner_loop if "MMA" in text.split()[0]]
        octets = 1 if "GMMA" in mmas[0] else schedule.rows // 8  # wgmma takes all the rows at once
        loops = self.producer_loops
        producers = sum(2 * len(loop) if _has(loop, "STS.128") else len(loop) for loop in loops)
        weights = len(mmas) * _WEIGHTS_PER_LANE_AND_MMA / octets
        return (len(self.inner_loop) + producers / CONSUMER_WARPS) / weights

    @property
    def spills(self) -> int:
        return sum(text.startswith(("STL", "LDL")) for text in self.instructions)


def _widest_wgmma(loop: list[str]) -> int:
    return max(map(int, re.findall(r"GMMA\.64x(\d+)x", " ".join(loop))), default=0)


def _has(loop: list[str], *parts: str) -> bool:
    return all(any(part in line for line in loop) for part in parts)


def nvdisasm() -> str | None:
    """The disassembler's path."""
    if not can_compile():
        return None
    path = importlib.import_module("cuda.pathfinder").find_nvidia_binary_utility("nvdisasm")
    return str(path) if path else None


def disassemble(cubin: bytes, name: str = "") -> Sass:
    """The kernel called `name`, or the first one."""
    tool = nvdisasm()
    if tool is None:
        raise CompileError("counting SASS needs nvdisasm: pip install '.[emulator]'")
    with TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        text = subprocess.run([tool, path], check=True, capture_output=True, text=True).stdout
    instructions: list[str] = []
    labels, loops = {}, []
    code = text[text.index(f"\n.text.{name}") :].split("\n//-----")[0]
    for instruction, label in _LINE.findall(code):
        if label:
            labels[label] = len(instructions)
            continue
        instructions.append(instruction.strip())
        target = re.match(r"BRA.*\((\.L\w+)\)", instruction)
        if target and target[1] in labels:
            loops.append(slice(labels[target[1]], len(instructions)))
    entry = rf"EIATTR_REGCOUNT[^@]*@\({name or '[^)]*'}\)[^@]*?\.word\s+(0x\w+)"
    counted = re.search(entry, text)
    if counted is None:
        raise CompileError("nvdisasm's listing does not give the kernel's registers")
    return Sass(int(counted[1], 16), instructions, loops)
