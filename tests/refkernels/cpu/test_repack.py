"""A repacked tensor is a tensor like any other."""

import pickle

import numpy as np
import pytest

import layoutalg as la
import refkernels as rk
from tests.refkernels.support import normal

SCHEMES = ("nvfp4", "mxfp4")


@pytest.mark.parametrize("scheme", SCHEMES)
def test_sixteen_lines_take_turns_block_by_block(scheme):
    q = la.quantize(normal(40, 96), scheme)
    repacked, blocks = rk.repack(q), 96 // q.scheme.block_size
    for found, rows in ((repacked.packed, q.packed), (repacked.scales, q.scales)):
        padded = np.pad(rows, [(0, 8), (0, 0)]).reshape(3, 16, blocks, -1)
        assert found.tobytes() == padded.swapaxes(1, 2).tobytes()
        assert found.ctypes.data % 64 == 0
    place = repacked.locate(17, 33)
    assert place.scale_index == (blocks + 33 // q.scheme.block_size) * 16 + 1
    assert place.value == q.dequantize()[17, 33]
    assert "<svg" in repacked._repr_svg_()


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("shape", [(40, 96), (3, 20, 72), (1, 16), (0, 32), (5, 0)])
def test_parts_and_joins_have_the_same_values_and_stay_repacked(scheme, shape):
    q = la.quantize(normal(*shape), scheme, pad=True)
    for change in (
        lambda q: q[1:],
        lambda q: q[..., 32:],
        lambda q: q.T,
        lambda q: la.stack([q, q.to_rows()])[1],
        lambda q: la.concatenate([q, q]),
        lambda q: pickle.loads(pickle.dumps(q)),
    ):
        changed = change(rk.repack(q))
        assert np.array_equal(changed.dequantize(), change(q).dequantize())
        assert rk.repack(changed) is changed


@pytest.mark.parametrize(
    ("scheme", "convention"),
    [
        ("nvfp4", "modelopt"),
        *((s, c) for s in SCHEMES for c in ("compressed-tensors", "layoutalg")),
    ],
)
@pytest.mark.filterwarnings("ignore:the conversion is not exact")
def test_it_saves_in_every_convention(tmp_path, scheme, convention):
    q, path = la.quantize(normal(40, 96), scheme), tmp_path / "model.safetensors"
    found = []
    for stored in (q, rk.repack(q)):
        la.save(path, {"layer.weight": stored}, convention)
        found.append(la.load(path)["layer.weight"].dequantize())
        path.unlink()
    assert np.array_equal(*found)


def test_each_device_gets_its_own_order():
    q = la.quantize(normal(40, 96))
    repacked, tiled = rk.repack(q, "cpu:neon"), q.to_tile_order()
    for device in ("cuda", "H100", "emulator:sm_90"):
        moved = rk.repack(repacked, device)
        assert (moved.layout, moved.scale_layout) == (tiled.layout, tiled.scale_layout)
        assert rk.repack(moved, device) is moved
    assert (repacked.to_tile_order(repacked.tile).scales[:40] == q.scales).all()
    assert rk.repack(la.quantize(normal(4, 32), "int8").to_tile_order()).tile is None
    assert rk.repack(line := q[0]) is line
    with pytest.raises(rk.DeviceError, match="unknown device 'tpu'"):
        rk.repack(q, "tpu")
    with pytest.raises(rk.MatmulError, match="repack takes a QuantizedTensor, not a ndarray"):
        rk.repack(q.packed)
