"""Reads a compiled kernel's machine code."""

import importlib
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from refkernels.errors import CompileError

_LINE = re.compile(r"^\s*(?:/\*[0-9a-f]+\*/\s+(?:@\S+\s+)?([^;]*);|(\.L\w+):)", re.MULTILINE)


@dataclass(frozen=True)
class Sass:
    """Instructions without their predicates."""

    registers: int
    instructions: list[str]
    inner_loop: list[str]
    """The shortest loop with a tensor-core instruction, branches included; or everything."""

    @property
    def spills(self) -> int:
        return sum(text.startswith(("STL", "LDL")) for text in self.instructions)


def nvdisasm() -> str | None:
    """The disassembler's path."""
    try:
        path = importlib.import_module("cuda.pathfinder").find_nvidia_binary_utility("nvdisasm")
    except ImportError:
        return None
    return str(path) if path else None


def disassemble(cubin: bytes, name: str = "") -> Sass:
    """The kernel called `name`, or the first one."""
    tool = nvdisasm()
    if tool is None:
        raise CompileError("counting SASS needs nvdisasm: pip install nvidia-cuda-nvdisasm")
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
            loops.append(instructions[labels[target[1]] :])
    with_mma = [loop for loop in loops if any("MMA" in line for line in loop)]
    entry = rf"EIATTR_REGCOUNT[^@]*@\({name or '[^)]*'}\)[^@]*?\.word\s+(0x\w+)"
    counted = re.search(entry, text)
    if counted is None:
        raise CompileError("nvdisasm's listing does not give the kernel's registers")
    return Sass(int(counted[1], 16), instructions, min(with_mma, key=len, default=instructions))
