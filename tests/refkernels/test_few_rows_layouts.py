"""What the kernel's layouts prove, and what its machine code costs."""

import numpy as np
import pytest

import layoutalg as la
import refkernels as rk
from refkernels.bench import random_weights, sass
from refkernels.bench.static import default_kernel
from refkernels.codegen.digits import Index
from refkernels.codegen.prelude import Prelude
from refkernels.compile.nvrtc import compile_source
from refkernels.dispatch import calls
from refkernels.hardware import CARDS
from refkernels.kernels.cuda.few_rows.choices import SPLITS
from refkernels.planning.plan import candidates
from refkernels.problem import Operand
from tests.refkernels.support import (
    F16,
    F32,
    ROUTES,
    emulate,
    integers,
    kernel_for,
    needs_nvdisasm,
    needs_nvrtc,
    normal,
    reference,
    weights,
)


@pytest.fixture
def fresh_plans():
    calls.forget_plans()
    yield
    calls.forget_plans()


@needs_nvdisasm
@pytest.mark.parametrize(("m", "most"), [(32, 3.09), (16, 2.84), (8, 2.55)])
@pytest.mark.sampled(3)
def test_the_budgets_on_sm_90(m, most):
    kernel = default_kernel(m, 8192, 8192)
    code = sass.disassemble(kernel.cubin)
    assert 2 < code.per_weight(kernel.schedule) <= most
    assert code.spills == 0
    assert all(".128" in text for text in code.instructions if text.startswith("LDGSTS."))


