"""CUDA's math library and intrinsics, which between them use most arithmetic instructions."""

import math
from fractions import Fraction

import numpy as np
import pytest

from refkernels.emulator import RawKernel
from tests.refkernels.support import needs_nvrtc

pytestmark = needs_nvrtc
RANDOM = np.random.default_rng(2)


def evaluate(expressions, type_, a, b, c, options=()):
    """Each expression of `a`, `b` and `c`, as a row."""
    rows = "".join(f"out[{i} * blockDim.x + t] = {text};" for i, text in enumerate(expressions))
    code = f"""using T = {type_}; using U = unsigned long long;
    extern "C" __global__ void k(T* out, T* as, T* bs, T* cs) {{
    const int t = threadIdx.x; const T a = as[t], b = bs[t], c = cs[t]; {rows} }}"""
    out = np.zeros((len(expressions), len(a)), a.dtype)
    RawKernel(code, "k", options)((1,), (len(a),), (out, a, b, c))
    return dict(zip(expressions, out, strict=True))


LIBRARY = {
    "sin(a * 1e6f)": lambda a, b: math.sin(a.dtype.type(a * np.float32(1e6))),
    "cos(a)": lambda a, b: math.cos(a),
    "exp(a)": lambda a, b: math.exp(a),
    "log(b)": lambda a, b: math.log(b),
    "pow(b, a)": lambda a, b: math.pow(b, a),
    "tanh(a)": lambda a, b: math.tanh(a),
    "atan2(a, b)": math.atan2,
    "erf(a)": lambda a, b: math.erf(a),
    "cbrt(a)": lambda a, b: math.cbrt(a),
    "hypot(a, b)": math.hypot,
    "rsqrt(b)": lambda a, b: 1 / math.sqrt(b),
    "fmod(a, b)": math.fmod,
    "round(a) + floor(a) + copysign(T(9), a)": lambda a, b: round(a) + a // 1 + math.copysign(9, a),
}


@pytest.mark.parametrize(("type_", "dtype"), [("float", "f4"), ("double", "f8")])
def test_the_math_library_keeps_its_accuracy(type_, dtype):
    a, b = RANDOM.uniform([[-9], [0.01]], 9, (2, 64)).astype(dtype)
    for text, result in evaluate(LIBRARY, type_, a, b, b).items():
        expected = np.array([LIBRARY[text](*pair) for pair in zip(a, b, strict=True)])
        assert (abs(result - expected) <= 4 * abs(np.spacing(expected.astype(dtype)))).all(), text


def test_approximate_instructions_are_within_the_isas_bounds():
    a, b = RANDOM.uniform([[-3], [0.5]], [[3], [2]], (2, 256)).astype(np.float32)
    x, y = a.astype(float), b.astype(float)
    absolute = {"__sinf(a)": np.sin(x), "__cosf(a)": np.cos(x), "__log2f(b)": np.log2(y)}
    relative = {"exp2f(a)": 2**x, "rsqrtf(b)": y**-0.5, "a / b": x / y, "sqrtf(b)": y**0.5}
    relative |= {"1 / b": 1 / y, "__tanhf(a)": np.tanh(x)}
    results = evaluate(absolute | relative, "float", a, b, b, options=("--use_fast_math",))
    for text, expected in (absolute | relative).items():
        error = abs(results[text] - expected) / (abs(expected) if text in relative else 1)
        assert error.max() <= 2**-23, text


def rounded(exact, dtype, mode):
    """The neighbour of a fraction that a mode picks."""
    largest = np.finfo(dtype).max
    near = dtype.type(min(max(exact, -Fraction(float(largest))), Fraction(float(largest))))
    error = exact - Fraction(float(near))
    with np.errstate(over="ignore"):
        other = np.nextafter(near, dtype.type(np.inf if error > 0 else -np.inf)) if error else near
    if mode == "rn":
        return near if abs(exact) <= Fraction(float(largest)) else other
    return {"rd": min, "ru": max, "rz": lambda *both: min(both, key=abs)}[mode](near, other)


