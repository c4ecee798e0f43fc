"""`wmma`: its products, its opaque fragments, and its faults."""

import numpy as np
import pytest

from layoutalg import atoms
from refkernels.emulator import KernelFault, PtxError, run
from tests.refkernels.emulator.running import compiled
from tests.refkernels.support import BF16, F16, F32, needs_nvrtc

pytestmark = needs_nvrtc

REGISTERS = {"f16": 8, "bf16": 4, "f32": 8}
DTYPES = {"f16": F16, "bf16": BF16}
A, B, C = np.random.default_rng(0).integers(-9, 9, (3, 16, 16))
PARAMETERS = "short* ga, short* gb, float* gc, float* gd, int n"
HEAD = "__shared__ __align__(32) int4 s[512]; unsigned a[8], b[8]; float c[8] = {};"


def group(first, count):
    return "{" + ", ".join(f"%{first + i}" for i in range(count)) + "}"


def bound(constraint, name, count):
    return ", ".join(f'"{constraint}"({name}[{i}])' for i in range(count))


def move(matrix, pointer, stride=None, order="row", half="f16", space=""):
    """Loads the fragment `a`, `b` or `c`, or stores `c` as "d"."""
    type_ = half if matrix in "ab" else "f32"
    count = REGISTERS[type_]
    where = f'"l"({pointer})'
    if space == ".shared":
        where = f'"r"(unsigned(__cvta_generic_to_shared({pointer})))'
    where, last = (where, "") if stride is None else (f'{where}, "r"({stride})', f", %{count + 1}")
    tail = f"{matrix}.sync.aligned.{order}.m16n16k16{space}.{type_}"
    if matrix == "d":
        text = f'"wmma.store.{tail} [%8], {group(0, 8)}{last};" :: {bound("f", "c", 8)}, {where}'
    else:
        outputs = bound("=f" if matrix == "c" else "=r", matrix, count)
        text = f'"wmma.load.{tail} {group(0, count)}, [%{count}]{last};" : {outputs} : {where}'
    return f'asm volatile({text} : "memory");'


def multiply(orders="row.row", half="f16"):
    n, types = REGISTERS[half], {"f16": "f32.f32", "bf16": "f32.bf16.bf16.f32"}[half]
    operands = ", ".join([group(0, 8), group(8, n), group(8 + n, n), group(0, 8)])
    return (
        f'asm volatile("wmma.mma.sync.aligned.{orders}.m16n16k16.{types} {operands};" '
        f": {bound('+f', 'c', 8)} : {bound('r', 'a', n)}, {bound('r', 'b', n)});"
    )


def launch(body, a=A, b=B, c=C, d=None, half="f16", n=0, block=32):
    d = np.zeros((16, 16), F32) if d is None else d
    args = (a.astype(DTYPES[half]), b.astype(DTYPES[half]), c.astype(F32), d, np.int32(n))
    return run(compiled(HEAD + body, PARAMETERS), (1,), (block,), args), d


def stored(matrix, order, stride):
    lines = np.full((16, stride or 16), np.nan)
    lines[:, :16] = matrix if order == "row" else matrix.T
    return lines


@pytest.mark.parametrize(
    ("half", "orders", "space", "stride"),
    [
        ("f16", "row row row col", ".global", None),
        ("f16", "row col col row", ".shared", 32),
        ("f16", "col row row row", "", 32),
        ("f16", "col col col col", "generic shared", None),
        ("bf16", "row row col col", "generic shared", 24),
        ("bf16", "row col row row", "", None),
        ("bf16", "col row col row", ".shared", None),
        ("bf16", "col col row col", ".global", 24),
    ],
)
def test_products(half, orders, space, stride):
    orders, pointers, before, after = orders.split(), ["ga", "gb", "gc", "gd"], "", ""
    if "shared" in space:
        pointers, size = ["s", "s + 128", "s + 256", "s + 384"], 2 * (stride or 16)
        before = f"""for (int i = t; i < {size}; i += 32)
            s[i] = ((int4*)ga)[i], s[128 + i] = ((int4*)gb)[i];
        for (int i = t; i < {2 * size}; i += 32) s[256 + i] = s[384 + i] = ((int4*)gc)[i];
        __syncwarp();"""
        after = f"__syncwarp(); for (int i = t; i < {2 * size}; i += 32) ((int4*)gd)[i] = s[384+i];"
    *loads, store = (
        move(matrix, pointer, stride, order, half, space.removeprefix("generic shared"))
        for matrix, pointer, order in zip("abcd", pointers, orders, strict=True)
    )
    body = before + "".join(loads) + multiply(".".join(orders[:2]), half) + store + after
    inputs = (
        stored(matrix, order, stride) for matrix, order in zip((A, B, C), orders[:3], strict=True)
    )
    _, d = launch(body, *inputs, np.full((16, stride or 16), np.nan, F32), half)
    assert np.array_equal(d, stored(A @ B + C, orders[3], stride), equal_nan=True)


