"""A wrong program gets one sentence at its own line, and wrong operands one before any launch."""

import numpy as np
import pytest

import layoutalg as la
import refkernels as rk
from tests.refkernels.support import F32, needs_nvrtc, normal
from tests.refkernels.tiles.kernels import MATMUL, PRODUCT, kernel, quantized

X, W, Y = normal(16, 64), quantized(16, 64), np.zeros((16, 16), F32)
S, MMA = "Sums s(m, n); K k;", "Sums s(m, n); K k; s.mma(x(m, k), w(n, k));"
SHARED = "Sums s(m, n); K k; Shared xs(x); Shared ws(w); s.mma(xs(m, k), ws(n, k));"
WGMMA = {"leaf": "wgmma", "tile": {"M": 64, "N": 16, "K": 32}}
BLOCK_SCALED = {
    "leaf": "block_scaled",
    "tile": {"M": 16, "N": 16, "K": 64},
    "shared": dict.fromkeys("xw", "sync_cyclic"),
    "device": "emulator:sm_120",
    "x": W,
}
TWO_CONTRACTED = {
    "operands": {"x": "M R K", "w": "N K R", "y": "M N"},
    "tile": {"M": 16, "N": 16, "K": 16, "R": 1},
    "x": normal(16, 2, 16),
    "w": normal(16, 16, 2),
}
OTHER_K = {"operands": PRODUCT | {"w": "N D"}, "tile": dict.fromkeys("MNKD", 16)}
GATHERED = f"{S} s.mma(x(m, k).gathered([](unsigned row) {{ return row; }}), w(n, k));"
TABLE = {"operands": PRODUCT | {"x": "[M] K"}}
LEAST = "y(m, n).accumulating(Block<1, 1>())"
ALONG_N = la.concatenate([quantized(32, 16), la.quantize(9 * normal(32, 16))]).T

PROGRAMS = [
    (f"{S} s.mma(w(n, k), x(m, k));", {}, "the left factor must have the first axis of the sums"),
    (f"{S} s.mma(x(m, k), w(n, D()));", OTHER_K, "must contract the same axis"),
    (f"{S} R r; s.mma(x(m, r, k), w(n, k, r));", TWO_CONTRACTED, "in different orders"),
    (f"{S} s.mma(x(k, m), w(n, k));", {}, "in the order that 'operands' lists them"),
    (f"{S} s.mma(2 * x(m, k), w(n, k));", {}, "a factor is a window"),
    (f"{S} Sums t(n, k); s.mma(x(m, k), t);", {}, "but not the right one"),
    (f"{S} Sums t(k, m); s.mma(t, w(n, k));", {}, "only along their second axis"),
    (f"{S} Sums t(n, m); s += t;", {}, "the same axes in the same order"),
    (f"{S} y(m, n) = s * Rows(n);", {}, "with Rows over their first axis"),
    (f"{S} s += x(m, k);", {}, "an axis that the result lacks"),
    (f"{S} y(m, n) = s + x(m, k);", {}, "an axis that the result lacks"),
    (f"{S} exp(s * coordinates(k));", {}, "an axis that the result lacks"),
    (f"{S} x(m, k) = s;", {}, "a window over the axes of its values"),
    ("K k; w(n, k) = Sums(n, k);", {}, "a quantized operand cannot be written"),
    ("y(m, n).reset();", {}, "'reset' is for Sums in registers"),
    ("y(m, n).dequantized(w(n, K()));", {}, "'dequantized' is for Sums in registers"),
    (f"{S} s.accumulating(Block<1, 1>());", {}, "'accumulating' is for a window"),
    ("y(m, n).mm(x(m, K()), w(n, K()));", {}, "only after 'accumulating"),
    (f"K k; {LEAST}.mm(Sums(m, k), w(n, k));", {}, "cannot take fragments"),
    (f"{MMA} s.commit();", {}, "'commit' is for the wgmma leaf"),
    (f"{S} s.dequantized(w(n, k));", WGMMA, "read their operands where they lie"),
    (MMA, WGMMA, "wgmma cannot scale its right factor"),
    (MMA, WGMMA | {"w": X}, "so 'copy' it there first"),
    (SHARED, BLOCK_SCALED | {"w": quantized(16, 64, scheme="mxfp4")}, "and no other scheme"),
    (SHARED, BLOCK_SCALED | {"w": quantized(16, 64, axis=0)}, "run along the contracted axis"),
    (SHARED, {}, "name it in the TileKernel's 'shared'"),
    (GATHERED, {}, "put the axis to gather along in brackets"),
    (GATHERED, TABLE | {"leaf": "cmma"}, "a gathered operand needs the mma leaf"),
    (GATHERED, TABLE | {"leaf": "register"}, "a gathered operand needs the mma leaf"),
    (f"{MMA} s.row_max();", {"leaf": "cmma"}, "cannot be folded"),
    (f"{S} s.mma(Sums(m, k), w(n, k));", {"leaf": "cmma"}, "its Sums cannot be a factor"),
    (f"{S} s.mma(Sums(m, k), w(n, k));", {"leaf": "interleaved"}, "under the interleaved leaf"),
    (f"{MMA} s.row_sum();", {"warps": {"N": 2}}, "a fold stays within a warp"),
    (MMA, {"x": X.astype(F32)}, "never narrowed silently"),
    (MMA, {"w": ALONG_N}, "tensor scale varies along the contraction"),
    (MMA, {"w": quantized(16, 64, scheme="int4"), "leaf": "mma"}, "cannot scale these codes"),
    (MMA, {"w": quantized(16, 64, scheme="mxfp4")}, "MXFP4 and bfloat16 need bfloat16"),
    ("Sums s(m, n, MinSum());", {}, "tensor cores cannot do min-sum"),
    (MMA, {"tile": {"M": 8, "N": 16, "K": 32}}, "so swap them or widen their tiles"),
    (MMA, {"tile": {"M": 16, "N": 16, "K": 8}}, "the contracted tile is 16 or more"),
    ("const auto [a, b] = x.my_tile();", {}, "belongs to the operand that 'out' names"),
    ("sum = 1;", {}, 'identifier "sum" is undefined'),
]