@pytest.mark.parametrize(("type_", "dtype"), [("float", "f4"), ("double", "f8")])
def test_every_rounding_mode(type_, dtype):
    dtype = np.dtype(dtype)
    a, b, c = np.ldexp(RANDOM.normal(size=(3, 48)), RANDOM.integers(-30, 30, (3, 48))).astype(dtype)
    c[:16] = -a[:16] * b[:16]
    a[-2:], b[-2:] = np.finfo(dtype).max / 2, (3, -3)
    if type_ == "double":  # CuPy flushes float32's subnormals
        a[-4:-2], b[-4:-2], c[-4:-2] = 1e-160, 3e-160, (5e-324, -1e-320)
    f, fma = type_[0], "fmaf" if type_ == "float" else "fma"
    exact = {
        f"__{f}add_#(a, b)": lambda a, b, c: a + b,
        f"__{f}sub_#(a, b)": lambda a, b, c: a - b,
        f"__{f}mul_#(a, b)": lambda a, b, c: a * b,
        f"__{f}div_#(a, b)": lambda a, b, c: a / b,
        f"__{fma}_#(a, b, c)": lambda a, b, c: a * b + c,
        f"__ll2{type_}_#(0x1234567890ABCDEFll * (t % 9 - 4))": None,
    }
    cases = {
        text.replace("#", mode): (mode, function)
        for text, function in exact.items()
        for mode in ("rn", "rz", "rd", "ru")
    }
    for text, result in evaluate(cases, type_, a, b, c).items():
        mode, function = cases[text]
        for t, inputs in enumerate(np.stack([a, b, c], 1).tolist()):
            value = (
                function(*map(Fraction, inputs)) if function else 0x1234567890ABCDEF * (t % 9 - 4)
            )
            assert result[t] == rounded(Fraction(value), dtype, mode), (text, t)


def signed(value, bits=64):
    return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def by_byte(function, a, b):
    return sum(function(a >> i & 255, b >> i & 255) << i for i in (0, 8, 16, 24))


INTEGERS = {
    "__umul64hi(a, b)": lambda a, b, c: a * b >> 64,
    "__mul64hi(a, b)": lambda a, b, c: signed(a) * signed(b) >> 64,
    "U(((unsigned __int128)a << 64 | b) + ((unsigned __int128)c << 40) >> 60)": (
        lambda a, b, c: (a << 64 | b) + (c << 40) >> 60
    ),
    "U(((unsigned __int128)a << 64 | b) - ((unsigned __int128)c << 40) >> 60)": (
        lambda a, b, c: (a << 64 | b) - (c << 40) >> 60
    ),
    "__clzll(a >> t)": None,
    "__ffsll(a << 9)": lambda a, b, c: (a & -a).bit_length() + 9,
    "__popcll(a)": lambda a, b, c: a.bit_count(),
    "__brevll(a)": lambda a, b, c: int(f"{a:064b}"[::-1], 2),
    "__brev(a)": lambda a, b, c: int(f"{a % 2**32:032b}"[::-1], 2),
    "__fns(a, 0, 3)": lambda a, b, c: [i for i in range(32) if a >> i & 1][2],
    "__mul24(a, b)": lambda a, b, c: signed(signed(a, 24) * signed(b, 24), 32),
    "__usad(a, b, 5)": lambda a, b, c: abs(a % 2**32 - b % 2**32) + 5,
    "__vabsdiffu4(a, b)": lambda a, b, c: by_byte(lambda x, y: abs(x - y), a, b),
    "__vaddus4(a, b)": lambda a, b, c: by_byte(lambda x, y: min(x + y, 255), a, b),
    "__vcmpgtu4(a, b)": lambda a, b, c: by_byte(lambda x, y: 255 * (x > y), a, b),
    "__vadd2(a, b)": lambda a, b, c: sum(((a >> i) + (b >> i)) % 2**16 << i for i in (0, 16)),
    "__vimax_s16x2_relu(a, b)": lambda a, b, c: sum(
        max(signed(a >> i, 16), signed(b >> i, 16), 0) << i for i in (0, 16)
    ),
}


def test_integer_intrinsics():
    inputs = RANDOM.integers(0, 2**64, (3, 64), np.uint64)
    results = evaluate(INTEGERS, "unsigned long long", *inputs, options=("--device-int128",))
    for text, result in results.items():
        for t, (a, b, c) in enumerate(inputs.T.tolist()):
            expected = INTEGERS[text](a, b, c) if INTEGERS[text] else 64 - (a >> t).bit_length()
            assert result[t] == expected % 2**64, text
