"""`c_function` with sizes that are known only at run time."""

import numpy as np
import pytest

import layoutalg as la
import refkernels as rk
from refkernels.compile.nvrtc import compile_source
from tests.refkernels.support import needs_nvrtc


def pad(size, tile):
    return size + -size % tile


def rows(n, k):
    return la.Layout.row_major((n, k))


def gate_and_up(n, k):
    return la.assemble([[(2, k), (n // 2, 2 * k)], [(k, 1)]])


def gate_and_up_by_tiles(n, k):
    return la.assemble([[(2, 8 * k), (n // 16, 16 * k), (8, 32)], [(k // 32, 256), (32, 1)]])


def halves_apart(n, k):
    return la.assemble([[(n, k // 2)], [(2, n * (k // 2)), (k // 2, 1)]])


def halves_side_by_side(n, k):
    return la.merge(la.Layout.row_major((n, 2, k // 2)), 1, 2)


def halves_in_panels(n, k):
    return la.assemble([[(2, n // 2 * k), (n // 2, 32)], [(k // 32, n // 2 * 32), (32, 1)]])


def panels(n, k):
    return la.assemble([[(n, 8)], [(pad(k, 8) // 8, 8 * n), (8, 1)]])


def padded_tiles(n, k):
    return la.tile_order.rows_read(pad(k, 32), pad(n, 3), (32, 3), 4)


def high_nibble_first(n, k):
    return la.assemble([[(n, pad(k, 2))], [(pad(k, 2) // 2, 2), (2, -1)]], base=1)


def scales(n, k):
    return la.atoms.scales_128x4(n, k)


def swizzled_columns(n, k):
    return la.Swizzled(rows(k, n).T, la.atoms.SWIZZLE_64B, value_bits=16)


EXAMPLES = {"n": 128, "k": 64}
FUNCTIONS = [
    rows,
    gate_and_up,
    gate_and_up_by_tiles,
    halves_apart,
    halves_side_by_side,
    halves_in_panels,
    panels,
    padded_tiles,
    high_nibble_first,
    scales,
    swizzled_columns,
    lambda n, k: la.tile_order.rows_read(k, n, (32, 8), 4),
    lambda n, k: la.assemble([[(n, pad(k, 64) + 8)], [(k, 1)]]),
    lambda n, k: la.assemble([[(n, -k)], [(k, 1)]], base=(n - 1) * k),
    lambda n, k: la.assemble([[(n + 1, 1), (k + 2, n + 1)], [(3, 0)]]),
]
ONE_LAYOUT = [
    (rows, ["n", "k"]),
    (padded_tiles, ["n", "k"]),
    (high_nibble_first, [None, "k"]),
    (scales, ["n", "k"]),
    (swizzled_columns, ["n", None]),
]


@needs_nvrtc
def test_one_function_serves_every_size():
    cases = [(f, f, EXAMPLES) for f in FUNCTIONS] + [(f, f(256, 64), s) for f, s in ONE_LAYOUT]
    source = calls = ""
    for i, (_, given, sizes) in enumerate(cases):
        source += la.c_function(given, f"at{i}", sizes=sizes)
        arguments = ", ".join(filter(None, sizes))
        calls += f"if (which == {i}) out[t] = at{i}(row[t], column[t], {arguments});\n"
    source += f"""extern "C" __global__ void each(
        long long* out, unsigned* row, unsigned* column, int which, unsigned n, unsigned k) {{
      const unsigned t = threadIdx.x;
      {calls}
    }}"""
    ptx, rng, tried = compile_source(source, "sm_90").ptx, np.random.default_rng(0), set()
    for n, k in (1, 1), (7, 45), (48, 96), (2**21 + 16, 14336):
        for i, (function, _, _) in enumerate(cases):
            try:
                layout = function(n, k)
            except la.LayoutError:
                continue
            if layout.size and max(layout.shape) < 2**32:
                at = [rng.integers(0, extent, 32, np.uint32) for extent in layout.shape]
                out, numbers = np.zeros(32, np.int64), (np.int32(i), np.uint32(n), np.uint32(k))
                rk.emulator.run(ptx, (1,), (32,), [out, *at, *numbers])
                assert np.array_equal(out, layout.offset(*at)), (i, n, k)
                tried.add(i)
    assert len(tried) == len(cases)


@needs_nvrtc
def test_a_dim_that_is_a_product_of_sizes_may_pass_32_bits():
    def interleaved(n, k):
        return la.assemble([[(2, 1), (n, 2), (k, 2 * n)]])

    source = la.c_function(interleaved, "at", sizes={"n": 2, "k": 2})
    source += """extern "C" __global__ void each(long long* io, unsigned n, unsigned k) {
      io[threadIdx.x] = at(io[threadIdx.x], n, k);
    }"""
    n, k = 70_001, 90_001
    io = np.random.default_rng(0).integers(0, 2 * n * k, 32)
    wanted, ptx = interleaved(n, k).offset(io), compile_source(source, "sm_90").ptx
    rk.emulator.run(ptx, (1,), (32,), [io, np.uint32(n), np.uint32(k)])
    assert np.array_equal(io, wanted)


def test_sizes_reach_the_function_by_name_and_the_text_in_order():
    text = la.c_function(rows, "at", ["i", "j"], sizes={"k": 3, "n": 5})
    assert "(unsigned i, unsigned j, unsigned k, unsigned n)" in text
    assert "return j * 1ll + i * 1ll * k;" in text


@pytest.mark.parametrize(
    "function", [gate_and_up, gate_and_up_by_tiles, halves_apart, halves_side_by_side, panels]
)
def test_one_layout_does_not_show_whether_halves_or_tiles_grow(function):
    with pytest.raises(la.LayoutError, match="give the layout as a function of the sizes"):
        la.c_function(function(32, 64), "at", sizes=["n", "k"])


def swizzled_by_size(n, k):
    swizzle = la.atoms.SWIZZLE_128B if k >= 64 else la.atoms.SWIZZLE_64B
    return la.Swizzled(rows(n, k), swizzle, value_bits=16)


@pytest.mark.parametrize(
    ("layout", "sizes", "message"),
    [
        (la.assemble([[(8, 72)], [(64, 1)]]), [None, "k"], "stride 72 is not the 64"),
        (la.Layout.row_major((3, 8, 4))[2], ["n", "k"], "the base skips tiles"),
        (la.Layout.row_major((3, 8, 4))[2], ["n", None], "the base skips tiles"),
        (gate_and_up(2, 4), ["n", "k"], "as in two halves"),
        (halves_in_panels(1024, 64), ["n", "k"], "as in two halves"),
        (la.tile_order.rows_read(128, 16, (128, 8), 4), ["n", "k"], "extent of 2 or more"),
        (rows(8, 4)[::-1], ["n", None], "stride of 0 or more"),
        (rows(8, 4), ["k"], "for each dim"),
        (rows(8, 4), "nk", "for each dim"),
        (rows(8, 4), EXAMPLES, "examples go with a function"),
        (rows(8, 4), ["n", "i1"], "different names"),
        (rows(8, 4), ["n", "k);"], "not a C identifier"),
        (rows, ["n", "k"], "needs an example of each"),
        (rows, {}, "1 to 6 sizes"),
        (rows, {"n": 0, "k": 1}, "example of n must be at least 1"),
        (rows, {"n": 2**20, "k": 1}, "at most 65536"),
        (lambda n, k: np.zeros((n, k)), EXAMPLES, "not a ndarray"),
        (lambda n: rows(n, n * n), {"n": 4}, "found no formula"),
        (lambda k: rows(4, 1 << (k - 1).bit_length()), {"k": 64}, "found no formula"),
        (lambda k: rows(4, k + 8 if k > 2**19 else k), {"k": 4}, "at {'k': 524289}"),
        (lambda k: rows(4, k if k % 1024 else k + 8), {"k": 5}, "at {'k': 1024}"),
        (lambda n, k: rows(n, k + 8 if min(n, k) > 4096 else k), EXAMPLES, "'k': 8192}"),
        (lambda k: rows(4, max(k, 2)), {"k": 4}, "at {'k': 1}"),
        (scales, {"n": 8, "k": 4}, "at least one tile"),
        (lambda n: la.coalesce(la.assemble([[(2, 8), (n, 1)]])), {"n": 4}, "keep its fragments"),
        (swizzled_by_size, EXAMPLES, "swizzle must not change"),
    ],
)
def test_sizes_are_never_guessed(layout, sizes, message):
    with pytest.raises(la.LayoutError, match=message):
        la.c_function(layout, "at", sizes=sizes)
