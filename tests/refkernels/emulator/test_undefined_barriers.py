"""Each use of a barrier or an mbarrier that the PTX ISA leaves undefined."""

import pytest

from tests.refkernels.emulator.running import run_ptx
from tests.refkernels.emulator.undefined import STORE, branch, cases, check


@cases(
    {
        "lanes at two aligned barriers": (
            "undefined.*other lanes wait at bar",
            branch("odd", "#.sync 0;", "#.sync 0;"),
            "bar",
            "barrier",
        ),
        "lanes at two aligned arrivals": (
            "undefined.*whole warp",
            branch("odd", "#.arrive 0, 64;", "#.arrive 0, 64;"),
            "bar",
            "barrier",
        ),
        "lanes that skip one of two": (
            "undefined.*whole warp",
            branch("odd", "#", "") + "bar.sync 0;",
            "bar.sync 0;",
            "",
        ),
        "a guard that splits a warp": (
            "undefined.*skips an .aligned",
            "@# bar.sync 1, 32;",
            "odd",
            "first",
        ),
        "warps at two whole-block barriers": (
            "undefined.*another instruction",
            branch("first", "#.sync 0;", "#.sync 0;"),
            "bar",
            "barrier",
        ),
        "a seventeenth barrier": ("undefined.*0 to 15", "mov.u32 r0, #; bar.sync r0;", "16", "15"),
        "a count of half a warp": (
            "undefined.*multiple of 32",
            "mov.u32 r0, #; bar.sync 1, r0;",
            "48",
            "64",
        ),
        "an arrival with no count": (
            "undefined.*positive",
            "mov.u32 r0, #; bar.arrive 1, r0;",
            "0",
            "64",
        ),
        "lanes that name two barriers": (
            "undefined.*another barrier",
            "selp.u32 r0, 1, #, odd; barrier.sync r0;",
            "2",
            "1",
        ),
        "lanes that give two counts": (
            "undefined.*or count",
            "selp.u32 r0, 64, #, odd; bar.sync 1, r0;",
            "32",
            "64",
        ),
        "warps that give two counts": (
            "undefined.*another warp uses it for",
            "selp.u32 r0, 64, #, first; bar.sync 1, r0;",
            "32",
            "64",
        ),
        "a reduction beside a sync": (
            "undefined.*another warp uses it with",
            branch("first", "bar.red.or.pred p, 1, 64, odd;", "#"),
            "bar.sync 1, 64;",
            "bar.red.or.pred p, 1, 64, odd;",
        ),
        "a reduction beside an arrival": (
            "undefined.*another warp uses it with",
            branch("first", "#", "bar.arrive 1, 64;"),
            "bar.red.popc.u32 r0, 1, 64, odd;",
            "bar.sync 1, 64;",
        ),
        "an arrival, then a sync before the reset": (
            "undefined.*may not have completed",
            branch(
                "first", "bar.arrive 1, 64; # bar.sync 1, 64;", "bar.sync 1, 64; # bar.sync 1, 64;"
            ),
            "",
            "bar.sync 2, 64;",
        ),
        "a reset that happened to come first": (
            "undefined.*may not have completed",
            branch(
                "first",
                "bar.arrive 1, 64; bar.sync 2, #; bar.arrive 1, 64;",
                "bar.sync 1, 64; bar.sync 2, #; bar.sync 1, 64;",
            ),
            "32",
            "64",
        ),
        "a divergent bra.uni": ("undefined.*.uni", "@# bra.uni DONE; DONE:", "odd", "first"),
    }
)
def test_barriers_of_a_block(case):
    check(case)


@pytest.mark.parametrize(("split", "fault"), [("odd", "another call"), ("first", "another instr")])
def test_one_barrier_that_is_reached_by_two_calls(split, fault):
    functions = """.func aligned() { bar.sync 0; } .func outer() { call aligned; }
    .func free() { barrier.sync 0; }"""
    case = (
        f"undefined.*{fault}",
        branch(split, "call #;", "call #;") + "call outer;",
        "outer",
        "free",
    )
    check(case, before=functions)


def test_a_barrier_counts_whole_warps_and_no_thread_that_has_exited():
    swap = (
        "st.shared.u32 [mine], t; # xor.b32 r0, mine, 8; ld.shared.u32 r0, [r0]; st.u32 [out], r0;"
    )
    assert run_ptx(swap.replace("#", "bar.sync 1, 64;"), block=48)[45] == 47
    assert run_ptx("@odd ret;" + swap.replace("#", "bar.sync 1, 64;"), block=128)[4] == 6
    assert run_ptx("@first ret;" + swap.replace("#", "bar.sync 0;"))[40] == 42
    apart = branch("odd", *["barrier.red.popc.u32 r0, 0, odd;"] * 2)
    assert (run_ptx(apart + "st.u32 [out], r0;") == 32).all()


