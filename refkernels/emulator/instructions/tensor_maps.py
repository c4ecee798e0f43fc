"""Tensor maps that a kernel builds: `tensormap`, and the fences that let TMA see the result."""

from typing import Any

import numpy as np

from refkernels.emulator.arrays import Array, Mask
from refkernels.emulator.faults import PtxError, Violation
from refkernels.emulator.instructions import transfers
from refkernels.emulator.instructions.handlers import NO_EFFECT, Decoder
from refkernels.emulator.instructions.warp import uniform, whole_warps
from refkernels.emulator.machine import Action, Machine
from refkernels.emulator.memory.addresses import WINDOWS, check_alignment
from refkernels.emulator.memory.arguments import load_parameters
from refkernels.emulator.ptx.operands import Form
from refkernels.emulator.ptx.semantics import PLAIN
from refkernels.emulator.tensor_map import FIELDS, MAP_BYTES, Tiling, decode_map

_QUALIFIERS = "tensormap::generic cta cluster gpu sys"


def _load_maps(m: Machine, space: str, threads: Array, addresses: Array) -> Array:
    """Each thread's map, as one item. A map is read and written in 16-byte pieces."""
    pieces = transfers.load(m, space, *_split_maps(threads, addresses), 16, PLAIN)
    return pieces.view(f"V{MAP_BYTES}")


def _split_maps(threads: Array, addresses: Array) -> tuple[Array, Array]:
    check_alignment(threads, addresses, 64)
    pieces = np.arange(0, MAP_BYTES, 16)
    return threads.repeat(len(pieces)), np.ravel(addresses[:, None] + pieces)


def read_map(m: Machine, thread: int, address: int) -> Tiling:
    """The map at a generic address, as TMA sees it."""
    is_parameter = address >> 32 == WINDOWS["param"] >> 32
    where = np.array([thread]), np.array([address])
    if is_parameter:
        data = load_parameters(m.arguments.parameters, *where, MAP_BYTES).tobytes()
    else:
        data = _load_maps(m, "global", *where).tobytes()
        stale = m.acquired_maps.get((thread // m.per_block, address)) != data
        if stale and m.memory.was_written(address):
            detail = "uses a tensor map that no fence.proxy.tensormap of its block has acquired"
            raise Violation("async", thread, detail)
    try:
        return decode_map(data)
    except PtxError as error:
        raise Violation("undefined", thread, f"gives TMA {address:#x}, but {error}") from None


def _replace(form: Form) -> Action:
    form.allow(" ".join(["replace tile b1024 global shared::cta", *(FIELDS.names or ())]))
    field, space = form.modifiers[2], transfers.space_of(form)
    place, *dim, source = form.operands
    address, value = form.address(place), form.reader(source, form.types[0])
    index: Any = (..., *(int(text, 0) for text in dim))
    np.zeros(1, FIELDS)[field][index]  # refuses a dim that the field lacks
    most = np.iinfo(FIELDS[field].base).max

    def run(m: Machine, mask: Mask) -> None:
        threads = m.threads(mask)
        addresses = m.of(threads, address(m))
        maps = _load_maps(m, space, threads, addresses)
        maps.view(FIELDS)[field][index] = np.minimum(m.of(threads, value(m)), most, dtype=np.uint64)
        transfers.store(m, space, *_split_maps(threads, addresses), maps.view("V16"))

    return run


def _copy_and_release(form: Form) -> Action:
    """A warp copies a map from shared to global memory. The checks blame its first lane."""
    form.allow(f"cp_fenceproxy global shared::cta release sync aligned {_QUALIFIERS}")
    target, source = map(form.address, form.operands[:2])

    def run(m: Machine, mask: Mask) -> None:
        warps = whole_warps(m, mask)
        leaders = warps[:, 0]
        for warp in warps:
            m.clocks.meet(warp)
        maps = _load_maps(m, "shared", leaders, uniform(m, warps, source(m), "source"))
        pieces = _split_maps(leaders, uniform(m, warps, target(m), "target"))
        transfers.store(m, "global", *pieces, maps.view("V16"))

    return run


def _acquire(form: Form) -> Action:
    """The fence lets its block's TMA see a map as it is now."""
    form.allow(f"proxy acquire {_QUALIFIERS}")
    address = form.address(form.operands[0])

    def run(m: Machine, mask: Mask) -> None:
        threads = m.threads(mask)
        addresses = m.of(threads, address(m))
        maps = _load_maps(m, "generic", threads, addresses).tolist()
        keys = zip((threads // m.per_block).tolist(), addresses.tolist(), strict=True)
        m.acquired_maps.update(zip(keys, maps, strict=True))

    return run


DECODERS: dict[str, Decoder] = {
    "tensormap.replace": _replace,
    "tensormap.cp_fenceproxy": _copy_and_release,
    "fence.proxy.tensormap::generic": _acquire,
    "fence.proxy.tensormap::generic.release": NO_EFFECT,
}
