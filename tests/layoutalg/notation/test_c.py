"""Generated C, compiled by NVRTC and run on the emulator."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import layoutalg as la
import refkernels as rk
from layoutalg.access import bank_conflicts, sectors
from layoutalg.strategies import layouts
from refkernels.compile.nvrtc import compile_source
from tests.layoutalg.drawn import fewer, maybe_swizzled
from tests.refkernels.support import needs_nvrtc


def run(functions, parameters, body, *args, block, shared_mem=0):
    source = functions + f'extern "C" __global__ void k({parameters}) {{ {body} }}'
    return rk.emulator.run(compile_source(source, "sm_90").ptx, (1,), (block,), args, shared_mem)


def assert_offsets_on_the_emulator(cases):
    """Each case is a layout and a list of its coordinates. They share one kernel."""
    threads = max(len(coordinates) for _, coordinates in cases)
    at, out = (
        np.zeros((len(cases), threads, 3), np.int64),
        np.zeros((len(cases), threads), np.int64),
    )
    functions = body = ""
    for i, (layout, coordinates) in enumerate(cases):
        at[i, : len(coordinates), : layout.ndim] = coordinates
        place = f"({i * threads} + threadIdx.x)"
        call = ", ".join(f"c[{place} * 3 + {d}]" for d in range(layout.ndim))
        functions += la.c_function(layout, f"at{i}")
        body += f"out[{place}] = at{i}({call});"
    run(functions, "long long* out, long long* c", body, out, at, block=threads)
    for found, (layout, coordinates) in zip(out, cases, strict=True):
        assert found[: len(coordinates)].tolist() == [layout.offset(*c) for c in coordinates]


@st.composite
def stretched(draw):
    layout, factor = draw(layouts()), draw(st.sampled_from([1, -1, 3**12, 3**20, -(3**20)]))
    dims = [[(extent, stride * factor) for extent, stride in dim] for dim in layout.dims]
    return la.assemble(dims, layout.base * factor)


@needs_nvrtc
@fewer(10)
@given(st.lists(maybe_swizzled(layouts()) | stretched(), min_size=10, max_size=10))
def test_generated_code_gives_the_offsets(drawn):
    assert_offsets_on_the_emulator([(a, list(np.ndindex(a.shape))) for a in drawn])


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
    assert_offsets_on_the_emulator([(layout, corners)])


@needs_nvrtc
@fewer(4)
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
        la.c_function(vectors, "at"),
        f"{type_}* out, {type_}* data",
        body,
        *buffers,
        block=threads,
        shared_mem=2**17,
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
    assert la.c_function(layout, "f", ["at"], device=False).split("\n") == [
        "static inline int f(unsigned at) {",
        "  const int at_ = at;",
        "  return at_ ^ ((at_ & 0x80) >> 3);",
        "}",
        "",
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
