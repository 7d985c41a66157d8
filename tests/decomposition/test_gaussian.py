"""The Gaussian shortcuts against the textbook conditional, worked out one row at a time."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from shrinkage._decomposition import gaussian
from shrinkage._decomposition.completion import cells_where
from shrinkage._decomposition.gaussian import FactorConditionals, FactorModel


@pytest.fixture
def example(rng, monkeypatch):
    """A model, its covariance matrix, and rows that know from none to all of their cells."""
    monkeypatch.setattr(gaussian, "_TILE_COLUMNS", 5)  # Two tiles, and a column of padding.
    model = FactorModel(rng.normal(size=9), rng.normal(size=(9, 3)), rng.uniform(0.1, 1, 9))
    known = rng.permuted(np.arange(9) < np.arange(30)[:, None] % 10, axis=1)
    matrix = model.loadings @ model.loadings.T + np.diag(model.noise)
    return model, matrix, rng.normal(size=known.shape), known


def conditional(mean, matrix, row, given):
    gain = np.linalg.solve(matrix[np.ix_(given, given)], matrix[given]).T
    return mean + gain @ (row - mean)[given], matrix - gain @ matrix[given]


def test_leaving_each_cell_out(example):
    model, matrix, Z, known = example
    means, variances = model.as_covariance().leave_cells_out(Z, known)
    in_factor_form = FactorConditionals(model).leave_cells_out(Z, known)[0]
    for i, j in np.ndindex(Z.shape):
        mean, covariance = conditional(model.mean, matrix, Z[i], known[i] & (np.arange(9) != j))
        assert (means[i, j], variances[i, j]) == pytest.approx((mean[j], covariance[j, j]))
        if known[i].all() or not known[i, j]:
            assert in_factor_form[i, j] == pytest.approx(mean[j])


def test_distances_over_the_known_cells(example):
    model, matrix, Z, known = example
    expected = [
        row[given] @ np.linalg.solve(matrix[np.ix_(given, given)], row[given])
        for row, given in zip(Z - model.mean, known, strict=True)
    ]
    for form in (model.as_covariance(), FactorConditionals(model)):
        assert_allclose(form.squared_distances(Z, known), expected, atol=1e-10)


def test_expected_moments_and_factors(example):
    model, matrix, Z, known = example
    pairs = [conditional(model.mean, matrix, *row) for row in zip(Z, known, strict=True)]
    filled, covariances = map(np.array, zip(*pairs, strict=True))
    mean, scatter = model.as_covariance().expected_moments(Z, known)
    assert_allclose(mean, filled.mean(axis=0))
    assert_allclose(scatter, np.cov(filled.T, bias=True) + covariances.mean(axis=0))
    scores = model.posterior(cells_where(known, Z))[0]
    assert_allclose((model.mean + scores @ model.loadings.T)[~known], filled[~known])
