import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.datasets import load_breast_cancer
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import log_loss
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import SVC

from shrinkage import InputError, MarginClassifier, rank_features
from shrinkage._margin import fit, spaces

from ..peers import logistic_regression
from .datasets import overlapping, rings, words

pytestmark = pytest.mark.filterwarnings("error")

DEFINITIONS = {
    "square": lambda z: (1 - z) ** 2,
    "hinge": lambda z: np.maximum(1 - z, 0),
    "logistic": lambda z: np.logaddexp(0, -z),
    "exponential": lambda z: np.exp(-z),
}
every_loss = pytest.mark.parametrize("loss", DEFINITIONS)


def objective(loss, model, X, y, alpha, weights=1.0):
    losses = DEFINITIONS[loss](y * model.decision_function(X))
    return np.sum(weights * losses) + alpha * np.sum(model.coef_**2)


@pytest.mark.parametrize("shape", [(120, 4), (30, 80), (260, 210)])
@pytest.mark.parametrize(
    ("loss", "peer"),
    [
        ("hinge", SVC(C=1 / 6, kernel="linear", tol=1e-9)),
        ("logistic", logistic_regression(C=1 / 6, solver="newton-cholesky", tol=1e-12)),
        ("square", RidgeClassifier(3.0)),
    ],
)
def test_objectives_match_scikit_learn(loss, peer, shape, rng):
    X, y = overlapping(rng, *shape)
    weights = rng.uniform(0.2, 3, len(y))
    model, peer = MarginClassifier(loss, alpha=3.0).fit(X, y, weights), peer.fit(X, y, weights)
    ours, theirs = (objective(loss, each, X, y, 3.0, weights) for each in (model, peer))
    assert ours == pytest.approx(theirs, rel=1e-5)
    assert model.certificate_.objective == pytest.approx(ours, rel=1e-9)
    assert model.certificate_.lower_bound <= theirs * (1 + 1e-12)
    assert_allclose(np.ravel(model.coef_), np.ravel(peer.coef_), atol=2e-3)


@pytest.mark.parametrize("intercept", [True, False])
def test_the_exponential_loss_matches_cvxpy(intercept, rng):
    X, y = overlapping(rng)
    w, b = cp.Variable(4), cp.Variable() if intercept else 0
    total = cp.sum(cp.exp(-cp.multiply(y, X @ w + b))) + 0.7 * cp.sum_squares(w)
    least = cp.Problem(cp.Minimize(total)).solve()
    model = MarginClassifier("exponential", alpha=0.7, fit_intercept=intercept).fit(X, y)
    assert objective("exponential", model, X, y, 0.7) == pytest.approx(least, rel=1e-7)
    assert model.certificate_.lower_bound == pytest.approx(least, rel=1e-7)


@pytest.mark.parametrize("alpha", [1e-3, 0.5])
def test_a_gaussian_kernel_matches_svc(alpha, rng):
    X, y = overlapping(rng, 200)
    model = MarginClassifier(alpha=alpha, kernel="gaussian", bandwidth=2.0, tol=1e-9).fit(X, y)
    peer = SVC(C=1 / (2 * alpha), gamma=1 / 4, tol=1e-8).fit(X, y)
    assert_allclose(model.decision_function(X), peer.decision_function(X), atol=2e-3)
    assert_array_equal(model.support_, np.sort(peer.support_))
    by_hand = rbf_kernel(X, gamma=1 / 4) @ model.dual_coef_ + model.intercept_
    assert_allclose(by_hand, model.decision_function(X), atol=1e-8)


@every_loss
def test_the_degree_2_kernel_is_its_explicit_feature_map(loss, rng):
    def features(X):
        padded = np.column_stack([X, np.ones(len(X))])
        return np.einsum("ij,ik->ijk", padded, padded).reshape(len(X), -1)

    (X, y), new = rings(rng, 110), rng.standard_normal((20, 2))
    dual = MarginClassifier(loss, alpha=0.5, kernel="polynomial", degree=2, tol=1e-10).fit(X, y)
    primal = MarginClassifier(loss, alpha=0.5, tol=1e-10).fit(features(X), y)
    assert_allclose(dual.decision_function(new), primal.decision_function(features(new)), atol=1e-3)


