"""Instructions that a warp runs as one. The fragment orders are those of the PTX ISA."""

from collections.abc import Callable

import numpy as np

from refkernels.emulator.arrays import LANES, Array, Mask, ballot
from refkernels.emulator.faults import Violation
from refkernels.emulator.machine import Action, Machine
from refkernels.emulator.ptx.operands import Form, Reader, elements


def whole_warps(m: Machine, mask: Mask) -> Array:
    """The threads that take part, a row for each warp."""
    threads = m.threads(mask)
    if len(threads) == m.size:
        return threads.reshape(-1, LANES)
    present = (m.alive if mask is None else mask).reshape(-1, LANES)
    partial = present.any(axis=1) & ~present.all(axis=1)
    if partial.any():
        thread = partial.argmax() * LANES + present[partial.argmax()].argmax()
        raise Violation("deadlock", thread, "needs all 32 lanes of its warp, and some never come")
    return threads.reshape(-1, LANES)


def uniform(m: Machine, warps: Array, operand: Array, name: str) -> Array:
    """Each warp's value of an operand on which its lanes must agree."""
    values = m.of(warps, operand)
    differs = values != values[:, :1]
    if differs.any():
        raise Violation("undefined", warps[differs][0], f"gives another {name} than lane 0 does")
    return values[:, 0]


def _matrices(form: Form) -> Action:
    """`ldmatrix` and `stmatrix`: lane `8 * i + r` gives the address of row r of matrix i."""
    form.allow("sync aligned m8n8 x1 x2 x4 trans shared shared::cta")
    if form.types != ["b16"] or not {"shared", "shared::cta"} & {*form.modifiers}:
        raise form.unknown("it knows 16-bit matrices at shared addresses")
    loads = form.name == "ldmatrix"
    registers, place = form.operands if loads else form.operands[::-1]
    address, count = form.address(place), len(elements(registers))
    read, write = form.vector_reader(registers, "b32"), form.vector_writer(registers, "b32")
    # Where each half of each lane's registers lies among a warp's rows.
    matrices = np.arange(64 * count).reshape(count, 8, 8)
    matrices = matrices.swapaxes(1, 2) if "trans" in form.modifiers else matrices
    held = matrices.reshape(count, LANES, 2).swapaxes(0, 1).reshape(-1)
    order = held if loads else held.argsort()

    def run(m: Machine, mask: Mask) -> None:
        warps = whole_warps(m, mask)
        threads, rows = warps.reshape(-1), warps[:, : 8 * count].reshape(-1)
        addresses = m.of(rows, address(m))
        data = m.shared.load(rows, addresses, 16) if loads else read(m)[threads]
        moved = data.view(np.uint16).reshape(len(warps), -1).take(order, axis=1)
        if loads:
            write(m, mask, m.spread(threads, moved.view(np.uint32).reshape(-1, count)))
        else:
            m.shared.store(rows, addresses, moved.reshape(-1).view("V16"))

    return run


def _transpose(form: Form) -> Action:
    form.allow("sync aligned m8n8 trans")
    write, read = form.writer(form.operands[0], "b32"), form.vector_reader(form.operands[1], "b32")

    def run(m: Machine, mask: Mask) -> None:
        whole_warps(m, mask)
        matrices = read(m).view(np.uint16).reshape(-1, 8, 8).swapaxes(1, 2)
        write(m, mask, matrices.reshape(-1).view(np.uint32))

    return run


def _shuffle(form: Form) -> Action:
    form.allow("sync idx bfly up down")
    target, _, flag = form.operands[0].partition("|")
    write, write_flag = form.writer(target, "b32"), form.writer(flag or "_", "pred")
    value, amount, limits = (form.reader(operand, "s32") for operand in form.operands[1:4])
    members = form.reader(form.operands[-1], "u32")
    (mode,) = {*form.modifiers} - {"sync"}

    def run(m: Machine, mask: Mask) -> None:
        threads = m.everyone
        lane, n, segment = threads % LANES, amount(m) & 31, limits(m) >> 8 & 31
        first = lane & segment
        bound = first | limits(m) & 31 & ~segment
        source = {"idx": first | n & ~segment, "bfly": lane ^ n, "up": lane - n, "down": lane + n}[
            mode
        ]
        valid = source >= bound if mode == "up" else source <= bound
        source = np.where(valid, source, lane)
        received = m.of(threads, value(m))[threads - lane + source]
        running = m.alive if mask is None else mask
        absent = running & ((ballot(running) & members(m)) >> source & 1 == 0)
        if absent.any():
            thread = int(absent.argmax())
            detail = f"shuffles from lane {source[thread]}, which takes no part, and uses the value"
            junk = m.suspect("undefined", thread, detail)
            received = np.where(absent, np.resize(junk, 4 * m.size).view(np.int32), received)
        write(m, mask, received)
        write_flag(m, mask, valid)

    return run


