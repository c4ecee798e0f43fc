"""Every leaf under every loader, on the emulator and on a GPU.

CI takes a sample in which every two choices meet. `pytest -m slow` takes every combination.
"""

import random
from dataclasses import replace
from itertools import combinations, product

import numpy as np
import pytest

import layoutalg as la
import refkernels as rk
from refkernels.bench.sass import disassemble, nvdisasm
from refkernels.bench.static import emulate
from refkernels.hardware import BY_ARCH
from refkernels.kernels.staged.leaves import leaf_of
from tests.refkernels.support import BF16, F16, F32, Place, needs_nvrtc, normal, reference

M, N, K = 37, 75, 150
LEAVES = ("register", "interleaved", "cmma", "mma")
LOADERS = [
    *product(("sync_cyclic", "async_cyclic"), ("row_major", "column_major")),
    ("async_cooperative", None),
]
CHOICES = {
    "leaf": LEAVES,
    "loader": LOADERS,
    "left": ("rows", "columns"),
    "right": ("rows", "columns", "nvfp4 along k", "nvfp4 along n"),
    "tile": ("min", "max"),
    "stages": (1, 3),
}


def covering(cases):
    """A seeded few in which every two choices meet, as does every leaf, loader and kind of b."""

    def meetings(case):
        return {*combinations(enumerate(case), 2), (case[0], case[1][0], case[3][:5])}

    cases = random.Random(0).sample(cases, len(cases))
    missing, chosen = set().union(*map(meetings, cases)), []
    while missing:
        chosen.append(max(cases, key=lambda case: len(meetings(case) & missing)))
        missing -= meetings(chosen[-1])
    return chosen


def named(case):
    return "-".join(map(str, (case[0], *case[1], *case[2:]))).replace(" ", "_")


EVERY = list(product(*CHOICES.values()))
SAMPLE = covering(EVERY)
CASES = [
    pytest.param(case, id=named(case), marks=[] if case in SAMPLE else [pytest.mark.slow])
    for case in EVERY
]


def operand(card, shape, kind, dtype=F16):
    """On the host and on the card. Rows start on 16 bytes and end anywhere, with NaN after them."""
    values = normal(*shape, dtype=dtype)
    if kind.startswith("nvfp4"):
        sizes = 2.0 ** np.random.default_rng(0).integers(-2, 3, shape)
        q = la.quantize(values * sizes, axis=int(kind.endswith("n")), pad=True).to_tile_order()
        return q, card.put(q)
    rows = values if kind == "rows" else values.T
    padded = np.full((len(rows), rows.shape[1] + -rows.shape[1] % 8), np.nan, dtype)
    padded[:, : rows.shape[1]] = rows
    there = card.put(padded)[:, : rows.shape[1]]
    return values, there if kind == "rows" else there.T


def blueprint_of(case):
    leaf, (loader, order), _, _, tile, stages = case
    return rk.Staged(leaf=leaf, loader=loader, tiling_order=order, tile=tile, stages=stages)


