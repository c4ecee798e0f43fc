"""Instructions that load, store and copy."""

from collections.abc import Iterator

import numpy as np

from refkernels.emulator.arrays import Array, Mask, Part, distinct
from refkernels.emulator.faults import Violation
from refkernels.emulator.instructions.handlers import NO_EFFECT, Decoder, apply, fixed
from refkernels.emulator.machine import Action, Machine
from refkernels.emulator.memory.addresses import WINDOWS
from refkernels.emulator.memory.arguments import load_parameters
from refkernels.emulator.memory.shared_addresses import RANK_SHIFT
from refkernels.emulator.ptx import semantics
from refkernels.emulator.ptx.operands import Form, Reader, elements
from refkernels.emulator.ptx.semantics import CACHED, PLAIN, Semantics, semantics_of
from refkernels.emulator.ptx.types import TYPES

SPACES = {
    **{space: space for space in ("global", "local", "param", "shared")},
    "const": "global",
    "param::entry": "param",
    "param::func": "param",
    "shared::cta": "shared",
    "shared::cluster": "cluster",
}
_WINDOW_NAMES = {at >> 32: name.replace("shared", "cluster") for name, at in WINDOWS.items()}
_MODIFIERS = " ".join([*SPACES, semantics.MODIFIERS, "v2 v4 v8 nc ca cg cs lu cv wb wt"])


def space_of(form: Form) -> str:
    return next((SPACES[word] for word in form.modifiers if word in SPACES), "generic")


def shared_address(form: Form, operand: str) -> Reader:
    """An operand that must point to shared memory, whether its address is shared or generic."""
    read = form.address(operand)
    return (lambda m: read(m) - WINDOWS["shared"]) if space_of(form) == "generic" else read


def shared_store_width(form: Form) -> int | None:
    """The bytes that each thread writes, if this instruction can write shared memory."""
    if form.name in ("st", "atom", "red") and space_of(form) not in ("global", "local", "param"):
        return TYPES[form.types[0]].itemsize * len(elements(form.operands[-1]))
    if form.name == "mbarrier":
        return 8
    if form.name == "cp" and "bulk" not in form.modifiers and len(form.operands) > 2:
        return int(form.operands[2], 0)
    return None


def by_space(space: str, addresses: Array) -> Iterator[tuple[str, Part, Array]]:
    """Split generic addresses by the space that they lie in. A parameter's address is generic."""
    if space not in ("generic", "param"):
        yield space, slice(None), addresses
        return
    windows = addresses >> 32
    for window in (found := distinct(windows)):
        part = slice(None) if len(found) == 1 else windows == window
        name = _WINDOW_NAMES.get(window, "global")
        yield name, part, addresses[part] - (WINDOWS["shared"] if name == "cluster" else 0)


def load(
    m: Machine, space: str, threads: Array, addresses: Array, width: int, how: Semantics = CACHED
) -> Array:
    """Load an item for each of the threads."""
    data = np.empty(len(threads), f"V{width}")
    for where, part, at in by_space(space, addresses):
        some = threads[part]
        if where == "global":
            data[part] = m.memory.load(some, at, width, how)
        elif where == "local":
            data[part] = m.local.load(some, at, width)
        elif where == "param":
            data[part] = load_parameters(m.arguments.parameters, some, at, width)
        else:
            data[part] = m.shared.load(some, at, width, where == "cluster", how.in_shared)
    return data


def store(
    m: Machine, space: str, threads: Array, addresses: Array, data: Array, how: Semantics = PLAIN
) -> None:
    for where, part, at in by_space(space, addresses):
        some = threads[part]
        if where == "global":
            m.memory.store(some, at, data[part], how)
        elif where == "local":
            m.local.store(some, at, data[part])
        elif where == "param":
            raise Violation("read-only", some[0], "writes to one of the kernel's parameters")
        else:
            m.shared.store(some, at, data[part], where == "cluster", how.in_shared)


def with_fences(access: Action, how: Semantics) -> Action:
    """`.release` is a fence just before the access, and `.acquire` one just after."""
    if not (how.acquires or how.releases):
        return access

    def run(m: Machine, mask: Mask) -> None:
        if how.releases:
            m.clocks.fence(m.threads(mask), m.now - 1, how._replace(acquires=False))
        access(m, mask)
        if how.acquires:
            m.clocks.fence(m.threads(mask), m.now, how._replace(releases=False))

    return run


