"""`RawKernel`: CuPy's class, on NumPy arrays and with no GPU."""

import hashlib
import importlib
import importlib.util
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from refkernels.compile.nvrtc import compile_source
from refkernels.emulator.arrays import Array
from refkernels.emulator.faults import PtxError
from refkernels.emulator.launch import signature
from refkernels.emulator.launch.decoder import decode
from refkernels.emulator.launch.running import MAX_STEPS, run
from refkernels.emulator.memory.arguments import initial_bytes, symbols_of
from refkernels.emulator.ptx.parser import kernel_names, module_variables
from refkernels.emulator.report import Report
from refkernels.errors import CompileError

_INCLUDE = re.compile(rb'#\s*include\s*[<"]([^>"\n]+)')
_DEFAULT_SHARED = 48 * 1024


class RawKernel:
    """A stand-in for `cupy.RawKernel` that runs on the emulator, and raises `KernelFault`.

    The code is compiled by NVRTC for `arch`, with subnormals flushed as in CuPy, when it is first
    needed. `backend`, `translate_cucomplex` and `jitify` are accepted, and change nothing.
    """

    def __init__(
        self,
        code: str,
        name: str,
        options: Sequence[str] = (),
        backend: str = "nvrtc",
        *,
        arch: str = "sm_90",
        enable_cooperative_groups: bool = False,
        translate_cucomplex: bool = False,
        jitify: bool = False,
    ) -> None:
        if not isinstance(code, str) or not isinstance(name, str):
            raise CompileError("a RawKernel's code and name must both be text")
        if isinstance(options, str) or not all(isinstance(option, str) for option in options):
            raise CompileError(
                f"options must be strings in a tuple, as in ('-DN=4',), not {options!r}"
            )
        self.code, self.name, self.options, self.backend = code, name, tuple(options), backend
        self.arch, self.enable_cooperative_groups = arch, enable_cooperative_groups
        self.max_dynamic_shared_size_bytes: int | None = None
        """As on a GPU, set this to give a block more than 48 KB of shared memory in all."""
        self._ptx = ""
        self._parameters: list[signature.Parameter] = []
        self._variables: dict[str, Array] = {}

    def __call__(
        self,
        grid: Sequence[int],
        block: Sequence[int],
        args: Sequence[Any],
        *,
        shared_mem: int = 0,
        stream: object = None,
        max_steps: int = MAX_STEPS,
        reaches: Sequence[Array] = (),
    ) -> Report:
        """Run the kernel, writing the arrays in place. The last two options are `run`'s."""
        most = self.max_dynamic_shared_size_bytes
        most = _DEFAULT_SHARED - self.shared_size_bytes if most is None else most
        if shared_mem > most:
            raise PtxError(
                f"shared_mem={shared_mem} is more than {self.name}'s {most} bytes; "
                "set its max_dynamic_shared_size_bytes first, as a GPU requires"
            )
        if not isinstance(args, tuple | list):
            raise PtxError(f"the arguments must be in a tuple, not a {type(args).__name__}")
        ptx = self.ptx
        if len(args) == len(self._parameters):
            args = [
                signature.checked(arg, parameter, f"argument {i} of {self.name}")
                for i, (arg, parameter) in enumerate(zip(args, self._parameters, strict=True))
            ]
        return run(
            ptx,
            grid,
            block,
            args,
            shared_mem,
            kernel=self.name,
            max_steps=max_steps,
            repeated_stores=True,
            cooperative=self.enable_cooperative_groups,
            variables=self._variables,
            reaches=reaches,
        )

    @property
    def ptx(self) -> str:
        """The compiled code."""
        if not self._ptx:
            self.compile()
        return self._ptx

    @property
    def shared_size_bytes(self) -> int:
        """The static shared memory of a block."""
        shared = decode(self.ptx, self.name).program.shared
        return sum(variable.size for variable in shared if variable.name[0] != "%")

    def compile(self, log_stream: object = None) -> None:
        """Compile now, and check that the emulator knows every instruction."""
        ptx = _compiled(self.code, self.name, self.options, self.arch)
        if self.name not in (names := kernel_names(ptx)):
            hint = '; a kernel must be declared extern "C", and a template called from one that is'
            raise PtxError(f"the code has no kernel called {self.name}, only {names}{hint}")
        self._parameters = signature.parameters(ptx, decode(ptx, self.name).program)
        self._ptx = ptx

    def get_global(self, name: str) -> Array:
        """The bytes of a `__device__` or `__constant__` variable, to read or write in place."""
        variables = module_variables(self.ptx)
        if name not in variables:
            names = [key for key in variables if key[0] != "$" and key != signature.VARIABLE]
            raise PtxError(f"the code has no variable called {name}, only {names}")
        if name not in self._variables:
            symbols = symbols_of(decode(self.ptx, self.name).program)
            self._variables[name] = initial_bytes(variables[name], symbols)
        return self._variables[name]


def _compiled(code: str, name: str, given: tuple[str, ...], arch: str) -> str:
    options = [option for option in given if not re.match(r"--?(arch|gpu-architecture)\b", option)]
    if "include" in code or "include" in " ".join(given):
        options += [f"-DREFKERNELS_INCLUDED={_digest(code, given)}", *_header_options()]
    options += ["--device-as-default-execution-space", "-ftz=true"]
    with suppress(CompileError):  # the name may be a mangled one, or lie in a namespace
        return compile_source(code + signature.probe(name), arch, options=options).ptx
    try:
        return compile_source(code, arch, options=options).ptx
    except CompileError as error:
        if "kernel launch" in str(error):
            raise CompileError(f"dynamic parallelism is not emulated. {error}") from None
        raise


@cache
def _header_options() -> list[str]:
    """Where CUDA's headers are, and CuPy's own if it is installed."""
    find = importlib.import_module("cuda.pathfinder").find_nvidia_header_directory
    folders = [find("cudart"), find("cccl")]
    with suppress(ValueError):
        if (cupy := importlib.util.find_spec("cupy")) and cupy.origin:
            folders.append(Path(cupy.origin).parent / "_core" / "include")
    return [f"-I{folder}" for folder in folders if folder]


def _digest(code: str, options: tuple[str, ...]) -> str:
    """A hash of the user's own headers, so that an edit to one is not hidden by the cache."""
    named = (re.match(r"(?:-I|--include-path)[= ]*(.+)", option) for option in options)
    folders = [Path(), *(Path(found[1]) for found in named if found)]
    digest, met, texts = hashlib.sha256(), set(), [(code.encode(), Path())]
    for text, own_folder in texts:
        for name in _INCLUDE.findall(text):
            for path in (
                folder / name.decode(errors="replace") for folder in (own_folder, *folders)
            ):
                if path.is_file() and path.resolve() not in met:
                    met.add(path.resolve())
                    texts.append((path.read_bytes(), path.parent))
                    digest.update(texts[-1][0])
    return digest.hexdigest()[:16]