@needs_nvrtc
@pytest.mark.parametrize(("body", "change", "sentence"), PROGRAMS, ids=[p[2] for p in PROGRAMS])
def test_a_wrong_program(body, change, sentence):
    options = dict(change)
    x, w, device = options.pop("x", X), options.pop("w", W), options.pop("device", None)
    with pytest.raises(rk.CompileError) as refusal:
        kernel(body, **options)(x, w, Y, device=device)
    first, second = str(refusal.value).split("\n")
    assert first.startswith("test, line 3: ")
    assert sentence in first
    assert second.strip() == body


@needs_nvrtc
@pytest.mark.parametrize(
    ("extras", "given", "sentence"),
    [
        ("", (1,), "line 1: the kernel must have a parameter for each operand"),
        (", int count", (0.5,), "line 1: a float was given for an integer parameter"),
        (", int count", (2**40,), "line 1: an integer argument does not fit"),
        (", const float* p", (np.zeros(2, np.int32),), "line 1: .* its parameter's type"),
        (", const struct __nv_bfloat16* p", (X,), "line 1: .* its parameter's type"),
    ],
)
def test_arguments_that_do_not_fit_their_parameters(extras, given, sentence):
    with pytest.raises(rk.CompileError, match=sentence):
        kernel("", extras=extras)(X, W, Y, *given)


@needs_nvrtc
def test_a_source_that_does_not_have_the_kernel():
    source = 'extern "C" __global__ void f(WTensor w, XTensor x, YTensor y) {}'
    options = {"tile": dict.fromkeys("MNK", 16), "operands": PRODUCT, "out": "y"}
    with pytest.raises(rk.CompileError, match=r"the source has no kernel called g$"):
        rk.TileKernel(source, "g", **options)(X, W, Y)
    with pytest.raises(rk.CompileError, match="ends with a brace still open"):
        rk.TileKernel(source[:-1], "f", **options)(X, W, Y)
    with pytest.raises(rk.CompileError, match=r"line 1: .* must be its operands in their order"):
        rk.TileKernel(source, "f", **options)(X, W, Y)


