import ml_dtypes
import numpy as np
import pytest

import layoutalg as la
from layoutalg.quant import gptq
from tests import oracle

random = np.random.default_rng(0)
K = 272  # more than two panels, and a partial block in most schemes
MIXING = (
    random.standard_normal((K, K)) * 0.97 ** np.arange(K)[:, None] * random.lognormal(0, 0.5, K)
)
SEEN, UNSEEN = random.standard_normal((2, 2000, K)) @ MIXING
H = SEEN.T @ SEEN
W = random.standard_normal((24, K), np.float32)


def by_gptq(w=W, h=H, scheme="nvfp4", **options):
    return la.quantize(w, scheme, "gptq", hessian=h, pad=True, **options)


def output_error(q, x=UNSEEN):
    return np.linalg.norm(x @ (q.dequantize() - W).T)


@pytest.mark.parametrize(
    "scheme", ["nvfp4", "mxfp4", "int4", "int8", "int4-block16", "int4-block128", "int4-tensor"]
)
def test_the_output_error_on_unseen_inputs_is_about_half(scheme):
    other = la.quantize(W, scheme, "search" if "fp4" in scheme else "absmax", pad=True)
    q = by_gptq(scheme=scheme)
    assert output_error(q) < 0.55 * output_error(other)
    assert (q.scheme, q.layout, q.tensor_scale) == (other.scheme, other.layout, other.tensor_scale)


def test_a_line_is_rounded_as_the_textbook_does_it():
    """Each weight in turn goes to the code nearest its best value, given those before it."""
    w, h = W[0, :48].astype(float), H[:48, :48]
    q = by_gptq(W[:1, :48], h)
    diagonal = h.diagonal()
    h = h + 0.05 * np.diag(diagonal + 0.2 * diagonal.mean())
    order = sorted(range(48), key=lambda j: (-diagonal[j - j % 16 :][:16].max(), -diagonal[j]))
    found = q.dequantize()[0]
    for turn, j in enumerate(order):
        done, left = order[:turn], order[turn:]
        moves = np.linalg.solve(h[np.ix_(left, left)], h[np.ix_(left, done)] @ (w - found)[done])
        best = (w[j] + moves[0]) / (q.locate(0, j).scale * q.tensor_scale)
        assert q.codes()[0, j] == oracle.nearest(abs(best), oracle.MAGNITUDES) + 8 * (best < 0)


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("h", [np.eye(K, dtype=int), np.zeros((K, K))])
def test_with_nothing_to_learn_from_the_inputs_it_is_search(scheme, h):
    q, searched = by_gptq(h=h, scheme=scheme), la.quantize(W, scheme, "search", pad=True)
    assert np.array_equal(q.packed, searched.packed)
    assert np.array_equal(q.scales, searched.scales)


def test_few_samples_and_dead_inputs():
    x = SEEN[:20] * (np.arange(K) % 7 > 0) * (np.arange(K) >= 16)
    q = by_gptq(h=x.T @ x)
    assert output_error(q, x) < 0.5 * output_error(la.quantize(W, method="search"), x)
    assert np.abs(q.dequantize() - W)[:, ~x.any(axis=0)].mean() < 0.1  # kept, and not zeroed
    rounded = la.Hessian((x.T @ x).astype(ml_dtypes.bfloat16), damping=1e-6)
    assert output_error(by_gptq(h=rounded), x) < output_error(q, x) * 2


def test_the_hessians_scale_and_wrapper_change_nothing():
    expected, shared = by_gptq().packed, la.Hessian(H)
    by_gptq(h=shared, scheme="mxfp4")
    for h in (H * 2.0**-900, H * 2.0**900, H.tolist(), shared, shared):
        assert np.array_equal(by_gptq(h=h).packed, expected)


def test_any_axis_any_dims_and_a_hessian_for_each_expert(monkeypatch):
    expected = by_gptq().dequantize()
    monkeypatch.setattr(gptq, "LINES", 7)

    def agrees(q, wanted):  # BLAS may add in another order, which can turn a near tie
        return (q == wanted).all(axis=-1).mean() > 0.9

    assert agrees(by_gptq(W.T, axis=0).dequantize().T, expected)
    assert agrees(by_gptq(W.reshape(4, 2, 3, K)).dequantize().reshape(W.shape), expected)
    assert by_gptq(W[0]).shape == (K,)
    assert by_gptq(W[:0]).shape == (0, K)
    for each in (np.stack([H, np.eye(K)]), [la.Hessian(H), np.eye(K)]):
        first, second = by_gptq(np.stack([W, W]), each).dequantize()
        assert agrees(first, expected)
        assert agrees(second, la.quantize(W, method="search").dequantize())


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4", "int4"])
@pytest.mark.parametrize("peak", [0, 1e-43, 3.4e38])
def test_weights_at_the_ends_of_float32(scheme, peak):
    w = W[:4] / np.abs(W[:4]).max() * np.float32(peak)
    assert np.abs(by_gptq(w, scheme=scheme).dequantize() - w.astype(float)).max() <= peak


def test_what_is_not_a_hessian_is_refused():
    def changed(at, value):
        h = H.copy()
        h[at] = value
        return h

    for call, cause in [
        (lambda: by_gptq(h=None), "needs hessian="),
        (lambda: la.quantize(W, hessian=H), "only the method 'gptq'"),
        (lambda: by_gptq(importance=np.ones(K)), "only the method 'search'"),
        (lambda: by_gptq(h=SEEN), r"shape \(2000, 272\), and a weight with k=272 needs"),
        (lambda: by_gptq(h=la.Hessian(H[:16, :16])), r"shape \(16, 16\)"),
        (lambda: by_gptq(h=H[None]), r"shape \(1, 272, 272\)"),
        (lambda: by_gptq(W.reshape(3, 8, K), [H, H]), "2 Hessians for 3 experts"),
        (lambda: by_gptq(h=changed((3, 5), np.nan)), r"nan at \(3, 5\)"),
        (lambda: by_gptq(h=changed((4, 4), -1)), r"-1.0 at \(4, 4\)"),
        (lambda: by_gptq(h=np.triu(H)), "symmetric"),
        (lambda: by_gptq(h=2 * np.eye(K) - 1), "positive semidefinite"),
        (lambda: by_gptq(h=H + 0j), "real numbers"),
        (lambda: la.Hessian(H, damping=0), "damping"),
    ]:
        with pytest.raises(la.QuantizationError, match=cause):
            call()
