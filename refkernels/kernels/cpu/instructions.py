"""The instruction sets of the CPU kernels, and what suits each one's registers."""

from importlib import import_module
from typing import NamedTuple


class InstructionSet(NamedTuple):
    """The x86 sizes were chosen by measuring, and NEON's by counting its registers."""

    name: str
    headers: tuple[str, ...]
    """The files that define its vector operations."""
    features: tuple[str, ...]
    """The processor features that it needs, by NumPy's names."""
    options: tuple[str, ...]
    """The compiler's flags. They name each feature, so a binary runs wherever those exist."""
    lanes: int
    vectors: int
    """The vectors across a panel, which is the lines that a kernel multiplies at once."""
    few_rows: int
    """The most rows whose sums fit in registers beside the codes that are being decoded."""
    decoded_depth: int
    """The values of k for which a decoded panel takes up to half of the first-level cache."""
    code_offset: int | None
    """Added to twice a code, to multiply it as a byte. None if bytes are not multiplied."""
    has_dot_product: bool = False
    """Whether one instruction adds four products of bytes to an int32."""

    def runs_here(self) -> bool:
        found = import_module("numpy._core._multiarray_umath").__cpu_features__
        return all(map(found.get, self.features))


_AVX2 = InstructionSet(
    "avx2",
    ("avx2.h", "x86.h"),
    ("AVX2", "FMA3", "F16C"),
    # GCC's default tuning parks pointers in vector registers.
    ("-mavx2", "-mfma", "-mf16c", "-mtune=haswell"),
    lanes=8,
    vectors=2,
    few_rows=4,
    decoded_depth=128,
    code_offset=12,
)
_AVX512 = InstructionSet(
    "avx512",
    ("avx512.h", "x86.h"),
    (*_AVX2.features, "AVX512F", "AVX512BW", "AVX512DQ", "AVX512VL"),
    (*_AVX2.options, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"),
    lanes=16,
    vectors=4,
    few_rows=8,
    decoded_depth=64,
    code_offset=12,
)
_VNNI = _AVX512._replace(
    name="vnni",
    features=(*_AVX512.features, "AVX512VNNI"),
    options=(*_AVX512.options, "-mavx512vnni"),
    has_dot_product=True,
)
_NEON = InstructionSet(
    "neon",
    ("neon.h",),
    ("ASIMD",),
    (),
    lanes=4,
    vectors=4,
    few_rows=3,
    decoded_depth=128,
    code_offset=None,
)
_DOTPROD = _NEON._replace(
    name="dotprod",
    features=("ASIMD", "ASIMDDP"),
    options=("-march=armv8.2-a+dotprod",),
    code_offset=0,
    has_dot_product=True,
)

INSTRUCTION_SETS = {each.name: each for each in (_VNNI, _AVX512, _AVX2, _DOTPROD, _NEON)}
"""The fastest is first."""
