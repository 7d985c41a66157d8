import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.metrics import log_loss
from sklearn.model_selection import KFold, cross_val_predict

from shrinkage import MarginClassifier
from shrinkage._margin import tuning

from ..peers import logistic_regression
from .datasets import overlapping, words

pytestmark = pytest.mark.filterwarnings("error")


def test_the_path_holds_real_held_out_losses(rng):
    X, y = overlapping(rng, 100, 20)
    alphas = [0.03, 2.0, 300.0]
    model = MarginClassifier("logistic", alphas=alphas, cv=KFold(4)).fit(X, y)
    peers = [logistic_regression(C=1 / (2 * alpha)) for alpha in alphas]
    losses = [
        log_loss(y, cross_val_predict(peer, X, y, cv=KFold(4), method="predict_proba"))
        for peer in peers
    ]
    assert_allclose(model.path_.loss, losses, rtol=0.03)
    assert model.alpha_ == alphas[np.argmin(losses)]


@pytest.mark.parametrize("loss", ["square", "hinge", "logistic", "exponential"])
def test_the_automatic_alpha_is_nearly_the_best_whatever_the_units(loss, rng):
    X = rng.standard_normal((5150, 60))
    y = X.sum(axis=1) / 3 + rng.logistic(size=len(X)) > 0

    def error(alpha, units=1.0):
        model = MarginClassifier(loss, alpha=alpha).fit(units * X[:150], y[:150])
        return 1 - model.score(units * X[150:], y[150:])

    assert error("auto") < min(map(error, np.logspace(-2, 3, 6))) + 0.025
    assert error("auto", 1e-6) == pytest.approx(error("auto", 1e6), abs=1e-3)


@pytest.mark.parametrize("loss", ["hinge", "logistic"])
def test_the_shorter_search_on_many_rows_ends_as_low_as_a_whole_grid(loss, rng):
    X, y = overlapping(rng, 4000, 100)
    searched = MarginClassifier(loss).fit(X, y).path_
    grid = MarginClassifier(loss, alphas=np.logspace(-1, 4, 11)).fit(X, y).path_
    assert searched.loss.min() < 1.005 * grid.loss.min()


@pytest.mark.parametrize(("units", "other_units"), [(1e-3, 0), (1e3, 0), (1, 1e4)])
def test_the_search_on_sparse_words_ends_as_low_as_a_whole_grid(units, other_units, rng):
    X, y = words(rng, 400, 4000)
    X = sparse.hstack([units * X, other_units * rng.standard_normal((400, 1))], format="csr")
    search = MarginClassifier("logistic" if other_units else "hinge", cv=KFold(2))
    searched = search.fit(X, y).path_
    grid = search.set_params(alphas=units**2 * np.logspace(-1, 2, 7)).fit(X, y).path_
    assert searched.loss.min() < 1.02 * grid.loss.min()


def test_the_search_does_not_go_on_below_a_hard_margin(rng, monkeypatch):
    monkeypatch.setattr(tuning, "_pilot_alpha", lambda validation: 0.5)
    X = rng.standard_normal((60, 150))
    y = X[:, :5].sum(axis=1) > 0
    path = MarginClassifier().fit(X, y).path_
    weaker = MarginClassifier(alphas=[path.alphas[0] / 100]).fit(X, y).path_
    assert weaker.loss[0] == pytest.approx(path.loss[0], rel=0.01)
    assert path.alphas[0] == 0.5


def test_groups_keep_near_duplicates_from_calling_for_a_weak_penalty(rng):
    groups = np.arange(30).repeat(4)
    X = rng.standard_normal((30, 40))[groups] + 0.01 * rng.standard_normal((120, 40))
    model = MarginClassifier("logistic")
    leaky = model.fit(X, groups % 2).alpha_
    assert model.fit(X, groups % 2, groups=groups).alpha_ > 100 * leaky
