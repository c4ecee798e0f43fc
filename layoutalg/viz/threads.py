"""Pictures of threads: the operands of tensor cores, and the banks of shared memory."""

from collections import defaultdict

import numpy as np

from layoutalg import access, atoms
from layoutalg.display import count_of
from layoutalg.errors import LayoutError, integer, integers
from layoutalg.layout import Layout, bounds, fragments, merge_fragments, require_plain
from layoutalg.swizzle import AnyLayout, Chain, Swizzle, Swizzled
from layoutalg.viz.colours import EMPTY, FAINT, GROUPS, INK, WHITE
from layoutalg.viz.svg import LINE, THIN, Canvas, Picture, by, width_of

_MAX_VALUES, _SHOWN = 2**16, (32, 12)
_BANKS, _BANK, _BANK_ROW = 32, 11, 14
_SHAPES = {
    **{getattr(atoms, f"MMA_M16N8K{k}_A"): (16, k) for k in (8, 16, 32, 64)},
    **{getattr(atoms, f"MMA_M16N8K{k}_B"): (k, 8) for k in (8, 16, 32, 64)},
    atoms.MMA_M16N8_C: (16, 8),
    atoms.MMA_M16N8K64_A_SCALES: (16, 4),
    atoms.MMA_M16N8K64_B_SCALES: (4, 8),
    atoms.LDMATRIX_X4: (32, 8),
    atoms.LDMATRIX_X4_TRANS: (32, 8),
    atoms.WGMMA_A: (64, 16),
    **{atoms.wgmma_accumulator(n): (64, n) for n in range(8, 257, 8)},
}


