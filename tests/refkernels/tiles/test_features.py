"""Each kind of tile, each leaf, and the arithmetic."""

import math

import numpy as np
import pytest

import layoutalg as la
import refkernels as rk
from tests.refkernels.support import BF16, F16, F32, Place, needs_nvrtc, normal
from tests.refkernels.tiles.kernels import (
    MATMUL,
    PRODUCT,
    assert_close,
    example,
    kernel,
    quantized,
    run,
    run_and_report,
    values,
)

pytestmark = needs_nvrtc
M, N, K = 37, 21, 160
THROUGH_SHARED = """Shared xs(x); Shared ws(w); Sums s(m, n);
  for (K k : K()) {
    copy(xs(m, k), x(m, k)), copy(ws(n, k), w(n, k));
    xs(m, k).wait(), ws(n, k).wait(), sync_shared();
    s.mma(xs(m, k), ws(n, k)), s.finish_products(), sync_shared();
  }
  y(m, n) = s;"""


def by_line(n, k):
    return la.concatenate([quantized(8, k), la.quantize(30 * normal(n - 8, k))]).to_tile_order()


@pytest.mark.parametrize("leaf", ["register", "interleaved", "cmma"])
def test_each_leaf_reads_global_memory(card, leaf):
    tile = {"M": 2, "N": 4, "K": 64} if leaf == "interleaved" else {"M": 16, "N": 32, "K": 32}
    x, w = normal(5, K), by_line(N, K)
    y = run(card, kernel(MATMUL, leaf=leaf, tile=tile, warps={"N": 2}), (x, w), (5, N))
    assert_close(y, values(x) @ values(w).T)


OPERANDS = {
    "floats": lambda n: normal(n, K),
    "columns": lambda n: normal(K, n).T,
    "nvfp4": lambda n: quantized(n, K).to_tile_order(),
    "by line": lambda n: by_line(n, K),
}


@pytest.mark.parametrize(
    ("leaf", "left", "left_loader", "right", "right_loader"),
    [
        ("mma", "floats", "async_cyclic", "by line", "async_cyclic"),
        ("mma", "floats", "tma", "nvfp4", "tma"),
        ("mma", "columns", "sync_cyclic", "nvfp4", "decode"),
        ("wgmma", "by line", "sync_cyclic", "columns", "tma"),
        ("cmma", "floats", "async_cyclic", "nvfp4", "decode"),
        ("register", "nvfp4", "decode", "by line", "sync_cyclic"),
    ],
)
def test_each_leaf_reads_shared_tiles(card, leaf, left, left_loader, right, right_loader):
    tile, warps = {"M": 64, "N": 32, "K": 32 if leaf == "register" else 128}, {"M": 4}
    shared = {"x": left_loader, "w": right_loader}
    product = kernel(THROUGH_SHARED, leaf=leaf, tile=tile, warps=warps, shared=shared, stages=2)
    x, w = OPERANDS[left](40), OPERANDS[right](24)  # the rows of "columns" start on 16 bytes
    y, report = run_and_report(card, product, (x, w), (40, 24))
    assert_close(y, values(x) @ values(w).T)
    if leaf == "mma":
        assert card.cupy or report.bank_conflicts == 0
        assert str(product).count("; 0 bank conflicts") == 2


@pytest.mark.sanitize
def test_mxfp4_stays_packed_in_a_shared_tile(card):
    shared, tile = {"x": "async_cyclic", "w": "async_cyclic"}, {"M": 32, "N": 16, "K": 256}
    x, w = normal(M, K, dtype=BF16), quantized(N, K, scheme="mxfp4")
    product = kernel(THROUGH_SHARED, tile=tile, warps={"M": 2}, shared=shared)
    y, report = run_and_report(card, product, (x, w), (M, N))
    assert_close(y, values(x) @ values(w).T)
    assert card.cupy or report.bank_conflicts == 0


def test_the_block_scaled_leaf(card):
    place = card if card.cupy else Place("emulator:sm_120")
    x, w, shared = quantized(M, K), by_line(N, K), {"x": "async_cyclic", "w": "sync_cyclic"}
    options = {"leaf": "block_scaled", "tile": {"M": 16, "N": 16, "K": 128}, "shared": shared}
    y = run(place, kernel(THROUGH_SHARED, **options), (x, w), (M, N))
    assert_close(y, values(x) @ values(w).T)