def _elect(form: Form) -> Action:
    form.allow("sync")
    lane, _, chosen = form.operands[0].partition("|")
    write_lane, write_chosen = form.writer(lane, "u32"), form.writer(chosen, "pred")

    def run(m: Machine, mask: Mask) -> None:
        first = (m.alive if mask is None else mask).reshape(-1, LANES).argmax(axis=1).repeat(LANES)
        write_lane(m, mask, first)
        write_chosen(m, mask, first == np.arange(m.size) % LANES)

    return run


def _partners(m: Machine, mask: Mask, members: Reader) -> Array:
    """For each thread, the lanes that run the instruction with it."""
    return np.asarray(ballot(m.alive if mask is None else mask) & members(m))


def _by_lane(m: Machine, values: Array) -> Array:
    """For each thread, the values of its warp's lanes."""
    return np.broadcast_to(values, m.size).reshape(-1, LANES).repeat(LANES, axis=0)


def _vote(form: Form) -> Action:
    form.allow("sync all any uni ballot")
    (mode,) = {*form.modifiers} - {"sync"}
    write = form.writer(form.operands[0], form.types[0])
    vote, members = form.reader(form.operands[1], "pred"), form.reader(form.operands[2], "u32")

    def run(m: Machine, mask: Mask) -> None:
        partners = _partners(m, mask, members)
        ayes = ballot(np.broadcast_to(vote(m), m.size)) & partners
        results = {"all": ayes == partners, "uni": (ayes == partners) | (ayes == 0)}
        write(m, mask, results.get(mode, ayes))

    return run


def _match(form: Form) -> Action:
    form.allow("sync all any")
    target, _, flag = form.operands[0].partition("|")
    write, write_flag = form.writer(target, "b32"), form.writer(flag or "_", "pred")
    value, members = (
        form.reader(form.operands[1], *form.types),
        form.reader(form.operands[2], "u32"),
    )

    def run(m: Machine, mask: Mask) -> None:
        partners, same = _partners(m, mask, members), _by_lane(m, value(m)) == value(m)[:, None]
        alike = np.packbits(same, bitorder="little").view(np.uint32) & partners
        write(m, mask, alike * (alike == partners) if "all" in form.modifiers else alike)
        write_flag(m, mask, alike == partners)

    return run


_REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def _reduce(form: Form) -> Action:
    form.allow(" ".join(["sync", *_REDUCTIONS]))
    (name,) = {*form.modifiers} - {"sync"}
    write = form.writer(form.operands[0], *form.types)
    value, members = (
        form.reader(form.operands[1], *form.types),
        form.reader(form.operands[2], "u32"),
    )

    def run(m: Machine, mask: Mask) -> None:
        present = _partners(m, mask, members)[:, None] >> np.arange(LANES) & 1 == 1
        neutral = 0 if name in ("add", "xor") else value(m)[:, None]
        write(
            m, mask, _REDUCTIONS[name].reduce(np.where(present, _by_lane(m, value(m)), neutral), 1)
        )

    return run


def active_mask(form: Form) -> Action:
    write = form.writer(form.operands[0], "b32")
    return lambda m, mask: write(m, mask, ballot(m.alive if mask is None else mask))


DECODERS: dict[str, Callable[[Form], Action]] = {
    "ldmatrix": _matrices,
    "stmatrix": _matrices,
    "movmatrix": _transpose,
    "elect": _elect,
    "shfl": _shuffle,
    "vote": _vote,
    "match": _match,
    "redux": _reduce,
}
