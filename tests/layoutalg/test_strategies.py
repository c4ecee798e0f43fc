import numpy as np
import pytest
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st

import layoutalg as la
from layoutalg import strategies as las
from tests import oracle
from tests.layoutalg.drawn import fewer
from tests.oracle import addresses


def pairs(layout):
    return [pair for dim in layout.dims for pair in dim]


def distinct(layout):
    return len(set(addresses(layout))) == layout.size


def woven(layout):
    """Some stride lies within the reach of the smaller ones."""
    ordered = sorted((abs(s), e) for e, s in pairs(layout) if e > 1)
    return any(s <= sum(t * (e - 1) for t, e in ordered[:i]) for i, (s, _) in enumerate(ordered))


FEATURES = {
    "odd extent": lambda a: any(e > 1 and e % 2 for e, _ in pairs(a)),
    "extent 1": lambda a: a.size > 1 and any(e == 1 for e, _ in pairs(a)),
    "negative stride": lambda a: any(e > 1 and s < 0 for e, s in pairs(a)),
    "tiles": lambda a: len(la.coalesce(a).dims[0]) > 1,
    "gap": lambda a: distinct(a) and np.ptp(addresses(a)) >= a.size,
    "base": lambda a: min(addresses(a)) > 0,
    "woven": lambda a: distinct(a) and woven(a),
    "overlap": lambda a: not distinct(a) and all(s for _, s in pairs(a)),
    "zero stride": lambda a: any(e > 1 and s == 0 for e, s in pairs(a)),
}
SEARCH = settings(max_examples=2000, phases=[Phase.generate, Phase.shrink])


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    ("options", "feature"),
    [
        *(({}, feature) for feature in FEATURES if feature != "woven"),
        *(({"injective": True}, feature) for feature in list(FEATURES)[:7]),
        *(({"contiguous": True}, feature) for feature in list(FEATURES)[:4]),
    ],
    ids=str,
)
def test_layouts_reach_awkward_cases_and_shrink(options, feature):
    found = find(las.layouts(**options), FEATURES[feature], settings=SEARCH)
    assert found.size <= 6
    assert len(pairs(found)) <= 3
    assert max(addresses(found)) <= 12


def test_layouts_reach_every_awkward_case():
    seen = set()

    @settings(max_examples=100)
    @given(las.layouts(max_size=64))
    def collect(layout):
        seen.update(name for name, has in FEATURES.items() if has(layout))

    collect()
    assert seen >= FEATURES.keys() - {"woven"}


def test_the_simplest_layout_is_dense_and_row_major():
    assert find(las.layouts((2, 3)), lambda _: True, settings=SEARCH) == la.Layout.row_major((2, 3))


@fewer(2)
@given(
    las.layouts(injective=True),
    las.layouts(contiguous=True),
    las.layouts((6, 1, 35)),
    las.layouts(max_dims=1, max_size=7),
)
def test_layouts_keep_their_promises(injective, contiguous, shaped, small):
    assert distinct(injective)
    assert sorted(addresses(contiguous)) == list(range(contiguous.size))
    assert shaped.shape == (6, 1, 35)
    assert (small.ndim, small.size <= 7) == (1, True)
    assert min(addresses(injective) + addresses(shaped) + addresses(small)) >= 0


@given(las.layouts(), st.data())
def test_restatements_and_coordinates(layout, data):
    other, at = data.draw(las.restatements(layout)), data.draw(las.coordinates(layout))
    assert np.array_equal(oracle.table(other), oracle.table(layout))
    assert other.offset(*at) == oracle.table(layout)[at]


def test_restatements_differ():
    found = find(las.restatements(la.Layout.row_major([6])), lambda a: 3 in dict(pairs(a)))
    assert sorted(dict(pairs(found))) == [2, 3]
    assert find(las.coordinates((4, 9)), lambda at: at[1] == 8) == (0, 8)


@given(las.storages(["B", "K", "N"]))
def test_storages_come_with_extents_that_fit(drawn):
    storage, extents = drawn
    assert la.is_contiguous(storage.physical(extents))


@fewer(5)
@given(las.quantized_tensors(), las.quantized_tensors((2, 3, 32)))
def test_quantized_tensors(matrix, stack):
    assert (matrix.ndim, stack.shape) == (2, (2, 3, 32))
    assert np.isfinite(matrix.dequantize()).all()
    assert np.array_equal(stack.to_rows().dequantize(), stack.dequantize())


@pytest.mark.slow
def test_quantized_tensors_and_tile_orders_reach_awkward_cases():
    padded = find(
        las.quantized_tensors(), lambda q: q.layout.shape != q.shape and q.divides, settings=SEARCH
    )
    assert padded.shape == (1, 16)
    assert find(
        las.quantized_tensors(), lambda q: q.tensor_scale.size > 1, settings=SEARCH
    ).shape == (2, 16)
    assert find(las.tile_orders(), lambda case: case.tile[0] == 48).tile == (48, 1)