@needs_nvrtc
@pytest.mark.parametrize("m", [8, 32])
def test_each_sector_is_read_once_with_many_bytes_in_flight(m):
    x, q, y = normal(m, 2048), random_weights(128, 2048), np.empty((m, 128), F16)
    plan = rk.plan(x, q.T, strategy=rk.FewRows(warps=2), device="emulator:sm_90")
    report = emulate(plan, x, q, y)
    assert report.sectors_by_arg[1:3] == [q.packed.nbytes // 32, q.scales.nbytes // 32]
    assert report.bank_conflicts == 0
    assert report.bytes_in_flight >= 32 * 1024


@needs_nvrtc
@pytest.mark.parametrize("tile", [None, (128, 8)], ids=str)
@pytest.mark.parametrize("k", [48, 576, 768])
@pytest.mark.sampled(3)
def test_narrow_copies_have_no_bank_conflicts_either(k, tile):
    x, q, y = normal(9, k), weights(40, k, tile), np.empty((9, 40), F16)
    plan = rk.plan(x, q.T, strategy=rk.FewRows(), device="emulator:sm_90")
    assert emulate(plan, x, q, y).bank_conflicts == 0


def test_tiles_differ_only_in_the_generated_prelude():
    sources = [
        rk.plan(normal(8, 512), weights(64, 512, tile).T, device="emulator:sm_90").kernels[0].source
        for tile in (None, (128, 8), (64, 8), (32, 4))
    ]
    assert len(set(sources)) == 4
    assert len({source.partition('#line 1 "few_rows.cu"')[2] for source in sources}) == 1


def test_each_size_of_slice_has_one_source():
    sources = {m: kernel_for(m, 6144, 4096, None).source for m in (1, 2, 8, 9, 16, 17, 24, 25, 32)}
    assert len(set(sources.values())) == 4
    assert (
        kernel_for(64, 512, 512, rk.FewRows()).source
        == kernel_for(999, 512, 512, rk.FewRows()).source
    )


@pytest.mark.parametrize("m", [8, 32, 64])
def test_autotune_tries_clusters_no_split_and_dependent_launch(m):
    x, w = rk.placeholder((m, 8192), F16), rk.placeholder((8192, 8192), "nvfp4", tile=(128, 8))
    plans = list(candidates(rk.plan(x, w.T, device="H100")._product, "H100", CARDS["H100"]))
    kind = rk.FewRows if m <= 32 else rk.ManyRows
    kernels = [plan.kernels[-1] for plan in plans if isinstance(plan.strategy, kind)]
    splits = {(each.schedule.cluster > 1, each.schedule.ways > 1) for each in kernels}
    assert splits >= {(False, False), (True, False), (False, True)}
    assert [each.dependent for each in kernels].count(True) == 1
    assert not plans[0].kernels[-1].dependent


@needs_nvdisasm
@pytest.mark.parametrize(("n", "k"), [(3584, 18944), (3000, 4000)])
@pytest.mark.sampled(2)
def test_the_largest_slices_do_not_spill(n, k):
    assert sass.disassemble(kernel_for(32, n, k, None).cubin).spills == 0


@needs_nvdisasm
def test_a_cluster_publishes_its_sums_with_a_fence_of_its_own_memory_alone():
    code = sass.disassemble(
        kernel_for(8, 512, 1024, rk.FewRows(warps=4, blocks=2)).cubin
    ).instructions
    assert [text for text in code if text.startswith("MEMBAR")] == [
        "MEMBAR.ALL.CTA",
        "MEMBAR.ALL.GPU",
    ]


@needs_nvdisasm
@pytest.mark.parametrize("card", ["B200", "RTX 5090"])
@pytest.mark.sampled(2)
def test_blackwell_converts_the_codes_itself(card):
    loop = sass.disassemble(kernel_for(8, 8192, 8192, None, card).cubin).inner_loop
    assert len(loop) / (8 * sum("MMA" in text for text in loop)) <= 1.7


def test_a_corrupted_atom_is_refused(monkeypatch, fresh_plans):
    lanes, values = la.atoms.MMA_M16N8K16_B.dims
    monkeypatch.setattr(la.atoms, "MMA_M16N8K16_B", la.assemble([lanes, values[::-1]]))
    with pytest.raises(la.LayoutError, match="x_from does not access aligned runs of 8"):
        rk.plan(normal(8, 128), weights(8, 128).T, device="emulator:sm_90")


@needs_nvrtc
def test_a_corrupted_atom_that_passes_the_proofs_changes_the_result(monkeypatch, fresh_plans):
    lanes, values = la.atoms.MMA_M16N8_C.dims
    monkeypatch.setattr(la.atoms, "MMA_M16N8_C", la.assemble([lanes, values[::-1]]))
    x, q = integers(8, 16, 128)
    assert not np.array_equal(
        rk.linear(x, q, out_dtype=F32, device="emulator:sm_90"), reference(x, q.T)
    )


def test_the_proofs_refuse_bad_accesses():
    def lanes(stride):
        return Index.of(la.assemble([[(32, stride)], [(4, 1)]]), "lane value")

    stored = Operand("a", la.Layout.row_major((128,)), "float32", 16)
    with pytest.raises(la.LayoutError, match="bank conflicts"):
        Prelude().in_shared("to", lanes(8), 32)
    with pytest.raises(la.LayoutError, match="aligned runs"):
        Prelude().in_shared("to", lanes(6), 32)
    with pytest.raises(la.LayoutError, match="does not cover"):
        Prelude().in_global("x", stored, [256], lanes(8))
    with pytest.raises(la.LayoutError, match="not stored in vectors"):
        Prelude().in_global("x", Operand("a", stored.layout, "float32", 8), [128], lanes(4))


@pytest.mark.parametrize("split", SPLITS, ids=str)
def test_two_blocks_fit_on_a_hopper_multiprocessor(split):
    for m in (1, 16, 32):
        assert CARDS["H100"].blocks_that_fit(kernel_for(m, 8192, 16384, split).shared_mem) == 2


@needs_nvrtc
def test_no_offset_wraps_at_32_bits():
    m, n, k = 16385, 131072, 131072
    kernel = kernel_for(m, n, k, rk.FewRows())
    probe = """
    extern "C" __global__ void probe(long long* out, unsigned m) {
      const Thread t = {GROUPS - 1, 0, threadIdx.x / 32, threadIdx.x % 32};
      long long* mine = out + 4 * threadIdx.x;
      mine[0] = weights_at(t, STEPS - 1, WEIGHT_COPIES - 1);
      mine[1] = scales_at(t, STEPS / BATCH - 1, SCALE_COPIES - 1);
      mine[2] = x_start(0, m - 1) + x_at(t, STEPS - 1, X_COPIES - 1, 0);
      mine[3] = y_start(0, m - 1) + y_at(t);
    }"""
    ptx = compile_source(kernel.source + probe, "compute_90").ptx
    out = np.zeros((256, 4), np.int64)
    rk.emulator.run(ptx, (1,), (256,), (out, np.uint32(m)), kernel="probe")
    assert out.max(0).tolist() == [n * k // 2 - 16, n * k // 16 - 16, 2 * m * k - 16, 2 * m * n - 2]


@pytest.mark.parametrize("card", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("strategy", ROUTES)
def test_the_last_row_of_a_huge_output(card, strategy):
    card.require(strategy)
    x, q = integers(16385, 131072, 16)
    y = rk.linear(card.put(x), card.put(q), strategy=strategy)
    assert np.array_equal(y[-1].get(), reference(x[-1], q.T))
