"""Checks a RawKernel's arguments against its C++ parameters, as neither CuPy nor a GPU does."""

import re
from collections.abc import Sequence
from importlib.resources import files
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from refkernels.emulator.faults import PtxError
from refkernels.emulator.ptx.parser import Program, read_module

OWN_NAMES = re.compile(r"^refkernels_|^_ZN\d+rk_")
"""Matches the variables that a probe adds."""
_C_NAMES = {"b1": "bool", "f2": "half", "f4": "float", "f8": "double"}
_C_NAMES |= {"i1": "char", "i2": "short", "i4": "int", "i8": "long long"}
_C_NAMES |= {f"u{key[1]}": f"unsigned {name}" for key, name in _C_NAMES.items() if key[0] == "i"}


class Parameter(NamedTuple):
    size: int
    number: str
    """The type of number that it is or points to, as `signature.cuh` codes it, or else ""."""
    pointer: bool | None
    """None if only the PTX is known, where it may be a pointer or a 64-bit integer."""


def write_probes(names: Sequence[str]) -> str:
    """Source to append, which records the mangled names and the parameters of these kernels."""
    probes = [f"RK_PROBE({i}, {name.lstrip('&')})" for i, name in enumerate(names)]
    return "\n".join(["", (files(__package__) / "signature.cuh").read_text("utf-8"), *probes])


def read_mangled_name(ptx: str, probe: int) -> str:
    return read_module(ptx).variables[f"refkernels_kernel_{probe}"].values[0]


def read_parameters(ptx: str, probe: int, program: Program) -> list[Parameter]:
    recorded = read_module(ptx).variables.get(f"refkernels_types_{probe}")
    if recorded is None:
        return [
            Parameter(p.size, f"f{p.size}" if p.type[0] == "f" else "", None)
            for p in program.parameters
        ]
    types = bytes(map(int, recorded.values)).ljust(recorded.size, b"\0")
    return [
        Parameter(p.size, f"{chr(kind)}{size}" if kind else "", bool(pointer))
        for p, kind, size, pointer in zip(
            program.parameters, types[::3], types[1::3], types[2::3], strict=False
        )
    ]


def check_argument(arg: Any, parameter: Parameter, where: str) -> Any:
    """The argument as `run` takes it. Refuses one that a GPU would misread."""
    if not isinstance(arg, np.ndarray | np.generic | int | float | complex | None):
        return arg  # a tensor map, or something that `run` refuses
    is_array = isinstance(arg, np.ndarray)
    if parameter.pointer or (parameter.pointer is None and (is_array or arg is None)):
        return _check_pointer(arg, parameter.number, where)
    value, wanted = np.asarray(arg), np.dtype(parameter.number) if parameter.number else None
    given = _describe(arg)
    if wanted is None:  # a struct, such as `half` or `float2`: only its size is known
        is_small = type(arg) is int and abs(arg) < 2 ** (8 * parameter.size - 1)
        if is_small and parameter.pointer is None:
            return np.dtype(f"i{parameter.size}").type(arg)
        if value.nbytes != parameter.size or value.dtype.hasobject:
            raise PtxError(
                f"{where} has {parameter.size} bytes, and was given {given}; "
                "pass a NumPy scalar or structured array of that size"
            )
        return np.frombuffer(value.tobytes(), f"V{parameter.size}")[0]
    # A GPU takes the low bytes of a wider integer, which is right if the value fits.
    fits = value.size == 1 and (
        value.dtype == wanted
        or ({value.dtype.kind, wanted.kind} <= {*"biu"} and _fits(value, wanted))
    )
    if not fits:
        name = _C_NAMES[wanted.str[1:]]
        raise PtxError(f"{where} is `{name}`, and was given {given}; pass an np.{wanted.name}")
    return value.astype(wanted).reshape(-1)[0]


def _fits(value: Any, wanted: np.dtype[Any]) -> bool:
    if wanted.kind == "b":
        return value.item() in (0, 1)
    bits = 8 * wanted.itemsize
    if value.itemsize <= wanted.itemsize:
        return bool(value.itemsize == wanted.itemsize)
    end = 2 ** (bits - 1 if wanted.kind == "i" else bits)
    return bool(-(2 ** (bits - 1)) <= value.item() < end)


def _check_pointer(arg: Any, number: str, where: str) -> Any:
    if arg is None or (isinstance(arg, int | np.integer) and arg == 0):
        return None
    if not isinstance(arg, np.ndarray):
        raise PtxError(f"{where} is a pointer, and was given {_describe(arg)}; pass an array")
    is_bytes = arg.itemsize == 1 and arg.dtype != bool
    if number in ("", "i1", "u1") or is_bytes or arg.dtype.names:
        return arg  # bytes may stand for anything
    kind, size, part = number[0], int(number[1]), arg.real.dtype
    wanted = np.dtype(ml_dtypes.bfloat16 if kind == "B" else number.replace("v", "f"))
    if "b" in (kind, part.kind):
        wrong = part != wanted
    elif kind == "v":  # a float4 also serves to move 16 bytes of anything
        wrong = part.kind == "f" and part.itemsize == 12 - size
    elif kind in "fB":  # 16-bit floats often travel as their bits
        wrong = part != wanted and not (size == part.itemsize == 2 and part.kind in "iu")
    else:  # narrow items are often read a word at a time
        wrong = part.itemsize > size or (kind == part.kind == "i" and part.itemsize != size)
        # Unsigned words often carry the bits of floats, but float64 is just NumPy's default.
        wrong |= part == np.float64 or (kind == "i" and part == np.float32)
    if wrong or not part.isnative:
        name = {"B": "__nv_bfloat16", "v": f"{_C_NAMES.get(wanted.str[1:])}N"}.get(kind)
        spelled = "ml_dtypes.bfloat16" if kind == "B" else f"np.{wanted.name}"
        raise PtxError(
            f"{where} is `{name or _C_NAMES[number]}*`, and was given {_describe(arg)}; pass "
            f"array.astype({spelled}), or array.view({spelled}) for the same bytes"
        )
    return arg


def _describe(arg: Any) -> str:
    if isinstance(arg, np.ndarray):
        return f"an array of {arg.dtype}"
    if arg is None or isinstance(arg, np.generic):
        return repr(arg)
    return f"the Python {type(arg).__name__} {arg}, which CuPy passes as {np.asarray(arg).dtype}"
