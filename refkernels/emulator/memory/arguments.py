"""A launch's arguments and its module's variables, as bytes at addresses."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from refkernels.emulator.arrays import Array, distinct
from refkernels.emulator.faults import PtxError, refuse
from refkernels.emulator.memory.addresses import PARAMETER_PITCH, WINDOWS, items, slot_start
from refkernels.emulator.memory.global_memory import Buffer
from refkernels.emulator.ptx.parser import Program, Variable
from refkernels.emulator.ptx.types import TYPES, immediate
from refkernels.emulator.tensor_map import TensorMap, encode_map

_ADDRESS = re.compile(r"(?:0x(FF(?:00)*)\()?(?:generic\()?([%$A-Za-z_][\w$]*)\)?(?:\+(\d+))?\)?")
"""A symbol in an initializer, with an offset, and perhaps a mask that picks one of its bytes."""


_FIRST_SYMBOL = 2**16
"""Arguments have the slots from 0, and variables and functions those from here."""


class Arguments(NamedTuple):
    parameters: list[Array]
    buffers: list[Buffer]
    symbols: dict[str, int]


def place_symbols(names: list[str]) -> dict[str, int]:
    """The address of each of a module's variables and functions."""
    return {name: slot_start(slot) for slot, name in enumerate(names, _FIRST_SYMBOL)}


def bind_arguments(program: Program, args: Sequence[Any], variables: dict[str, Array]) -> Arguments:
    """Lay out the arguments and variables. A variable that `variables` lacks is added to it."""
    if len(args) != len(program.parameters):
        raise PtxError(f"{program.name} takes {len(program.parameters)} arguments, not {len(args)}")
    arguments = Arguments([], [], place_symbols(program.symbols))
    for i, (parameter, arg) in enumerate(zip(program.parameters, args, strict=True)):
        arguments.symbols[parameter.name] = WINDOWS["param"] + PARAMETER_PITCH * i
        if isinstance(arg, np.ndarray) and not arg.dtype.hasobject:
            arguments.buffers.append(Buffer(arg, i, f"argument {i}"))
            value = np.array(arguments.buffers[-1].pointer, np.uint64)
        elif isinstance(arg, TensorMap):
            arguments.buffers.append(Buffer(arg.array, i, f"argument {i}"))
            value = encode_map(arg, arguments.buffers[-1].pointer)
        elif arg is None or isinstance(arg, np.generic | int | float):
            value = np.array(0 if arg is None else arg)
        else:
            raise PtxError(f"argument {i} is a {type(arg).__name__}; pass a NumPy array or scalar")
        if value.nbytes != parameter.size:
            raise PtxError(
                f"argument {i} has {value.nbytes} bytes and its parameter has {parameter.size}; "
                "pass an array for a pointer, and a sized scalar such as numpy.int32 for a number"
            )
        arguments.parameters.append(np.frombuffer(value.tobytes(), np.uint8))
    for variable in program.variables:
        name, slot = variable.name, _FIRST_SYMBOL + program.symbols.index(variable.name)
        if name not in variables:
            variables[name] = initial_bytes(variable, arguments.symbols)
        array = variables[name].view()
        if array.nbytes != variable.size or not array.flags.c_contiguous or array.ctypes.data % 16:
            raise PtxError(f"the variable {name} needs a whole array of {variable.size} bytes")
        constant = variable.space == "const"
        array.flags.writeable &= not constant
        arguments.buffers.append(Buffer(array, slot, f"the variable {name}", constant))
    return arguments


def initial_bytes(variable: Variable, symbols: dict[str, int]) -> Array:
    dtype = TYPES[variable.type]

    def value(text: str) -> Array:
        if found := _ADDRESS.fullmatch(text):
            mask, name, offset = found.groups("")
            text = str(symbols.get(name, 0) + int(offset or 0) >> 4 * len(mask[2:]))
        return immediate(text, dtype)

    zeros = np.zeros(variable.size // dtype.itemsize - len(variable.values), dtype)
    return np.concatenate([*map(value, variable.values), zeros]).view(np.uint8)


def load_parameters(parameters: list[Array], threads: Array, addresses: Array, width: int) -> Array:
    data = np.empty(len(threads), f"V{width}")
    which, offsets = np.divmod(addresses - WINDOWS["param"], PARAMETER_PITCH)
    for i in distinct(which):
        part, size = which == i, len(parameters[i]) if 0 <= i < len(parameters) else 0
        detail = f"reads {width} bytes at byte {{}} of {size} in parameter {i}"
        refuse("out-of-bounds", part & (offsets + width > size), threads, detail, offsets)
        data[part] = items(parameters[i], width)[offsets[part]]
    return data