def test_sums_leave_through_a_shared_tile(card):
    body = """Shared ys(y); Sums s(n, m); for (K k : K()) s.mma(w(n, k), x(m, k));
      ys(m, n) = s; sync_shared(); copy(y(m, n), ys(m, n));"""
    x, w = normal(M, 32), quantized(24, 32)
    y = run(card, kernel(body, shared={"y": "sync_cyclic"}), (x, w), (M, 24))
    assert_close(y, values(x) @ values(w).T)


def test_rms_norm_and_a_low_rank_update_fuse_into_a_product(card):
    body = """Sums s(m, n); Sums low(m, R()); Rows squares(m);
      for (K k : K()) {
        Sums h(m, k);
        h = x(m, k), squares += (h * h).row_sum(), h *= gamma(k);
        s.mma(h, w(n, k)), low.mma(h, a(R(), k));
      }
      s.mma(low, b(n, R()));
      y(m, n) = s / sqrt(squares / K::extent());"""
    axes, tile = {"gamma": "K", "a": "R K", "b": "N R"} | PRODUCT, dict.fromkeys("MNKR", 16)
    inputs = normal(80), normal(8, 80), normal(N, 8), normal(M, 80), quantized(N, 80)
    y = run(card, kernel(body, axes, tile=tile), inputs, (M, N))
    gamma, a, b, x, w = map(values, inputs)
    assert_close(y, x * gamma / np.sqrt((x * x).mean(1, keepdims=True)) @ (w + b @ a).T, 1e-3)


def test_a_missing_barrier_is_the_emulators_to_find():
    racing = THROUGH_SHARED.replace(", sync_shared();\n    s.mma", ";\n    s.mma")
    shared, tile = dict.fromkeys("xw", "sync_cyclic"), {"M": 32, "N": 16, "K": 32}
    product = kernel(racing, tile=tile, warps={"M": 2}, shared=shared)
    with pytest.raises(rk.emulator.KernelFault):
        product(normal(M, 32), normal(N, 32), np.empty((M, N), F32))


def test_a_stage_cannot_lend_its_tensor_scale_to_another_matrix():
    body = "Shared ws(w); copy(ws(E(0), n, K()), w(E(expert), n, K()));"
    options = {"tile": dict.fromkeys("MNK", 16) | {"E": 1}, "shared": {"w": "decode"}}
    product = kernel(body, {"w": "E N K", "y": "M N"}, extras=", int expert", **options)
    w, y = la.stack(la.quantize(normal(N, 16) * size) for size in (1, 9)), np.empty((M, N), F32)
    product(w, y, 0)
    with pytest.raises(rk.emulator.KernelFault, match="choose its stage by 'in_stage'"):
        product(w, y, 1)


def test_products_with_different_tensor_scales_add_up_and_mm_and_reset_start_afresh(card):
    body = """Sums s(m, n);
      s.mma(x(m, K()), w(n, K())), s.reset(), s.mma(x(m, K()), w(n, K()));
      s.mm(x(m, K()), v(n, K()));
      for (K k : K()) s.mma(x(m, k), w(n, k)), s.mma(x(m, k), f(n, k)), s.mma(x(m, k), v(n, k));
      y(m, n) = s;"""
    x, w, v, f = normal(M, 64), quantized(N, 64), la.quantize(40 * normal(N, 64)), normal(N, 64)
    y = run(card, kernel(body, {"v": "N K", "f": "N K"} | PRODUCT), (v, f, x, w), (M, N))
    x, w, v, f = map(values, (x, w, v, f))
    assert_close(y, x[:, :32] @ v[:, :32].T + x @ (w + f + v).T)


def test_a_factor_is_dequantized_once_and_used_twice(card):
    body = """Sums a(m, n), b(m, n);
      for (K k : K()) {
        const auto decoded = a.dequantized(w(n, k));
        a.mma(a.dequantized(x(m, k)), decoded), b.mma(z(m, k), decoded);
      }
      y(m, n) = a - 2 * b;"""
    z, x, w = normal(M, 64, dtype=BF16)[::-1].copy(), normal(M, 64, dtype=BF16), by_line(N, 64)
    y = run(card, kernel(body, {"z": "M K"} | PRODUCT), (z, x, w), (M, N))
    assert_close(y, (values(x) - 2 * values(z)) @ values(w).T)