ARRIVE, WAIT = "barrier.cluster.arrive;", "barrier.cluster.wait;"
SYNC, RELAXED = ARRIVE + WAIT, "barrier.cluster.arrive.relaxed;"
OWN_FENCE = "fence.release.sync_restrict::shared::cta.cluster;"
OTHER = "mov.u32 r9, %cluster_ctarank; xor.b32 r9, r9, 1; mapa.shared::cluster.u32 r8, mine, r9;"
LOAD = "ld.shared.u32 r0, [mine];"
FAR_LOAD, FAR_STORE = "ld.shared::cluster.u32 r0, [r8];", "st.shared::cluster.u32 [r8], t;"
FAR_MBARRIER = f"{OTHER} @zero mbarrier.init.shared.b64 [s], 1; {SYNC} @zero #; {SYNC}"
FAR_ARRIVAL = "mbarrier.arrive.release.cluster.shared::cluster.b64 _, [r8]"


@cases(
    {
        "two arrivals": ("undefined.*arrives twice", f"{ARRIVE} # {SYNC}", "", WAIT),
        "a wait with no arrival": ("deadlock", f"# {WAIT}", "", ARRIVE),
        "lanes at two aligned arrivals": (
            "undefined.*whole warp",
            branch("odd", *["barrier.cluster.arrive#;"] * 2) + WAIT,
            ".aligned",
            "",
        ),
        "lanes at two aligned waits": (
            "undefined.*whole warp",
            ARRIVE + branch("odd", *["barrier.cluster.wait#;"] * 2),
            ".aligned",
            "",
        ),
        "a remote load, a relaxed arrival, an exit": (
            "race.*may already have exited",
            f"{OTHER} {STORE} {SYNC} {FAR_LOAD} # {WAIT}",
            RELAXED,
            ARRIVE,
        ),
        "a remote load, a relaxed arrival, a store": (
            "race.*read with no barrier",
            f"{OTHER} {STORE} {SYNC} {FAR_LOAD} # {RELAXED} {WAIT} {STORE} {SYNC}",
            "",
            "fence.acq_rel.cluster;",
        ),
        "a remote load before a fence of own memory": (
            "race.*may already have exited",
            f"{OTHER} {STORE} {SYNC} {FAR_LOAD} # {RELAXED} {WAIT}",
            OWN_FENCE,
            "fence.acq_rel.cluster;",
        ),
        "a store, a relaxed arrival, a remote load": (
            "race.*wrote with no barrier",
            f"{OTHER} {STORE} # {RELAXED} {WAIT} {FAR_LOAD} {SYNC}",
            "",
            OWN_FENCE,
        ),
        "a load, a relaxed arrival, a remote store": (
            "race.*read with no barrier",
            f"{OTHER} {STORE} {SYNC} {LOAD} # {RELAXED} {WAIT} {FAR_STORE} {SYNC}",
            "",
            OWN_FENCE,
        ),
        "a wait on a remote mbarrier": (
            "undefined.*own block",
            FAR_MBARRIER.replace(
                SYNC, f"{SYNC} cvt.u64.u32 d0, r8; cvta.shared::cluster.u64 d0, d0;"
            ),
            "mbarrier.try_wait.parity.b64 p, [d0], 1",
            "mbarrier.arrive.release.cluster.b64 _, [d0]",
        ),
        "a state from a remote mbarrier": (
            "out-of-bounds",
            FAR_MBARRIER,
            "mbarrier.arrive.shared.b64 d0, [r8]",
            FAR_ARRIVAL,
        ),
    }
)
def test_barriers_of_a_cluster(case):
    check(case, grid=2, attributes=".reqnctapercluster 2")


def test_any_thread_shows_that_its_block_has_started():
    body = f"@first ret; {OTHER} {STORE} # {FAR_LOAD} {SYNC} st.u32 [out], r0;"
    case = "race.*may not have started", body, "", SYNC
    check(case, grid=2, attributes=".reqnctapercluster 2", repeated_stores=True)


def mbarrier(text):
    """`mbarrier.` and `text`, with its type and with `s` for a missing address."""
    opcode, _, operands = text.partition(" ")
    return f"mbarrier.{opcode}.shared.b64 {operands or '[s]'};"


ONE, TWO = mbarrier("init [s], 1"), mbarrier("init [s], 2")
ARRIVAL, INVAL = mbarrier("arrive d0, [s]"), mbarrier("inval")
PHASE = mbarrier("arrive d1, [s]") + mbarrier("try_wait p, [s], d1")
COUNT = "mov.u32 r0, #;"


