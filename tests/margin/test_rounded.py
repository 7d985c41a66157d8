"""The rounded kernel matrix, and the exact solutions that working sets make of it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.exceptions import ConvergenceWarning

from shrinkage import MarginClassifier
from shrinkage._base.losses import HINGE
from shrinkage._kernel.kernels import RADIAL, Kernel
from shrinkage._margin import fit, rounded, working_sets
from shrinkage._margin.problem import MarginProblem
from shrinkage._margin.rounded import RoundedSpace
from shrinkage._margin.solvers import newton

from .datasets import overlapping, rings

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    monkeypatch.setattr(rounded, "_TILE", 64)


def fit_rounded(monkeypatch, model, *data):
    with monkeypatch.context() as patch:
        patch.setattr(fit, "_MAX_UNROUNDED_ROWS", 0)
        return model.fit(*data)


def objective(model, X, y, weights):
    """By its definition, for two classes."""
    decisions = model.decision_function(X)
    squared_norm = model.dual_coef_ @ (decisions - model.intercept_)
    return weights @ np.maximum(1 - y * decisions, 0) + model.alpha_ * squared_norm


@pytest.mark.parametrize("name", RADIAL)
@pytest.mark.parametrize(("columns", "bandwidth"), [(2, 1e-3), (2, 1.0), (300, 25.0), (300, 1e4)])
def test_rounded_scores_stay_within_their_bound(name, columns, bandwidth, rng):
    X, kernel = rng.standard_normal((100, columns)), Kernel(name, bandwidth)
    X[1] = X[0]
    exact, space = kernel.between(X / bandwidth, X / bandwidth), RoundedSpace.of(kernel, X)
    worst = np.sign(space.unit * space.matrix[0] - exact[0])
    for coef in worst, np.eye(100)[0], rng.standard_normal(100) * (np.arange(100) < 7):
        errors = np.abs(space.scores(coef) - exact @ coef)
        assert (errors <= space.error_bound(coef)).all()
        assert errors.max() < 1e-4 * np.abs(coef).sum()


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(
    ("kernel", "bandwidth", "alpha"),
    [("gaussian", 2.0, 0.3), ("gaussian", 30.0, 1e-6), ("laplacian", 0.1, 0.1), ("matern", 1, 1e3)],
)
def test_the_certificate_is_that_of_the_exact_kernel(
    kernel, bandwidth, alpha, intercept, rng, monkeypatch
):
    (X, y), weights = overlapping(rng, 150), rng.integers(0, 3, 150)
    model = MarginClassifier(
        alpha=alpha, kernel=kernel, bandwidth=bandwidth, fit_intercept=intercept, cv=2
    )
    least = model.fit(X, y, weights).certificate_.objective
    found = fit_rounded(monkeypatch, model, X, y, weights).certificate_
    assert found.converged
    assert found.objective == pytest.approx(objective(model, X, y, weights), rel=1e-7)
    assert found.objective == pytest.approx(least, rel=2e-6)
    assert found.lower_bound <= least * (1 + 1e-9)


def test_a_working_set_that_lacks_support_vectors_gains_them(rng):
    X, y = rings(rng, 300)
    signs, kernel, weights = np.where(y == 0, 1.0, -1.0), Kernel("gaussian", 2.0), np.ones(300)
    space, half = RoundedSpace.of(kernel, X), 1.0 * (X[:, 0] > 0)
    problem = MarginProblem(space, HINGE, signs, weights, 0.01, True)
    exact = problem.restricted(np.arange(300))
    start = newton(MarginProblem(exact.space, HINGE, signs, half, 0.01, True), None, 1e-6, 100)
    start.point.scores[:] = 5 * signs  # As if no other row were near the margin.
    (found,) = working_sets.refine([problem], [start], newton, 1e-8, 1000)
    assert not space.holds_exact
    assert found.certificate.converged
    least = newton(exact, None, 1e-8, 100).certificate.objective
    assert found.certificate.objective == pytest.approx(least, rel=1e-7)


def test_tuning_on_the_rounded_kernel_gives_the_same_model(rng, monkeypatch):
    X, y = rings(rng, 150)
    model = MarginClassifier(kernel="gaussian", bandwidth=1.5, alphas=[0.01, 0.3, 10], cv=2)
    path, probabilities = model.fit(X, y).path_, model.predict_proba(X)
    assert_allclose(fit_rounded(monkeypatch, model, X, y).path_.loss, path.loss, rtol=0.03)
    assert_allclose(model.predict_proba(X), probabilities, atol=0.02)


def test_stopping_short_on_the_rounded_kernel_still_bounds_the_optimum(rng, monkeypatch):
    X, y = overlapping(rng, 150)
    model = MarginClassifier(alpha=0.01, kernel="gaussian", bandwidth=2.0, cv=2)
    least = model.fit(X, y).certificate_.objective
    with pytest.warns(ConvergenceWarning, match="gap"):
        short = fit_rounded(monkeypatch, model.set_params(max_iter=1), X, y).certificate_
    assert short.lower_bound <= least < short.objective
    assert short.objective == pytest.approx(objective(model, X, y, np.ones(150)), rel=1e-9)
