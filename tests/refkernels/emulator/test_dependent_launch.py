import pytest

from refkernels.emulator import KernelFault
from tests.refkernels.emulator.running import run_ptx

WAIT = "griddepcontrol.wait;"
ACCESSES = [
    "ld.global.u32 r0, [out];",
    "ld.u32 r0, [out];",
    "st.global.u32 [out], t;",
    "red.global.add.u32 [base], 1;",
    "cp.async.ca.shared.global [mine], [out], 4; cp.async.wait_all;",
    """@zero mbarrier.init.shared.b64 [s], 1; @zero mbarrier.arrive.expect_tx.shared.b64 _, [s], 16;
    @zero cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [s+16], [base], 16, [s];
    bar.sync 0; mbarrier.try_wait.parity.shared.b64 p, [s], 0;""",
]


@pytest.mark.parametrize("access", ACCESSES)
def test_global_memory_is_used_only_after_the_wait(access):
    run_ptx(access + WAIT)
    run_ptx("griddepcontrol.launch_dependents;" + WAIT + access, dependent=True)
    with pytest.raises(KernelFault, match=r"^race.*argument 0 before griddepcontrol\.wait"):
        run_ptx(access + WAIT, dependent=True)


def test_a_barrier_passes_another_threads_wait_on():
    store = "st.global.u32 [out], t;"
    assert run_ptx(f"@zero {WAIT} bar.sync 0; {store}", dependent=True)[63] == 63
    for body in (f"@zero {WAIT} {store}", f"bar.sync 0; @zero {WAIT} {store}"):
        with pytest.raises(KernelFault, match=r"thread 1 .*before griddepcontrol\.wait"):
            run_ptx(body, dependent=True)


def test_hints_constants_and_shared_memory_need_no_wait():
    body = "prefetch.global.L2 [out]; ld.const.u32 r0, [seven]; st.shared.u32 [mine], r0;"
    body += WAIT + "st.global.u32 [out], r0;"
    assert run_ptx(body, before=".const .u32 seven = 7;", dependent=True)[0] == 7


def test_a_dependent_kernel_must_wait_before_it_ends():
    with pytest.raises(KernelFault, match=r"^race.*no griddepcontrol\.wait"):
        run_ptx("", dependent=True)
