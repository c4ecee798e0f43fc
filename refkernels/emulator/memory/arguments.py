"""A launch's arguments and its module's variables, as bytes at addresses."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from refkernels.emulator.arrays import Array, distinct
from refkernels.emulator.faults import PtxError, refuse
from refkernels.emulator.memory.addresses import (
    FUNCTIONS,
    PARAMETER_PITCH,
    WINDOWS,
    items,
    slot_start,
)
from refkernels.emulator.memory.global_memory import Buffer
from refkernels.emulator.ptx.parser import Program, Variable
from refkernels.emulator.ptx.types import TYPES, immediate
from refkernels.emulator.tensor_map import TensorMap

_ADDRESS = re.compile(r"(?:0x(FF(?:00)*)\()?(?:generic\()?([%$A-Za-z_][\w$]*)\)?(?:\+(\d+))?\)?")
"""A symbol in an initializer, with an offset, and perhaps a mask that picks one of its bytes."""


class Arguments(NamedTuple):
    parameters: list[Array]
    buffers: list[Buffer]
    tensor_maps: dict[int, tuple[TensorMap, int]]
    """Each with its array's pointer, by the address of its parameter."""
    symbols: dict[str, int]


def symbols_of(program: Program) -> dict[str, int]:
    """The address of each parameter, variable and function."""
    variables = enumerate(program.variables, len(program.parameters))
    return {
        **{
            p.name: WINDOWS["param"] + PARAMETER_PITCH * i for i, p in enumerate(program.parameters)
        },
        **{variable.name: slot_start(slot) for slot, variable in variables},
        **{name: FUNCTIONS + function.start for name, function in program.functions.items()},
    }


def bind(program: Program, args: Sequence[Any], variables: dict[str, Array]) -> Arguments:
    """`variables` gains the bytes of those that it lacks."""
    if len(args) != len(program.parameters):
        raise PtxError(f"{program.name} takes {len(program.parameters)} arguments, not {len(args)}")
    bound = Arguments([], [], {}, symbols_of(program))
    for i, (parameter, arg) in enumerate(zip(program.parameters, args, strict=True)):
        if isinstance(arg, np.ndarray) and not arg.dtype.hasobject:
            bound.buffers.append(Buffer(arg, i, f"argument {i}"))
            value = np.array(bound.buffers[-1].pointer, np.uint64)
        elif isinstance(arg, TensorMap):
            bound.buffers.append(Buffer(arg.array, i, f"argument {i}"))
            bound.tensor_maps[bound.symbols[parameter.name]] = arg, bound.buffers[-1].pointer
            value = np.zeros(128, np.uint8)
        elif arg is None or isinstance(arg, np.generic | int | float):
            value = np.array(0 if arg is None else arg)
        else:
            raise PtxError(f"argument {i} is a {type(arg).__name__}; pass a NumPy array or scalar")
        if value.nbytes != parameter.size:
            raise PtxError(
                f"argument {i} has {value.nbytes} bytes and its parameter has {parameter.size}; "
                "pass an array for a pointer, and a sized scalar such as numpy.int32 for a number"
            )
        bound.parameters.append(np.frombuffer(value.tobytes(), np.uint8))
    for slot, variable in enumerate(program.variables, len(args)):
        name = variable.name
        if name not in variables:
            variables[name] = initial_bytes(variable, bound.symbols)
        array = variables[name].view()
        if array.nbytes != variable.size or not array.flags.c_contiguous or array.ctypes.data % 16:
            raise PtxError(f"the variable {name} needs a whole array of {variable.size} bytes")
        array.flags.writeable &= not variable.constant
        bound.buffers.append(Buffer(array, slot, f"the variable {name}", variable.constant))
    return bound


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
        refuse("out-of-bounds", part & (offsets + width > size), threads, offsets, detail)
        data[part] = items(parameters[i], width)[offsets[part]]
    return data
