import numpy as np
import pytest

import layoutalg as la
from layoutalg import codecs
from tests import oracle


def around_every_midpoint(grid):
    points = np.float32([*grid, *np.convolve(grid, [0.5, 0.5], "valid"), 2 * grid[-1], 1e9])
    return np.concatenate([points, np.nextafter(points, 0), np.nextafter(points, np.inf)])


def test_decoding():
    assert codecs.decode_e2m1(range(16)).tolist() == oracle.MAGNITUDES + [
        -v for v in oracle.MAGNITUDES
    ]
    assert codecs.decode_e4m3(range(127)).tolist() == oracle.SCALES
    assert np.isnan(codecs.decode_e4m3([0x7F, 0xFF])).all()


@pytest.mark.parametrize(
    ("encode", "grid", "sign"),
    [(codecs.encode_e2m1, oracle.MAGNITUDES, 8), (codecs.encode_e4m3, oracle.SCALES, 128)],
)
def test_encoding_rounds_to_nearest_even_and_saturates(encode, grid, sign):
    values = around_every_midpoint(grid)
    values = values[values > 0]
    expected = np.array([oracle.nearest(value, grid) for value in values])
    assert np.array_equal(encode(values), expected)
    assert np.array_equal(encode(-values), expected + sign)
    assert (encode(0.0), encode(np.inf)) == (0, len(grid) - 1)


def test_bad_input_is_refused():
    with pytest.raises(la.QuantizationError, match=r"NaN at \(1,\)"):
        codecs.encode_e2m1([1, np.nan])
    for codes in ([16], [-1], [1.0]):
        with pytest.raises(la.QuantizationError, match="integers from 0 to 15"):
            codecs.decode_e2m1(codes)
