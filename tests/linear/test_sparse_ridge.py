"""The iterative solver against the definition of ridge, and against the exact solver."""

import tracemalloc
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import KFold, RepeatedKFold, TimeSeriesSplit

from shrinkage import InputError, Ridge, RidgeClassifier, load, report, save
from shrinkage._linear import ridge, sparse_products, sparse_ridge, sparse_solver
from shrinkage._utils import resources
from tests.linear.helpers import by_definition, refit_residuals

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def one_width(monkeypatch):
    """Each number of vectors takes over a second to compile."""
    monkeypatch.setattr(sparse_solver, "padded", partial(sparse_products.padded, least=8))


def random_rows(rng, count, width, entries=8):
    """Unsorted, and with some cells stored twice. The indices have one type, to compile less."""
    columns = rng.integers(width, size=count * entries, dtype=np.int32)
    starts = np.arange(0, count * entries + 1, entries, dtype=np.int32)
    return sparse.csr_array((rng.random(count * entries), columns, starts), (count, width))


def targets(rng, X, count=2, noise=0.5):
    signal = X @ rng.standard_normal((X.shape[1], count))
    return signal + noise * rng.standard_normal(signal.shape) + 5


def iterative(*alpha, **options):
    return Ridge(*alpha, solver="iterative", **options)


@pytest.mark.parametrize(("count", "dtype"), [(1, np.float64), (2, np.float32), (3, np.float64)])
def test_products_of_other_widths(rng, count, dtype):
    X, vectors = random_rows(rng, 30, 20).astype(dtype), rng.standard_normal((20, count))
    vectors = sparse_products.padded(vectors).astype(dtype)
    shift, weights = rng.random(vectors.shape[1]), rng.random((30, vectors.shape[1])).astype(dtype)
    products, errors = sparse_products.GramProducts.of(X, len(shift), dtype), X @ vectors - shift
    assert_allclose(
        products.multiply(weights, vectors, shift), (weights * errors**2).sum(axis=0), 1e-5
    )
    assert_allclose(products.total(), X.T @ (weights * errors), atol=1e-5)


@pytest.mark.parametrize("shape", [(80, 20), (50, 50), (20, 600)])
@pytest.mark.parametrize("intercept", [True, False])
def test_fit_and_gap_against_the_definition(rng, shape, intercept):
    X, weights, alpha = random_rows(rng, *shape), rng.uniform(0.2, 3, shape[0]), [1e-3, 2.0]
    Y, stored, weights[3] = targets(rng, X), X.copy(), 0
    model = iterative(alpha, fit_intercept=intercept).fit(X, Y, sample_weight=weights)
    assert_array_equal(X.indices, stored.indices)
    assert_array_equal(X.data, stored.data)
    best = 0
    for y, own, found, offset in zip(Y.T, alpha, model.coef_, model.intercept_, strict=True):
        coef, constant = by_definition(X.toarray(), y[:, None], own, weights, intercept)
        assert_allclose(np.r_[found, offset], np.r_[coef[:, 0], constant], atol=2e-3)
        best += weights @ (y - X @ coef[:, 0] - constant) ** 2 + own * np.sum(coef**2)
    reached = weights @ (Y - model.predict(X)) ** 2 + alpha * np.sum(model.coef_**2, axis=1)
    certificate = model.certificate_
    assert certificate.objective == pytest.approx(reached.sum(), rel=1e-12)
    assert certificate.lower_bound <= best <= certificate.objective <= (1 + 1e-6) * best
    assert certificate.converged


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("units", [1.0, 1e-30, 1e30])
def test_offsets_mixed_units_and_constant_columns(rng, scale, units):
    dense = np.c_[1.7e9 + 1e5 * rng.random(90), 1e4 * rng.standard_normal(90), np.full(90, 0.1)]
    X = sparse.hstack([random_rows(rng, 90, 40), dense], "csr")
    y = targets(rng, X[:, :40], 1)[:, 0] + dense @ [1e-5, 1e-4, 0]
    alpha = 1.0 if scale else units**2
    model, exact = (
        Ridge(alpha, scale=scale, solver=solver).fit(units * X, y)
        for solver in ("iterative", "exact")
    )
    assert (model.solver_, exact.solver_, model.coef_[-1]) == ("iterative", "exact", 0)
    assert_allclose(model.predict(units * X), exact.predict(units * X), atol=2e-3)


def test_correlated_dense_columns_cost_few_steps(rng):
    X, factors = random_rows(rng, 600, 200), rng.standard_normal((600, 3))
    dense = factors @ rng.standard_normal((3, 30)) + 1e-2 * rng.standard_normal((600, 30))
    y = targets(rng, X, 2) + dense[:, :2]
    X = sparse.hstack([X, dense * np.logspace(0, 5, 30), 1e5 * dense[:, -1:]], "csr")
    model, exact = (Ridge([1.0, 5.0], solver=s).fit(X, y) for s in ("iterative", "exact"))
    assert model.certificate_.iterations < 60  # A diagonal preconditioner takes several hundred.
    assert_allclose(model.predict(X), exact.predict(X), atol=1e-3)