@cases(
    {
        "an arrival with no init": ("uninitialized", f"# {ARRIVAL}", "", ONE),
        "an inval with no init": ("uninitialized", f"# {INVAL}", "", ONE),
        "a wait after the inval": (
            "uninitialized",
            ONE + "#" + mbarrier("try_wait.parity p, [s], 1"),
            INVAL,
            "",
        ),
        "a second init": ("undefined.*before its inval", f"{ONE} # {ONE}", "", INVAL),
        "a store over it": ("undefined.*as memory", f"{ONE} # st.shared.u32 [s+4], t;", "", INVAL),
        "a load from it": ("undefined.*as memory", f"{ONE} ld.shared.u32 r0, [s+#];", "4", "8"),
        "a misaligned one": ("misaligned", mbarrier("init [s+#], 1"), "4", "8"),
        "one in global memory": (
            "undefined.*own block",
            "cvt.u64.u32 d0, s; cvta.shared.u64 d0, d0; mbarrier.init.b64 [#], 1;",
            "base",
            "d0",
        ),
        "no arrivals to expect": ("undefined.*count 0", COUNT + mbarrier("init [s], r0"), "0", "1"),
        "too many to expect": (
            "undefined.*count 1048576",
            COUNT + mbarrier("init [s], r0"),
            "1048576",
            "1048575",
        ),
        "an arrival that counts for none": (
            "undefined.*count 0",
            COUNT + TWO + mbarrier("arrive _, [s], r0"),
            "0",
            "2",
        ),
        "more arrivals than are pending": (
            "race.*all in",
            COUNT + TWO + mbarrier("arrive _, [s], r0"),
            "3",
            "2",
        ),
        "too many bytes to expect": (
            "undefined.*1048576 bytes",
            COUNT + ONE + mbarrier("expect_tx.relaxed.cta [s], r0"),
            "1048576",
            "1048575",
        ),
        "too many bytes completed": (
            "undefined.*-1048576 bytes",
            COUNT + ONE + mbarrier("complete_tx.relaxed.cta [s], r0"),
            "1048576",
            "16",
        ),
        "noComplete that completes": (
            "undefined.*noComplete",
            "#" + mbarrier("arrive.noComplete d0, [s], 1"),
            ONE,
            TWO,
        ),
        "an arrival after the last drop": (
            "race.*0 arrivals are all in",
            ONE + mbarrier("arrive_drop d0, [s]") + mbarrier("try_wait p, [s], d0") + "#",
            ARRIVAL,
            "",
        ),
        "a parity of three": (
            "undefined.*parity 3",
            ONE + mbarrier("try_wait.parity p, [s], #"),
            "3",
            "1",
        ),
        "a phase that no wait saw": (
            "undefined.*before any wait",
            f"{ONE} # {ARRIVAL}",
            ARRIVAL,
            PHASE,
        ),
        "a state of two phases ago": (
            "undefined.*state",
            f"{ONE} {PHASE} mov.b64 d0, d1; {PHASE}" + mbarrier("test_wait p, [s], #"),
            "d0",
            "d1",
        ),
        "another mbarrier's state": (
            "undefined.*state",
            ONE
            + mbarrier("init [s+8], 1")
            + mbarrier("arrive d1, [s+8]")
            + ARRIVAL
            + mbarrier("test_wait p, [s], #"),
            "d1",
            "d0",
        ),
    }
)
def test_mbarriers(case):
    check(case, block=1)


def test_an_inval_while_others_may_still_wait():
    wait = mbarrier("try_wait.parity p, [s], 1")
    check(
        ("race.*still wait", f"@zero {ONE} bar.sync 0; {wait} # @zero {INVAL}", "", "bar.sync 0;")
    )


def test_a_thread_may_peek_at_a_phase_that_it_completes_itself():
    peek = (
        mbarrier("test_wait.parity p, [s], 0") + "mad.lo.u32 r0, r0, 10, 1; @p add.u32 r0, r0, 1;"
    )
    assert run_ptx(f"{ONE} {peek} {ARRIVAL} {peek} st.u32 [out], r0;", block=1)[0] == 12
    check(
        ("deadlock.*never all come", f"{ONE} # AGAIN: {peek} @!p bra AGAIN;", "", ARRIVAL), block=1
    )


def test_a_wait_whose_guard_is_false_does_not_wait():
    run_ptx(
        f"@zero {ONE} bar.sync 0; setp.eq.u32 q, t, 99; @q"
        + " "
        + mbarrier("try_wait.parity p, [s], 0")
    )