@every_loss
def test_a_linear_kernel_in_any_form_predicts_alike(loss, rng):
    (X, y), new = overlapping(rng), rng.standard_normal((20, 4))
    weights = rng.integers(0, 3, len(y))

    def decisions(kernel, rows, others):
        model = MarginClassifier(loss, alpha=2.0, kernel=kernel, tol=1e-10)
        return model.fit(rows, y, weights).decision_function(others)

    primal = decisions("linear", X, new)
    assert_allclose(decisions("precomputed", X @ X.T, new @ X.T), primal, atol=1e-3)
    assert_allclose(decisions(lambda S, T: S @ T.T, X, new), primal, atol=1e-3)


@every_loss
def test_several_classes_are_one_vs_rest(loss, rng):
    X, y = rings(rng, 60)
    options = {"kernel": "laplacian", "bandwidth": 2.0, "tol": 1e-10}
    model = MarginClassifier(loss, alpha=[0.1, 0.2, 0.3], **options).fit(X, y)
    for label, alpha in enumerate(model.alpha_):
        alone = MarginClassifier(loss, alpha=alpha, **options).fit(X, y == label)
        assert_allclose(model.decision_function(X)[:, label], alone.decision_function(X), atol=1e-4)


@every_loss
def test_weights_repeat_and_delete_rows(loss, rng):
    X, y = overlapping(rng)
    counts = rng.integers(0, 3, len(y))
    repeats = counts * np.where(y > 0, 2, 1)
    weighted = MarginClassifier(loss, alpha=1.0, class_weight={1: 2}, tol=1e-11).fit(X, y, counts)
    repeated = MarginClassifier(loss, alpha=1.0, tol=1e-11)
    repeated.fit(X.repeat(repeats, axis=0), y.repeat(repeats))
    assert_allclose(weighted.decision_function(X), repeated.decision_function(X), atol=1e-4)
    assert counts[weighted.support_].all()


@every_loss
@pytest.mark.parametrize("scale", [False, True])
def test_sparse_input_gives_the_dense_answer(loss, scale, rng, monkeypatch):
    monkeypatch.setattr(spaces, "_MAX_DENSIFIED_CELLS", 0)
    X, y = overlapping(rng, 100, 30)
    X[:, 2:] *= rng.random((100, 28)) < 0.1
    X[:, 0] += 1000
    dense = MarginClassifier(loss, alpha=1.0, scale=scale, tol=1e-10).fit(X, y)
    thin = MarginClassifier(loss, alpha=1.0, scale=scale, tol=1e-10).fit(sparse.csr_array(X), y)
    assert_allclose(
        thin.decision_function(sparse.csr_array(X)), dense.decision_function(X), atol=1e-3
    )


@pytest.mark.parametrize("alpha", [0.05, 5.0])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_sparse_hinge_matches_svc_and_leaves_its_input_alone(alpha, dtype, rng):
    X, y = words(rng, 400, 4000)
    X.data, weights = X.data.astype(dtype), rng.uniform(0.2, 3, len(y))
    indices, products = X.indices.copy(), (X @ X.T).toarray().astype(float)
    found = MarginClassifier(alpha=alpha).fit(X, y, weights).certificate_
    assert_array_equal(X.indices, indices)
    peer = SVC(C=1 / (2 * alpha), kernel="precomputed", tol=1e-8).fit(products, y, weights)
    beta, support = peer.dual_coef_[0], peer.support_
    least = 2 * alpha * np.abs(beta).sum() - alpha * beta @ products[support][:, support] @ beta
    assert found.converged
    assert found.objective == pytest.approx(least, rel=2e-6)
    assert found.lower_bound <= least * (1 + 1e-9)