def test_times_in_nanoseconds_leave_a_true_and_close_bound(rng):
    X, created = random_rows(rng, 300, 100), 1.7e18 + 3e16 * rng.random(300)
    y = targets(rng, X, 1)[:, 0] + created / 1e16
    times = np.c_[created, created + 1e15 * rng.random(300)]
    found = iterative(1.0).fit(sparse.hstack([X, times], "csr"), y).certificate_
    # In such units the times have no penalty to speak of, so they can be projected out.
    free, both = np.linalg.qr(np.c_[np.ones(300), times / 1e18])[0], np.c_[X.toarray(), y]
    Z, left = np.hsplit(both - free @ (free.T @ both), [100])
    coef = by_definition(Z, left, 1.0)[0]
    assert found.lower_bound <= np.sum((left - Z @ coef) ** 2) + np.sum(coef**2) <= found.objective
    assert found.converged


@pytest.mark.parametrize("cv", [KFold(4), TimeSeriesSplit(4)])
def test_path_and_residuals_are_those_of_real_refits(rng, monkeypatch, cv):
    monkeypatch.setattr(sparse_ridge, "_SEARCH", sparse_solver.Accuracy(1e-14))
    X, weights, alphas = random_rows(rng, 100, 30), rng.uniform(0.2, 3, 100), [1, 100, 0.01]
    Y, splits = targets(rng, X, noise=np.array([0.01, 30])), list(cv.split(X))
    held = np.concatenate([test for _, test in splits])
    each = np.array([refit_residuals(X.toarray(), Y, a, splits, weights) for a in alphas])
    model = iterative(alphas=alphas, cv=cv, per_target=True).fit(X, Y, sample_weight=weights)
    assert_allclose(model.path_.loss, np.average(each**2, 1, weights[held]), rtol=1e-5)
    assert_array_equal(model.alpha_, [0.01, 100])
    for target, best in enumerate([2, 1]):
        expected = each[best, :, target]
        assert_allclose(model.loo_residuals_[held, target], expected, atol=1e-5 * expected.std())
    assert np.isnan(np.delete(model.loo_residuals_, held, axis=0)).all()


@pytest.mark.parametrize("kind", ["noisy", "noise", "exact", "large units", "small units"])
def test_the_search_does_as_well_as_the_whole_path(rng, kind):
    X, extra = random_rows(rng, 400, 100), rng.standard_normal((400, 1))
    y = targets(rng, X, 1, {"noise": 1e3, "exact": 0}.get(kind, 1))
    if "units" in kind:
        X, y = sparse.hstack([X, extra * (1e6 if "large" in kind else 1e-4)], "csr"), y + 3 * extra
    found, whole = (Ridge(cv=8, solver=s).fit(X, y).path_.loss for s in ("iterative", "exact"))
    assert found.min() == pytest.approx(whole.min(), rel=1e-2, abs=1e-8)


def test_large_rows_iterate_in_little_memory_and_their_intervals_cover(rng, tmp_path):
    both = random_rows(rng, 9000, 6000)
    Y = targets(rng, both, 1)[:, 0]
    X, y, new, truth = both[:6000], Y[:6000], both[6000:], Y[6000:]
    iterative(1.0).fit(X, y)  # Compiling is no part of the measure.
    tracemalloc.start()
    model = Ridge(1.0).fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert model.solver_ == "iterative"
    assert peak < 200 * X.nnz
    save(model, tmp_path / "model.npz")
    for each in (model, load(tmp_path / "model.npz")):
        lower, upper = each.predict_interval(new, coverage=0.9)
        assert np.mean((lower <= truth) & (truth <= upper)) == pytest.approx(0.91, abs=0.025)
        predictions, std = each.predict(new, return_std=True)
        assert np.std((truth - predictions) / std) == pytest.approx(1, abs=0.08)
    with pytest.raises(InputError, match="solver='exact'"):
        model.partial_fit(new, truth)


def test_duplicates_and_groups_are_held_out_together(rng):
    X, y = random_rows(rng, 150, 400), rng.standard_normal(150)
    twice = np.tile(np.arange(150), 2)
    duplicated = iterative().fit(X[twice], y[twice])
    grouped = iterative().fit(X[twice], y[twice] + 1e-3 * rng.random(300), groups=twice)
    for model in (duplicated, grouped):
        assert model.loo_residuals_.std() > 0.95 * y.std()


