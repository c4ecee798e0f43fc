"""Cases of behaviour that the PTX ISA leaves undefined.

A case is the fault, a kernel with a hole `#`, what breaks it, and what mends it.
"""

import pytest

from refkernels.emulator import KernelFault
from tests.refkernels.emulator.running import run_ptx

STORE = "st.shared.u32 [mine], t;"


def branch(predicate, taken, otherwise):
    return f"{{ @{predicate} bra TAKEN; {otherwise} bra DONE; TAKEN: {taken} DONE: }}"


def check(case, **launch):
    fault, body, broken, mended = case
    with pytest.raises(KernelFault, match=f"^{fault}"):
        run_ptx(body.replace("#", broken), **launch)
    run_ptx(body.replace("#", mended), **launch)


def cases(table):
    return pytest.mark.parametrize("case", table.values(), ids=table)
