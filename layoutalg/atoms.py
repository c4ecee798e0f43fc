"""The layouts of tensor-core operands over threads, and NVIDIA's fixed storage orders.

An atom is a thread-value layout: its dims are `(thread, value)`, with values in register order, and
its offset is the row-major index of an element of the operand. Composing an operand's layout with
an atom gives the address of each thread's values. A is `[m, k]`, B is `[k, n]` and C is `[m, n]`.
"""

from layoutalg.errors import LayoutError, integer
from layoutalg.layout import Layout
from layoutalg.swizzle import Swizzle

__all__ = [
    "LDMATRIX_X4",
    "LDMATRIX_X4_TRANS",
    "MMA_M16N8K8_A",
    "MMA_M16N8K8_B",
    "MMA_M16N8K16_A",
    "MMA_M16N8K16_B",
    "MMA_M16N8K32_A",
    "MMA_M16N8K32_B",
    "MMA_M16N8K64_A",
    "MMA_M16N8K64_A_SCALES",
    "MMA_M16N8K64_B",
    "MMA_M16N8K64_B_SCALES",
    "MMA_M16N8_C",
    "SWIZZLE_32B",
    "SWIZZLE_64B",
    "SWIZZLE_128B",
    "WGMMA_A",
    "scales_128x4",
    "wgmma_accumulator",
]


def _mma_a(k: int) -> Layout:
    """The A atom: lane 4g + t has rows g and g + 8, and quarter t of each half of k."""
    packed = k // 8
    return Layout([[(8, k), (4, packed)], [(2, k // 2), (2, 8 * k), (packed, 1)]])


def _mma_b(k: int) -> Layout:
    """The B atom: lane 4g + t has column g, and the same k as in A."""
    packed = k // 8
    return Layout([[(8, 1), (4, 8 * packed)], [(2, 4 * k), (packed, 8)]])


MMA_M16N8K8_A = _mma_a(8)
"""The left operand of `mma.m16n8k8` on tf32 values, over `[m=16, k=8]`."""
MMA_M16N8K8_B = _mma_b(8)
"""The right operand of `mma.m16n8k8`, over `[k=8, n=8]`."""

MMA_M16N8K16_A = _mma_a(16)
"""The left operand of `mma.m16n8k16` on 16-bit values, over `[m=16, k=16]`."""
MMA_M16N8K16_B = _mma_b(16)
"""The right operand of `mma.m16n8k16`, over `[k=16, n=8]`."""

MMA_M16N8K32_A = _mma_a(32)
"""The left operand of `mma.m16n8k32` on 8-bit values, over `[m=16, k=32]`."""
MMA_M16N8K32_B = _mma_b(32)
"""The right operand of `mma.m16n8k32`, over `[k=32, n=8]`."""

MMA_M16N8K64_A = _mma_a(64)
"""The left operand of `mma.m16n8k64` on 4-bit values, over `[m=16, k=64]`."""
MMA_M16N8K64_B = _mma_b(64)
"""The right operand of `mma.m16n8k64`, over `[k=64, n=8]`."""

MMA_M16N8_C = Layout([[(8, 8), (4, 2)], [(2, 64), (2, 1)]])
"""The accumulator of every `mma.m16n8`, over `[m=16, n=8]`."""

MMA_M16N8K64_A_SCALES = Layout([[(8, 4), (2, 0), (2, 32)], [(4, 1)]])
"""The left operand's scales in `mma.m16n8k64`, over `[m=16, block=4]`. Two lanes hold each."""

MMA_M16N8K64_B_SCALES = Layout([[(8, 1), (4, 0)], [(4, 8)]])
"""The right operand's scales in `mma.m16n8k64`, over `[block=4, n=8]`. Four lanes hold each."""

LDMATRIX_X4 = Layout([[(32, 2)], [(4, 64), (2, 1)]])
"""The values that `ldmatrix.x4` loads, over `[32, 8]`: the 16-bit row that each lane names."""

LDMATRIX_X4_TRANS = Layout([[(8, 1), (4, 16)], [(4, 64), (2, 8)]])
"""The values that `ldmatrix.x4.trans` loads, over the same `[32, 8]`."""

WGMMA_A = Layout([[(4, 256), *MMA_M16N8K16_A.dims[0]], MMA_M16N8K16_A.dims[1]])
"""The left operand of `wgmma` in the registers of a warpgroup, over `[m=64, k=16]`, for any n."""

SWIZZLE_32B = Swizzle(1, 4, 3, unit_bits=8)
"""The swizzle of TMA and wgmma for rows of 32 bytes. A tile starts at a multiple of 256 bytes."""
SWIZZLE_64B = Swizzle(2, 4, 3, unit_bits=8)
"""The swizzle of TMA and wgmma for rows of 64 bytes. A tile starts at a multiple of 512 bytes."""
SWIZZLE_128B = Swizzle(3, 4, 3, unit_bits=8)
"""The swizzle of TMA and wgmma for rows of 128 bytes. A tile starts at a multiple of 1024 bytes."""


def wgmma_accumulator(n: int) -> Layout:
    """The accumulator of `wgmma.m64nNk16`, over `[m=64, n]`.

    >>> divmod(wgmma_accumulator(24).offset(37, 6), 24)
    (25, 10)
    """
    n = integer(n, "n")
    if n % 8 or not 8 <= n <= 256:
        raise LayoutError(f"wgmma's n is a multiple of 8 from 8 to 256, not {n}")
    return Layout([[(4, 16 * n), (8, n), (4, 2)], [(n // 8, 8), (2, 8 * n), (2, 1)]])


def scales_128x4(rows: int, blocks: int) -> Layout:
    """The order of block scales that Blackwell's tensor cores read: plain strides, with no XOR.

    The shape is padded to whole tiles of 128 rows and 4 blocks.

    >>> order = scales_128x4(130, 5)
    >>> order.shape, order.offset(33, 2), order.offset(129, 4)
    ((256, 8), 22, 1552)
    """
    down = -(-integer(rows, "rows", least=1) // 128)
    across = -(-integer(blocks, "blocks", least=1) // 4)
    return Layout([[(down, 512 * across), (4, 4), (32, 16)], [(across, 512), (4, 1)]])