def test_a_classifier_is_the_exact_one(rng):
    X = random_rows(rng, 300, 60)
    labels = targets(rng, X, 3).argmax(axis=1)
    found, exact = (
        RidgeClassifier(1.0, cv=7, class_weight="balanced", solver=solver).fit(X, labels)
        for solver in ("iterative", "exact")
    )
    assert_allclose(found.predict_proba(X), exact.predict_proba(X), atol=0.02)


def test_threads_share_the_rows_and_the_fits(rng, monkeypatch):
    X = random_rows(rng, 200, 50)
    Y = targets(rng, X, 4)
    alone = iterative(1.0, cv=7).fit(X, Y)
    monkeypatch.setattr(sparse_products, "_ENTRIES_PER_THREAD", 10)
    monkeypatch.setattr(resources, "_workers", lambda: 3)
    for some in (slice(1), slice(4)):
        shared = iterative(1.0, cv=7).fit(X, Y[:, some])
        assert_allclose(shared.coef_, alone.coef_[some], atol=1e-3)


def test_nothing_to_learn(rng):
    X, y = random_rows(rng, 16, 5), rng.standard_normal(16)
    for inputs, outputs in ((X, np.full(16, 0.1)), (0 * X, y), (sparse.csr_array((16, 5)), y)):
        model = iterative().fit(inputs, outputs)
        assert_array_equal(model.coef_, 0)
        assert model.intercept_ == pytest.approx(outputs.mean())


def test_a_fit_that_stops_short_warns_or_is_factorised(rng, monkeypatch):
    X = random_rows(rng, 64, 40)
    y = targets(rng, X, 1)
    monkeypatch.setattr(sparse_ridge, "_FINAL", sparse_ridge._FINAL._replace(max_iter=2))
    monkeypatch.setattr(ridge, "_MOST_EXACT_SPARSE", 10)
    with pytest.warns(ConvergenceWarning, match="after 2 iterations"):
        assert not iterative(1.0).fit(X, y).certificate_.converged
    assert Ridge(1.0).fit(X, y).solver_ == "exact"


@pytest.mark.parametrize(
    "option", [{"alpha": 0}, {"criterion": "gcv"}, {"max_norm": 1}, {"degrees_of_freedom": 2}]
)
def test_what_needs_the_spectrum_is_factorised_or_refused(rng, monkeypatch, option):
    X, y = random_rows(rng, 40_000, 40_000, 1), rng.standard_normal(40_000)
    with pytest.raises(InputError, match=r"needs the exact solver.*too many"):
        Ridge(**option).fit(X, y)
    monkeypatch.setattr(ridge, "_MOST_EXACT_SPARSE", 10)
    X, y = random_rows(rng, 40, 20), y[:40]
    assert Ridge(**option).fit(X, y).solver_ == "exact"
    with pytest.raises(InputError, match="needs the exact solver"):
        iterative(**option).fit(X, y)
    with pytest.raises(InputError, match="needs a sparse X"):
        iterative(**option).fit(X.toarray(), y)


def test_rare_categories_count_beside_amounts_in_larger_units(rng):
    levels = random_rows(rng, 1600, 100, entries=1)
    levels.data[:] = 1
    X = sparse.hstack([levels, 40 * random_rows(rng, 1600, 80, entries=3)], "csr")
    y = levels @ rng.standard_normal(100) + 0.3 * rng.standard_normal(1600)
    assert iterative().fit(X[:800], y[:800]).score(X[800:], y[800:]) > 0.85


def test_repeated_folds_keep_their_training_rows(rng):
    X = random_rows(rng, 300, 20)
    y, cv = targets(rng, X, 1, noise=0.1), RepeatedKFold(n_splits=3, n_repeats=15, random_state=0)
    assert iterative(cv=cv, alphas=[0.1, 1e4]).fit(X, y).alpha_ == 0.1


def test_groups_of_a_sorted_table_do_not_take_whole_classes_with_them(rng, tmp_path):
    classes = np.repeat(np.arange(5), 60)
    X = random_rows(rng, 300, 10, entries=3)
    X = sparse.csr_array(
        (X.data, X.indices + np.repeat(10 * classes, 3).astype(np.int32), X.indptr)
    )
    y = np.array([3.0, -2, 4, -5, 1])[classes]
    model = iterative().fit(X, y, groups=np.arange(300) // 5)
    assert model.score(X, y) > 0.8
    report(model, tmp_path / "report.html")
    assert "Cross-validation gives" in (tmp_path / "report.html").read_text()


def test_the_bound_holds_beside_a_huge_offset(rng):
    X, z = random_rows(rng, 60, 90).toarray(), rng.standard_normal(60)
    X, y = np.c_[X, z + 1e14], targets(rng, X, 1)[:, 0] + z
    least = Ridge(0.5).fit(X - X[0], y).certificate_.objective
    bound = iterative(0.5).fit(sparse.csr_array(X), y).certificate_.lower_bound
    assert bound == pytest.approx(least, rel=2e-6)
