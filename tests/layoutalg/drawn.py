"""Swizzled operands of every kind for the laws, and how many examples a test draws."""

from hypothesis import settings
from hypothesis import strategies as st

import layoutalg as la
from layoutalg.strategies import layouts, swizzled


def fewer(divisor):
    """For a test whose examples are costly: a share of the profile's number of them."""
    return settings(max_examples=settings().max_examples // divisor)


@st.composite
def maybe_swizzled(draw, inner, *, chains=True):
    """Plain, swizzled, or read through another layout, which keeps an injective one injective."""
    layout, kind = draw(inner), draw(st.integers(0, 3 if chains else 1))
    if kind == 0:
        return layout
    layout = draw(swizzled(layout, max_swizzles=2 if chains else 1))
    if kind == 3:
        size = 1 << int(layout.offsets().max()).bit_length()
        after = layouts([size], contiguous=True) | layouts([size + size // 2], injective=True)
        if not la.is_injective(layout):
            after |= layouts([size])
        layout = la.Swizzled(layout, [draw(after)], value_bits=8)
    return layout
