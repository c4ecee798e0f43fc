import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import layoutalg as la
from layoutalg.storage import Storage, StorageLevels, read_back, serves
from tests import oracle

EXTENTS = {"K": 128, "N": 64}
TILES = Storage([("N", 16), ("K", 32)], ["K", "N"])
NESTED = StorageLevels({"N": 4}).tile({"N": 8, "K": 32}).grid("NK").physical({"K": 64, "N": 64})

pieces = st.lists(st.tuples(st.sampled_from("KN"), st.integers(2, 4)), max_size=4)


def stored(pieces, order, tiles):
    counts = {a: int(np.prod([c for axis, c in pieces if axis == a])) for a in "KN"}
    extents = {"K": counts["K"] * tiles[0], "N": counts["N"] * tiles[1]}
    return Storage(pieces, order).physical(extents)


def test_physical_labels_and_windows():
    assert TILES.physical(EXTENTS).physical == ((4, 4, 32, 16), (512, 2048, 16, 1), (2, 2))
    assert TILES.labels(EXTENTS) == ("K", "N", "K", "N")
    assert TILES.windows(EXTENTS) == [{"N": 16}, {"N": 16, "K": 32}, {"N": 16, "K": 128}]


def test_pieces_are_never_merged_or_dropped():
    layout = Storage([("N", 2), ("N", 1), ("N", 3)], "N").physical({"N": 12})
    assert la.fragments(layout) == [[(2, 6), (3, 2), (1, 2), (2, 1)]]


@given(pieces, st.permutations("KN"), st.tuples(st.integers(2, 3), st.integers(2, 3)))
def test_a_storage_is_dense_and_reads_back(pieces, order, tiles):
    layout = stored(pieces, order, tiles)
    assert sorted(oracle.addresses(layout)) == list(range(layout.size))
    assert read_back(layout, "KN") == Storage(pieces, order)


@given(pieces, st.permutations("KN"))
def test_a_window_has_one_stride_for_each_axis(pieces, order):
    layout = stored(pieces, order, (2, 3))
    for window in Storage(pieces, order).windows(dict(zip("KN", layout.shape, strict=True))):
        box = oracle.table(layout)[: window.get("K", 1), : window.get("N", 1)]
        assert all(len(set(np.diff(box, axis=d).ravel())) <= 1 for d in (0, 1))


@given(pieces, st.permutations("KN"), st.permutations("KN"), st.integers(1, 8), st.integers(1, 4))
def test_a_read_that_is_served_is_an_aligned_run_everywhere(pieces, order, axes, fine, coarse):
    layout = stored(pieces, order, (2, 4))
    if serves(layout, "KN", zip(axes, (fine, coarse), strict=True)):
        offsets = oracle.table(layout if axes[0] == "N" else layout.T)
        boxes = offsets.reshape(-1, coarse, offsets.shape[1] // fine, fine).swapaxes(1, 2)
        runs = boxes.reshape(-1, fine * coarse)
        assert (runs % (fine * coarse) == np.arange(fine * coarse)).all()
        assert (np.diff(runs) == 1).all()


def test_read_back_forgets_an_axis_of_one_tile_and_ignores_batch_dims():
    assert read_back(TILES.physical({"K": 32, "N": 64}), "KN") == Storage(TILES.pieces, "N")
    assert read_back(la.Layout.row_major((3, 4, 5)), "KN") == Storage([], "NK")
    assert read_back(la.Layout.from_physical([2, 2, 4, 4], [2, 1, 16, 4], [2, 2]), "KN") is None


@pytest.mark.parametrize(
    ("layout", "read", "reason"),
    [
        (NESTED, {"N": 1}, "ok"),
        (NESTED, {"N": 4}, "ok"),
        (NESTED, {"N": 32, "K": 32}, "ok"),
        (NESTED, {"N": 2}, "overshoots"),
        (NESTED, {"N": 8}, "overshoots"),
        (NESTED, {"K": 2}, "interleaved"),
        (la.Layout.row_major((1, 4)), {"N": 8}, "runs_out"),
        (la.Layout.from_physical([2, 2, 4, 4], [2, 1, 16, 4], [2, 2]), {"N": 4}, "not_partitioned"),
        (la.Layout.from_physical([4, 8], [16, 2]), {"N": 4}, "innermost_strided"),
        (la.Layout.from_physical([4, 4], [8, 1]), {"N": 4, "K": 2}, "gap"),
        (la.Layout.from_physical([4, 8], [10, 1]), {"N": 4}, "stride_inside_read"),
        (la.Layout.from_physical([1, 8], [10, 1]), {"N": 4}, "ok"),
        (la.Layout.from_physical([2, 4, 8], [34, 8, 1]), {"N": 4}, "stride_inside_read"),
        (la.Layout.from_physical([4, 8], [8, 1], base=2), {"N": 4}, "misaligned"),
        (la.assemble([[(1, 0)], [(4, 1), (2, 0)]]), {"N": 4}, "out_of_order"),
    ],
)
def test_why_a_read_is_not_served(layout, read, reason):
    verdict = serves(layout, "KN", read)
    assert (verdict.reason, bool(verdict)) == (reason, reason == "ok")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Storage([], "K").physical(EXTENTS), "must name each"),
        (lambda: Storage([("K", 5)], "KK").physical(EXTENTS), "must name each"),
        (lambda: Storage([("K", 48)], "KN").physical(EXTENTS), "K=128 is not whole tiles of 48"),
        (lambda: Storage([("M", 2)], "KN").physical(EXTENTS), "axis 'M'"),
        (lambda: Storage([("K", 0)], "KN"), "at least 1, not 0"),
        (lambda: Storage([("N", 2)] * 16, "N").physical({"N": 2**16}), "17 fragments"),
        (
            lambda: Storage([], "ABCDEFGHI").physical(dict.fromkeys("ABCDEFGHI", 2)),
            "at most 8 axes",
        ),
        (lambda: read_back(NESTED, "N"), "batch dims"),
        (lambda: read_back(NESTED, "BKN"), "not distinct names"),
        (lambda: serves(NESTED, "KN", {"M": 2}), "axis 'M'"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(la.LayoutError, match=message):
        call()