def fragment(atom: Layout, shape: tuple[int, int] | None = None, *, thread: int = 0) -> Picture:
    """Which thread holds each element of a matrix, and as which of its values. One is picked out.

    `atom` is a thread-value layout over a matrix of `shape`, which those of `atoms` need not give.
    """
    rows, columns = _check_shape(atom, shape)
    threads, values = atom.shape
    if not 0 <= integer(thread, "thread") < threads:
        raise LayoutError(f"thread {thread} is not one of the layout's {threads}")
    down, across = _cell_shape(atom, rows, columns)
    run = down * across
    cells = min(rows // down, _SHOWN[0]), min(columns // across, _SHOWN[1])
    shown = cells[0] * down, cells[1] * across
    holders = defaultdict(list)
    for (t, v), element in np.ndenumerate(atom[:, ::run].offsets()):
        holders[element // columns // down, element % columns // across].append((t, v * run))

    def label(held: list[tuple[int, int]]) -> str:
        who = ",".join(f"{t}" for t, _ in held[:4]) + ("…" if held[4:] else "")
        return f"T{who} v{_span(held[0][1] // run, run)}"

    holding = f"held by {count_of(threads, 'thread')} with {values} each"
    canvas = Canvas(f"{by((rows, columns))} values, {holding}")
    caption = f"T is the thread, and v its values in register order. Thread {thread} is dark. "
    caption += "Shades repeat every four threads."
    if shown != (rows, columns):
        caption += f" This is the first {by(shown)}."
    top, height = canvas.caption(caption, 70) + 22, 26 if down > 1 else 20
    width = max(width_of(label(held), 11) for held in holders.values()) + 12
    left = width_of(rows, 10) + 8
    for i, j in np.ndindex(cells):
        held, x, y = holders.get((i, j), []), left + j * width, top + i * height
        is_picked = any(t == thread for t, _ in held)
        if held:
            fill, ink = (INK, WHITE) if is_picked else (GROUPS[held[0][0] % 4], INK)
            canvas.box(x, y, width, height, fill, (WHITE, 1))
            canvas.text(x + width / 2, y + height / 2, label(held), "middle", size=11, fill=ink)
        else:
            canvas.box(x, y, width, height, WHITE, (FAINT, 1))
        if i == 0:
            canvas.label(x + width / 2, top - 9, _span(j, across))
        if j == 0:
            canvas.label(left - 6, y + height / 2, i * down, "end")
    return canvas.finish()


def _span(i: int, run: int) -> str:
    return f"{i * run}–{i * run + run - 1}" if run > 1 else str(i)


def _check_shape(atom: Layout, shape: tuple[int, int] | None) -> tuple[int, ...]:
    fragments(atom, rank=2)
    if atom.size > _MAX_VALUES:
        raise LayoutError(f"a fragment to draw has at most {_MAX_VALUES} values, not {atom.size}")
    if shape is None and atom not in _SHAPES:
        raise LayoutError("give the shape of the matrix that this thread-value layout indexes")
    extents = _SHAPES[atom] if shape is None else integers(shape, "an extent", least=1)
    low, high = bounds(atom)
    if len(extents) != 2 or not atom.size or low < 0 or high >= extents[0] * extents[1]:
        raise LayoutError(
            f"offsets {low} to {high} are not elements of a matrix of shape {extents}"
        )
    return extents


def _cell_shape(atom: Layout, rows: int, columns: int) -> tuple[int, int]:
    """A thread's consecutive values share a cell, where they lie side by side or in a column."""
    run, stride = merge_fragments(atom.dims[1])[-1]
    firsts = atom[:, ::run].offsets()
    if stride == 1 and columns % run == 0 and not (firsts % run).any():
        return 1, run
    if stride == columns and rows % run == 0 and not (firsts // columns % run).any():
        return run, 1
    return 1, 1


def banks(
    stored: AnyLayout,
    threads: Layout,
    *,
    value_bits: int,
    swizzle: Swizzle | Chain | None = None,
    access_bytes: int | None = None,
) -> Picture:
    """The banks that a warp's first access touches, without a swizzle and with one.

    The arguments are those of `access.bank_conflicts`. The swizzle is the one given, or a swizzled
    layout's own, or else the one that `access.find_swizzle` finds.
    """
    if isinstance(stored, Swizzled):
        swizzle, stored = swizzle or stored.swizzle, stored.layout
    width = access_bytes or access.byte_addresses(stored, threads, value_bits, None)[1]
    if swizzle is None:
        swizzle = access.find_swizzle(stored, threads, value_bits=value_bits, access_bytes=width)
    panels: list[tuple[str, AnyLayout]] = [("No swizzle", require_plain(stored))]
    if isinstance(swizzle, Chain):
        name = f"{len(swizzle.links)} stages in turn"
        panels.append((name, Swizzled(stored, swizzle, value_bits=value_bits)))
    elif swizzle and swizzle.bits:
        unit = "bytes" if swizzle.unit_bits == 8 else f"{swizzle.unit_bits}-bit values"
        name = f"Swizzle{swizzle.bits, swizzle.base, swizzle.shift} on {unit}"
        panels.append((name, Swizzled(stored, swizzle, value_bits=value_bits)))

    together = min(128 // width, 32)
    canvas = Canvas(f"The banks of shared memory, as a warp accesses {width} bytes a lane")
    served = f"The {together} lanes of one shade" if together < 32 else "All lanes"
    none = " No single swizzle removes these conflicts." if swizzle is None else ""
    top = canvas.caption(
        "Each row is 32 banks of 4 bytes, and each box the first lane that wants those bytes. "
        f"{served} are served together, and two of them in one bank cost another pass.{none}",
        120,
    )
    left = 0.0
    for name, layout in panels:
        addresses = access.byte_addresses(layout, threads, value_bits, width)[0][:32, :1]
        passes = access.conflicts_of(addresses, width)
        title = f"{name}: {count_of(passes, 'conflict')}"
        left = _draw_banks(canvas, left, top + 10, title, addresses[:, 0].tolist(), width) + 16
    return canvas.finish()


def _draw_banks(
    canvas: Canvas, left: float, top: float, title: str, addresses: list[int], width: int
) -> float:
    """Draw one panel, and return its right edge."""
    rows = sorted({address // 128 for address in addresses})
    left += max(width_of(rows[-1] * 128, 10), width_of("byte", 10)) + 6
    canvas.text(left, top + 6, title, bold=True, sans=True)
    top += 2 * LINE
    canvas.label(left - 6, top - 8, "byte", "end")
    for bank in range(0, _BANKS, 4):
        canvas.label(left + bank * _BANK + 2, top - 8, bank, "start")
        canvas.line(left + bank * _BANK, top, 0, len(rows) * _BANK_ROW, (FAINT, 0.5))
    for i, row in enumerate(rows):
        canvas.label(left - 6, top + (i + 0.5) * _BANK_ROW, row * 128, "end")
        canvas.line(left, top + i * _BANK_ROW, _BANKS * _BANK, 0, (EMPTY, 0.5))
    canvas.box(left, top, _BANKS * _BANK, len(rows) * _BANK_ROW, "none", (FAINT, 1))
    words, together = max(width // 4, 1), min(128 // width, 32)
    size = 10 if words > 1 else 8.5
    first_lanes = {address // 4: lane for lane, address in reversed(list(enumerate(addresses)))}
    for word, lane in first_lanes.items():
        x, y = left + word % _BANKS * _BANK, top + rows.index(word // _BANKS) * _BANK_ROW
        canvas.box(x, y, words * _BANK, _BANK_ROW, GROUPS[lane // together], THIN)
        canvas.text(x + words * _BANK / 2, y + _BANK_ROW / 2, lane, "middle", size=size)
    return left + _BANKS * _BANK