def test_a_window_accumulates_under_a_semiring(card):
    body = """const auto least = y(m, n).accumulating(Block<2, 4>(), MinSum());
      least.mm(x(m, K()), w(n, K()));
      for (K k : K(1)) least.mma(x(m, k), w(n, k));"""
    x, w = abs(normal(M, 41)) + 1, la.quantize(abs(normal(N, 41)) + 1, pad=True)
    y = run(card, kernel(body), (x, w), (M, N))
    assert (y == (x.astype(F32)[:, None] + w.dequantize()).min(-1)).all()


def test_an_axis_whose_tile_is_1_picks_an_expert_or_is_contracted(card):
    body = """Sums s(m, n);
      for (K k : K()) s.mma(x(m, R(0), k), w(R(expert), n, k)), s.mma(x(m, R(0), k), w(R(9), n, k));
      for (R r : R()) for (K k : K()) s.mma(x(m, r, k), w(r, n, k));
      y(m, n).accumulate(s);"""
    axes, tile = {"x": "M R K", "w": "R N K", "y": "M N"}, {"M": 16, "N": 8, "K": 32, "R": 1}
    x, w = normal(M, 3, 48), la.stack(la.quantize(normal(N, 48) * size) for size in (1, 9, 50))
    y = run(card, kernel(body, axes, tile=tile, extras=", int expert"), (x, w), (M, N), 1, fill=3)
    x, w = values(x), values(w)
    assert_close(y, 3 + x[:, 0] @ w[1].T + np.einsum("mrk,rnk->mn", x, w))


def test_a_matrix_past_the_edge_adds_nothing(card):
    body = """Shared xs(x); Sums s(m, n);
      for (K k : K()) {
        copy(xs(R(1), m, k), x(R(1), m, k)), xs(R(1), m, k).wait();
        s.mma(x(R(0), m, k), w(E(1), n, k)), s.mma(xs(R(1), m, k), w(E(0), n, k));
        s.mma(x(R(0), m, k), w(E(-1), n, k)), sync_shared();
      }
      y(m, n) = s;"""
    axes, tile = {"x": "R M K", "w": "E N K", "y": "M N"}, dict.fromkeys("MNK", 16)
    product = kernel(body, axes, tile=tile | {"R": 1, "E": 1}, shared={"x": "tma"})
    x, w = normal(1, M, 32), quantized(2, N, 32)  # with one tensor scale for both matrices
    assert_close(run(card, product, (x, w), (M, N)), values(x[0]) @ values(w)[1].T)


def test_gathered_rows_and_a_computed_factor(card):
    body = """Sums s(m, n);
      for (K k : K()) {
        const auto rows = x(m, k).gathered([&](unsigned row) { return table[row]; });
        s.mma(rows, w(n, k)), s.mma(rows, computed(k, n, [](int k, int n) { return k == n; }));
      }
      y(m, n) = s;"""
    x, w, table = by_line(50, 48), normal(N, 48), np.arange(M, dtype=np.int32)[::-1] * 2 - 3
    product = kernel(body, PRODUCT | {"x": "[M] K"}, extras=", const int* table")
    y = run(card, product, (x, w), (M, N), table)
    assert_close(y, take_rows(values(x), table) @ (values(w) + np.eye(N, 48)).T)
    assert (run(card, product, (x[:0], w), (M, N), table) == 0).all()


def take_rows(x, table):
    return np.where((table >= 0) & (table < len(x)), x[table % len(x)].T, 0).T


def test_experts_gather_their_tokens_and_scatter_their_results(card):
    """There are more slots than tokens, and the rows of z are strided."""
    body = """Shared xs(x); Sums s(m, n);
      const auto token = [&](int slot) { return tokens[slot]; };
      for (K k : K()) {
        copy(xs(m, k), x(m, k).gathered(token)), xs(m, k).wait(), sync_shared();
        s.mma(xs(m, k), w(E(experts[m.number]), n, k)), sync_shared();
      }
      s = s * mix(m) + z(n, m).gathered(token);
      y(m, n).gathered([](int slot) { return 39 - slot; }) = s;"""
    axes = {"x": "[M] K", "w": "E N K", "mix": "M", "z": "N [M]", "y": "[M] N"}
    options = {"tile": {"M": 16, "N": 16, "K": 32, "E": 1}, "shared": {"x": "async_cyclic"}}
    product = kernel(body, axes, extras=", const int* tokens, const int* experts", **options)
    tokens, experts = (
        np.arange(M, dtype=np.int32) * 5 % 10 - np.arange(M, dtype=np.int32) % 3,
        np.int32([1, 0, 1]),
    )
    w = la.stack(la.quantize(normal(N, 48) * size) for size in (1, 9))
    x, mix, z = normal(4, 48), normal(M), normal(N, 8)
    y = run(card, product, (x, w, mix, z), (38, N), tokens, experts, fill=5)
    sums = np.einsum("mk,mnk->mn", take_rows(values(x), tokens), values(w)[experts.repeat(16)[:M]])
    assert_close(y[:2:-1], (sums * mix[:, None] + take_rows(z.T, tokens))[2:])
    assert (y[:3] == 5).all()


