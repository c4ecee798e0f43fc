import numpy as np
from hypothesis import given

import layoutalg as la
from tests import oracle
from tests.generators import layouts


@given(layouts())
def test_injective_and_contiguous_agree_with_enumeration(layout):
    offsets = oracle.addresses(layout)
    assert la.is_injective(layout) == (len(set(offsets)) == len(offsets))
    assert la.is_contiguous(layout) == (sorted(offsets) == list(range(len(offsets))))


@given(layouts(), layouts())
def test_same_addresses_agrees_with_enumeration(a, b):
    assert la.same_addresses(a, b) == np.array_equal(oracle.table(a), oracle.table(b))
    assert la.same_addresses(a, la.coalesce(a))