@pytest.mark.parametrize("case", CASES)
def test_the_product(card, case):
    dtype = (F16, BF16)[EVERY.index(case) // 3 % 2]
    (a, left), (b, right) = (
        operand(card, (M, K), case[2], dtype),
        operand(card, (K, N), case[3], dtype),
    )
    around = card.put(np.full((M + 2, N + 2), -7, F32))
    options = {"out": around[1:-1, 1:-1], "strategy": blueprint_of(case), "device": card.device}
    rk.matmul(left, right, **options)
    y = card.get(around)
    card.assert_close(y[1:-1, 1:-1], reference(a, b), K)
    y[1:-1, 1:-1] = -7
    assert (y == -7).all()


@pytest.mark.sanitize
@pytest.mark.parametrize("leaf", LEAVES)
@pytest.mark.parametrize(("loader", "decode"), [("sync_cyclic", "leaf"), ("async_cyclic", "stage")])
def test_either_loader_can_decode_in_the_other_place(card, leaf, loader, decode):
    (a, left), (b, right) = operand(card, (9, K), "rows"), operand(card, (K, 20), "nvfp4 along k")
    blueprint = rk.Staged(leaf=leaf, loader=loader, decode=decode, tile="min", stages=2)
    card.assert_close(
        card.matmul(left, right, out_dtype=F32, strategy=blueprint), reference(a, b), K
    )
    plan = rk.plan(left, right, out_dtype=F32, strategy=blueprint, device=card.device)
    assert ("decoded into the stage" in str(plan)) == (decode == "stage")


@needs_nvrtc
@pytest.mark.skipif(not nvdisasm(), reason="nvdisasm is not installed")
@pytest.mark.parametrize(
    ("case", "arch"),
    [
        pytest.param(
            case, arch, id=f"{named(case)}-{arch}", marks=[pytest.mark.slow] * (i % 7 != j)
        )
        for i, case in enumerate(SAMPLE)
        for j, arch in enumerate(BY_ARCH)
        if arch != "sm_75" or (case[0] != "mma" and case[1][0] == "sync_cyclic")
    ],
)
def test_nothing_spills_and_each_architecture_gives_the_product(case, arch):
    place = Place(f"emulator:{arch}")
    (a, left), (b, right) = operand(place, (M, 520), case[2]), operand(place, (520, 20), case[3])
    options = {"out_dtype": F32, "strategy": blueprint_of(case)}
    assert (
        disassemble(rk.plan(left, right, device=place.device, **options).kernels[0].cubin).spills
        == 0
    )
    place.assert_close(place.matmul(left, right, **options), reference(a, b), 520)


@needs_nvrtc
@pytest.mark.parametrize("case", [case for case in SAMPLE if case[0] == "mma"], ids=named)
def test_the_mma_leaf_has_no_bank_conflicts(case):
    place, y = Place("emulator:sm_90"), np.empty((M, N), F32)
    (_, left), (_, right) = operand(place, (M, K), case[2]), operand(place, (K, N), case[3])

    def conflicts(blueprint):
        plan = rk.plan(left, right, out=y, strategy=blueprint, device=place.device)
        return emulate(plan, left, right, y).bank_conflicts

    assert conflicts(blueprint_of(case)) == 0
    if case[1][1] and case[4] == "max":
        assert conflicts(replace(blueprint_of(case), swizzle=False)) > 0


@needs_nvrtc
@pytest.mark.parametrize(
    "strategy",
    [
        "block_scaled",
        *(rk.Staged(leaf="block_scaled", loader=name, tile="min") for name in dict(LOADERS)),
    ],
    ids=str,
)
def test_the_block_scaled_leaf(strategy):
    place = Place("emulator:sm_120")
    a, b = (
        operand(place, (330, M), "nvfp4 along k")[0].T,
        operand(place, (330, N), "nvfp4 along k")[0],
    )
    b = replace(b, tensor_scale=np.arange(1, N + 1, dtype=F32)[None], divides=True)
    (kernel,) = rk.plan(a, b, strategy=strategy, device=place.device).kernels
    assert kernel.arch == "sm_120a"
    assert "block_scale.scale_vec::4X" in kernel.ptx
    assert not nvdisasm() or disassemble(kernel.cubin).spills == 0
    place.assert_close(place.matmul(a, b, strategy=strategy), reference(a, b), 330)
    assert "block_scaled" not in str(rk.plan(a, b, device=place.device))
    with pytest.raises(rk.MatmulError, match="needs sm_120 or sm_121, and this is sm_90"):
        rk.plan(a, b, strategy=strategy, device="H100")


def test_the_block_scaled_leaf_holds_what_the_atoms_say():
    leaf, atoms = leaf_of("block_scaled", 64, 4), la.atoms
    assert la.same_addresses(leaf.operands[0], atoms.MMA_M16N8K64_A)
    assert (leaf.scales[0].offsets() == 16 * atoms.MMA_M16N8K64_A_SCALES.offsets()).all()
    for ours, atom, step in [
        (leaf.operands[1], atoms.MMA_M16N8K64_B, 1),
        (leaf.scales[1], atoms.MMA_M16N8K64_B_SCALES, 16),
    ]:
        k, n = np.divmod(atom.offsets(), 8)
        assert (ours.offsets() == np.hstack([64 * (n + half) + step * k for half in (0, 8)])).all()
