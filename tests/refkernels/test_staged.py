"""Every leaf under every loader, on the emulator and on a GPU.

CI takes a sample in which every two choices meet. `pytest -m slow` takes 600 combinations more.
"""

import random
from itertools import combinations, product
from typing import NamedTuple

import numpy as np
import pytest

import layoutalg as la
import refkernels as rk
from refkernels.bench.sass import disassemble, nvdisasm
from refkernels.hardware import BY_ARCH
from refkernels.kernels.tiles.leaves import leaf_of
from refkernels.kernels.tiles.streams import LOADERS
from tests.refkernels.support import BF16, F16, F32, Place, emulate, needs_nvrtc, normal, reference

M, N, K = 37, 75, 150
LEAVES = ("register", "interleaved", "cmma", "mma", "wgmma")
ORDERS = ("row_major", "column_major")
LEAST_ARCH = {"mma": 80, "async_cyclic": 80, "async_cooperative": 80, "tma": 90}


class Case(NamedTuple):
    leaf: str
    left_loader: str
    right_loader: str
    orders: int
    left: str
    right: str
    tile: str
    stages: int

    def __str__(self):
        return "-".join(map(str, self)).replace(" ", "_")

    @property
    def blueprint(self):
        loaders = self.left_loader, self.right_loader
        orders = [
            None if loader == "async_cooperative" else order
            for loader, order in zip(loaders, ORDERS[:: self.orders], strict=True)
        ]
        return rk.Staged(
            leaf=self.leaf, loader=loaders, tiling_order=orders, tile=self.tile, stages=self.stages
        )

    def runs_on(self, arch):
        capability = BY_ARCH[arch].capability
        least = max(LEAST_ARCH.get(choice, 75) for choice in self)
        return capability == 90 if self.leaf == "wgmma" else capability >= least


def covering(cases):
    """A few of them in which every two choices meet."""
    meetings = {case: {*combinations(enumerate(case), 2)} for case in cases}
    missing, chosen = set().union(*meetings.values()), []
    while missing:
        chosen.append(max(cases, key=lambda case: len(meetings[case] & missing)))
        missing -= meetings[chosen[-1]]
    return chosen


RIGHT = "rows", "columns", "nvfp4 along k", "nvfp4 along n"
EVERY = product(LEAVES, LOADERS, LOADERS, (1, -1), RIGHT[:2], RIGHT, ("min", "max"), (1, 3))
SERVED = [Case(*each) for each in EVERY if each[:3:2] != ("wgmma", "async_cooperative")]
MANY = random.Random(0).sample(SERVED, 600)
SAMPLE = covering(MANY)
CASES = [
    pytest.param(case, id=str(case), marks=[] if case in SAMPLE else [pytest.mark.slow])
    for case in MANY
]


def require(card, a, b, strategy):
    """Skip what the GPU at hand cannot run."""
    try:
        rk.plan(a, b, strategy=strategy, device=card.device)
    except rk.MatmulError as error:
        if card.cupy is None or "needs sm_" not in str(error):
            raise
        pytest.skip(str(error))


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


@pytest.mark.parametrize("case", CASES)
def test_the_product(card, case):
    dtype = (F16, BF16)[MANY.index(case) % 2]
    (a, left), (b, right) = (
        operand(card, (M, K), case.left, dtype),
        operand(card, (K, N), case.right, dtype),
    )
    require(card, left, right, case.blueprint)
    around = card.put(np.full((M + 2, N + 2), -7, F32))
    options = {"out": around[1:-1, 1:-1], "strategy": case.blueprint, "device": card.device}
    if case.leaf == "mma" and card.cupy is None:  # the same run also counts bank conflicts
        report = emulate(rk.plan(left, right, **options), left, right, options["out"])
        assert report.bank_conflicts == 0
    else:
        rk.matmul(left, right, **options)
    y = card.get(around)
    card.assert_close(y[1:-1, 1:-1], reference(a, b), K)
    y[1:-1, 1:-1] = -7
    assert (y == -7).all()


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("leaf", "loader", "decode"),
    [
        ("register", "sync_cyclic", "leaf"),
        ("interleaved", "async_cyclic", "stage"),
        ("cmma", "sync_cyclic", "leaf"),
        ("mma", "async_cyclic", "stage"),
        ("mma", "tma", "leaf"),
        ("wgmma", "tma", "stage"),
    ],
)
def test_codes_are_decoded_where_the_blueprint_says(card, leaf, loader, decode):
    (a, left), (b, right) = operand(card, (9, K), "rows"), operand(card, (K, 20), "nvfp4 along k")
    blueprint = rk.Staged(leaf=leaf, loader=loader, decode=decode, tile="min", stages=2)
    require(card, left, right, blueprint)
    card.assert_close(
        card.matmul(left, right, out_dtype=F32, strategy=blueprint), reference(a, b), K
    )
    plan = rk.plan(left, right, out_dtype=F32, strategy=blueprint, device=card.device)
    assert ("decoded into the stage" in str(plan)) == (decode == "stage")


