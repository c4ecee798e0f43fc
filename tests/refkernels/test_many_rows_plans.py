"""The many-rows kernel's plans, its machine code, and faults planted in it."""

import re
from itertools import product

import numpy as np
import pytest

import layoutalg as la
import refkernels as rk
from refkernels.bench import random_weights, sass
from refkernels.bench.static import LAYERS, ROWS, default_kernel
from refkernels.codegen.tensor_maps import tensor_map
from refkernels.compile.nvrtc import compile_source
from refkernels.emulator import KernelFault
from tests.refkernels.support import (
    BF16,
    F16,
    emulate,
    integers,
    kernel_for,
    needs_nvdisasm,
    needs_nvrtc,
    normal,
    stacked,
)


def test_tile_order_gives_the_map_of_words_in_tiles():
    words = la.recast(la.tile_order.rows_read(512, 1024, (128, 8), 4), 4, 32)
    boxes, stated = (
        tensor_map("w", words, 4, (256, 16)),
        la.tile_order.words_in_tiles(512, 1024, (128, 8)),
    )
    assert boxes.box == (16, 1, 8, 32)
    assert sorted(zip(boxes.shape, (4, *boxes.strides), strict=True)) == sorted(
        zip(stated.shape, la.to_strides(stated, 4), strict=True)
    )


