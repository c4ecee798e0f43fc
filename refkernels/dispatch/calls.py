"""Checks a call's arguments and plans it, once for each kind of call. A warm call is one lookup."""

from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from layoutalg import QuantizedTensor
from layoutalg.quant.placement import is_on_gpu
from refkernels import devices
from refkernels.devices.base import Device, Routed, host_address
from refkernels.dispatch import autotune, tensors
from refkernels.errors import MatmulError
from refkernels.hardware import CARDS
from refkernels.kernels import registry
from refkernels.kernels.cpu.choices import CpuKernel
from refkernels.planning.plan import Plan, is_empty, make_plan
from refkernels.problem.grouping import check_grouped_product
from refkernels.problem.product import (
    Dense,
    Grouping,
    Product,
    Quantized,
    check_product,
    float_type,
)
from refkernels.problem.semirings import SUM_PRODUCT

_MAX_PLANS = 4096


class Options(NamedTuple):
    out_dtype: Any
    accumulate: bool
    strategy: Any
    device: Any
    names: tuple[str, str]
    """The two operands' names in error messages."""
    semiring: Any = SUM_PRODUCT
    pattern: Any = None
    activations: Any = None


_plans: dict[Any, tuple[Plan, Device]] = {}
shortcuts: dict[Any, Any] = {}
"""Launchers built from cached plans. They are dropped when the plans are."""
_kinds: dict[Any, int] = {}
_kind_of: WeakKeyDictionary[QuantizedTensor, int] = WeakKeyDictionary()
_next_kind = count()


def multiply(
    a: Any,
    b: Any,
    bias: Any,
    out: Any,
    options: tuple[Any, ...],
    routed: Routed = None,
    empty: Any = None,
) -> Any:
    """`empty` allocates the result in the device's place."""
    plan, device = looked_up(a, b, bias, out, options, routed)
    if out is None:
        out = (empty or device.empty)(plan._product.shape, plan._product.dtype)
    else:
        _check_out(a, b, bias, out, routed or (), plan, device)
    device.multiply(plan, a, b, bias, out, routed)
    return out


def looked_up(
    a: Any, b: Any, bias: Any, out: Any, options: tuple[Any, ...], routed: Routed
) -> tuple[Plan, Device]:
    key: Any
    try:
        arrays = operand_key(a), operand_key(b), operand_key(bias), operand_key(out)
        key = arrays, options, routed and (*map(operand_key, routed),)
        found = _plans.get(key)
    except (TypeError, AttributeError):  # not an operand or an option of ours, which is named below
        key = found = None
    if found is None or not found[1].is_current():
        found = _plan_call(a, b, bias, out, Options(*options), routed)
        if len(_plans) >= _MAX_PLANS:
            forget_plans()
        _plans[key or object()] = found
    return found


def plan(a: Any, b: Any, bias: Any, out: Any, options: Options, routed: Any) -> Plan:
    """Nothing runs, so operands may be placeholders, and the device may be a card's name."""
    a, b, bias, out = map(tensors.as_array, (a, b, bias, out))
    routed = routed and tuple(map(tensors.as_array, routed))
    operands = _check_operands(a, b, bias, out, options, routed, planning=True)
    if isinstance(options.device, str) and options.device in CARDS:
        product = _build_product(a, b, bias, out, options, routed, devices.resolve(None, operands))
        return make_plan(
            product, options.device, CARDS[options.device], _find_pinned(options.strategy)
        )
    device = devices.resolve(options.device, operands)
    return _choose_plan(
        _build_product(a, b, bias, out, options, routed, device), device, options.strategy
    )


def forget_plans() -> None:
    _plans.clear()
    shortcuts.clear()


def operand_key(x: Any) -> Any:
    """Everything about an operand that a plan depends on."""
    if x is None:
        return None
    if isinstance(x, np.ndarray):
        return x.shape, x.strides, x.dtype, host_address(x) & 15
    if type(x) is not QuantizedTensor:
        data = x.data
        return x.shape, x.strides, x.dtype, data.ptr & 15, data.device_id
    kind = _kind_of.get(x)
    if kind is None:
        buffers = tuple(map(operand_key, (x.packed, x.scales, x.tensor_scale)))
        stated = x.scheme, x.shape, x.axis, x.layout, x.scale_layout, x.divides, buffers
        kind = _kind_of[x] = _kinds.setdefault(stated, next(_next_kind))
    return kind


