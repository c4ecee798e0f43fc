"""`RawKernel` and `RawModule`: CuPy's classes, on NumPy arrays and with no GPU."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from refkernels.compile.nvrtc import compile_source
from refkernels.emulator.arrays import Array
from refkernels.emulator.faults import PtxError
from refkernels.emulator.launch import signature
from refkernels.emulator.launch.decoder import decode
from refkernels.emulator.launch.running import run
from refkernels.emulator.launch.signature import Parameter
from refkernels.emulator.memory.arguments import initial_bytes, place_symbols
from refkernels.emulator.ptx.parser import Program, read_module
from refkernels.emulator.report import Report
from refkernels.errors import CompileError

_DEFAULT_SHARED = 48 * 1024


class RawModule:
    """A stand-in for `cupy.RawModule`: kernels that share one source and its variables.

    Give `code`, or the `path` of a PTX file. `name_expressions` lists the C++ kernels to compile,
    such as "scale<float>". The other options are as for `RawKernel`.
    """

    def __init__(
        self,
        *,
        code: str | None = None,
        path: str | os.PathLike[str] | None = None,
        options: Sequence[str] = (),
        backend: str = "nvrtc",
        name_expressions: Sequence[str] | None = None,
        arch: str = "sm_90",
        enable_cooperative_groups: bool = False,
        translate_cucomplex: bool = False,
        jitify: bool = False,
    ) -> None:
        if (code is None) == (path is None):
            raise TypeError("give a RawModule exactly one of code= and path=")
        if code is not None and not isinstance(code, str):
            raise CompileError(f"the code must be text, not a {type(code).__name__}")
        if path is not None and name_expressions:
            raise ValueError("name_expressions need code=, since PTX is compiled already")
        self.code, self.path, self.backend, self.arch = code, path, backend, arch
        self.options = _check_strings("options", options, "-DN=4")
        self.name_expressions = _check_strings("name_expressions", name_expressions or (), "f<int>")
        self.enable_cooperative_groups = enable_cooperative_groups
        self._probed = self.name_expressions
        self._ptx = ""
        self._probes: dict[tuple[str, ...], str] = {}
        self._variables: dict[str, Array] = {}

    @property
    def ptx(self) -> str:
        """The compiled code."""
        self.compile()
        return self._ptx

    def compile(self, log_stream: object = None) -> None:
        """Compile now, and not at the first use."""
        if self._ptx:
            return
        if self.path is not None:
            data = Path(self.path).read_bytes()
            if b"\0" in data.rstrip(b"\0"):
                raise PtxError(f"{self.path} is machine code, and the emulator runs only PTX")
            self._ptx = data.decode(errors="replace")
        elif self.name_expressions:
            self._ptx = self._compile_with(self.name_expressions)
        else:
            self._ptx = self._try_probes(self._probed) or self._compile_with(())

    def get_function(self, name: str) -> "RawKernel":
        """The kernel that is `extern "C"` under this name, or is one of `name_expressions`."""
        kernel = RawKernel(self.code or "", name, self.options, self.backend, arch=self.arch)
        kernel._module, kernel.enable_cooperative_groups = self, self.enable_cooperative_groups
        kernel.compile()
        return kernel

    def get_global(self, name: str) -> Array:
        """The bytes of a `__device__` or `__constant__` variable, to read or write in place."""
        module = read_module(self.ptx)
        variables = {name: v for name, v in module.variables.items() if v.space != "shared"}
        if name not in variables:
            names = [
                key for key in variables if key[0] != "$" and not signature.OWN_NAMES.match(key)
            ]
            raise PtxError(f"the code has no variable called {name}, only {names}")
        if name not in self._variables:
            symbols = place_symbols([*module.heads, *module.variables])
            self._variables[name] = initial_bytes(variables[name], symbols)
        return self._variables[name]

    def _find_kernel(self, name: str) -> tuple[Program, list[Parameter]]:
        ptx = self.ptx
        if name in self.name_expressions:
            probe = self.name_expressions.index(name)
            program = decode(ptx, signature.read_mangled_name(ptx, probe)).program
            return program, signature.read_parameters(ptx, probe, program)
        if name not in (names := read_module(ptx).kernels):
            hint = 'declare it extern "C", or list it in the name_expressions of a RawModule'
            known = [*self.name_expressions, *names]
            raise PtxError(f"the code has no kernel called {name}, only {known}; {hint}")
        program = decode(ptx, name).program
        # One compilation probes all the kernels, unless a namespace hides one of them.
        for probed in (self._probed, tuple(n for n in names if not n.startswith("_Z")), (name,)):
            if name in probed and (probes := self._try_probes(probed)):
                return program, signature.read_parameters(probes, probed.index(name), program)
        return program, signature.read_parameters("", 0, program)

    def _try_probes(self, names: tuple[str, ...]) -> str:
        """PTX that records these kernels' parameters, or "" if C++ does not know a name."""
        if names and self.code and names not in self._probes:
            self._probes[names] = ""
            with suppress(CompileError):
                self._probes[names] = self._compile_with(names)
        return self._probes.get(names, "")

    def _compile_with(self, names: Sequence[str]) -> str:
        options = [o for o in self.options if not re.match(r"--?(arch|gpu-architecture)\b", o)]
        options += ["--device-as-default-execution-space", "-ftz=true"]
        source = f"{self.code}{signature.write_probes(names) if names else ''}"
        try:
            return compile_source(source, self.arch, options=options).ptx
        except CompileError as error:
            if "kernel launch" in str(error):
                raise CompileError(f"dynamic parallelism is not emulated. {error}") from None
            raise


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
        self._module = RawModule(code=code, options=options, arch=arch)
        self._module._probed = (name,)
        self.code, self.name, self.options, self.backend = code, name, tuple(options), backend
        self.arch, self.enable_cooperative_groups = arch, enable_cooperative_groups
        self.max_dynamic_shared_size_bytes: int | None = None
        """As on a GPU, set this to give a block more than 48 KB of shared memory in all."""
        self._found: tuple[Program, list[Parameter]] | None = None

    def __call__(
        self,
        grid: Sequence[int],
        block: Sequence[int],
        args: Sequence[Any],
        *,
        shared_mem: int = 0,
        stream: object = None,
        **options: Any,
    ) -> Report:
        """Run the kernel, writing the arrays in place. Further `options` are `run`'s."""
        most = self.max_dynamic_shared_size_bytes
        most = _DEFAULT_SHARED - self.shared_size_bytes if most is None else most
        if shared_mem > most:
            raise PtxError(
                f"shared_mem={shared_mem} is more than {self.name}'s {most} bytes; "
                "set its max_dynamic_shared_size_bytes first, as a GPU requires"
            )
        if not isinstance(args, tuple | list):
            raise PtxError(f"the arguments must be in a tuple, not a {type(args).__name__}")
        program, parameters = self._find()
        if len(args) == len(parameters):
            args = [
                signature.check_argument(arg, parameter, f"argument {i} of {self.name}")
                for i, (arg, parameter) in enumerate(zip(args, parameters, strict=True))
            ]
        options = {"repeated_stores": True, "cooperative": self.enable_cooperative_groups} | options
        options.setdefault("variables", self._module._variables)
        return run(self.ptx, grid, block, args, shared_mem, kernel=program.name, **options)

    @property
    def ptx(self) -> str:
        """The compiled code."""
        return self._module.ptx

    @property
    def shared_size_bytes(self) -> int:
        """The static shared memory of a block."""
        return sum(variable.size for variable in self._find()[0].shared if variable.name[0] != "%")

    def compile(self, log_stream: object = None) -> None:
        """Compile now, and check that the emulator knows every instruction."""
        self._find()

    def get_global(self, name: str) -> Array:
        """The bytes of a `__device__` or `__constant__` variable, to read or write in place."""
        return self._module.get_global(name)

    def _find(self) -> tuple[Program, list[Parameter]]:
        self._found = self._found or self._module._find_kernel(self.name)
        return self._found


def _check_strings(what: str, given: Sequence[str], example: str) -> tuple[str, ...]:
    if isinstance(given, str) or not all(isinstance(text, str) for text in given):
        wanted = f"strings in a tuple, as in ({example!r},)"
        raise CompileError(f"{what} must be {wanted}, not {given!r}")
    return tuple(given)