def _load(form: Form) -> Action:
    form.allow(_MODIFIERS)
    (type_,) = form.types
    bits = type_ if type_[0] == "s" else f"b{8 * TYPES[type_].itemsize}"
    write, dtype = form.vector_writer(form.operands[0], bits), TYPES[bits]
    width = dtype.itemsize * len(elements(form.operands[0]))
    address, space, how = form.address(form.operands[1]), space_of(form), semantics_of(form)

    def run(m: Machine, mask: Mask) -> None:
        threads, addresses = m.threads(mask), address(m)
        if space == "param" and len(addresses) == 1:  # all threads agree
            data = load(m, space, threads[:1], addresses, width)
        else:
            data = m.spread(threads, load(m, space, threads, m.of(threads, addresses), width, how))
        write(m, mask, data.view(dtype).reshape(len(data), -1))

    return with_fences(run, how)


def _store(form: Form) -> Action:
    form.allow(_MODIFIERS)
    size = TYPES[form.types[0]].itemsize
    address, space, how = form.address(form.operands[0]), space_of(form), semantics_of(form)
    read = form.vector_reader(form.operands[1], f"b{8 * size}")
    item = np.dtype(f"V{size * len(elements(form.operands[1]))}")

    def run(m: Machine, mask: Mask) -> None:
        threads = m.threads(mask)
        data = m.of(threads, read(m).view(item)[:, 0])
        store(m, space, threads, m.of(threads, address(m)), data, how)

    return with_fences(run, how)


def _wait_for_copies(form: Form) -> Action:
    """`wait_all` takes in the group that is still open."""
    keep = -1 if "wait_all" in form.modifiers else int(form.operands[0], 0)
    return lambda m, mask: m.shared.wait_for_copies(m.threads(mask), keep)


def _copy(form: Form) -> Action:
    form.allow("async ca cg shared shared::cta global")
    target, source = map(form.address, form.operands[:2])
    width = int(form.operands[2], 0)
    ignores = form.is_predicate(form.operands[-1])
    size = form.reader(form.operands[-1], "pred" if ignores else "u32")
    how = CACHED if "ca" in form.modifiers else PLAIN

    def run(m: Machine, mask: Mask) -> None:
        threads = m.threads(mask)
        sizes, sources = m.of(threads, size(m)), m.of(threads, source(m))
        sizes = np.where(sizes, 0, width) if ignores else sizes
        data = m.memory.load_padded(threads, sources, sizes, width, how)
        m.shared.start_copy(threads, m.of(threads, target(m)), data)

    return run


def _convert_address(form: Form) -> Action:
    """A local address or a parameter's is already generic, or else lacks only its window."""
    form.allow(" ".join(["to", *SPACES]))
    space = space_of(form)
    if space == "local":
        return apply(form, lambda at: at | WINDOWS["local"], "s64", ["s64"])
    window = WINDOWS["shared"] if space in ("shared", "cluster") else 0
    shift = -window if "to" in form.modifiers else window
    return apply(form, lambda at: at + shift, "s64", ["s64"])


def _is_in_space(form: Form) -> Action:
    form.allow(" ".join(SPACES))
    space = space_of(form).replace("cluster", "shared")
    if space == "global":
        return apply(form, lambda at: ~np.isin(at >> 32, list(_WINDOW_NAMES)), "pred", ["s64"])
    return apply(form, lambda at: at >> 32 == WINDOWS[space] >> 32, "pred", ["s64"])


def _map_to_block(address: Array, rank: Array) -> Array:
    """The same shared address in another block of the cluster."""
    return np.asarray(address & ~(255 << RANK_SHIFT) | rank << RANK_SHIFT)


DECODERS: dict[str, Decoder] = {
    **dict.fromkeys(["prefetch", "prefetchu", "createpolicy", "nanosleep"], NO_EFFECT),
    "griddepcontrol.launch_dependents": NO_EFFECT,  # a dependent must wait however early it starts
    "griddepcontrol.wait": fixed(lambda m, mask: m.memory.wait_for_kernels(m.threads(mask))),
    **dict.fromkeys(["ld", "ldu"], _load),
    "st": _store,
    "cp.async": _copy,
    "cp.async.commit_group": fixed(lambda m, mask: m.shared.copies.commit(m.threads(mask))),
    **dict.fromkeys(["cp.async.wait_group", "cp.async.wait_all"], _wait_for_copies),
    "cvta": _convert_address,
    "isspacep": _is_in_space,
    "getctarank": lambda form: apply(form, lambda at: at >> RANK_SHIFT, "u32", ["u32"]),
    "mapa": lambda form: apply(form, _map_to_block, form.types[0], ["s64", "u32"]),
}