@pytest.mark.parametrize(
    ("arguments", "options", "sentence"),
    [
        ((X[:, :48], W, Y), {}, "^w has K = 64, but x has 48$"),
        ((X, W, Y[:, :3]), {}, "^y has N = 3, but w has 16$"),
        ((X[0], W, Y), {}, r"x has shape \(64,\), and needs the axes M K"),
        ((np.stack([X, X]), W, Y), {}, "x has more batch dims than y"),
        ((np.stack([X, X]), W, np.stack([Y] * 3)), {}, "x has batch dim -1 = 2, but y has 3"),
        ((X, W, Y.astype(float)), {}, "y is float64, and the mma leaf has float32 sums"),
        ((X, W, Y), {"operands": PRODUCT | {"w": "N [K]"}}, "w's blocks run along K"),
        ((X, W, Y), TABLE | {"shared": {"x": "tma"}}, "can gather x only by whole rows"),
        ((X.astype(int), W, Y), {}, "x is int64"),
        ((X.tolist(), W, Y), {}, "x must be an array or a QuantizedTensor, not a list"),
        ((X, W), {}, "takes the operands x, w, y, and was given 2"),
        ((X, W, np.broadcast_to(Y[0], Y.shape)), {}, "some elements of y share memory"),
        ((X, W, Y, "1"), {}, "argument 3 must be a real number"),
        ((X, W, Y, Y[:, ::2]), {}, "argument 3 becomes a plain pointer"),
        ((X, W, Y), {"device": "emulator:sm_75"}, "needs sm_80 or later, and this card is sm_75"),
        ((X, W, Y), WGMMA | {"device": "emulator:sm_80"}, "wgmma needs sm_90"),
        ((X, W, Y), {"leaf": "block_scaled"}, "needs sm_120"),
        ((X, W, Y), {"shared": {"x": "tma"}, "device": "emulator:sm_80"}, "tma needs sm_90"),
        (
            (normal(16, 66)[:, :64], W, Y),
            {"shared": {"x": "tma"}},
            "x cannot have the loader 'tma'",
        ),
        ((X, W, Y), WGMMA | {"warps": {"M": 2}}, "wgmma takes warps in fours"),
        ((X, W, Y), {"leaf": "register", "tile": {"M": 1, "N": 8, "K": 8}}, "needs 32 values"),
        ((X, W, Y), {"shared": {"x": "tma"}, "tile": dict.fromkeys("MNK", 512)}, "524288 bytes"),
    ],
)
def test_wrong_operands(arguments, options, sentence):
    options = dict(options)
    device = options.pop("device", None)
    with pytest.raises(rk.MatmulError, match=sentence):
        kernel(MATMUL, **options)(*arguments, device=device)


def test_operands_on_two_devices(stand_in):
    with pytest.raises(rk.DeviceError, match=r"w is on the host; move it with w.to\('cuda'\)"):
        kernel(MATMUL)(stand_in.asarray(X), W, stand_in.asarray(Y))
    with pytest.raises(rk.DeviceError, match="runs on 'cuda' or an emulator, not on 'cpu'"):
        kernel(MATMUL)(X, W, Y, device="cpu")


@pytest.mark.parametrize(
    ("change", "sentence"),
    [
        ({"name": "f() {} void g"}, "is not a C identifier"),
        ({"name": "for"}, "is reserved"),
        ({"name": "w"}, "'w' is an operand or an axis"),
        ({"name": "copy"}, "the tile header has a function 'copy'"),
        ({"operands": PRODUCT | {"x": "M K>;"}}, "an axis's name is a capital"),
        ({"operands": PRODUCT | {"x": "M Sums"}}, "the tile header uses the name 'Sums'"),
        ({"operands": PRODUCT | {"x": "[M] [K]"}}, "one axis of an operand may be in brackets"),
        ({"operands": PRODUCT | {"x": "M [K]", "w": "N [K]"}}, "K without brackets"),
        ({"operands": PRODUCT | {"x": "M TensorMap"}}, "uses the name 'TensorMap'"),
        ({"operands": PRODUCT | {"x": "M M"}}, "different axes"),
        ({"operands": PRODUCT | {"x\n": "M K"}}, "an operand's name is a small letter"),
        ({"operands": PRODUCT | {"x_": "M K"}}, "differ in more than '_'"),
        ({"operands": PRODUCT | {"x": "M N K"}}, "all but two of x's"),
        ({"operands": PRODUCT | {"x": "B M K"}}, "x's axis B has no tile"),
        ({"operands": ["x"]}, "operands must be a dict"),
        ({"tile": {"M": 16, "K": 16}}, "axis N has no tile"),
        ({"tile": dict.fromkeys("MNKZ", 16)}, "'Z', which no operand has"),
        ({"tile": {"M": 24, "N": 16, "K": 16}}, "a power of two up to 1024, not 24"),
        ({"out": "z"}, "out must be one of"),
        ({"warps": {"K": 2}}, "'K' cannot have 2"),
        ({"warps": {"M": 8, "N": 8}}, "at most 32 warps"),
        ({"leaf": "wmma"}, "leaf must be one of"),
        ({"shared": {"z": "tma"}}, "a shared operand must be one of .* not 'z'"),
        ({"shared": {"x": True}}, "x's loader must be one of"),
        ({"stages": 0}, "from 1 to 8"),
    ],
)
def test_names_and_sizes_are_checked_before_they_enter_the_source(change, sentence):
    options = {"name": "f", "tile": dict.fromkeys("MNK", 16), "operands": PRODUCT, "out": "y"}
    with pytest.raises(rk.MatmulError, match=sentence):
        rk.TileKernel("", **options | change)
