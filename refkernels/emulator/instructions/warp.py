"""Instructions that the lanes of a warp run together. Fragment orders are the PTX ISA's."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from refkernels.emulator.arrays import LANES, Array, Mask, ballot, by_lane, find_alike, lowest_lane
from refkernels.emulator.faults import Violation, refuse
from refkernels.emulator.instructions import transfers
from refkernels.emulator.instructions.atomics import REDUCTIONS
from refkernels.emulator.instructions.handlers import Decoder
from refkernels.emulator.machine import Action, Machine
from refkernels.emulator.ptx.operands import Form, Reader, elements

Finish = Callable[[Machine, Mask, Array, Array], None]
"""Ends an exchange for a mask's threads, given every thread's offer and its partners as bits."""


@dataclass(frozen=True)
class Exchange:
    """An instruction at which the lanes of a member mask meet, each with a value to offer.

    Unless it is `.aligned`, they may meet at different instructions that have the same `name`.
    """

    name: str
    members: Reader
    offer: Reader
    finish: Finish

    def __call__(self, m: Machine, mask: Mask) -> None:
        self.finish(m, mask, self.offer(m), find_partners(m, m.running(mask), self.members(m)))


def make_exchange(form: Form, offer: Reader, finish: Finish) -> Action:
    """The last operand is the member mask. The old forms with no `.sync` wait for no lane."""
    if "sync" not in form.modifiers:
        return lambda m, mask: finish(m, mask, offer(m), ballot(m.running(mask)))
    return Exchange(form.instruction.opcode, form.reader(form.operands[-1], "u32"), offer, finish)


def find_partners(m: Machine, here: Array, members: Array) -> Array:
    """Check the member masks of the threads that meet, and return the partners of each, as bits."""
    partners = np.where(here, ballot(here) & members, 0)
    if (members != 2**LANES - 1).any():
        masks = np.broadcast_to(members, m.size)
        outside = masks >> m.lanes & 1 == 0
        refuse("undefined", here & outside, m.everyone, "is not in its own mask, {:#x}", masks)
        if len(members) > 1:
            detail = "gives the mask {:#x}, and a lane in that mask gives another"
            refuse("undefined", partners & ~find_alike(masks) != 0, m.everyone, detail, masks)
    return partners


def whole_warps(m: Machine, mask: Mask) -> Array:
    """The threads that take part, a row for each warp."""
    threads = m.threads(mask)
    if len(threads) == m.size:
        return threads.reshape(-1, LANES)
    present = m.running(mask).reshape(-1, LANES)
    partial = present.any(axis=1) & ~present.all(axis=1)
    if partial.any():
        thread = partial.argmax() * LANES + present[partial.argmax()].argmax()
        raise Violation("deadlock", thread, "needs all 32 lanes of its warp, and some never come")
    return threads.reshape(-1, LANES)


def uniform(m: Machine, warps: Array, operand: Array, name: str) -> Array:
    """Check that each warp's lanes agree on an operand, and return each warp's value."""
    values = m.of(warps, operand)
    differs = values != values[:, :1]
    if differs.any():
        raise Violation("undefined", warps[differs][0], f"gives another {name} than lane 0 does")
    return values[:, 0]


def _matrices(form: Form) -> Action:
    """`ldmatrix` and `stmatrix`: lane `8 * i + r` gives the address of row r of matrix i."""
    form.allow("sync aligned m8n8 x1 x2 x4 trans shared shared::cta")
    if form.types != ["b16"]:
        raise form.unknown("it knows 16-bit matrices")
    loads = form.name == "ldmatrix"
    registers, place = form.operands if loads else form.operands[::-1]
    address, count = transfers.shared_address(form, place), len(elements(registers))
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
        data = transfers.load(m, "shared", rows, addresses, 16) if loads else read(m)[threads]
        moved = data.view(np.uint16).reshape(len(warps), -1).take(order, axis=1)
        if loads:
            write(m, mask, m.spread(threads, moved.view(np.uint32).reshape(-1, count)))
        else:
            transfers.store(m, "shared", rows, addresses, moved.reshape(-1).view("V16"))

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
    write, write_flag = form.pair_of_writers("b32")
    value, amount, limits = (form.reader(operand, "s32") for operand in form.operands[1:4])
    (mode,) = {*form.modifiers} - {"sync"}

    def finish(m: Machine, mask: Mask, values: Array, partners: Array) -> None:
        threads = m.everyone
        lane, n, segment = m.lanes, amount(m) & 31, limits(m) >> 8 & 31
        first = lane & segment
        bound = first | limits(m) & 31 & ~segment
        sources = {"idx": first | n & ~segment, "bfly": lane ^ n, "up": lane - n, "down": lane + n}
        valid = sources[mode] >= bound if mode == "up" else sources[mode] <= bound
        source = np.where(valid, sources[mode], lane)
        received = m.of(threads, values)[threads - lane + source]
        absent = m.running(mask) & (partners >> source & 1 == 0)
        if absent.any():
            thread = int(absent.argmax())
            detail = f"shuffles from lane {source[thread]}, which takes no part, and uses the value"
            junk = m.suspect("undefined", thread, detail)
            received = np.where(absent, np.resize(junk, 4 * m.size).view(np.int32), received)
        write(m, mask, received)
        write_flag(m, mask, valid)

    return make_exchange(form, value, finish)


def _elect(form: Form) -> Action:
    form.allow("sync")
    write_lane, write_chosen = form.pair_of_writers("u32")

    def finish(m: Machine, mask: Mask, values: Array, partners: Array) -> None:
        write_lane(m, mask, leader := lowest_lane(partners))
        write_chosen(m, mask, leader == m.lanes)

    return make_exchange(form, form.reader("0", "u32"), finish)


def _vote(form: Form) -> Action:
    form.allow("sync all any uni ballot")
    (mode,) = {*form.modifiers} - {"sync"}
    write = form.writer(form.operands[0], form.types[0])

    def finish(m: Machine, mask: Mask, votes: Array, partners: Array) -> None:
        ayes = ballot(np.broadcast_to(votes, m.size)) & partners
        results = {"all": ayes == partners, "uni": (ayes == partners) | (ayes == 0)}
        write(m, mask, results.get(mode, ayes))

    return make_exchange(form, form.reader(form.operands[1], "pred"), finish)


def _match(form: Form) -> Action:
    form.allow("sync all any")
    write, write_flag = form.pair_of_writers("b32")

    def finish(m: Machine, mask: Mask, values: Array, partners: Array) -> None:
        alike = find_alike(m.of(m.everyone, values)) & partners
        agree = alike == partners
        write(m, mask, np.where(agree, alike, 0) if "all" in form.modifiers else alike)
        write_flag(m, mask, agree)

    return make_exchange(form, form.reader(form.operands[1], *form.types), finish)


def _reduce(form: Form) -> Action:
    form.allow("sync add min max and or xor")
    (name,) = {*form.modifiers} - {"sync"}
    write = form.writer(form.operands[0], *form.types)

    def finish(m: Machine, mask: Mask, values: Array, partners: Array) -> None:
        present = partners[:, None] >> np.arange(LANES) & 1 == 1
        neutral = 0 if name in ("add", "xor") else values[:, None]
        terms = np.where(present, by_lane(m.of(m.everyone, values)), neutral)
        write(m, mask, REDUCTIONS[name].reduce(terms, 1))

    return make_exchange(form, form.reader(form.operands[1], *form.types), finish)


def _active_mask(form: Form) -> Action:
    write = form.writer(form.operands[0], "b32")
    return lambda m, mask: write(m, mask, ballot(m.running(mask)))


DECODERS: dict[str, Decoder] = {
    "ldmatrix": _matrices,
    "stmatrix": _matrices,
    "movmatrix": _transpose,
    "activemask": _active_mask,
    "elect": _elect,
    "shfl": _shuffle,
    "vote": _vote,
    "match": _match,
    "redux": _reduce,
}
