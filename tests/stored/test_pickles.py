"""Pickles that a released commit wrote still open. The files in this folder are never edited."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import layoutalg as la

WEIGHTS = np.arange(8 * 128, dtype=np.float32).reshape(8, 128)


@pytest.fixture(scope="module")
def stored():
    """Written by 61e38ac. "values" holds what that commit dequantized each tensor to."""
    return pickle.loads(Path(__file__).with_name("values.pickle").read_bytes())


def test_layouts_schemes_and_spaces(stored):
    layout = la.assemble([[(2, 48), (4, 3)], [(4, 12), (3, 1)]])
    expected = {
        "layout": layout,
        "swizzled": la.Swizzled(layout, la.Swizzle(1, 1, 2, unit_bits=16), value_bits=16),
        "scheme": la.Scheme.named("mxfp4"),
        "space": la.spaces.Space(M=8, K=16),
    }
    for name, value in expected.items():
        assert (stored[name], hash(stored[name])) == (value, hash(value))
    assert stored["layout"].offset(5, 7) == 76


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("tiles", lambda: la.quantize(WEIGHTS).to_tile_order()),
        ("transposed", lambda: la.quantize(WEIGHTS, "mxfp4").T),
        ("padded", lambda: la.quantize(WEIGHTS[:3, :40], pad=True)),
    ],
)
def test_tensors(stored, name, make):
    old, new = stored["tensors"][name], make()
    assert (old.shape, old.axis, old.tile, old.layout) == (
        new.shape,
        new.axis,
        new.tile,
        new.layout,
    )
    assert old.dequantize().tolist() == stored["values"][name]
    assert np.array_equal(old.to_rows().codes(), new.codes())
