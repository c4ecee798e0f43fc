"""Forms of PTX that people write by hand, and NVRTC seldom makes."""

import numpy as np
import pytest

from refkernels.emulator import KernelFault, PtxError, TensorMap
from tests.refkernels.emulator.running import run_ptx

T = np.arange(64)


def result(body, **launch):
    """Each thread's r0 after `body`."""
    return run_ptx(f"{body} st.global.u32 [out], r0;", **launch)


def test_vector_registers():
    body = """.reg .v4 .u32 v, w<2>; .reg .v2 .u16 pair; .shared .v4 .u32 rows[64];
    mov.v4.u32 v, {t, 1, 2, 3}; add.u32 v.y, v.x, v.a;
    mov.u32 r1, rows; mad.lo.u32 r1, t, 16, r1; st.shared.v4.u32 [r1], v; ld.shared.v4.u32 w1, [r1];
    { .reg .u32 v; mov.u32 v, 100; add.u32 w1.z, w1.z, v; }
    cvt.u16.u32 pair.x, w1.y; cvt.u16.u32 pair.y, w1.z; mov.b32 r0, pair;"""
    assert np.array_equal(result(body), T + 3 | 102 << 16)


def test_a_vector_move_reads_before_it_writes():
    names = [f"r{i}" for i in range(8)]
    body = "".join(f"mov.u32 r{i}, {i};" for i in range(8))
    body += f"mov.v8.u32 {{{', '.join(names)}}}, {{{', '.join(names[::-1])}}};"
    assert result(body + "mad.lo.u32 r0, r0, 10, r6;")[0] == 71


FUNCTIONS = """
.func (.reg .v2 .u32 halves, .reg .pred big) split(.reg .u32 x, .reg .u16 by) {
  .reg .u32 divisor;
  cvt.u32.u16 divisor, by; div.u32 halves.x, x, divisor; rem.u32 halves.y, x, divisor;
  setp.gt.u32 big, x, 9;
}
.func (.reg .u32 sum) triangle(.reg .u32 n) {
  .reg .pred done; .reg .u32 less;
  mov.u32 sum, 0; setp.eq.u32 done, n, 0; @done ret;
  sub.u32 less, n, 1; call (sum), triangle, (less); add.u32 sum, sum, n;
  ret;
}"""


def test_functions_with_register_parameters():
    body = """.reg .v2 .u32 v; call (v, p), split, (t, 7); mad.lo.u32 r0, v.x, 100, v.y;
    @p neg.s32 r0, r0;"""
    expected = (T // 7 * 100 + T % 7) * np.where(T > 9, -1, 1)
    assert np.array_equal(result(body, before=FUNCTIONS), expected)
    body = "@odd call (r0), triangle, (t); @!odd call (r0), triangle, (3);"
    assert np.array_equal(result(body, before=FUNCTIONS), np.where(T % 2, T.cumsum(), 6))


def test_a_param_in_place_of_a_register_is_refused():
    with pytest.raises(PtxError, match=r"a register for each \.reg"):
        result(".param .u32 n; call (r0), triangle, (n);", before=FUNCTIONS)


def test_decimal_constants_in_moves_stores_and_atomics():
    body = """.reg .v2 .f32 v; mov.v2.f32 v, {0.0, 0.25}; st.f32 [out], 1.5;
    red.add.f32 [out], 2.0; ld.f32 v.x, [out]; add.f32 r0, v.x, v.y;"""
    assert (result(body).view(np.float32) == 3.75).all()


def test_arrays_of_one_name_in_two_scopes_are_two_arrays():
    body = "{ .shared .u32 a; st.shared.u32 [a], 1; mov.u32 r1, a; }"
    body += "{ .shared .u32 a; st.shared.u32 [a], 2; } ld.shared.u32 r0, [r1];"
    assert result(body, block=1)[0] == 1


def test_variables_declared_inside_a_kernel():
    body = """.global .u32 table[3] = {5, 6, 7}; .const .u32 ten = 10;
    ld.global.u32 r0, [table+8]; ld.const.u32 r1, [ten]; add.u32 r0, r0, r1;"""
    assert result(body)[0] == 17


def test_matrices_at_generic_addresses():
    rows = "cvt.u64.u32 d0, s; cvta.shared.u64 d0, d0; mad.wide.u32 d0, lane, 16, d0;"
    store = "stmatrix.sync.aligned.m8n8.x1.b16 [d0], {t}; bar.warp.sync -1;"
    load = "ldmatrix.sync.aligned.m8n8.x1.b16 {r0}, [#];"
    assert np.array_equal(result(rows + store + load.replace("#", "d0"), block=32), T[:32])
    with pytest.raises(KernelFault, match=r"^out-of-bounds.*its shared memory spans"):
        result(load.replace("#", "base"))


def test_votes_and_shuffles_with_no_sync_take_the_active_lanes():
    votes = result("@odd vote.ballot.b32 r0, first;", target="sm_60")
    assert votes.view(np.uint32)[[1, 33, 2]].tolist() == [0xAAAAAAAA, 0, 0]
    assert np.array_equal(result("shfl.bfly.b32 r0, t, 1, 31;", target="sm_60"), T ^ 1)


@pytest.mark.parametrize(
    ("instruction", "a", "b", "c", "expected"),
    [
        ("vshr.u32.u32.u32.clamp.add r0, r1, r2, r3", 0x100, 4, 1, 0x11),
        ("vshr.s32.s32.u32.clamp r0, r1, r2", -8, 40, 0, -1),
        ("vshl.u32.u32.u32.wrap r0, r1.b1, r2", 0x1234, 36, 0, 0x120),
        ("vshl.s32.u32.u32.sat.clamp r0, r1, r2", 1, 31, 0, 2**31 - 1),
        ("vadd.s32.s32.u32 r0, r1.h1, r2.b0", -0x20000, 0x1FF, 0, 253),
        ("vsub.u32.u32.u32.sat r0.b1, r1, r2, r3", 999, 1, 0x111111, 0x11FF11),
        ("vabsdiff.s32.s32.s32.max r0, r1, r2, r3", -5, 4, 7, 9),
        ("vmin.s32.s32.u32.min r0, r1, r2, r3", 5, -1, -3, -3),
    ],
)
def test_scalar_video_instructions(instruction, a, b, c, expected):
    body = f"mov.b32 r1, {a}; mov.b32 r2, {b}; mov.b32 r3, {c}; {instruction};"
    assert result(body, block=1)[0] == expected


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ("sub.cc.u32 r1, t, 1; addc.u32 r0, 0, 0;", [0, 1, 1]),
        ("sub.cc.u32 r1, t, 1; subc.u32 r0, 5, 2;", [2, 3, 3]),
        ("add.cc.u32 r1, t, -1; subc.u32 r0, 5, 2;", [2, 3, 3]),
        ("sub.cc.u32 r1, t, 1; subc.cc.u32 r1, 7, 7; madc.lo.u32 r0, 2, 3, 4;", [10, 11, 11]),
        ("sub.cc.u32 r1, t, 0; addc.u32 r0, 0, 0;", [1, 1, 1]),
    ],
)
def test_after_a_subtraction_the_carry_flag_means_no_borrow(steps, expected):
    assert result(steps, block=3).tolist() == expected


