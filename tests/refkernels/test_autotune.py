"""Autotune. The stand-in's clock counts launches."""

import numpy as np
import pytest

import refkernels as rk
from refkernels.devices.cuda import device as cuda
from refkernels.devices.cuda.device import Cuda
from refkernels.dispatch import autotune, calls
from tests.refkernels.support import F32, integers, needs_nvrtc, reference

X, Q = integers(40, 8, 128)


@pytest.fixture
def few_candidates(stand_in, monkeypatch):
    """many_rows (two launches, the default), then few_rows (one) and decode_first (two)."""
    monkeypatch.setattr(
        "refkernels.kernels.cuda.few_rows.choices.FewRowsRoutine.candidates", lambda *_: ()
    )
    monkeypatch.setattr(
        "refkernels.kernels.cuda.many_rows.choices.ManyRowsRoutine.candidates", lambda *_: ()
    )
    monkeypatch.setattr("refkernels.kernels.cuda.many_rows.choices._arranges", lambda *_: True)
    monkeypatch.setattr(cuda, "_TIMINGS", 1)
    return stand_in.asarray(X), Q.to("cuda")


@needs_nvrtc
def test_the_winner_is_remembered_and_out_is_written_once(stand_in, few_candidates):
    x, q = few_candidates
    assert isinstance(rk.plan(x, q.T, out_dtype=F32).strategy, rk.ManyRows)
    out = stand_in.asarray(np.ones((40, 8), F32))
    rk.matmul(x, q.T, out=out, accumulate=True, strategy="autotune")
    assert np.array_equal(out.get(), 1 + reference(X, Q.T))

    calls.forget_plans()  # as in a new process
    for rows in (40, 48):
        plan = rk.plan(rk.placeholder((rows, 128), np.float16), q.T, out_dtype=F32)
        assert isinstance(plan.strategy, rk.FewRows)
        assert "autotune's winner" in str(plan)
    stand_in.log.clear()
    rk.matmul(x, q.T, out=out, strategy="autotune")
    assert [what for what, _ in stand_in.log if what != "load"] == ["launch"]
    assert "winner" not in str(rk.plan(rk.placeholder((65, 128), np.float16), q.T, out_dtype=F32))


@needs_nvrtc
def test_new_sources_forget_the_winner(few_candidates, monkeypatch):
    x, q = few_candidates
    rk.linear(x, q, strategy="autotune")
    assert "winner" in str(rk.plan(x, q.T))
    monkeypatch.setattr(autotune, "_source_hash", lambda: "edited")
    assert "winner" not in str(rk.plan(x, q.T))


@needs_nvrtc
def test_a_winner_checked_only_on_zeros_is_not_kept(stand_in, few_candidates):
    x, q = few_candidates
    rk.linear(stand_in.asarray(np.zeros_like(X)), q, strategy="autotune")
    assert "winner" not in str(rk.plan(x, q.T))


@needs_nvrtc
def test_a_wrong_candidate_is_dropped_with_a_warning(few_candidates, monkeypatch):
    launch = Cuda.launch
    monkeypatch.setattr(
        Cuda, "launch", lambda self, k, args: k.name == "few_rows" or launch(self, k, args)
    )
    with pytest.warns(RuntimeWarning, match=r"autotune drops FewRows.*floor"):
        y = rk.linear(*few_candidates, out_dtype=F32, strategy="autotune")
    assert np.array_equal(y.get(), reference(X, Q.T))


def test_autotune_gives_the_product(card):
    assert np.array_equal(
        card.linear(X, Q, np.ones(8, F32), out_dtype=F32, strategy="autotune"),
        reference(X, Q.T) + 1,
    )
