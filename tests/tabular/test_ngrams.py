"""Free text, through ridge on its n-grams."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.linear_model import Ridge

import shrinkage
from shrinkage import TableClassifier, TableRegressor
from shrinkage._data.dataset import Dataset
from shrinkage._tabular import ngrams
from shrinkage._tabular.features import TargetEncoder

pytestmark = pytest.mark.filterwarnings("ignore::shrinkage.DataWarning")


def word(rng):
    return "".join(rng.choice(list("abcdefghij"), 5))


def test_each_fit_is_scikit_learns_ridge_and_its_gap_bounds_it(rng, monkeypatch):
    X, Y = sparse.random_array((60, 90), density=0.2, rng=rng).tocsr(), rng.normal(size=(60, 2))
    weights, fold_of = rng.uniform(0.5, 2, 60), np.arange(60) // 20
    monkeypatch.setattr(ngrams, "_ALPHAS", (0.7,))
    rows, trains = Dataset(X, Y, weights), fold_of[:, None] < np.arange(3)
    coef, intercept, certificate, scores = ngrams._tuned_ridge(rows, trains, fold_of)
    np.testing.assert_array_equal(scores[:20].round(12), 0)  # These have no earlier rows.
    for fold in (1, 2, 3):
        exact = Ridge(0.7, solver="cholesky").fit(X.toarray(), Y, weights * (fold_of < fold))
        own = fold_of == fold
        np.testing.assert_allclose(scores[own], exact.predict(X)[own], atol=0.01)
    np.testing.assert_allclose(coef, exact.coef_.T, atol=0.01)
    np.testing.assert_allclose(intercept, exact.intercept_, atol=0.01)
    best = weights @ np.sum((Y - exact.predict(X)) ** 2, axis=1) + 0.7 * np.sum(exact.coef_**2)
    assert certificate.converged
    assert certificate.lower_bound <= best <= certificate.objective


def test_a_stem_within_words_that_never_repeat_is_learned(rng, tmp_path):
    y = rng.random(360) < 0.5
    X = pd.DataFrame(
        {
            "text": [
                f"the {word(rng)}{'broken' * int(bad)} a{' an' * (k % 2)} {word(rng)}"
                for k, bad in enumerate(y)
            ]
        }
    )
    model = TableClassifier("quick").fit(X[:200], y[:200])
    assert model.score(X[200:], y[200:]) > 0.97
    shrinkage.save(model, path := tmp_path / "model.npz")
    np.testing.assert_allclose(shrinkage.load(path).predict_proba(X), model.predict_proba(X))
    with np.load(path) as members:
        assert not any(b"broken" in own.tobytes().replace(b"\0", b"") for own in members.values())
    with pytest.raises(shrinkage.InputError, match="too little text"):
        model.refit(X.assign(text=None), y)
    assert model.refit(X[100:], y[100:]).score(X[:100], y[:100]) > 0.97


def test_text_that_says_nothing_promises_nothing(rng):
    X = pd.DataFrame({"text": [f"{'the ' * (k % 2)}{word(rng)} {word(rng)}" for k in range(150)]})
    assert TableRegressor("quick").fit(X, rng.normal(size=150)).errors_["new rows"][0]["r2"] < 0.05


def test_a_rows_score_never_trains_on_its_group_or_its_future(rng):
    Y, labels = rng.normal(size=(90, 1)), rng.integers(20, size=90)
    trains, fold = TargetEncoder.of(Y, None, None, None, labels, 0).folds()
    assert not (trains[:, fold] & (labels[:, None] == labels)).any()
    trains, fold = TargetEncoder.of(Y, None, None, labels, None, 0).folds()
    assert not (trains[:, fold] & (labels[:, None] >= labels)).any()