def test_one_error_names_every_unknown_instruction_once():
    body = """pmevent 1; prmt.b32.f4e r0, t, t, t; pmevent 2; .tex .u64 image;
    mov.u32 r0, %pm0; mov.u32 r0, %pm1;"""
    with pytest.raises(PtxError) as caught:
        run_ptx(body)
    named = ["`pmevent 1`", "know .f4e on prmt", "`.tex ", "know %pm0", "know %pm1"]
    for name, line in zip(named, str(caught.value).splitlines(), strict=True):
        assert name in line


def replace(field, value, type_="b32"):
    return f"tensormap.replace.tile.{field}.shared::cta.b1024.{type_} [s], {value};"


# One warp maps the argument's first 32 words as 4 rows of 8, and loads columns 4 to 7 of two rows.
BUILD = f"""st.shared.u32 [mine], 0; st.global.u32 [out], t; bar.sync 0; @!zero bra BUILT;
  {replace("global_address", "base", "b64")} {replace("rank", 1)} {replace("elemtype", 2)}
  {replace("global_dim", "0, 8")} {replace("global_dim", "1, 4")} {replace("box_dim", "0, 4")}
  {replace("global_stride", "0, 32", "b64")} {replace("box_dim", "1, 2")}
  {replace("element_stride", "0, 1")} {replace("element_stride", "1, 1")} CHANGE
  mbarrier.init.shared.b64 [s+256], 1; mbarrier.arrive.expect_tx.shared.b64 _, [s+256], 32;
BUILT: add.u64 d0, base, 512;
  tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned
    [d0], [s], 128;
  ACQUIRE bar.sync 0;
  @zero cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes
    [s+512], [d0, {{4, 1}}], [s+256];
  mbarrier.try_wait.parity.shared.b64 p, [s+256], 0; bar.sync 0;
  and.b32 r1, t, 7; mad.lo.u32 r1, r1, 4, s; ld.shared.u32 r0, [r1+512];"""
ACQUIRE = "fence.proxy.tensormap::generic.acquire.gpu [d0], 128;"


def load_by_a_built_map(change="", acquire=ACQUIRE):
    return result(BUILD.replace("CHANGE", change).replace("ACQUIRE", acquire), block=32)[:8]


def test_a_tensor_map_built_in_a_kernel():
    assert load_by_a_built_map().tolist() == [12, 13, 14, 15, 20, 21, 22, 23]
    with pytest.raises(KernelFault, match=r"^async.*no fence\.proxy\.tensormap"):
        load_by_a_built_map(acquire="")
    with pytest.raises(KernelFault, match=r"^undefined.*box sides from 1 to 256"):
        load_by_a_built_map(replace("box_dim", "1, 65538"))
    with pytest.raises(KernelFault, match=r"^undefined.*no interleaving"):
        load_by_a_built_map(replace("interleave_layout", 1))


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        ({"strides": (72,)}, "multiples of 16"),
        ({"box": (4, 8)}, "whole 16 bytes"),
        ({"box": (32, 8), "swizzle": 32}, "within the swizzle"),
        ({"box": (8, 257)}, "from 1 to 256"),
        ({"shape": (32,)}, "1 to 5 dims"),
        ({"array": np.zeros(512, np.uint16)[1:]}, "an address"),
    ],
)
def test_a_tensor_map_keeps_the_drivers_limits(change, rule):
    good = {
        "array": np.zeros(512, np.uint16),
        "item_bytes": 2,
        "shape": (32, 8),
        "strides": (64,),
        "box": (8, 8),
    }
    assert TensorMap(**good).swizzle == 0
    with pytest.raises(PtxError, match=rule):
        TensorMap(**good | change)


def test_a_tensor_map_lists_a_boxs_chunks_and_what_lies_inside():
    array = np.zeros((8, 32), np.uint16)
    tensor = TensorMap(array=array, item_bytes=2, shape=(28, 8), strides=(64,), box=(16, 2))
    offsets, inside = tensor.chunks([16, 7])
    assert (offsets.tolist(), inside.tolist()) == ([480, 496, 544, 560], [16, 8, 0, 0])
