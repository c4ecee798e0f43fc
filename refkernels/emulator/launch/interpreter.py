"""The main loop. Of the threads that are not parked, those at the lowest instruction run."""

import numpy as np

from refkernels.emulator.arrays import LANES, Array, Mask
from refkernels.emulator.faults import KernelFault, Violation
from refkernels.emulator.launch.decoder import Code, Step
from refkernels.emulator.machine import Machine
from refkernels.emulator.sync.barriers import POLLING, RUNNING


def interpret(m: Machine, code: Code) -> dict[str, KernelFault]:
    """Run every thread to its end, and return `Threads.suspects`."""
    try:
        while len(m.living):
            ready = _ready(m)
            if m.launch.one_warp_at_a_time:
                ready[: np.flatnonzero(ready)[-1] // LANES * LANES] = False
            m.pc = int(m.pcs[ready].min())
            _run_straight(m, code, ready & (m.pcs == m.pc))
        m.shared.check_exit()
    except Violation as violation:
        raise m.fault(violation) from None
    m.clocks.signals.now = m.now
    return m.suspects


def _ready(m: Machine) -> Array:
    waiting = m.barriers.waiting
    ready: Array = m.alive & (waiting == RUNNING)
    if m.launch.one_warp_at_a_time or not ready.any():
        m.barriers.release()
        if not (waiting[m.alive] == RUNNING).any():
            waiting[waiting == POLLING] = RUNNING
        ready = m.alive & (waiting == RUNNING)
        if not ready.any():
            thread = int(m.alive.argmax())
            pc = int(m.pcs[thread]) - m.barriers.has_passed(thread)
            raise Violation("deadlock", thread, m.barriers.describe(thread), pc)
    if m.now - m.clocks.signals.now > m.launch.max_steps:
        thread = int(ready.argmax())
        detail = f"is still running after max_steps={m.launch.max_steps} instructions"
        raise Violation("deadlock", thread, detail, int(m.pcs[thread]))
    return ready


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
            if step.members and mask is not None:
                mask = running = m.barriers.gather_warps(running, step.members(m))
            if step.gate:
                running = step.gate(m, running)
                mask = _mask(m, running)
            if (step.members or step.gate) and not running.any():
                return
            active = running & step.guard(m) if step.guard else running
            if step.guard and not np.count_nonzero(active):
                pass
            elif step.action:
                if owner.registers:
                    owner.touch(step.registers, step.is_move, active)
                step.action(m, _mask(m, active) if step.guard else mask)
            else:
                _branch(m, code, step, running, active)
                return
        m.pc += 1
        if step.parks or (mask is not None and m.pc in code.joins):
            break
    m.pcs[running] = m.pc
    if m.pc == len(code.steps):
        _retire(m, code)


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
