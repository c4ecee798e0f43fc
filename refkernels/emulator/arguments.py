"""A launch's arguments and its module's variables, as bytes at addresses."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from refkernels.emulator.faults import PtxError
from refkernels.emulator.instructions.control import FUNCTIONS
from refkernels.emulator.memory import PARAMETER_PITCH, WINDOWS, Buffer
from refkernels.emulator.operands import TYPES, Array, immediate
from refkernels.emulator.parser import Program, Variable
from refkernels.emulator.tensor_map import TensorMap

_ADDRESS = re.compile(r"(?:0x(FF(?:00)*)\()?(?:generic\()?([%$A-Za-z_][\w$]*)\)?(?:\+(\d+))?\)?")
"""A symbol in an initializer, with an offset, and perhaps a mask that picks one of its bytes."""


class Bound(NamedTuple):
    parameters: list[Array]
    buffers: list[Buffer]
    tensor_maps: dict[int, tuple[TensorMap, int]]
    """Each with its array's pointer, by the address of its parameter."""
    symbols: dict[str, int]
    """The address of each parameter, variable and function."""


def bind(program: Program, args: Sequence[Any], variables: dict[str, Array]) -> Bound:
    """`variables` gains the bytes of those that it lacks."""
    if len(args) != len(program.parameters):
        raise PtxError(f"{program.name} takes {len(program.parameters)} arguments, not {len(args)}")
    functions = {name: FUNCTIONS + function.start for name, function in program.functions.items()}
    bound = Bound([], [], {}, functions)
    for i, (parameter, arg) in enumerate(zip(program.parameters, args, strict=True)):
        address = bound.symbols[parameter.name] = WINDOWS["param"] + PARAMETER_PITCH * i
        if isinstance(arg, np.ndarray) and not arg.dtype.hasobject:
            bound.buffers.append(Buffer(arg, i, f"argument {i}"))
            value = np.array(bound.buffers[-1].pointer, np.uint64)
        elif isinstance(arg, TensorMap):
            bound.buffers.append(Buffer(arg.array, i, f"argument {i}"))
            bound.tensor_maps[address] = arg, bound.buffers[-1].pointer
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
    _add_variables(program, variables, bound)
    return bound


def _add_variables(program: Program, variables: dict[str, Array], bound: Bound) -> None:
    new = [variable for variable in program.variables if variable.name not in variables]
    variables |= {variable.name: np.zeros(variable.size, np.uint8) for variable in new}
    for slot, variable in enumerate(program.variables, len(program.parameters)):
        array = variables[variable.name].view()
        array.flags.writeable = not variable.constant
        bound.buffers.append(Buffer(array, slot, f"the variable {variable.name}"))
        bound.symbols[variable.name] = bound.buffers[-1].pointer
    for variable in new:
        values = _initial_values(variable, bound.symbols).view(np.uint8)
        variables[variable.name][: len(values)] = values


def _initial_values(variable: Variable, symbols: dict[str, int]) -> Array:
    dtype = TYPES[variable.type]

    def value(text: str) -> Array:
        if found := _ADDRESS.fullmatch(text):
            mask, name, offset = found.groups("")
            text = str(symbols.get(name, 0) + int(offset or 0) >> 4 * len(mask[2:]))
        return immediate(text, dtype)

    return np.concatenate([np.zeros(0, dtype), *map(value, variable.values)])
