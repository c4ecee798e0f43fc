"""Each use of a warp's or a warpgroup's instruction that the PTX ISA leaves undefined."""

import numpy as np
import pytest

from refkernels.emulator import KernelFault
from tests.refkernels.emulator.running import run_ptx
from tests.refkernels.emulator.undefined import STORE, branch, cases, check

# Each leaves its result in r1. `$` is the member mask.
WITH_A_MASK = [
    "bar.warp.sync $; mov.u32 r1, 0;",
    "shfl.sync.bfly.b32 r1, t, 2, 31, $;",
    "vote.sync.ballot.b32 r1, odd, $;",
    "match.any.sync.b32 r1, r0, $;",
    "redux.sync.add.u32 r1, t, $;",
    "elect.sync r1|p, $;",
]


@pytest.mark.parametrize("instruction", WITH_A_MASK, ids=lambda text: text.split()[0])
def test_member_masks(instruction):
    full, by_register = instruction.replace("$", "-1"), instruction.replace("$", "r2")
    odd_lanes = "0xAAAAAAAA"
    check(("undefined.*not in its own mask", instruction.replace("$", "#"), "0xFFFFFFFE", "-1"))
    check(
        (
            "undefined.*gives another",
            f"selp.b32 r2, {odd_lanes}, #, odd; {by_register}",
            "-1",
            "0x55555555",
        )
    )
    for skip in (f"@odd {instruction}", branch("odd", instruction, "")):
        check(("deadlock", skip.replace("$", "#") + "bar.sync 0;", "-1", odd_lanes))

    # The ISA lets lanes meet at different instructions with the same qualifiers and mask.
    together = run_ptx(f"{full} st.u32 [out], r1;")
    assert np.array_equal(run_ptx(branch("odd", full, full) + "st.u32 [out], r1;"), together)


def test_lanes_that_meet_across_a_branch_offer_their_own_operands():
    shuffle = "shfl.sync.bfly.b32 r1, #, 1, 31, -1;"
    apart = branch("odd", shuffle.replace("#", "t"), "neg.s32 r2, t;" + shuffle.replace("#", "r2"))
    assert run_ptx(apart + "st.u32 [out], r1;")[2:6].tolist() == [3, -2, 5, -4]
    unlike = branch("odd", "vote.sync.any.pred p, odd, -1;", "vote.sync.#.pred p, odd, -1;")
    check(("deadlock", unlike, "all", "any"))


def test_half_a_warp_meets_across_a_branch_while_the_rest_waits_for_all():
    half = "shfl.sync.bfly.b32 r1, t, 1, 31, 0xFFFF;"
    low = "setp.lt.u32 p, lane, 16; mov.u32 r1, t;" + branch("p", branch("odd", half, half), "")
    out = run_ptx(low + "shfl.sync.bfly.b32 r1, r1, 16, 31, -1; st.u32 [out], r1;")
    assert out[:2].tolist() + out[16:18].tolist() == [16, 17, 1, 0]


def test_a_warp_barrier_orders_no_lane_that_has_exited():
    body = f"{STORE} # bar.warp.sync -1; xor.b32 r0, mine, 4; ld.shared.u32 r0, [r0];"
    check(("race", body, "@odd ret;", ""))


def test_elect_chooses_from_its_mask():
    body = "selp.b32 r2, 0xAAAAAAAA, 0x55555555, odd; elect.sync _|p, r2; @p st.u32 [out], 1;"
    assert np.flatnonzero(run_ptx(body)).tolist() == [0, 1, 32, 33]


SUMS, EIGHT = "{r0, r1, r2, r3}", "{r0, r1, r2, r3, r4, r5, r6, r7}"
ROWS = "mad.lo.u32 r9, t, 16, s;"
ALIGNED = [
    "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {r0}, [r9];",
    "stmatrix.sync.aligned.m8n8.x1.shared.b16 [r9], {r0};",
    "movmatrix.sync.aligned.m8n8.trans.b16 r0, r1;",
    f"mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {SUMS}, {{r4, r5}}, {{r6}}, {SUMS};",
    f"wmma.load.c.sync.aligned.row.m16n16k16.shared.f32 {EIGHT}, [s];",
    "wgmma.fence.sync.aligned;",
    "wgmma.commit_group.sync.aligned;",
    "wgmma.wait_group.sync.aligned 0;",
]


@pytest.mark.parametrize("instruction", ALIGNED, ids=lambda text: text.split(".sync")[0])
def test_aligned_instructions(instruction):
    check(("undefined.*whole warp", ROWS + branch("#", instruction, instruction), "odd", "first"))
    check(("undefined.*skips", f"{ROWS} @# {instruction}", "odd", "first"))
    if not instruction.startswith("wgmma"):
        check(("deadlock.*all 32 lanes", f"{ROWS} @# ret; {instruction}", "odd", "first"))


def wgmma(n=8, a="d0", b="d0", sums=SUMS):
    flags = "1, 1, 0" if a[0] == "{" else "1, 1, 0, 0"
    return f"wgmma.mma_async.sync.aligned.m64n{n}k16.f32.f16.f16 {sums}, {a}, {b}, 1, {flags};"


