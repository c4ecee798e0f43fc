"""Generated C, compiled by NVRTC and run on the emulator."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import layoutalg as la
import refkernels as rk
from layoutalg.access import bank_conflicts, sectors
from layoutalg.strategies import layouts
from refkernels.compile.nvrtc import compile_source
from tests.layoutalg.drawn import maybe_swizzled
from tests.refkernels.support import needs_nvrtc


def run(layout, parameters, body, *args, block, shared_mem=0):
    source = (
        la.c_function(layout, "at") + f'extern "C" __global__ void k({parameters}) {{ {body} }}'
    )
    return rk.emulator.run(compile_source(source, "sm_90").ptx, (1,), (block,), args, shared_mem)


def on_the_emulator(layout, coordinates):
    at = np.array(coordinates, np.int64).reshape(len(coordinates), layout.ndim)
    out = np.zeros(len(at), np.int64)
    call = ", ".join(f"c[threadIdx.x * {layout.ndim} + {d}]" for d in range(layout.ndim))
    run(
        layout,
        "long long* out, long long* c",
        f"out[threadIdx.x] = at({call});",
        out,
        at,
        block=len(at),
    )
    return out


@st.composite
def stretched(draw):
    layout, factor = draw(layouts()), draw(st.sampled_from([1, -1, 3**12, 3**20, -(3**20)]))
    dims = [[(extent, stride * factor) for extent, stride in dim] for dim in layout.dims]
    return la.assemble(dims, layout.base * factor)


@needs_nvrtc
@given(maybe_swizzled(layouts()) | stretched())
def test_generated_code_gives_the_offsets(layout):
    assert np.array_equal(
        on_the_emulator(layout, list(np.ndindex(layout.shape))), layout.offsets().ravel()
    )


@needs_nvrtc
@pytest.mark.parametrize(
    ("layout", "result"),
    [
        (la.Layout.row_major((2**15, 2**16)), "int"),
        (la.assemble([[(2**15, 2**16)], [(2**16, 1)]], base=1), "long long"),
        (la.assemble([[(2, 2**32 - 2)]], base=1 - 2**31), "int"),
        (la.assemble([[(2**20, -3), (2**20, 2**30)]]), "long long"),
        (
            la.Swizzled(
                la.Layout.row_major([2**20]), la.Swizzle(1, 19, -20, unit_bits=8), value_bits=8
            ),
            "long long",
        ),
        (la.assemble([], base=5), "int"),
    ],
    ids=str,
)
def test_64_bits_wherever_an_offset_needs_them(layout, result):
    assert f"inline {result} at(" in la.c_function(layout, "at")
    corners = [[0] * layout.ndim, [extent - 1 for extent in layout.shape]]
    assert on_the_emulator(layout, corners).tolist() == [
        layout.offset(*corner) for corner in corners
    ]


@needs_nvrtc
@settings(max_examples=60)
@given(st.sampled_from([20, 32, 96]), st.sampled_from([1, 2, 4, 8, 16]), st.data())
def test_the_analysis_and_the_emulator_count_alike(threads, width, data):
    vectors = data.draw(
        maybe_swizzled(
            layouts((threads, 2)).filter(lambda a: a.offsets().max() < 4096), chains=False
        )
    )
    type_ = {1: "char", 2: "short", 4: "int", 8: "int2", 16: "int4"}[width]
    body = f"""extern __shared__ {type_} s[]; const int t = threadIdx.x;
    out[t] = data[at(t, 0)]; out[128 + t] = data[at(t, 1)];
    s[at(t, 0)] = {{}}; __syncthreads(); s[at(t, 1)] = {{}};"""
    buffers = np.zeros(256 * 16, np.uint8), np.zeros(2**17, np.uint8)
    report = run(
        vectors, f"{type_}* out, {type_}* data", body, *buffers, block=threads, shared_mem=2**17
    )
    if isinstance(vectors, la.Swizzled):
        swizzle = vectors.swizzle
        swizzle = la.Swizzle(swizzle.bits, swizzle.base, swizzle.shift, unit_bits=8 * width)
        vectors = la.Swizzled(vectors.layout, swizzle, value_bits=8 * width)
    options = {"value_bits": 8 * width, "access_bytes": width}
    assert report.bank_conflicts == bank_conflicts(vectors, **options)
    assert report.sectors_read == sectors(vectors, **options)


def test_plain_c_and_a_name_that_the_swizzle_would_use():
    layout = la.Swizzled(la.Layout.row_major([256]), la.atoms.SWIZZLE_32B, value_bits=8)
    assert la.c_function(layout, "f", ["at"], device=False).splitlines() == [
        "static inline int f(unsigned at) {",
        "  const int at_ = at;",
        "  return at_ ^ ((at_ & 0x80) >> 3);",
        "}",
    ]


@pytest.mark.parametrize(
    "name", ["", "2x", "a b", "f(){}//", "é", "x\n", "int", "class", "__asm__", None]
)
def test_names_must_be_identifiers(name):
    row = la.Layout.row_major([4])
    for call in (lambda: la.c_function(row, name), lambda: la.c_function(row, "f", [name])):
        with pytest.raises(la.LayoutError, match=r"not a C identifier|reserved"):
            call()


@pytest.mark.parametrize(
    ("layout", "args", "message"),
    [
        (la.Layout.row_major((2, 2)), ["i", "i"], "different names"),
        (la.Layout.row_major((2, 2)), ["i"], "takes 2 coordinates"),
        (la.Layout.row_major((2**40, 2**40)), None, "does not fit in int64"),
    ],
)
def test_other_refusals(layout, args, message):
    with pytest.raises(la.LayoutError, match=message):
        la.c_function(layout, "f", args)


@needs_nvrtc
@pytest.mark.parametrize(
    ("stated", "sizes"),
    [
        (lambda n, k: la.Layout.row_major((n, k)), ["n", "k"]),
        (lambda n, k: la.tile_order.rows_read(k + -k % 32, n + -n % 3, (32, 3), 4), ["n", "k"]),
        (lambda n, k: la.assemble([[(n, k + k % 2)], [(-(-k // 2), 2), (2, -1)]], 1), [None, "k"]),
        (lambda n, k: la.atoms.scales_128x4(n, k), ["n", "k"]),
        (
            lambda n, k: la.Swizzled(
                la.Layout.row_major((k, n)).T, la.atoms.SWIZZLE_64B, value_bits=16
            ),
            ["n", None],
        ),
    ],
    ids=["rows", "tiles", "high nibble first", "scales", "swizzled columns"],
)
def test_one_function_serves_every_size(stated, sizes):
    source = la.c_function(stated(256, 64), "at", sizes=sizes)
    source += f"""extern "C" __global__ void each(long long* out, unsigned n, unsigned k) {{
      const unsigned t = threadIdx.x;
      out[t] = at(n - 1 - t % n, k - 1 - t % k, {", ".join(filter(None, sizes))});
    }}"""
    ptx, lanes = compile_source(source, "sm_90").ptx, np.arange(64)
    for n, k in (1, 1), (7, 45), (2**20 + 1, 14336):
        out = np.zeros(64, np.int64)
        rk.emulator.run(ptx, (1,), (64,), [out, np.uint32(n), np.uint32(k)])
        assert np.array_equal(out, stated(n, k).offset(n - 1 - lanes % n, k - 1 - lanes % k))


@pytest.mark.parametrize(
    ("layout", "sizes", "message"),
    [
        (la.assemble([[(8, 72)], [(64, 1)]]), [None, "k"], "stride 72.*with a stride of 64"),
        (la.Layout.row_major((3, 8, 4))[2], ["n", "k"], "cannot tell how stride 4 and the base"),
        (la.tile_order.rows_read(128, 16, (128, 8), 4), ["n", "k"], "extent of 2 or more"),
        (la.Layout.row_major((8, 4))[::-1], ["n", None], "not negative"),
        (la.Layout.row_major((8, 4)), ["k"], "for each dim"),
        (la.Layout.row_major((8, 4)), "nk", "for each dim"),
        (la.Layout.row_major((8, 4)), ["n", "i1"], "different names"),
        (la.Layout.row_major((8, 4)), ["n", "k);"], "not a C identifier"),
    ],
)
def test_sizes_are_never_guessed(layout, sizes, message):
    with pytest.raises(la.LayoutError, match=message):
        la.c_function(layout, "at", sizes=sizes)