def test_windows_take_rows_and_compound_assignments_and_extents_are_signed(card):
    body = """Sums s(m, n); s = x(m, n);
      y(m, n) = s.row_max();
      y(m, n) *= x(m, n) - s.row_max();
      y(m, n) += where(coordinates(n) > N::extent() - 99, erf(x(m, n)), 0);
      for (N never : N().before(m.stop() - 999)) y(m, never) = 0;"""
    x = normal(M, 16)
    y = run(card, kernel(body, {"x": "M N", "y": "M N"}, tile={"M": 16, "N": 16}), (x,), (M, 16))
    top = values(x).max(1, keepdims=True)
    assert_close(y, top * (x - top) + np.vectorize(math.erf)(values(x)))


@pytest.mark.parametrize("leaf", ["mma", "register"])
def test_arithmetic_folds_and_vectors(card, leaf):
    body = """Sums s(m, n);
      s = x(m, n);
      s += bias(n);
      s = where(coordinates(n) % 2 == 0 || s > 1, abs(s), -tanh(s));
      Rows top = s.row_max();
      Rows least = s.fold([](float a, float b) { return fminf(a, b); }, INFINITY);
      const Rows total = exp(s - top).row_sum();
      lse(m) = top + log(total);
      y(m, n) = min(s, 2) / sqrt(total) * least;"""
    axes = {"x": "M N", "bias": "N", "lse": "M", "y": "M N"}
    x, bias, lse = quantized(M, N), normal(N), card.put(np.empty(M, F32))
    options = {"tile": {"M": 32, "N": 32}, "warps": {"M": 2}, "leaf": leaf}
    y = run(card, kernel(body, axes, **options), (x, bias, lse), (M, N))
    s = values(x) + bias
    s = np.where((np.arange(N) % 2 == 0) | (s > 1), abs(s), -np.tanh(s))
    total = np.exp(s - s.max(1, keepdims=True)).sum(1, keepdims=True)
    assert_close(card.get(lse), np.log(np.exp(s).sum(1)))
    assert_close(y, np.minimum(s, 2) / np.sqrt(total) * s.min(1, keepdims=True))


@pytest.mark.parametrize(("scheme", "tolerance"), [("mxfp4", 1e-2), ("int4", 1e-5)])
def test_sums_are_a_left_factor_at_the_other_factors_type(card, scheme, tolerance):
    body = """Sums o(m, e);
      for (S s : S()) { Sums p(m, s); p = x(m, s); o.mma(p, v(s, e)); }
      y(m, e) = o;"""
    axes, tile = {"x": "M S", "v": "S E", "y": "M E"}, {"M": 16, "S": 16, "E": 64}
    x, v = 1e6 * normal(M, N, dtype=F32), quantized(N, 96, scheme=scheme)  # past float16's range
    y = run(card, kernel(body, axes, tile=tile, tiles="m, e"), (x, v), (M, 96))
    assert_close(y, values(x) @ values(v), tolerance)


def test_a_kernel_prints_and_draws_the_layouts_that_it_uses():
    product, y = example("matmul")["kernel"], np.empty((5, 8), F32)
    launch = product.plan(normal(5, 64, dtype=F16), quantized(8, 64), y)
    printed = str(product).split("\n")
    assert printed == str(launch).split("\n")
    assert [line.split(":")[0].strip() for line in printed[2:]] == [
        "sums over N x M",
        "x over M x K, as the right factor",
        "w over N x K, as the left factor",
        "y over N x M, written from sums",
    ]
    assert "2 x 16 codes, in aligned runs under one scale each" in printed[4]
    assert "T1 v0–15" in launch.draw("w").svg
    assert "with 8 each" in launch.draw("N M").title
    assert product._repr_html_().count("<svg") == 4
    with pytest.raises(rk.MatmulError, match="in registers, and not 'gate'"):
        launch.draw("gate")