@pytest.mark.parametrize(
    ("tile", "right"),
    [
        ((64, 128, 64), "columns"),
        ((128, 16, 16), "columns"),
        ((64, 64, 16), "rows"),
        ((64, 16, 32), "rows"),
    ],
)
def test_wgmma_reads_tiles_under_each_swizzle_in_a_ring_that_wraps(card, tile, right):
    (a, left), (b, there) = operand(card, (M, K), "rows"), operand(card, (K, N), right)
    blueprint = rk.Staged(leaf="wgmma", loader="tma", tile=tile, stage=(1, 2), stages=2)
    require(card, left, there, blueprint)
    y = card.matmul(left, there, out_dtype=F32, strategy=blueprint)
    card.assert_close(y, reference(a, b), K)


def test_tma_takes_any_float_in_batches_that_broadcast(gpu):
    a, b = normal(2, 1, 5, 24, dtype=np.float64), normal(3, 24, 12, dtype=F32)
    blueprint = rk.Staged(loader="tma", tile=(4, 4, 8), partition=(1, 1, 2), stage=(2, 16))
    require(gpu, gpu.put(a), gpu.put(b), blueprint)
    gpu.assert_close(gpu.matmul(a, b, out_dtype=F32, strategy=blueprint), reference(a, b), 24)


@needs_nvrtc
@pytest.mark.parametrize(("card", "wait"), [("A100", "test_wait"), ("H100", "try_wait")])
def test_the_barrier_loaders_wait_on_an_mbarrier(card, wait):
    x, loaders = rk.placeholder((64, 64), F16), ("async_cyclic", "async_cooperative")
    blueprint = rk.Staged(leaf="mma", loader=loaders, tile=(16, 16, 16), stage=(1, 1))
    (kernel,) = rk.plan(x, x, strategy=blueprint, device=card).kernels
    assert "cp.async.mbarrier.arrive" in kernel.ptx
    assert f"mbarrier.{wait}" in kernel.ptx
    assert "wait_group" not in kernel.ptx


def on_each_architecture():
    """CI takes one case on each."""
    oldest = [case._replace(left_loader=LOADERS[0], right_loader=LOADERS[0]) for case in SAMPLE]
    for j, arch in enumerate(BY_ARCH):
        cases = [case for case in (oldest if arch == "sm_75" else SAMPLE) if case.runs_on(arch)]
        for i, case in enumerate(dict.fromkeys(cases)):
            marks = [] if i == j else [pytest.mark.slow]
            yield pytest.param(case, arch, id=f"{case}-{arch}", marks=marks)


@needs_nvrtc
@pytest.mark.skipif(not nvdisasm(), reason="nvdisasm is not installed")
@pytest.mark.parametrize(("case", "arch"), list(on_each_architecture()))
@pytest.mark.sampled(2)
def test_nothing_spills_and_each_architecture_gives_the_product(case, arch):
    place = Place(f"emulator:{arch}")
    (a, left), (b, right) = (
        operand(place, (M, 520), case.left),
        operand(place, (520, 20), case.right),
    )
    options = {"out_dtype": F32, "strategy": case.blueprint}
    assert (
        disassemble(rk.plan(left, right, device=place.device, **options).kernels[0].cubin).spills
        == 0
    )
    place.assert_close(place.matmul(left, right, **options), reference(a, b), 520)


@needs_nvrtc
def test_without_its_swizzle_the_mma_leaf_has_bank_conflicts():
    x, y = normal(16, 64), np.empty((16, 16), F32)
    blueprint = rk.Staged(leaf="mma", tile=(16, 16, 64), stage=(1, 1), swizzle=False)
    plan = rk.plan(x, x.T, out=y, strategy=blueprint, device="emulator:sm_90")
    assert emulate(plan, x, x.T, y).bank_conflicts > 0


def test_the_block_scaled_leaf_holds_what_the_atoms_say():
    leaf, atoms = leaf_of("block_scaled"), la.atoms
    assert la.same_addresses(leaf.operands[0], atoms.MMA_M16N8K64_A)
    assert (leaf.scales[0].offsets() == 16 * atoms.MMA_M16N8K64_A_SCALES.offsets()).all()
    for ours, atom, step in [
        (leaf.operands[1], atoms.MMA_M16N8K64_B, 1),
        (leaf.scales[1], atoms.MMA_M16N8K64_B_SCALES, 16),
    ]:
        k, n = np.divmod(atom.offsets(), 8)
        assert (ours.offsets() == np.hstack([64 * (n + half) + step * k for half in (0, 8)])).all()
