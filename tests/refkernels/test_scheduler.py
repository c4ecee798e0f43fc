"""The tile scheduler: its host model, the header against that model, and the counters' owners."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import refkernels as rk
from refkernels.compile.nvrtc import compile_source
from refkernels.devices.cuda import device as cuda
from refkernels.errors import Declined
from refkernels.kernels.scheduler import Schedule
from refkernels.kernels.steps import shipped
from tests.refkernels import fake_cupy
from tests.refkernels.support import needs_nvrtc, pieces_of

STEPS = 7

# Each piece's sums name its steps, one bit for each, so a whole tile's are 2 ** STEPS - 1.
PROBE = f"""
extern "C" __global__ void probe(unsigned tiles, unsigned ways, char* partials, unsigned* counters,
                                 unsigned* taken, float* totals) {{
  const Schedule<{STEPS}> schedule = {{tiles, ways}};
  Piece piece;
  for (unsigned turn = 0; schedule.find(turn, piece); ++turn) {{
    const unsigned step = piece.begin + threadIdx.x;
    if (step < piece.end) taken[piece.tile * {STEPS} + step] = 100 * blockIdx.x + turn;
    float sums[1] = {{float((1 << piece.end) - (1 << piece.begin))}};
    if (schedule.complete<2>(piece, {{partials, counters}}, threadIdx.x / 32, sums)) {{
      totals[piece.tile * 64 + threadIdx.x] += sums[0];
    }}
  }}
}}"""


@st.composite
def schedules(draw, steps, most):
    steps, sizes = draw(steps), st.integers(1, most)
    dealt = {"tiles": draw(sizes), "workers": draw(sizes), "ways": draw(st.integers(1, steps))}
    return Schedule(rows=2, lines=32, depth=1, steps=steps, **dealt)


@given(schedules(st.integers(1, 40), 60))
def test_every_step_is_taken_once_and_the_figures_are_those_of_the_pieces(schedule):
    taken = [pieces_of(schedule, worker) for worker in range(schedule.workers)]
    runs = [[(tile, step) for tile, *ends in each for step in range(*ends)] for each in taken]
    pairs = sorted(pair for run in runs for pair in run)
    assert pairs == list(np.ndindex(schedule.tiles, schedule.steps))
    assert schedule.longest_run == max(map(len, runs))
    assert 0 <= schedule.most_pieces - max(map(len, taken)) <= 1
    if schedule.sharers == schedule.workers:
        assert schedule.longest_run - min(map(len, runs)) <= 1
    pieces = Counter(tile for each in taken for tile, *_ in each)
    assert schedule.partial_bytes == 256 * sum(count for count in pieces.values() if count > 1)


@needs_nvrtc
@settings(max_examples=20)
@given(schedules(st.just(STEPS), 11), st.integers(0, 9))
def test_the_header_follows_the_model_in_scratch_made_for_more_tiles(schedule, more):
    source = shipped("include/ptx.cuh") + shipped("include/scheduler.cuh") + PROBE
    roomy = Schedule(**vars(schedule) | {"tiles": schedule.tiles + more})
    sizes = [each.dense_bytes for each in roomy.scratch(2)] or [0, 0]
    partials, counters = (np.zeros(size, np.uint8) for size in sizes)
    taken = np.zeros((schedule.tiles, STEPS), np.uint32)
    totals = np.zeros((schedule.tiles, 64), np.float32)
    args = *np.uint32([schedule.tiles, schedule.ways]), partials, counters, taken, totals
    rk.emulator.run(compile_source(source, "sm_80").ptx, schedule.grid, (64,), args)
    assert (totals == 2**STEPS - 1).all()
    assert not counters.any()
    for worker in range(schedule.workers):
        for turn, (tile, begin, end) in enumerate(pieces_of(schedule, worker)):
            assert (taken[tile, begin:end] == 100 * worker + turn).all()


@pytest.mark.parametrize(
    ("steps", "ways", "message"), [(3, 4, "3 steps of k cannot be split 4"), (2**20, 2, "32-bit")]
)
def test_what_the_header_cannot_count_is_declined(steps, ways, message):
    with pytest.raises(Declined, match=message):
        Schedule(rows=8, lines=32, depth=128, tiles=5, steps=steps, workers=264, ways=ways)


@pytest.mark.parametrize("strategy", ["few_rows", rk.ManyRows(rows=16)], ids=str)
def test_a_printed_plans_counts_agree_with_their_nouns(strategy):
    x, w = rk.placeholder((1, 128), "float16"), rk.placeholder((1, 8, 128), "nvfp4")
    ids = rk.placeholder((1, 1), "int32")
    printed = str(rk.plan(x, w.T, experts=ids, strategy=strategy, device="H100"))
    assert "1 pair in at most 1 slice of" in printed
    assert "1 tile of 1 step on 1 block\n" in printed


def test_each_stream_and_each_capture_has_counters_that_are_zeroed_once(stand_in):
    device, kept = cuda.current({}), [cuda.current({}).counters(64)]
    with stand_in.cuda.Stream() as stream:
        kept.append(device.counters(64))
        stand_in.log.clear()
        assert device.counters(4096) is kept[-1]
        assert not stand_in.log
        for _ in range(2):
            stream.begin_capture(fake_cupy.GLOBAL)
            kept.append(device.counters(64))
            assert device.counters(64) is kept[-1]
            assert not stream.end_capture()._work
    assert len({each.data.ptr for each in kept}) == 4
    assert not any(each.get().any() for each in kept)