def test_warps_have_their_own_matrices_and_may_scale_their_sums():
    body = f"""int w = t / 32; if (w == 1) return; {move("b", "gb")}
    for (int k = 0; k < n; ++k) {{ {move("a", "ga + 256 * w")} {multiply()} }}
    for (int i = 0; i < 8; ++i) c[i] *= 2; {move("d", "gd + 256 * w")}"""
    _, d = launch(body, np.stack([A, B, C]), d=np.zeros((3, 16, 16), F32), n=3, block=96)
    assert np.array_equal(d, [6 * A @ B, 0 * A, 6 * C @ B])


def test_a_fragment_is_in_no_order_that_a_kernel_could_guess():
    body = move("c", "gc") + "for (int i = 0; i < 8; ++i) gd[8 * t + i] = c[i];"
    held = launch(body, c=np.arange(256))[1].reshape(32, 8)
    row, column = np.divmod(atoms.MMA_M16N8_C.offsets(), 8)
    two_mmas = np.hstack([16 * row + column, 16 * row + column + 8])
    assert sorted(held.ravel()) == list(range(256))
    assert (held == two_mmas).mean() < 0.05
    assert (held.ravel() == np.arange(256)).mean() < 0.05


def test_a_factor_that_the_kernel_fills_is_not_taken_for_a_loaded_one():
    fill = "for (int i = 0; i < 8; ++i) b[i] = 0x3C003C00;"
    _, d = launch(move("a", "ga") + fill + multiply() + move("d", "gd"), np.ones((16, 16)))
    assert (d == 16).all()


FILL = "s[t] = ((int4*)ga)[t];"
USE = move("b", "gb") + multiply() + move("d", "gd")
# Each kernel reads `n`: what breaks it, and what mends it.
CASES = {
    "a misaligned address": ("misaligned.*the address", move("a", "ga + n"), 8, 16),
    "a float16 stride": ("misaligned.*48 bytes.*32 bytes", move("a", "ga", "n"), 24, 32),
    "a bfloat16 stride": ("misaligned.*16 bytes", move("b", "ga", "n", half="bf16"), 20, 24),
    "a float32 stride": ("misaligned.*80 bytes", move("d", "s", "n"), 20, 24),
    "a short stride": ("undefined.*stride of 0", move("a", "ga", "n"), 0, 16),
    "two addresses": ("undefined: thread 31.*address", move("a", "ga + t / 31 * n"), 16, 0),
    "two strides": ("undefined.*another stride", move("a", "ga", "16 + t % 2 * n"), 16, 0),
    "local memory": (
        "undefined.*local memory",
        "__align__(32) short own[256];" + move("a", "n ? own : ga"),
        1,
        0,
    ),
    "half a warp": ("deadlock.*all 32 lanes", f"if (t < n) {move('a', 'ga')}", 16, 32),
    "past an argument": ("out-of-bounds", move("d", "gd + n"), 8, 0),
    "past shared memory": ("out-of-bounds", move("d", "s + n", space=".shared"), 450, 448),
    "a load after a store": ("race", f"{FILL} if (n) __syncwarp(); {move('a', 's')}", 0, 1),
    "a store after a load": ("race", f"{move('a', 's')} if (n) __syncwarp(); {FILL}", 0, 1),
    "reading sums back": (
        "race",
        f"{move('d', 's')} if (n) __syncwarp(); gd[t] = ((float*)s)[t];",
        0,
        1,
    ),
    "an unwritten line": (
        "uninitialized",
        f"if (t < n) {FILL} __syncwarp(); {move('a', 's')} {USE}",
        30,
        32,
    ),
    "the other order": (
        "undefined.*as a.row.f16 a fragment that was loaded as a.col.f16",
        f"if (n) {move('a', 'ga', order='col')} else {move('a', 'ga')} {USE}",
        1,
        0,
    ),
}


@pytest.mark.parametrize(("message", "body", "broken", "mended"), CASES.values(), ids=CASES)
def test_a_broken_kernel_faults_and_its_mended_twin_does_not(message, body, broken, mended):
    with pytest.raises(KernelFault, match=f"^{message}"):
        launch(body, np.vstack([A, A]), n=broken)
    assert launch(body, np.vstack([A, A]), n=mended)[0].blocks == 1


@pytest.mark.parametrize(
    ("matrix", "order", "conflicts"),
    [
        ("a", "row", {16: 4, 24: 0, 64: 28}),
        ("d", "row", {16: 8, 24: 0, 32: 24}),
        ("d", "col", {16: 24, 24: 8, 32: 24}),
    ],
)
def test_bank_conflicts_by_stride(matrix, order, conflicts):
    body = move(matrix, "s", "n", order, "bf16", ".shared")
    assert {n: launch(body, n=n)[0].bank_conflicts for n in conflicts} == conflicts


@pytest.mark.parametrize(
    ("old", "new", "named"), [("m16n16k16", "m32n8k16", "m32n8k16"), (".f16", ".s8", "float16")]
)
def test_other_shapes_and_types_are_refused(old, new, named):
    ptx = compiled(HEAD + move("a", "ga"), PARAMETERS).replace(old, new)
    with pytest.raises(PtxError, match=f"cannot run.*: it .*{named}"):
        run(ptx, (1,), (32,), ())
