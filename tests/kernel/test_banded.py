"""The search over a block-tridiagonal form, against inverses and the diagonalised search."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from shrinkage import InputError, KernelRidge
from shrinkage._data.dataset import Dataset
from shrinkage._kernel import band, banded, exact
from shrinkage._kernel.band import Band, strip_rows
from shrinkage._kernel.exact import KernelProblem
from shrinkage._kernel.kernels import Kernel
from shrinkage._linear.selection import AlphaSearch
from shrinkage._utils.arrays import to_numpy


@pytest.fixture
def use_band(monkeypatch):
    def switch():
        monkeypatch.setattr(exact, "_FEWEST_BAND_ROWS", 2)
        monkeypatch.delattr(KernelProblem, "diagonalise")

    return switch


@pytest.fixture
def data(rng):
    X = rng.standard_normal((150, 3))
    X[:5] = X[5:10]
    return X, np.sin(X[:, :2]) + rng.standard_normal((150, 2)) * [0.02, 0.5] + 4


@pytest.mark.parametrize("rank", [0, 3, 600])
@pytest.mark.parametrize("size", [1, 32, 33, 128, 257, 290, 530])
def test_solutions_and_diagonals_are_those_of_the_inverse(rng, size, rank):
    factor, Y, alphas = rng.standard_normal((size, rank)), rng.standard_normal((size, 2)), [0.1, 7]
    strips = [factor[rows] @ factor[rows.start :].T for rows in strip_rows(size)]
    products, diagonals = Band.of(strips, tolerance=0.0).solve(np.array(alphas), Y)
    for alpha, product, diagonal in zip(alphas, products, diagonals, strict=True):
        inverse = np.linalg.inv(factor @ factor.T + alpha * np.eye(size))
        assert_allclose(product, inverse @ Y, atol=1e-9)
        assert_allclose(diagonal, np.diag(inverse), rtol=1e-9)


@pytest.mark.parametrize("per_target", [False, True])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("name", ["gaussian", "linear"])
def test_path_equals_the_diagonalised_one(rng, data, use_band, name, intercept, per_target):
    rows = Dataset(*data, rng.uniform(0.2, 3, 150), intercept)
    problem = KernelProblem.of(rows, Kernel(name, 2.0))
    search = AlphaSearch(alphas=np.logspace(-3, 3, 40), per_target=per_target)
    expected = exact.fit_kernel_ridge(problem, search)
    use_band()
    fit = exact.fit_kernel_ridge(problem, search)
    for field in ("alphas", "loss", "degrees_of_freedom"):
        assert_allclose(*(getattr(f.choice.path, field) for f in (fit, expected)), rtol=1e-5)
    assert_allclose(fit.choice.path.norm, expected.choice.path.norm, rtol=1e-3)
    matrix, size = problem.anchors.matrix(rows.X), 150 + intercept
    for target, alpha in enumerate(expected.choice.alpha):
        bordered = np.pad(matrix + np.diag(alpha / rows.weights), (0, 1), constant_values=1)
        bordered[-1, -1] = 0
        inverse = np.linalg.inv(bordered[:size, :size])[:150, :150]
        dual = inverse @ rows.Y[:, target]
        assert_allclose(fit.dual[:, target], dual, atol=1e-7)
        assert_allclose(fit.choice.loo_residuals[:, target], dual / np.diag(inverse), atol=1e-7)
    assert_allclose(fit.posterior.noise, expected.posterior.noise, rtol=1e-5)
    assert fit.certificate.gap < 1e-9


@pytest.mark.parametrize("per_target", [False, True])
@pytest.mark.parametrize("unit", [1, 1e-60, 1e60])
def test_own_grid_finds_the_best_alpha(data, use_band, per_target, unit):
    X, Y = data
    options = {"bandwidth": 2.0, "per_target": per_target}
    finest = KernelRidge(alphas=np.logspace(-8, 4, 200), **options).fit(X, Y)
    use_band()
    model = KernelRidge(**options).fit(X, Y * unit)
    assert_allclose(np.log10(model.alpha_), np.log10(finest.alpha_), atol=0.2)


def test_norms_of_a_singular_kernel_level_off_at_least_squares(data, use_band):
    X, y = data[0], data[1][:, 1]
    use_band()
    path = KernelRidge(kernel="linear").fit(X, y).path_
    coef = np.linalg.lstsq(X - X.mean(axis=0), y - y.mean())[0]
    assert_allclose(path.norm.max(), np.linalg.norm(coef), rtol=1e-3)


def test_what_cholesky_cannot_take_is_diagonalised(data, monkeypatch):
    monkeypatch.setattr(exact, "_FEWEST_BAND_ROWS", 2)
    X, Y = data
    linear = KernelRidge(kernel="linear", alphas=[1e-30]).fit(X, X @ [1, 2, 3])
    assert_allclose(linear.predict(np.eye(3)), [1, 2, 3])
    assert_allclose(KernelRidge(kernel="linear").fit(0 * X, Y).predict(X)[0], Y.mean(axis=0))
    with pytest.raises(InputError, match="not positive semi-definite"):
        KernelRidge(kernel=lambda S, T: 9 + S @ T.T - 3 * S[:, :1] @ T[:, :1].T).fit(X, Y)


@pytest.fixture
def bands(monkeypatch):
    """Those that a search makes, with limits scaled so that 300 rows stand for thousands."""
    made, original = [], Band.of
    monkeypatch.setattr(exact, "_FEWEST_BAND_ROWS", 2)
    monkeypatch.setattr(banded, "_FLOAT32_ROWS", 2)
    monkeypatch.setattr(band, "_STRIP", 128)
    monkeypatch.setattr(Band, "of", lambda *given: made.append(original(*given)) or made[-1])
    return made


@pytest.mark.parametrize(
    ("columns", "width", "unit", "low_rank"),
    [(10, 3, 1, False), (10, 3, 1e60, False), (10, 0.1, 1, False), (2, 5, 1e-60, True)],
)
def test_float32_and_a_low_rank_keep_the_fit(rng, bands, columns, width, unit, low_rank):
    X = rng.standard_normal((300, columns))
    X[:20], X[20] = X[40:60], 50
    Y = np.sin(X[:, :2]) + rng.standard_normal((300, 2)) * [0.1, 0.5] + 4
    rows = Dataset(X, Y, unit * rng.uniform(0.2, 3, 300))
    problem = KernelProblem.of(rows, Kernel("gaussian", width))
    search = AlphaSearch(alphas=unit * np.logspace(-2, 2, 9), per_target=True)
    fit, expected = exact.fit_kernel_ridge(problem, search), exact._by_eigh(problem, search)
    (made,) = bands
    assert made.rounding > 0
    assert (sum(map(len, made.diagonal)) < 300) == low_rank
    assert_allclose(fit.choice.path.loss, expected.choice.path.loss, rtol=1e-5)
    assert_allclose(fit.choice.loo_residuals, expected.choice.loo_residuals, rtol=1e-5, atol=1e-7)
    assert_allclose(fit.dual, expected.dual * rows.root_weights[:, None], atol=1e-6)
    assert fit.certificate.gap < 1e-12


@pytest.mark.parametrize(("noise", "searches"), [(0.3, 1), (0, 2)])
def test_an_alpha_too_small_for_float32_is_still_found(rng, bands, monkeypatch, noise, searches):
    monkeypatch.setattr(band, "_STRIPS_AHEAD", 0)
    X = rng.standard_normal((300, 4))
    y = np.sin(X[:, 0]) + noise * rng.standard_normal(300)
    model = KernelRidge(bandwidth=3).fit(X, y)
    assert len(bands) == searches
    problem = KernelProblem.of(Dataset(X, y[:, None]), Kernel("gaussian", 3))
    best = exact.search_by_eigh(problem, AlphaSearch(alphas=np.geomspace(7e-9, 100, 60)))[0]
    assert model.path_.loss.min() == pytest.approx(best.path.loss.min(), rel=0.01)


@pytest.mark.parametrize(("rounds", "columns"), [(False, 3), (True, 1), (True, 6)])
def test_on_a_device(rng, put, use_band, monkeypatch, rounds, columns):
    use_band()
    monkeypatch.setattr(banded, "_FLOAT32_ROWS", 2 if rounds else 1000)
    arrays = rng.standard_normal((200, columns)), rng.standard_normal((200, 2))
    moved = [put(array) for array in arrays]
    numpy, device = (
        exact.fit_kernel_ridge(
            KernelProblem.of(Dataset(*pair), Kernel("gaussian", 2.0)), AlphaSearch()
        )
        for pair in (arrays, moved)
    )
    assert_allclose(to_numpy(device.dual), numpy.dual, atol=1e-9)
