"""Views of a file that is mapped for reading, at any offset."""

import numpy as np
import pytest

from refkernels.emulator import KernelFault
from tests.refkernels.emulator.running import launch
from tests.refkernels.support import needs_nvrtc

pytestmark = needs_nvrtc
CONTENTS = np.random.default_rng(0).bytes(512)


@pytest.fixture
def mapped(tmp_path):
    (tmp_path / "weights").write_bytes(CONTENTS)
    return np.memmap(tmp_path / "weights", np.uint8, "r")


def copy(source, type_, size):
    out, parameters = np.zeros(256, np.uint8), f"{type_}* out, const {type_}* in"
    launch("out[t] = in[t];", out, source.view(np.int32), block=256 // size, parameters=parameters)
    return out.tobytes()


@pytest.mark.parametrize(
    ("offset", "type_"), [(1, "char"), (2, "short"), (8, "int2"), (16, "int4")]
)
def test_a_view_is_read_as_widely_as_its_offset_allows(mapped, offset, type_):
    assert copy(mapped[offset:][:256], type_, offset) == CONTENTS[offset:][:256]


def test_a_wider_load_is_misaligned(mapped):
    with pytest.raises(KernelFault, match=r"misaligned.*not a multiple of 16"):
        copy(mapped[8:264], "int4", 16)


def test_a_store_faults(mapped):
    with pytest.raises(KernelFault, match=r"read-only.*byte 0 of argument 0, .* not writeable"):
        launch("out[t] = 1;", mapped[3:], parameters="char* out")
    assert mapped.tobytes() == CONTENTS