FENCE = "wgmma.fence.sync.aligned;"
START = f"mov.u64 d0, 64; {FENCE}"
END = "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
A = "{r4, r5, r6, r7}"


def registers(action, count):
    return f"setmaxnreg.{action}.sync.aligned.u32 {count};"


@cases(
    {
        "no fence before the first wgmma": (
            "async.*no wgmma.fence before",
            f"mov.u64 d0, 64; # {wgmma()} {END}",
            "",
            FENCE,
        ),
        "sums written after the fence": (
            "async.*since it used r1",
            f"{START} mov.u32 r1, 0; # {wgmma()} {END}",
            "",
            FENCE,
        ),
        "A written after the fence": (
            "async.*since it used r5",
            f"{START} add.u32 r5, t, 1; # {wgmma(a=A)} {END}",
            "",
            FENCE,
        ),
        "sums read between two wgmmas": (
            "async.*since it used r0",
            f"{START} {wgmma()} {END} add.u32 r9, r0, 1; # {wgmma()} {END}",
            "",
            FENCE,
        ),
        "sums of another shape": (
            "async.*since it used r0",
            f"{START} {wgmma()} # {END}",
            wgmma(16, sums=EIGHT),
            wgmma(),
        ),
        "sums read before the wait": (
            "async.*while a wgmma owns it",
            f"{START} {wgmma()} # add.u32 r9, r0, 1; {END}",
            "",
            END,
        ),
        "a warp that skips a wgmma": (
            "undefined.*four warps",
            f"{START} # {wgmma()} {END}",
            "@!first",
            "",
        ),
        "warps at two wgmmas": (
            "undefined.*than its warpgroup",
            f"{START} setp.eq.u32 p, t, t;" + branch("#", wgmma(), wgmma()) + END,
            "first",
            "p",
        ),
        "warps with two descriptors": (
            "undefined.*than its warpgroup",
            f"{START} selp.b64 d1, 64, #, first; {wgmma(a='d1')} {END}",
            "72",
            "64",
        ),
        "lanes with two descriptors": (
            "undefined.*another descriptor",
            f"{START} selp.b64 d1, 64, #, odd; {wgmma(b='d1')} {END}",
            "72",
            "64",
        ),
        "a warp that skips setmaxnreg": (
            "undefined.*four warps",
            f"# {registers('dec', 40)}",
            "@first",
            "",
        ),
        "warps with two register counts": (
            "undefined.*than its warpgroup",
            branch("first", registers("dec", 40), registers("dec", "#")),
            "48",
            "40",
        ),
        "a dec that raises": (
            "undefined.*lower its 128 registers to 136",
            registers("dec", "#"),
            "136",
            "128",
        ),
        "an inc that lowers": (
            "undefined.*raise its 64 registers to 56",
            f"{registers('dec', 64)} bar.sync 0; {registers('inc', '#')}",
            "56",
            "72",
        ),
        "two setmaxnreg with no barrier": (
            "undefined.*no barrier",
            f"{registers('dec', 64)} # {registers('inc', 72)}",
            "",
            "bar.sync 0;",
        ),
    }
)
def test_warpgroups(case):
    check(case, block=128, attributes=".maxnreg 128")


def test_a_block_that_is_no_whole_warpgroup():
    with pytest.raises(KernelFault, match=r"^undefined.*four warps"):
        run_ptx(START + wgmma() + END, block=64)


# One warpgroup fills B with ones, and multiplies it by an A of ones in registers.
ONES = "".join(f"mov.u32 r{i}, {0x3C003C00 if i > 3 else 0};" for i in range(8))
FILL = f"{ONES} {ROWS} st.shared.v4.u32 [r9], {A};"
PROXY, COMMIT = "fence.proxy.async.shared::cta;", "wgmma.commit_group.sync.aligned;"
MULTIPLY = f"{START} {wgmma(a=A)} {COMMIT}"
FILLED, WAIT_FOR = f"{FILL} {PROXY} bar.sync 0;", "wgmma.wait_group.sync.aligned #;"


def test_the_small_pipeline_is_right():
    out = run_ptx(f"{FILLED} {MULTIPLY} {MULTIPLY} {END} st.u32 [out], r3;", block=128)
    assert (out.view(np.float32) == 32).all()


@cases(
    {
        "no proxy fence": (
            "async.*no fence.proxy.async",
            f"{FILL} # bar.sync 0; {MULTIPLY} {END}",
            "",
            PROXY,
        ),
        "one thread's proxy fence": (
            "async.*no fence.proxy.async",
            f"{FILL} # {PROXY} bar.sync 0; {MULTIPLY} {END}",
            "@zero",
            "",
        ),
        "A rewritten": (
            "async.*touches r4 while a wgmma",
            f"{FILLED} {MULTIPLY} {WAIT_FOR} mov.u32 r4, 0; {END}",
            "1",
            "0",
        ),
        "B rewritten": (
            "async.*while a wgmma reads it",
            f"{FILLED} {MULTIPLY} {WAIT_FOR} bar.sync 0; {STORE} {END}",
            "1",
            "0",
        ),
    }
)
def test_what_wgmma_owns_is_left_alone(case):
    check(case, block=128)