@every_loss
@pytest.mark.parametrize("solver", ["gradient", "sgd"])
def test_gradient_rules_reach_the_optimum_in_both_forms(loss, solver, rng):
    X, y = overlapping(rng, 60)
    exact = MarginClassifier(loss, alpha=2.0).fit(X, y).certificate_.objective
    primal = MarginClassifier(loss, alpha=2.0, solver=solver).fit(X, y)
    dual = MarginClassifier(loss, alpha=2.0, solver=solver, kernel="precomputed").fit(X @ X.T, y)
    reached = objective(loss, primal, X, y, 2.0)
    assert reached == pytest.approx(exact, rel=1e-3 if loss == "hinge" else 1e-6)
    assert primal.history_.loss.min() == pytest.approx(reached)
    assert_allclose(dual.decision_function(X @ X.T), primal.decision_function(X), atol=1e-6)


@pytest.mark.parametrize("alpha", [0, 5.0])
def test_gradient_descent_reaches_least_squares_and_ridge(alpha, rng):
    X, y = overlapping(rng)
    model = MarginClassifier("square", alpha=alpha, solver="gradient", tol=1e-10).fit(X + 50, y)
    peer = RidgeClassifier(alpha).fit(X + 50, y)
    assert_allclose(model.decision_function(X + 50), peer.decision_function(X + 50), atol=1e-4)


@pytest.mark.parametrize("solver", ["auto", "gradient"])
def test_the_perceptron_loss_separates_or_says_that_it_cannot(solver, rng):
    X, y = overlapping(rng, 60)
    model = MarginClassifier("perceptron", solver=solver)
    assert model.fit(X, X[:, 0] > 0.3).score(X, X[:, 0] > 0.3) == 1
    assert not hasattr(model, "certificate_")
    with pytest.warns(ConvergenceWarning, match="did not separate"):
        assert model.set_params(max_iter=50).fit(X, y).score(X, y) > 0.7


@every_loss
@pytest.mark.parametrize("alpha", ["auto", 0, 1e-12, 1e12])
def test_huge_margins_and_wild_units_end_in_a_certificate(loss, alpha, rng):
    X = rng.standard_normal((60, 3)) * [1e6, 1, 1e-4] + [0, 1e5, 0]
    y = X[:, 0] > 0
    X[:, 0] += np.where(y, 1e8, -1e8)
    model = MarginClassifier(loss, alpha=alpha).fit(X, y)
    assert model.certificate_.converged
    assert model.score(X, y) == 1
    assert_allclose(model.predict_proba(1e30 * X).sum(axis=1), 1)


@every_loss
def test_unscaled_measurements_need_no_care(loss):
    X, y = load_breast_cancer(return_X_y=True)
    model = MarginClassifier(loss).fit(X[::2], y[::2])
    assert model.certificate_.converged
    assert model.score(X[1::2], y[1::2]) > 0.92


@every_loss
@pytest.mark.parametrize("kernel", ["linear", "gaussian"])
def test_identical_rows_with_opposite_labels_give_the_prior(loss, kernel):
    X, y = np.ones((40, 2)), np.arange(40) % 4 == 0
    model = MarginClassifier(loss, kernel=kernel).fit(X, y)
    assert not model.predict(X).any()
    assert_allclose(model.predict_proba(X)[:, 1], 0.25, atol=0.04)


@pytest.mark.parametrize("solver", ["auto", "sgd"])
def test_stopping_short_warns_and_still_bounds_the_optimum(solver, rng):
    X, y = overlapping(rng)
    with pytest.warns(ConvergenceWarning, match="gap"):
        short = MarginClassifier(alpha=0.1, solver=solver, max_iter=1).fit(X, y).certificate_
    least = MarginClassifier(alpha=0.1, tol=1e-10).fit(X, y).certificate_.objective
    assert short.lower_bound <= least * (1 + 1e-12) < short.objective
    assert not short.converged


@every_loss
def test_probabilities_are_calibrated_for_two_classes(loss, rng):
    X = rng.standard_normal((4000, 3))
    truth = 1 / (1 + np.exp(1 - 2 * X[:, 0]))
    y = rng.random(4000) < truth
    probabilities = MarginClassifier(loss).fit(X[:500], y[:500]).predict_proba(X[500:])
    assert log_loss(y[500:], probabilities) < log_loss(y[500:], truth[500:]) + 0.02


