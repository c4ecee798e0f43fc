"""Hypothesis strategies for small layouts."""

from hypothesis import strategies as st

import layoutalg as la


@st.composite
def layouts(draw, strides=None):
    fragment = st.tuples(st.integers(1, 5), st.integers(-12, 30) if strides is None else strides)
    dims = st.lists(st.lists(fragment, min_size=1, max_size=3), min_size=1, max_size=3)
    small = dims.filter(lambda stated: la.assemble(stated).size <= 600)
    return la.assemble(draw(small), base=draw(st.integers(0, 5)))
