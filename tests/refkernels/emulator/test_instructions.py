"""Float edge cases, narrow and wide types, and `ldmatrix`, each as inline PTX."""

import numpy as np
import pytest

from layoutalg import atoms
from tests.refkernels.emulator.running import launch
from tests.refkernels.support import BF16, F16, needs_nvrtc

pytestmark = needs_nvrtc
NAN, INF = np.nan, np.inf
C_TYPES = {
    "f4": ("float", "f"),
    "f8": ("double", "d"),
    "i4": ("int", "r"),
    "i2": ("short", "h"),
    "i8": ("long long", "l"),
}


def each(text, result, *inputs, **source):
    """Each thread runs `text` on its own entries. `%0` is the result."""
    arrays = [np.zeros(len(inputs[0]), result), *inputs]
    types = [C_TYPES[array.dtype.str[1:]] for array in arrays]
    first, *rest = (f'{letter}"(x{i}[t])' for i, (_, letter) in enumerate(types))
    body = f'asm("{{ {text}; }}" : "={first} : "' + ', "'.join(rest) + ");"
    parameters = ", ".join(f"{name}* x{i}" for i, (name, _) in enumerate(types))
    launch(body, *arrays, block=len(inputs[0]), parameters=parameters, **source)
    return arrays[0]


LEFT, RIGHT = [1, NAN, 2, NAN, 0.0, -0.0, -INF], [-3, 5, NAN, NAN, -0.0, 0.0, INF]


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("min.f32", [-3, 5, 2, NAN, -0.0, -0.0, -INF]),
        ("min.f64", [-3, 5, 2, NAN, -0.0, -0.0, -INF]),
        ("max.f32", [1, 5, 2, NAN, 0.0, 0.0, INF]),
        ("max.f64", [1, 5, 2, NAN, 0.0, 0.0, INF]),
        ("min.NaN.f32", [-3, NAN, NAN, NAN, -0.0, -0.0, -INF]),
        ("max.NaN.f32", [1, NAN, NAN, NAN, 0.0, 0.0, INF]),
    ],
)
def test_min_and_max(instruction, expected):
    dtype = np.dtype(f"float{instruction[-2:]}")
    result = each(f"{instruction} %0, %1, %2", dtype, *np.array([LEFT, RIGHT], dtype))
    assert str(result.tolist()) == str(list(map(float, expected)))


def test_the_largest_of_three():
    inputs = np.float32([[3, 1, NAN], [2, 5, 1], [1, NAN, 4]])
    assert each("max.f32 %0, %1, %2, %3", "f4", *inputs, arch="sm_120").tolist() == [3, 5, 4]


def test_pairs_of_float32():
    a = np.float32([[1.5, -2], [3, 0.25]])
    result = each("fma.rn.f32x2 %0, %1, %1, %1", "i8", a.view("i8")[:, 0], arch="sm_100a")
    assert np.array_equal(result.view("f4"), (a * a + a).ravel())


def test_comparing_and_selecting_doubles():
    text = ".reg .pred p; setp.lt.f64 p, %1, %2; selp.f64 %0, %1, 0d4008000000000000, p"
    a, b = np.array([[1 + 2**-40, 1, NAN, -INF], [1 + 2**-39, 1, 1, 0]])
    assert each(text, "f8", a, b).tolist() == [1 + 2**-40, 3, 3, -INF]


@pytest.mark.parametrize(
    ("name", "dtype", "step", "overflow"),
    [("f16", F16, 2**-10, 65520), ("bf16", BF16, 2**-7, 3.4e38)],
)
def test_pairs_round_to_even_with_the_first_input_on_top(name, dtype, step, overflow):
    high, low = np.float32([[1 + step / 2, overflow], [1 + 3 * step / 2, NAN]])
    pairs = each(f"cvt.rn.{name}x2.f32 %0, %1, %2", "i4", high, low).view(dtype).astype(float)
    assert np.array_equal(pairs, [1 + 2 * step, 1, NAN, INF], equal_nan=True)


@pytest.mark.parametrize(
    ("source", "register", "values", "expected"),
    [
        ("s8", "i2", [0x80, 0x17F, -1], [-128, 127, -1]),
        ("s8", "i4", [0x80, 0x17F, -1], [-128, 127, -1]),
        ("s16", "i2", [-32768, 255], [-32768, 255]),
        ("s32", "i4", [2**24 + 1, -(2**24) - 3], [2**24, -(2**24) - 4]),
    ],
)
def test_signed_integers_to_float(source, register, values, expected):
    assert (
        each(f"cvt.rn.f32.{source} %0, %1", "f4", np.array(values, register)).tolist() == expected
    )


def test_signed_fields():
    starts, lengths = np.int32([[0, 8, 4, 24, 40, 8], [8, 8, 4, 16, 4, 0]])
    words = np.full(6, 0x90007F80, np.uint32).view(np.int32)
    fields = each("bfe.s32 %0, %1, %2, %3", "i4", words, starts, lengths)
    assert fields.tolist() == [-128, 127, -8, -112, -1, 0]


def test_a_butterfly():
    values = np.arange(64, dtype=np.float32)
    result = each("shfl.sync.bfly.b32 %0, %1, 5, 31, -1", "f4", values)
    assert np.array_equal(result, np.arange(64) ^ 5)


@pytest.mark.parametrize(
    ("store", "load", "values", "expected"),
    [
        ("f64 [p], %1", "f64 %0", np.float64([0.1, -INF]), [-INF, 0.1]),
        ("v2.f64 [p], {%1, 0d0000000000000000}", "v2.f64 {%0, x}", np.float64([0.1, 3]), [3, 0.1]),
        ("v2.f64 [p], {0d0000000000000000, %1}", "v2.f64 {x, %0}", np.float64([0.1, 3]), [3, 0.1]),
        ("u8 [p], %1", "s8 %0", np.int32([0x180, 5]), [5, -128]),
        ("s8 [p], %1", "u8 %0", np.int32([-1, 5]), [5, 255]),
        ("b8 [p], %1", "s8 %0", np.int16([0x1FE, 5]), [5, -2]),
    ],
)
def test_two_threads_swap_through_shared_memory(store, load, values, expected):
    pitch = 16 if "f64" in store else 1
    text = f""".shared .align 16 .b8 s[32]; .reg .b32 p, i; .reg .f64 x; mov.u32 p, s;
    mov.u32 i, %%tid.x; mad.lo.u32 p, i, {pitch}, p; st.shared.{store}; bar.sync 0;
    xor.b32 p, p, {pitch}; ld.shared.{load}, [p]"""
    assert each(" ".join(text.split()), values.dtype, values).tolist() == expected


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("trans", ["", ".trans"])
def test_ldmatrix_agrees_with_its_atom(count, trans):
    targets = ", ".join(f"%{i}" for i in range(count))
    outputs = ", ".join(f'"=r"(out[{count} * t + {i}])' for i in range(count))
    body = f"""__shared__ __align__(16) short s[256];
    for (int i = t; i < 256; i += 32) s[i] = i; __syncwarp();
    asm("ldmatrix.sync.aligned.m8n8.x{count}{trans}.shared.b16 {{{targets}}}, [%{count}];"
        : {outputs} : "r"(unsigned(__cvta_generic_to_shared(s + 8 * t))) : "memory");"""
    launch(body, out := np.zeros((32, 2 * count), np.int16), block=32)
    atom = atoms.LDMATRIX_X4_TRANS if trans else atoms.LDMATRIX_X4
    assert np.array_equal(out, atom.offsets()[:, : 2 * count])
