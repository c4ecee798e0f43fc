import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import layoutalg as la
from layoutalg.strategies import Disagreement, check, coordinates, layouts, tile_orders
from tests import oracle

ROWS = la.Layout.row_major((4, 32))


def disagreement(*args, **options):
    with pytest.raises(Disagreement) as caught:
        check(*args, **options)
    return caught.value


@given(tile_orders(), st.booleans())
def test_a_right_index_function_passes(case, vectorized):
    calls = []

    def index(i, j):
        calls.append(np.broadcast(i, j).size)
        return oracle.tile_offset(i, j, case.k, case.tile)

    check(case.matrix, index=index, vectorized=vectorized)
    assert sum(calls) == case.k * case.lines


@given(layouts(), st.booleans(), st.data())
def test_the_smallest_wrong_coordinate_is_reported(layout, vectorized, data):
    wrong, offsets = data.draw(st.sets(coordinates(layout), min_size=1)), oracle.table(layout)
    for at in wrong:
        offsets[at] += 1
    found = disagreement(layout, index=lambda *at: offsets[at], vectorized=vectorized)
    assert found.coordinate == min(wrong)


def test_one_wrong_element_among_millions():
    big = la.Layout.row_major((3000, 4096))
    found = disagreement(
        big, index=lambda i, j: 4096 * i + j + (i == 2999) * (j == 7), vectorized=True
    )
    assert (
        str(found) == "at (2999, 7), the layout has offset 12283911 and the function gives 12283912"
    )


def test_a_function_that_raises():
    found = disagreement(ROWS, index=lambda i, j: list(range(40))[32 * i + j])
    assert (found.coordinate, type(found.__cause__)) == ((1, 8), IndexError)


@given(layouts(injective=True), st.sampled_from([8, 16, 64]))
def test_a_right_packer_passes(layout, bits):
    def pack(values):
        assert (values.shape, values.itemsize) == (layout.shape, bits // 8)
        buffer = np.zeros(max(oracle.addresses(layout)) + 1, values.dtype)
        buffer[oracle.table(layout)] = values
        return buffer

    check(layout, packer=pack, value_bits=bits)


def low_first(codes):
    return codes[:, ::2] | codes[:, 1::2] << 4


@pytest.mark.parametrize(
    ("packer", "coordinate", "message"),
    [
        (
            lambda c: c[:, ::2] << 4 | c[:, 1::2],
            (0, 0),
            "(byte 0, from bit 0) and the packer put the value of (0, 1)",
        ),
        (lambda c: low_first(c)[[0, 1, 3, 2]].copy(), (2, 0), "the value of (3, 0)"),
        (lambda c: low_first(c & 7), (0, 0), "something else"),
        (lambda c: np.zeros(64, np.uint8), (0, 0), "something else"),
        (lambda c: low_first(c)[:3], (3, 0), "the buffer ends at 96"),
    ],
    ids=["swapped nibbles", "swapped rows", "lost signs", "nothing written", "too short"],
)
def test_wrong_packers(packer, coordinate, message):
    check(ROWS, packer=lambda c: low_first(c).view(np.uint32), value_bits=4)
    check(ROWS, packer=lambda c: low_first(c).tobytes(), value_bits=np.int64(4))
    found = disagreement(ROWS, packer=packer, value_bits=4)
    assert found.coordinate == coordinate
    assert message in str(found)


@pytest.mark.parametrize(
    ("layout", "options", "message"),
    [
        (ROWS, {}, "either index= or packer="),
        (ROWS, {"packer": lambda c: None}, "must return an array or bytes"),
        (ROWS, {"packer": np.asfortranarray}, "not C-contiguous"),
        (ROWS, {"index": lambda i, j: np.zeros(5), "vectorized": True}, r"shape \(5,\)"),
        (ROWS, {"packer": low_first, "value_bits": 3}, "power of two"),
        (la.Layout.row_major((4096, 4096)), {"index": max}, "pass vectorized=True"),
        (la.Layout.row_major((2**15, 2**15)), {"index": max, "vectorized": True}, "smaller size"),
    ],
)
def test_refusals_say_why(layout, options, message):
    with pytest.raises(la.LayoutError, match=message):
        check(layout, **options)


def test_code_that_pads_is_checked_on_its_own_shape():
    padded, shape = la.assemble([[(2, 32), (4, 4)], [(2, 16), (4, 1)]]), (7, 5)

    def pack(values, before=0):
        assert values.shape == shape
        whole = np.pad(values, [(0, 1), (before, 3 - before)], constant_values=255)
        return whole.reshape(2, 4, 2, 4).swapaxes(1, 2).copy()

    check(padded, packer=pack, shape=shape)
    check(padded, index=padded.offsets()[:7, :5].item, shape=shape)
    found = disagreement(padded, packer=lambda values: pack(values[::-1], 0), shape=shape)
    assert (found.coordinate, "the value of (6, 0)" in str(found)) == ((0, 0), True)
    assert disagreement(padded, packer=lambda v: pack(v, 3), shape=shape).coordinate == (0, 0)
    assert "ends at 60" in str(
        disagreement(padded, packer=lambda v: pack(v).ravel()[:60], shape=shape)
    )
    for outside in (9, 8), (8,):
        with pytest.raises(la.LayoutError, match="does not lie within"):
            check(padded, packer=pack, shape=outside)
