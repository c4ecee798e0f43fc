"""Inferring, naming and refusing blueprints. Nothing is compiled."""

from dataclasses import replace

import pytest

import layoutalg as la
import refkernels as rk
from refkernels.hardware import CARDS
from tests.refkernels.support import F16, F32

X, Q = rk.placeholder((256, 256), F16), rk.placeholder((256, 256), "nvfp4")
FLOATS = rk.placeholder((256, 256), F32)


def inferred(strategy, a=X, b=X, card="H100"):
    return rk.plan(a, b, strategy=strategy, device=card).strategy


@pytest.mark.parametrize(
    ("name", "leaf", "loader"),
    [
        ("matmul_simple_unit", "register", "sync_cyclic"),
        ("matmul_simple_unit_min_tile_size", "register", "sync_cyclic"),
        ("matmul_simple_unit_max_tile_size", "register", "sync_cyclic"),
        *(
            (f"matmul_simple_barrier_{loader}_{leaf}{suffix}", leaf, f"async_{loader}")
            for loader in ("cooperative", "cyclic")
            for leaf in ("cmma", "mma")
            for suffix in ("", "_multi_rows")
        ),
        ("matmul_simple_tma_wgmma", "wgmma", "tma"),
        ("matmul_interleaved", "interleaved", "sync_cyclic"),
        ("matmul_interleaved_multi_rows", "interleaved", "sync_cyclic"),
    ],
)
def test_the_names_are_stable(name, leaf, loader):
    blueprint = inferred(name)
    assert (blueprint.leaf, blueprint.loader, blueprint.stages) == (leaf, loader, 1)
    assert blueprint.name.endswith("_forced")
    assert name.startswith(blueprint.name.removesuffix("_forced"))
    if name.endswith("_multi_rows"):
        assert blueprint.partition[0] == 2 * inferred(name.removesuffix("_multi_rows")).partition[0]
    with pytest.raises(rk.MatmulError, match="pass the Staged itself"):
        inferred(blueprint.name)


@pytest.mark.parametrize(
    "name", [n for n in rk.strategy_names() if n.startswith(("matmul", "staged"))]
)
def test_an_inferred_blueprint_fits_and_gives_the_same_kernel_when_forced(name):
    card = "H100" if "wgmma" in name else "RTX 5090"  # which has the least shared memory
    plan = rk.plan(X, Q.T, strategy=name, device=card)
    again = rk.plan(X, Q.T, strategy=eval(repr(plan.strategy), vars(rk)), device=card)
    assert again.strategy == plan.strategy
    assert again.kernels[0].source == plan.kernels[0].source
    assert plan.kernels[0].shared_mem <= CARDS[card].shared_per_block


@pytest.mark.parametrize(
    ("a", "b", "size", "tile", "partition", "stage"),
    [
        (FLOATS, FLOATS, "max", (4, 4, 4), (2, 2, 2), (16, 16)),
        (FLOATS, FLOATS, "min", (1, 4, 4), (4, 2, 4), (8, 8)),
        (FLOATS.T, FLOATS, "min", (4, 4, 1), (2, 2, 8), (8, 8)),
        (FLOATS.T, FLOATS.T, "min", (4, 4, 4), (2, 2, 2), (8, 8)),
        (rk.placeholder((1, 256), F32), FLOATS, "min", (1, 4, 4), (1, 1, 4), (2, 16)),
    ],
)
def test_the_simple_unit_routine_halved_to_fit_the_registers(a, b, size, tile, partition, stage):
    blueprint = inferred(f"matmul_simple_unit_{size}_tile_size", a, b)
    assert (blueprint.tile, blueprint.partition, blueprint.stage) == (tile, partition, stage)
    assert blueprint.tiling_order == ("column_major", "row_major")


def test_only_what_was_not_given_shrinks_to_fit():
    large = rk.placeholder((4096, 4096), F16)
    assert inferred("staged", large, large, "H100").tile == (64, 64, 64)
    assert inferred("staged", large, large, "RTX 4090").tile == (64, 64, 32)
    assert inferred(rk.Staged(leaf="cmma", tile=(16, 16, 256)), card="T4").tile == (16, 16, 256)


def test_the_floor_shrinks_to_small_matrices():
    small = rk.placeholder((1000, 4, 4), "float64")
    (kernel,) = rk.plan(small, small, device="H100").kernels
    assert (kernel.grid, kernel.block) == ((1000,), (32,))


def test_the_tiling_order_and_the_loader_are_only_layouts():
    blueprint = inferred(rk.Staged(leaf="mma", tile="min", tiling_order="row_major"))
    first, *others = (
        rk.plan(X, X, strategy=each, device="H100").kernels[0].source.split('#line 1 "staged.cu"')
        for each in (
            blueprint,
            replace(blueprint, tiling_order="column_major"),
            replace(blueprint, loader="async_cyclic"),
        )
    )
    assert all(prelude != first[0] and code == first[1] for prelude, code in others)


