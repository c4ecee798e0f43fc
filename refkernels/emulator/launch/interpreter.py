"""The main loop. Of the threads that are not parked, those at the lowest instruction run."""

import numpy as np

from refkernels.emulator.arrays import LANES, Array, Mask, ballot, distinct, find_alike
from refkernels.emulator.faults import Violation, refuse
from refkernels.emulator.instructions.warp import Exchange, find_partners
from refkernels.emulator.launch.decoder import Code, Step
from refkernels.emulator.machine import Machine
from refkernels.emulator.sync.barriers import AT_CLUSTER, AT_MBARRIER, AT_WARP, POLLING, RUNNING

_MOST_TIMEOUTS = 64


def interpret(m: Machine, code: Code) -> None:
    """Run every thread to its end."""
    try:
        while len(m.living):
            ready = _find_ready(m, code)
            if m.launch.one_warp_at_a_time:
                ready[: np.flatnonzero(ready)[-1] // LANES * LANES] = False
            m.pc = int(m.pcs[ready].min())
            _run_straight(m, code, ready & (m.pcs == m.pc))
        m.shared.check_exit()
        m.warpgroups.check_exit()
    except Violation as violation:
        raise m.fault(violation) from None
    m.progress.now = m.now


def _find_ready(m: Machine, code: Code) -> Array:
    waiting = m.barriers.waiting
    ready: Array = m.alive & (waiting == RUNNING)
    if m.launch.one_warp_at_a_time or not ready.any():
        _meet_across_branches(m, code)
        m.barriers.release()
        if not (waiting[m.alive] == RUNNING).any():
            waiting[_wake_pollers(m, code)] = RUNNING
        ready = m.alive & (waiting == RUNNING)
    if m.now - m.progress.now > m.launch.max_steps:
        thread = int(ready.argmax())
        detail = f"is still running after max_steps={m.launch.max_steps} instructions"
        raise Violation("deadlock", thread, detail, int(m.pcs[thread]))
    return ready


def _wake_pollers(m: Machine, code: Code) -> Array:
    """When every thread waits, those that poll look again, or else waits on mbarriers give up."""
    if (polling := m.barriers.waiting == POLLING).any():
        return np.asarray(polling)
    m.mbarriers.expired = m.barriers.waiting == AT_MBARRIER  # such a thread may have other work
    m.mbarriers.timeouts += 1
    if m.mbarriers.timeouts > _MOST_TIMEOUTS or not m.mbarriers.expired.any():
        raise _explain_deadlock(m, code)
    return np.asarray(m.mbarriers.expired)


def _meet_across_branches(m: Machine, code: Code) -> None:
    """Finish the exchanges whose lanes wait at different instructions of one name and mask."""
    parked = m.barriers.waiting == AT_WARP
    by_name: dict[str, dict[int, Exchange]] = {}
    for pc in distinct(m.pcs[parked]):
        if isinstance(action := code.steps[pc].action, Exchange) and not code.steps[pc].uniform:
            by_name.setdefault(action.name, {})[pc] = action
    for copies in by_name.values():
        here, members = parked & np.isin(m.pcs, list(copies)), m.barriers.members
        here &= m.barriers.has_partners(members, ballot(here) & find_alike(members))
        masks = {pc: mask for pc in copies if (mask := here & (m.pcs == pc)).any()}
        if not masks:
            continue
        m.now, m.pc = m.now + 1, min(masks)
        values = [copies[pc].offer(m) for pc in masks]
        offers = np.select(list(masks.values()), values, values[0])
        partners = find_partners(m, here, members)
        m.barriers.waiting[here] = RUNNING
        for m.pc, mask in masks.items():
            copies[m.pc].finish(m, mask, offers, partners)
            m.pcs[mask] += 1


def _explain_deadlock(m: Machine, code: Code) -> Violation:
    waiting = m.barriers.waiting
    first: dict[int, int] = {}
    for thread in np.flatnonzero(waiting == AT_WARP).tolist():
        pc = int(m.pcs[thread])
        if code.steps[pc].uniform and (other := first.setdefault(thread // LANES, pc)) != pc:
            elsewhere = code.program.instructions[other]
            others = f"other lanes wait at {elsewhere.opcode} at {elsewhere.line}"
            detail = f"must run this with its whole warp, but {others}"
            return Violation("undefined", thread, detail, pc)
    thread = int(m.alive.argmax())
    is_past_it = waiting[thread] >= AT_CLUSTER
    pc = int(m.pcs[thread]) - 1 if is_past_it else int(m.pcs[thread])
    return Violation("deadlock", thread, m.barriers.describe_wait(thread), pc)


def _mask(m: Machine, running: Array) -> Mask:
    return None if np.count_nonzero(running) == len(m.living) else running


def _run_straight(m: Machine, code: Code, running: Array) -> None:
    """Run these threads until they part, park, or reach a place where others may join."""
    mask, owner = _mask(m, running), m.wgmmas
    while m.pc < len(code.steps):
        m.now += 1
        step = code.steps[m.pc]
        if (action := code.plain[m.pc]) and not owner.registers:
            action(m, mask)
        else:
            active = _apply_guard(m, step, running)
            if active is not None and (held := _hold(m, step, active, mask)) is not None:
                m.pcs[held] = m.pc
                mask = running = running & ~held
                if not running.any():
                    return
                active = _apply_guard(m, step, running)
            if active is not None and step.action:
                if step.uniform and step.members:
                    m.calls.check_together(active)
                if owner.registers:
                    owner.check_free(step.registers, step.is_move, active)
                if step.needs_fence:
                    m.warpgroups.note_use(active, step.needs_fence)
                step.action(m, _mask(m, active) if step.guard else mask)
            elif active is not None:
                _branch(m, code, step, running, active)
                return
        m.pc += 1
        if step.parks or (mask is not None and m.pc in code.joins):
            break
    m.pcs[running] = m.pc
    if m.pc == len(code.steps):
        _retire(m, code)


def _apply_guard(m: Machine, step: Step, running: Array) -> Array | None:
    """The running threads whose guard holds, or None if there are none."""
    if not step.guard:
        return running
    active: Array = running & step.guard(m)
    if not np.count_nonzero(active):
        return None
    if step.uniform:
        left_out = running & ~active & (ballot(active) != 0)
        detail = "skips an .aligned or .uni instruction that other lanes of its warp run"
        refuse("undefined", left_out, m.everyone, detail)
    return active


def _hold(m: Machine, step: Step, active: Array, mask: Mask) -> Array | None:
    """Park the threads that must wait before this step. Return them, or None if there are none."""
    if step.members and (mask is not None or step.guard):
        held = m.barriers.hold_for_warp(active, step.members(m))
    elif step.gate:
        held = step.gate(m, active)
    else:
        return None
    return held if np.count_nonzero(held) else None


def _branch(m: Machine, code: Code, step: Step, running: Array, active: Array) -> None:
    m.pcs[running] = m.pc + 1
    m.pcs[active] = step.jump(m, active)[active] if step.jump else step.target
    if m.pc in code.polls:  # let the threads run that these may be waiting for
        m.barriers.waiting[active] = POLLING
    if len(code.steps) in (step.target, m.pc + 1):
        _retire(m, code)


def _retire(m: Machine, code: Code) -> None:
    inside = m.pcs < len(code.steps)
    m.alive &= inside | (m.barriers.waiting != RUNNING)
    m.living = np.flatnonzero(m.alive)