def _check_operands(
    a: Any, b: Any, bias: Any, out: Any, options: Options, routed: Routed, planning: bool = False
) -> dict[str, Any]:
    """The operands that hold data, by name."""
    given = dict(zip(options.names, (a, b), strict=True))
    others = zip(("bias", "out", *Grouping._fields), (bias, out, *(routed or ())), strict=False)
    given |= {name: x for name, x in others if x is not None}
    operands = {}
    for name, x in given.items():
        is_factor = name in options.names
        if (
            isinstance(x, np.ndarray)
            or is_on_gpu(x)
            or (is_factor and isinstance(x, QuantizedTensor))
        ):
            operands[name] = x
        elif not (planning and isinstance(x, Dense | Quantized if is_factor else Dense)):
            other = ", or a QuantizedTensor" if is_factor else ""
            raise MatmulError(f"{name} must be a NumPy or CuPy array{other}, not {what(x)}")
    return operands


def what(value: Any) -> str:
    if isinstance(value, Dense | Quantized):
        return "a placeholder, which only plan takes"
    return repr(value) if isinstance(value, QuantizedTensor) else f"a {type(value).__name__}"


def _build_product(
    a: Any, b: Any, bias: Any, out: Any, options: Options, routed: Routed, device: Device
) -> Product:
    given = tensors.as_dtype(options.out_dtype)
    dtype = None if given is None else float_type(given, "out_dtype")
    left, right, added, target = map(device.describe, (a, b, bias, out))
    if routed:
        grouping = Grouping(*map(device.describe, routed))
        product = check_grouped_product(left, right, added, target, dtype, grouping)
    else:
        rest = bool(options.accumulate), options.names, options.semiring, options.pattern
        product = check_product(left, right, added, target, dtype, *rest)
    return replace(product, activations=check_activations(options.activations))


def check_activations(activations: Any) -> str | None:
    if activations is None or (isinstance(activations, str) and activations == "int8"):
        return activations
    raise MatmulError(f"activations is None, for the exact product, or 'int8', not {activations!r}")


def _find_pinned(strategy: Any) -> Any:
    """The strategy that must run, or None if the choice is ours."""
    if strategy is None or (isinstance(strategy, str) and strategy == "autotune"):
        return None
    return registry.find(strategy)[1]


def _choose_plan(product: Product, device: Device, strategy: Any) -> Plan:
    pinned = _find_pinned(strategy)
    winner = None if pinned or is_empty(product) else autotune.remembered(product, device)
    return make_plan(product, device.name, device.hardware, pinned, winner)


def _plan_call(
    a: Any, b: Any, bias: Any, out: Any, options: Options, routed: Routed
) -> tuple[Plan, Device]:
    device = devices.resolve(options.device, _check_operands(a, b, bias, out, options, routed))
    product = _build_product(a, b, bias, out, options, routed, device)
    plan = _choose_plan(product, device, options.strategy)
    tunes = options.strategy is not None and _find_pinned(options.strategy) is None
    if tunes and _has_choices(plan) and not autotune.remembered(product, device):
        winner = autotune.tune(product, device, a, b, bias, routed)
        forget_plans()  # calls that choose for themselves now take the winner too
        plan = make_plan(product, device.name, device.hardware, None, winner)
    return plan, device


def _has_choices(plan: Plan) -> bool:
    """Whether autotune has anything to compare. One kernel rounds x, and it is the fastest."""
    rounds_x = any(isinstance(kernel, CpuKernel) and kernel.rounds_x for kernel in plan.kernels)
    return bool(plan._route and plan._route.steps) and not rounds_x


def _check_out(
    a: Any, b: Any, bias: Any, out: Any, routed: tuple[Any, ...], plan: Plan, device: Device
) -> None:
    if isinstance(out, np.ndarray) and not out.flags.writeable:
        raise MatmulError("out is read-only")
    inputs = a, b, bias, *routed
    if device.overlaps(out, sum(map(_arrays, inputs), ())):
        named = zip((*plan._product.names, "bias", *Grouping._fields), inputs, strict=False)
        name = next(name for name, x in named if device.overlaps(out, _arrays(x)))
        raise MatmulError(f"out shares memory with {name}, which would change while it is read")


def _arrays(x: Any) -> tuple[Any, ...]:
    if type(x) is QuantizedTensor:
        return x.packed, x.scales, x.tensor_scale
    return () if x is None else (x,)