@every_loss
def test_every_row_as_a_landmark_gives_the_exact_model(loss, rng):
    X, y = rings(rng, 90)
    options = {"alpha": 0.3, "kernel": "exponential", "bandwidth": 2.0, "tol": 1e-9}
    exact = MarginClassifier(loss, **options).fit(X, y)
    large = MarginClassifier(loss, solver="landmarks", n_landmarks=90, **options).fit(X, y)
    assert_allclose(large.decision_function(X), exact.decision_function(X), atol=5e-3)
    assert large.certificate_.problem == "90 landmarks"


@pytest.mark.parametrize("loss", ["hinge", "logistic"])
def test_a_large_table_corrects_few_landmarks_with_neighbourhoods(loss, rng, monkeypatch):
    monkeypatch.setattr(fit, "_MAX_EXACT_ROWS", 100)
    X = rng.uniform(0, 4, (1500, 2))
    y = X.astype(int).sum(axis=1) % 2
    model = MarginClassifier(loss, alpha=0.03, kernel="gaussian", bandwidth=0.5, n_landmarks=8)
    assert model.fit(X[:600], y[:600]).score(X[600:], y[600:]) > 0.85
    assert model.solver_ == "neighbourhoods"
    assert "neighbourhoods" in model.certificate_.problem
    assert model.set_params(solver="landmarks").fit(X[:600], y[:600]).score(X[600:], y[600:]) < 0.75


@pytest.mark.parametrize("solver", ["auto", "landmarks", "neighbourhoods"])
def test_two_rows_are_enough(solver):
    model = MarginClassifier(kernel="gaussian", solver=solver).fit([[0.0], [1.0]], ["a", "b"])
    assert list(model.predict([[0.1], [0.9]])) == ["a", "b"]


@pytest.mark.parametrize("kernel", ["linear", "gaussian"])
def test_max_features_is_a_fit_on_the_top_ranked_columns(kernel, rng):
    X, y = overlapping(rng, 80, 30)
    model = MarginClassifier(alpha=1.0, kernel=kernel, bandwidth=3.0, max_features=3).fit(X, y)
    top = np.sort(rank_features(X, y > 0).order[:3])
    assert_array_equal(model.selected_, top)
    plain = MarginClassifier(alpha=1.0, kernel=kernel, bandwidth=3.0).fit(X[:, top], y)
    assert_allclose(model.decision_function(X), plain.decision_function(X[:, top]), atol=1e-8)


@pytest.mark.parametrize("options", [{"max_features": 2}, {"solver": "landmarks"}])
def test_a_bandwidth_that_is_chosen_on_some_rows_takes_their_groups(options, rng):
    X, y = rings(rng, 60)
    model = MarginClassifier("logistic", alphas=[0.05], kernel="gaussian", **options)
    assert model.fit(X, y == 0, groups=np.arange(60) % 3).score(X, y == 0) > 0.85


def test_automatic_selection_finds_planted_columns(rng):
    X, y = rng.standard_normal((80, 400)), np.arange(80) % 2
    X[:, [7, 99]] += 1.5 * y[:, None]
    chosen = MarginClassifier("logistic", max_features="auto").fit(X, y).selected_
    assert {7, 99} <= set(chosen)
    assert len(chosen) < 20


def test_selection_inside_the_folds_sees_that_noise_is_noise(rng):
    X, y = rng.standard_normal((40, 3000)), np.arange(40) % 2
    honest = MarginClassifier("logistic", max_features=10).fit(X, y)
    leaky = MarginClassifier("logistic").fit(X[:, honest.selected_], y)
    assert honest.path_.loss.min() > 0.6
    assert leaky.path_.loss.min() < 0.3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "huber"}, "loss"),
        ({"solver": "smo"}, "solver"),
        ({"alpha": -1}, "alpha"),
        ({"tol": 0}, "tol"),
        ({"max_features": 0}, "max_features"),
        ({"learning_rate": "fast"}, "learning_rate"),
        ({"solver": "landmarks"}, "is for kernels"),
        ({"loss": "perceptron", "solver": "exact"}, "only a learning rule"),
        ({"kernel": lambda S, T: -S @ T.T}, "semi-definite"),
    ],
)
def test_bad_options_are_named(options, message, rng):
    with pytest.raises(InputError, match=message):
        MarginClassifier(**options).fit(*overlapping(rng, 30))
