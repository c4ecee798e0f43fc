"""Completes a blueprint of the staged kernel for a problem, and checks it against the card."""

from dataclasses import replace
from typing import Any

from refkernels.codegen.digits import LANES
from refkernels.errors import Declined
from refkernels.hardware import Hardware
from refkernels.kernels.cuda.staged.blueprint import Staged, by_side
from refkernels.kernels.cuda.staged.design import Design
from refkernels.kernels.tiles.leaves import SCALAR_LEAVES, WGMMA_MAX_N, check_card, leaf_of
from refkernels.kernels.tiles.streams import BANK_ROW_BYTES, along_rows, check_loader, is_k_major
from refkernels.problem import HALVES, VECTOR_BYTES, Factor, Problem, ceil_div, vector_width
from refkernels.problem.semirings import SUM_PRODUCT

Sizes = tuple[int, ...]

_MAX_THREADS = 1024
_MAX_REGISTERS = 255
_REGISTERS_PER_BLOCK = 2**16
_INFERRED_SUMS = {False: 64, True: 128}
"""Registers for sums without tensor cores, and with them. The compiler needs the rest."""
_INFERRED_REGISTERS = {False: 160, True: 208}
_COOPERATIVE = "async_cooperative"


def complete_blueprint(
    asked: Staged, problem: Problem, hardware: Hardware, *, multi_rows: bool, snug: bool
) -> Design:
    """`multi_rows` doubles a warp's rows, and `snug` shrinks the block to a small product."""
    dtype = leaf_type(asked.leaf, problem, hardware)
    blueprint = _with_choices(asked, problem, hardware)
    tile, partition, stage = _first_sizes(asked, problem, hardware)
    least = _least_tile(blueprint, problem, asked.stage or stage)
    sizes: dict[str, Any] = {
        "partition": (2 * partition[0], *partition[1:]) if multi_rows else partition,
        "tile": tuple(map(max, tile, least)),
        "stage": stage,
    }
    given: dict[str, Any] = {
        name: value for name in sizes if isinstance(value := getattr(asked, name), tuple)
    }
    while True:
        design = Design(replace(blueprint, **sizes | given), problem, dtype)
        _check_shape(design)
        # Halve the largest inferred size that would help, those of the partition first.
        dims, floors = _dims_too_large(design, hardware), {"partition": (1, 1, 1), "tile": least}
        if snug and not dims:
            dims = tuple(
                d for d, n in enumerate((problem.m, problem.n)) if design.block[d] >= 2 * n
            )
            floors |= {"stage": (1, 1)} if design.threads > LANES else {}
        options = (
            (name, max(open_dims, key=sizes[name].__getitem__))
            for name in floors
            if name not in given
            and (open_dims := [d for d in dims if sizes[name][d] > floors[name][d]])
        )
        if (option := next(options, None)) is None:
            _check_resources(design, hardware)
            return design
        name, d = option
        sizes[name] = tuple(size // 2 if i == d else size for i, size in enumerate(sizes[name]))


def leaf_type(leaf: str, problem: Problem, hardware: Hardware) -> str:
    """The type that the leaf multiplies. Declines what it cannot multiply on this card."""
    factors = problem.x, problem.w
    if leaf in SCALAR_LEAVES:
        dtypes = problem.y.dtype, *(factor.values.dtype for factor in factors)
        return "float64" if "float64" in dtypes else "float32"
    if problem.semiring != SUM_PRODUCT:
        raise Declined(f"tensor cores cannot do {problem.semiring}; the register leaf can")
    if "float64" in (problem.y.dtype, problem.bias and problem.bias.dtype):
        raise Declined("it works in float32, and takes no float64 output or bias")
    if any(factor.tensor_scale_varies_along_k for factor in factors):
        raise Declined("a tensor scale changes along k, so it cannot wait for the sums")
    check_card(leaf, hardware)
    if leaf == "block_scaled":
        if not all(str(f.scheme) == "nvfp4" and f.block_dim == 1 for f in factors):
            raise Declined("it takes two nvfp4 operands whose blocks run along k")
        return HALVES[0]
    usable = HALVES if hardware.capability >= 80 else HALVES[:1]
    for dtype in usable:
        if all(dtype in factor.exact_in for factor in factors):
            return dtype
    kinds = " and ".join(str(factor.scheme or factor.values.dtype) for factor in factors)
    raise Declined(
        f"the {leaf} leaf of {hardware.arch} multiplies {' or '.join(usable)}, and no one type "
        f"holds {kinds} exactly; nothing is narrowed silently"
    )


def _with_choices(asked: Staged, problem: Problem, hardware: Hardware) -> Staged:
    """The blueprint with all but its sizes filled in."""
    leaf, loads = asked.leaf, by_side(asked.loader)
    all_plain, orders = asked.loader == _COOPERATIVE, []
    for side, (loader, order) in enumerate(zip(loads, by_side(asked.tiling_order), strict=True)):
        check_loader(loader, hardware)
        if loader == _COOPERATIVE and (order or (all_plain and asked.swizzle)):
            raise Declined(f"{loader} fills a plain stage, with no tiling_order and no swizzle")
        usual = "row_major" if side == 1 and loader == "sync_cyclic" else "column_major"
        orders.append(None if loader == _COOPERATIVE else order or usual)
    if leaf == "cmma" and asked.swizzle:
        raise Declined("wmma takes an address and a stride, so it cannot read a swizzled stage")
    if leaf == "wgmma" and (loads[1] == _COOPERATIVE or asked.swizzle is False):
        culprit = _COOPERATIVE if loads[1] == _COOPERATIVE else "swizzle=False"
        raise Declined(f"wgmma reads the right operand in swizzled tiles, and {culprit} has none")
    return replace(
        asked,
        stages=asked.stages or 1,
        tiling_order=tuple(orders),
        swizzle=not (all_plain or leaf == "cmma") if asked.swizzle is None else asked.swizzle,
        decode=_decode(asked, problem),
    )


def _decode(asked: Staged, problem: Problem) -> str | None:
    sides = zip((problem.x, problem.w), by_side(asked.loader), strict=True)
    packed = [(factor, loader) for factor, loader in sides if factor.quantized]
    if not packed:
        return asked.decode
    if asked.leaf == "wgmma" and asked.decode == "leaf":
        raise Declined("wgmma reads floats from the stage by itself; pass decode='stage'")
    keepers = {asked.leaf, *(loader for _, loader in packed)} & {"block_scaled", _COOPERATIVE}
    streams = all(loader != "sync_cyclic" and factor.block_dim == 1 for factor, loader in packed)
    decode = asked.decode or ("leaf" if (keepers or streams) and asked.leaf != "wgmma" else "stage")
    if decode == "stage" and keepers:
        way_out = "take another loader" if asked.leaf == "wgmma" else "pass decode='leaf'"
        raise Declined(f"{min(keepers)} keeps codes as they are stored; {way_out}")
    if decode == "leaf" and any(factor.block_dim is None for factor, _ in packed):
        raise Declined("a leaf decodes only blocks that lie within one matrix")
    return decode


def _least_tile(blueprint: Staged, problem: Problem, stage: Sizes) -> Sizes:
    """One step of the leaf, with rows that are whole copies."""
    least = list(leaf_of(blueprint.leaf).shape)
    for side, factor in enumerate((problem.x, problem.w)):
        if factor.quantized and blueprint.decode == "stage":
            continue
        loader = by_side(blueprint.loader)[side]
        row_bits = 8 * (1 if loader == "sync_cyclic" else VECTOR_BYTES)
        along, down = (2, side) if is_k_major(factor) else (side, 2)
        # A cooperative stage has no tiles, so a row spans all the workers.
        sharing = (*stage, 1)[along] if loader == _COOPERATIVE else 1
        least[along] = max(least[along], row_bits // factor.values.bits // sharing)
        if loader == "tma":
            least[down] = max(least[down], BANK_ROW_BYTES // VECTOR_BYTES)
    return tuple(least)


def _first_sizes(asked: Staged, problem: Problem, hardware: Hardware) -> tuple[Sizes, Sizes, Sizes]:
    """The tile, partition and stage that inference starts from."""
    small = asked.tile == "min"
    if asked.leaf == "register":
        return _register_sizes(problem, small)
    if asked.leaf == "interleaved":
        return (4, 4, LANES) if small else (8, 8, 2 * LANES), (1, 1, 2 if small else 1), (2, 4)
    if small and asked.leaf == "wgmma":
        return (64, 32, 32), (1, 2, 1), (1, 1)
    if small:
        return (16, 16, 16), (1, 4, 2), (4, 1)
    if asked.leaf == "cmma":  # a wider tile would only lengthen its rows' stride, and the conflicts
        return (16, 16, 16), (4, 2, 2), (2, 4)
    # The widest block reads least, if there are enough of them to fill the card.
    blocks = ceil_div(problem.m, 128) * ceil_div(problem.n, 256) * problem.matrices
    wide = blocks >= hardware.multiprocessors and not problem.w.quantized
    if asked.leaf == "wgmma":  # a tile's rows are at most 64 values, whichever way they run
        n = WGMMA_MAX_N if is_k_major(problem.w) else 64
        return (64, n, 64), (1, (256 if wide else 128) // n, 1), (2, 1)
    return (64, 64 if wide else 32, 256 if asked.leaf == "block_scaled" else 64), (1, 1, 1), (2, 4)


def _register_sizes(problem: Problem, small: bool) -> tuple[Sizes, Sizes, Sizes]:
    def widest(factor: Factor) -> int:
        rows = along_rows(factor)
        return 1 if factor.quantized else vector_width(rows, VECTOR_BYTES * 8 // rows.bits)

    t = max(4, *map(widest, (problem.x, problem.w, Factor(problem.y))))
    if problem.m == 1:
        return (1, t, t), (1, 1, 4), (2, LANES // 2)
    if not small:
        return (t, t, t), (2 if problem.m < 512 else 4, 2, 2 if problem.k < 512 else 4), (16, 16)
    if is_k_major(problem.x):
        return (1, t, t), (16, 2, 4), (8, 8)
    if not is_k_major(problem.w):
        return (t, t, 1), (2, 2, 8), (8, 8)
    return (t, t, t), (4, 2, 4), (8, 8)


def _check_shape(design: Design) -> None:
    blueprint, step = design.blueprint, design.leaf.shape
    if any(size % unit for size, unit in zip(design.sizes[0], step, strict=True)):
        raise Declined(
            f"tile {blueprint.tile} is not whole steps of the {blueprint.leaf} leaf, {step}"
        )
    if not LANES <= design.threads <= _MAX_THREADS:
        raise Declined(
            f"stage {blueprint.stage} makes {design.threads} threads, "
            f"and a block has {LANES} to {_MAX_THREADS}"
        )


def _register_limit(design: Design) -> int:
    return min(_MAX_REGISTERS, _REGISTERS_PER_BLOCK // design.threads)


def _dims_too_large(design: Design, hardware: Hardware) -> tuple[int, ...]:
    """The dims of `(m, n, k)` along which an inferred blueprint should shrink."""
    tensor_cores = design.tiling.uses_tensor_cores
    if design.sum_registers > min(_INFERRED_SUMS[tensor_cores], _register_limit(design) // 2 + 1):
        return 0, 1
    crowded = design.registers > min(_INFERRED_REGISTERS[tensor_cores], _register_limit(design))
    return (2, 0, 1) if crowded or design.ring.nbytes > hardware.shared_per_block else ()


def _check_resources(design: Design, hardware: Hardware) -> None:
    design.ring.check_size(hardware, " x ".join(map(str, design.block)))
    if design.registers > _register_limit(design):
        raise Declined(
            f"a thread needs about {design.registers} registers, {design.sum_registers} of them "
            f"for sums, and each of {design.threads} threads can have {_register_limit(design)}"
        )
