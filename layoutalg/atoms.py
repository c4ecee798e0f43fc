"""Which thread holds which element of a tensor-core operand.

An atom is a thread-value layout: its dims are `(lane, value)`, with values in register order, and
its offset is the row-major index of an element of the operand. Composing an operand's layout with
an atom gives the address of each lane's values.
"""

from layoutalg.layout import Layout

MMA_M16N8K16_A = Layout([[(8, 16), (4, 2)], [(2, 8), (2, 128), (2, 1)]])
"""A of `mma.m16n8k16` with 16-bit values, over `[m=16, k=16]`."""

MMA_M16N8K16_B = Layout([[(8, 1), (4, 16)], [(2, 64), (2, 8)]])
"""B of `mma.m16n8k16` with 16-bit values, over `[k=16, n=8]`."""

MMA_M16N8K16_C = Layout([[(8, 8), (4, 2)], [(2, 64), (2, 1)]])
"""The accumulator of `mma.m16n8k16`, over `[m=16, n=8]`."""
