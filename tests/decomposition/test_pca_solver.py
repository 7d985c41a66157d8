"""The iterative route against the exact one, and both on a device."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from shrinkage._data.dataset import Dataset, Moments, QRFactor, unlabelled
from shrinkage._data.products import rare_columns
from shrinkage._decomposition import pca_solver as pca
from shrinkage._decomposition.pca_solver import RankChoice, find_axes, fit_pca, fit_pca_summary
from shrinkage._utils.arrays import row_blocks, to_numpy


def planted(rng, shape, values, noise):
    left, right = (np.linalg.qr(rng.standard_normal((size, len(values))))[0] for size in shape)
    return (left * values) @ right.T + noise * rng.standard_normal(shape)


def assert_same(fit, expected, tolerance=1e-4):
    assert fit.converged
    assert fit.rank == expected.rank
    assert_allclose(fit.subspace.values, expected.subspace.values, rtol=1e-6)
    components = to_numpy(fit.subspace.components)
    assert_allclose(components, expected.subspace.components, atol=tolerance)


@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("shape", [(400, 300), (300, 400)])
@pytest.mark.parametrize(
    ("keep", "values", "noise", "scale"),
    [
        (RankChoice(5), [1], 1, False),
        (RankChoice(), np.linspace(90, 60, 22), 1, False),
        (RankChoice(), np.linspace(90, 60, 4), 1, True),
        (RankChoice(), [1], 1, False),
        (RankChoice(share=0.9), 1 / np.arange(1, 100), 0, False),
        (RankChoice(6), [3, 2, 1], 0, False),
        (RankChoice(9), np.logspace(0, -8, 9), 0, False),
    ],
)
def test_iterating_agrees_with_the_exact_route(
    rng, monkeypatch, kind, shape, keep, values, noise, scale
):
    X, weights = planted(rng, shape, values, noise), rng.uniform(0.9, 1.1, shape[0])
    expected = fit_pca(unlabelled(X, weights), keep, scale)
    monkeypatch.setattr(pca, "EXACT_ORDER", 0)
    monkeypatch.setattr(pca, "exact_axes", lambda *args, **kwargs: pytest.fail("Not iterative."))
    fit = fit_pca(unlabelled(kind(X), weights), keep, scale)
    assert_same(fit, expected)
    assert_allclose(fit.subspace.shares, expected.subspace.shares, rtol=1e-6)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("weighted", [True, False])
def test_moments_are_those_of_the_centred_rows(rng, intercept, weighted):
    X, Y = rng.standard_normal((4500, 260)), rng.standard_normal((4500, 2))
    X[:, 20:120] *= rng.random((4500, 100)) < 0.01
    X[:, :5], X[:, 5:10], X[:, 200:] = 0.1, 0, X[:, 200:] + 1e3
    weights = rng.uniform(0.5, 2, 4500) if weighted else np.ones(4500)
    if weighted:  # Two rows that the sample misses, and that move the mean far from the sample's.
        weights[1:3], X[1:3, 150] = 1e9, 1e4
    assert len(rare_columns(X, 4500)) == 105
    moments = Moments.of(Dataset(X, Y, weights if weighted else None, intercept))
    both = np.hstack([X, Y]).astype(np.longdouble)
    mean = (both[0] + np.average(both - both[0], axis=0, weights=weights)) * intercept
    Z = (np.sqrt(weights)[:, None] * (both - mean)).astype(float)
    norms = np.linalg.norm(Z, axis=0)
    errors = np.hstack([moments.xx, moments.xy]) - Z[:, :260].T @ Z
    assert (np.abs(errors) <= 1e-12 * np.outer(norms[:260], norms)).all()
    assert_allclose(moments.stats.x_mean, mean[:260].astype(float), rtol=1e-13, atol=1e-13)
    assert_allclose(moments.stats.x_squares, norms[:260] ** 2, rtol=1e-12)


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("values", [np.linspace(9, 1, 39), np.logspace(0, -6, 39)])
def test_strips_of_columns_give_the_svd_of_all_the_columns(rng, scale, values):
    X, weights = planted(rng, (40, 10_000), values, 0) + 3, rng.uniform(0.5, 2, 40)
    X[:, 7000] = 5
    assert len(row_blocks(10_000, 40)) > 2
    Z = np.sqrt(weights)[:, None] * (X - np.average(X, axis=0, weights=weights))
    Z[:, 7000] = 0
    if scale:
        Z *= np.sqrt(weights.sum()) / np.maximum(np.linalg.norm(Z, axis=0), 1e-100)
    _, singular, axes = np.linalg.svd(Z, full_matrices=False)
    subspace = fit_pca(unlabelled(X, weights), RankChoice(40), scale).subspace
    assert_allclose(np.sqrt(subspace.values), np.r_[singular[:39], 0], rtol=1e-6)
    assert_allclose(np.abs(np.sum(subspace.components * axes, axis=1))[:39], 1, atol=1e-9)
    assert_allclose(subspace.components @ subspace.components.T, np.eye(40), atol=1e-8)
    assert (subspace.components.max(axis=1) >= -0.999 * subspace.components.min(axis=1)).all()


def test_a_sparse_matrix_with_repeated_cells_is_read_and_left_as_it_was(rng):
    starts, columns = np.arange(0, 301, 6), rng.integers(20, size=300)
    X = sparse.csr_array((rng.standard_normal(300), columns.copy(), starts), shape=(50, 20))
    weights, stored = rng.uniform(0.5, 2, 50), X.data.copy()
    expected = fit_pca(unlabelled(X.toarray(), weights), RankChoice(5), True)
    assert_same(fit_pca(unlabelled(X, weights), RankChoice(5), True), expected, 1e-9)
    assert_array_equal(X.data, stored)
    assert_array_equal(X.indices, columns)


def test_large_sides_iterate_and_many_components_do_not(rng):
    X = sparse.random_array((1500, 1200), density=0.01, rng=rng, format="csr")
    rows = unlabelled(X @ sparse.diags_array(1 / np.arange(1, 1201)), None)
    few, many = (find_axes(rows, RankChoice(count), False, 0) for count in (3, 400))
    assert (few.complete, many.complete) == (False, True)
    assert_allclose(few.values[:3], many.values[:3])


def test_an_automatic_rank_says_when_it_meets_its_limit(rng, monkeypatch):
    monkeypatch.setattr(pca, "EXACT_ORDER", 0)
    monkeypatch.setattr(pca, "MAX_AUTO_RANK", 16)
    fit = fit_pca(
        unlabelled(planted(rng, (400, 300), np.linspace(90, 60, 40), 0.1), None), RankChoice()
    )
    assert (fit.rank, fit.hit_limit) == (16, True)


@pytest.mark.parametrize("keep", [RankChoice(), RankChoice(5)])
@pytest.mark.parametrize("noise", [0, 0.01])
@pytest.mark.parametrize("shape", [(60, 8), (10, 40), (250, 220)])
def test_on_a_device(rng, put, monkeypatch, shape, noise, keep):
    X, weights = planted(rng, shape, [9, 6, 3], noise), rng.uniform(0.5, 2, shape[0])
    X[:, 0] = 1
    expected = fit_pca(unlabelled(X, weights), keep, scale=True)
    monkeypatch.setattr(pca, "EXACT_ORDER", 100)
    rows = unlabelled(put(X), put(weights))
    summary = QRFactor.of(rows[5 : shape[0]]).merge(QRFactor.of(rows[0:5]))
    for fit in (fit_pca(rows, keep, scale=True), fit_pca_summary(summary, keep, scale=True)):
        assert_same(fit, expected)
        for method in ("transform", "reconstruction_error", "outlier_score"):
            result = getattr(fit.subspace, method)(rows.X)
            assert result.device == rows.X.device
            assert_allclose(to_numpy(result), getattr(expected.subspace, method)(X), 0.01, 1e-4)


@pytest.mark.parametrize("decay", [0.01, 3])
@pytest.mark.parametrize("unit", [1, 1e-25, 1e25])
def test_many_float32_rows_keep_their_digits(rng, decay, unit):
    """Float32 products serve a slowly falling spectrum, and give way on any other."""
    stds = np.exp(-decay * np.arange(256).clip(max=3 / decay**0.5))
    rotation = np.linalg.qr(rng.standard_normal((256, 256)))[0]
    X = (rng.standard_normal((17_000, 256), np.float32) * stds) @ rotation
    X, weights = (unit * (X + 100)).astype(np.float32), rng.uniform(0.5, 2, len(X))
    found = fit_pca(unlabelled(X, weights), RankChoice(3)).subspace
    covariance = np.cov(X.astype(float).T, aweights=weights, bias=True)
    assert_allclose(found.values, np.linalg.eigvalsh(covariance)[:-4:-1] * weights.sum(), rtol=1e-6)


def test_tiny_and_dependent_columns_among_constant_ones(rng):
    X = np.zeros((3000, 300))
    X[:, :40] = rng.standard_normal((3000, 40)) * np.logspace(0, -7, 40)
    X[:, 40], X[:, 41] = X[:, 30] + X[:, 31], 1e9
    found = fit_pca(unlabelled(X, None), RankChoice(300)).subspace
    singular = np.linalg.svd(X - X.mean(axis=0), compute_uv=False)
    assert found.rank == 40
    assert_allclose(found.values[:40], singular[:40] ** 2, rtol=1e-7)