@pytest.mark.parametrize(
    "sizes", [(8, 32, 72, 136, 272, 512), pytest.param(ROWS, marks=pytest.mark.slow)], ids=len
)
def test_the_card_is_filled_at_any_m_and_not_with_traffic(sizes):
    fills = np.zeros((len(sizes), len(LAYERS)))
    for (i, m), (j, (n, k)) in product(enumerate(sizes), enumerate(LAYERS)):
        schedule = default_kernel(m, n, k).schedule
        fills[i, j] = schedule.fill(m * n * k, 132)
        assert schedule.partial_bytes < n * k * 9 / 16 / 4
        assert -(-m // schedule.rows) == -(-m // 128)
    assert fills.mean(1).min() >= 0.85
    assert fills.mean() >= 0.91


def test_a_weight_has_few_binaries():
    w, sizes = rk.placeholder((4096, 4096), "nvfp4", tile=(128, 8)), (1, *ROWS, 1500, 9000)
    plans = [rk.plan(rk.placeholder((m, 4096), BF16), w.T, device="H100") for m in sizes]
    assert len({kernel.source for plan in plans for kernel in plan.kernels}) <= 14


def test_only_an_x_that_is_strided_along_k_is_copied_first():
    w = rk.placeholder((256, 200), "nvfp4", tile=(128, 8))
    for x, launches in ((normal(40, 200), 1), (normal(40, 201)[:, 1:], 1), (normal(200, 40).T, 2)):
        assert len(rk.plan(x, w.T, device="H100").kernels) == launches


@pytest.mark.parametrize(
    ("tiling", "message"),
    [
        (rk.ManyRows(resident=2), "at most 64 rows by 128 lines"),
        (rk.ManyRows(blocks=2), "neither arrange=True nor clusters"),
        (rk.ManyRows(arrange=True), "neither arrange=True nor clusters"),
    ],
)
def test_a_blueprint_that_cannot_run_is_declined(tiling, message):
    x, q, ids = normal(4, 128), rk.placeholder((2, 8, 128), "nvfp4"), np.zeros((4, 1), np.int32)
    with pytest.raises(rk.MatmulError, match=message):
        rk.plan(x, q.T, experts=ids, strategy=tiling, device="H100")


@needs_nvdisasm
@pytest.mark.parametrize(
    ("m", "n", "k", "most"),
    [
        (128, 4096, 4096, 4.14),
        (64, 8192, 8192, 2.97),
        (128, 8192, 8192, 3.25),
        (512, 8192, 8192, 2.65),
    ],
)
@pytest.mark.sampled(4)
def test_the_machine_code(m, n, k, most):
    # Compiling fails if the assembler serialises wgmma or ignores setmaxnreg.
    kernel = default_kernel(m, n, k)
    code = sass.disassemble(kernel.cubin)
    assert len(code.producer_loops) == (3 if m <= 256 else 2)
    assert 2.5 < code.per_weight(kernel.schedule) <= most
    assert code.spills == 0
    assert not any(re.match(r"STG\S*\.[US]16", text) for text in code.instructions)
    assert code.registers * 3 >= 504  # what setmaxnreg shares out


@needs_nvdisasm
@pytest.mark.slow
def test_two_resident_blocks_start_with_the_registers_that_they_share_out():
    code = sass.disassemble(
        kernel_for(64, 256, 256, rk.ManyRows(rows=64, lines=128, resident=2)).cubin
    )
    assert (code.registers * 3, code.spills) == (64 + 2 * 88, 0)


@pytest.mark.slow
@pytest.mark.parametrize(("n", "k"), [*LAYERS, (3584, 18944)])
def test_no_default_plan_spills(n, k):
    binaries = {default_kernel(m, n, k).cubin for m in (*ROWS, 1024)}
    assert not any(sass.disassemble(cubin).spills for cubin in binaries)


@needs_nvrtc
@pytest.mark.parametrize(("scheme", "lines"), [("nvfp4", 256), ("mxfp4", 128)])
def test_each_sector_is_read_once_and_no_bank_conflicts(scheme, lines):
    tiling = rk.ManyRows(rows=16, lines=lines, split=False)
    x, q = normal(16, 1024, dtype=BF16), random_weights(lines, 1024, scheme)
    plan = rk.plan(x, q.T, strategy=tiling, device="emulator:sm_90")
    report = emulate(plan, x, q, np.empty((16, lines), BF16))
    assert report.sectors_by_arg[1:3] == [q.packed.nbytes // 32, q.scales.nbytes // 32]
    assert report.bank_conflicts == 0


@needs_nvrtc
def test_an_idle_expert_is_not_read_and_a_busy_one_once(reports):
    q, ids = stacked(4, 128, 512), np.int32([[1, 3]] * 16)
    tiling = rk.ManyRows(rows=16, lines=128)
    rk.grouped_linear(normal(16, 512), q, ids, strategy=tiling, device="emulator:sm_90")
    _, (_, codes, scales, *_) = (report.sectors_by_arg for report in reports)
    assert (32 * codes, 32 * scales) == (q.packed.nbytes / 2, q.scales.nbytes / 2)


@needs_nvrtc
def test_serialised_wgmma_fails_to_compile():
    source = kernel_for(16, 128, 128, rk.ManyRows(rows=16, lines=128)).source
    with pytest.raises(rk.CompileError, match="C75"):
        compile_source(
            source.replace("    commit_wgmmas();", "commit_wgmmas(); sums[0][0] += 1;"), "sm_90a"
        )


@needs_nvrtc
@pytest.mark.parametrize("strategy", [rk.ManyRows(rows=16), "floor", "decode_first"], ids=str)
def test_no_offset_wraps_at_32_bits(strategy):
    m, n = 16385, 131072
    x, w = rk.placeholder((m, 128), F16), rk.placeholder((n, 128), "nvfp4", tile=(128, 8))
    kernel = rk.plan(x, w.T, out_dtype=BF16, strategy=strategy, device="H100").kernels[-1]
    last = {
        "many_rows": f"(y_start(0, {m - 1}) + vector_at({{0, 0, 7, 31}}, GROUPS - 1, 0)) / 2 + 7",
        "staged": f"Tensor_y::values_at({{{{}}, {m - 1}, {n - 1}}})",
        "finish": f"Sums::values_at({{0, {m - 1}, {n - 1}}})",
    }[kernel.name]
    probe = f'extern "C" __global__ void probe(long long* out) {{ *out = {last}; }}'
    ptx = compile_source(kernel.source + probe, kernel.arch.replace("sm", "compute")).ptx
    rk.emulator.run(ptx, (1,), (1,), (out := np.zeros(1, np.int64),), kernel="probe")
    assert out[0] == m * n - 1


@needs_nvrtc
@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("pipeline.wait_until_full();\n    multiply", "multiply", "(async|race)"),
        ("pipeline.wait_until_empty();\n      start_x", "start_x", "(race|async|undefined)"),
        ("full(), CODE_BYTES +", "full(), CODE_BYTES + 16 +", "deadlock"),
        ("arrive_after_copies(pipeline.full())", "arrive(pipeline.full())", "async"),
        ("SCALE_SLOTS = 16", "SCALE_SLOTS = 8", "(race|async)"),
        ("wait_for_copies<LAG>();", "wait_for_copies<LAG + 1>();", "async"),
        ("    publish_to_async_proxy();\n    arrive", "arrive", r"async.*no fence\.proxy\.async"),
        ("i < LAG; ++i) hand_over", "i < LAG - 1; ++i) hand_over", "deadlock"),
        ("  __syncthreads();  // nobody uses", "//", "race.*after its init"),
        ("sync_some_threads<CONSUMER_WARPS * 32>();", "", "(race|async)"),
        (
            "  sync_cluster<CLUSTER>();\n  const",
            "cluster_arrive_relaxed<2>(); cluster_wait<2>(); const",
            "race",
        ),
        ("__syncwarp();  // the last patch", "//", "race"),
        ("arrive.release;", "arrive.relaxed;", "race"),
    ],
)
@pytest.mark.sampled(4)
def test_faults_planted_in_the_kernel(plant, old, new, fault):
    plant("many_rows", old, new)
    in_cluster = old.startswith(("sync", "  sync", "arrive.release"))
    tiling = rk.ManyRows(rows=16, blocks=2 if in_cluster else 1, split=False)
    k = 256 if in_cluster or old.startswith(("__syncwarp", "i < LAG")) else 1536
    with pytest.raises(KernelFault, match=f"^{fault}") as caught:
        rk.linear(*integers(15, 40, k), strategy=tiling, device="emulator:sm_90")
    assert "many_rows.cu:" in caught.value.line