def test_each_operand_has_its_own_loader_and_tiling_order():
    asked = rk.Staged(leaf="mma", loader=["tma", "sync_cyclic"], tiling_order=("row_major", None))
    assert asked.name == "matmul_simple_tma_and_cyclic_mma_forced"
    plan = rk.plan(X, X, strategy=asked, device="H100")
    assert plan.strategy.tiling_order == ("row_major", "row_major")
    _, left, right = plan.kernels[0].notes
    assert left.startswith("left: copied by TMA")
    assert right.startswith("right: copied through registers")
    assert rk.Staged(loader=("tma", "tma")) == rk.Staged(loader="tma")


MMA = {"leaf": "mma", "tile": (16, 16, 16), "partition": (1, 1, 1), "stage": (2, 2)}
WGMMA = {"leaf": "wgmma", "tile": (64, 16, 16)}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"tile": (8, 16, 16)}, r"tile \(8, 16, 16\) is not whole steps .* \(16, 16, 16\)"),
        ({"leaf": "interleaved"}, r"not whole steps of the interleaved leaf, \(1, 1, 32\)"),
        ({"stage": (8, 8)}, "makes 2048 threads"),
        ({"leaf": "register"}, "makes 4 threads"),
        ({"partition": (8, 8, 1)}, "512 of them for sums, and each of 128 threads can have 255"),
        ({"partition": (1, 1, 32), "stages": 4}, "need 262144 bytes .* has 232448"),
        ({"loader": "async_cooperative", "swizzle": True}, "fills a plain stage"),
        ({"loader": "async_cooperative", "tiling_order": "row_major"}, "fills a plain stage"),
        ({"loader": "async_cooperative", "decode": "stage"}, "keeps codes as they are stored"),
        ({"loader": "async_cyclic", "decode": "leaf"}, "a tile's rows of the right operand have 8"),
        ({"leaf": "cmma", "swizzle": True}, "cannot read a swizzled stage"),
        ({"swizzle": la.Swizzle(2, 2, 3, unit_bits=8)}, "whole runs of 16 bytes"),
        ({"leaf": "wmma"}, "leaf must be one of"),
        ({"loader": ("tma", "async")}, "loader must be one of .* not 'async'"),
        ({"loader": ("tma", "tma", "tma")}, "loader must be one of"),
        ({"leaf": "wgmma"}, r"not whole steps of the wgmma leaf, \(64, 16, 16\)"),
        (WGMMA | {"tile": (64, 16, 128)}, "rows of 32, 64 or 128 bytes, .* have 256"),
        (WGMMA | {"swizzle": False}, "swizzled tiles, and swizzle=False has none"),
        (
            WGMMA | {"swizzle": la.atoms.SWIZZLE_128B},
            "rows of 32 bytes, wgmma knows Swizzle.bits=1",
        ),
        (WGMMA | {"loader": "async_cooperative"}, "async_cooperative has none"),
        (WGMMA | {"decode": "leaf"}, "pass decode='stage'"),
        ({"loader": "tma", "decode": "leaf"}, "have 128 in rows of 8"),
        ({"tile": (16, 48, 16)}, "3 powers of two up to 1024"),
        ({"stage": (2, 2, 1)}, "2 powers of two"),
        ({"stages": 0}, "from 1 to 8"),
        ({"tiling_order": "z"}, "tiling_order must be one of"),
    ],
)
def test_an_invalid_blueprint_is_refused_with_the_numbers(change, cause):
    with pytest.raises(rk.MatmulError, match=cause):
        inferred(rk.Staged(**MMA | change), X, Q.T)


@pytest.mark.parametrize(
    ("strategy", "a", "b", "card", "cause"),
    [
        ("staged", X, X, "T4", "needs sm_80"),
        ("matmul_simple_barrier_cyclic_unit", X, X, "T4", "async_cyclic needs sm_80"),
        ("matmul_simple_tma_mma", X, X, "A100", "tma needs sm_90"),
        ("matmul_simple_tma_wgmma", X, X, "B200", "wgmma needs sm_90, and this card is sm_100"),
        ("matmul_simple_tma_mma", X, rk.placeholder((256, 20), F16), "H100", "strides of whole 16"),
        ("staged", FLOATS, X, "H100", "no one type holds float32 and float16"),
        ("block_scaled", X, Q.T, "RTX 5090", "two nvfp4 operands"),
        (
            "matmul_simple_barrier_cyclic_mma",
            X,
            rk.placeholder((256, 20), F16),
            "H100",
            "runs of 8;",
        ),
    ],
)
def test_what_a_card_or_an_operand_rules_out(strategy, a, b, card, cause):
    with pytest.raises(rk.MatmulError, match=cause):
        inferred(strategy, a, b, card)
