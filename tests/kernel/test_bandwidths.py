"""The evidence by which bandwidths are learned, against its definition."""

import numpy as np
import pytest
from scipy.linalg import null_space
from scipy.optimize import approx_fprime

from shrinkage._data.dataset import Dataset
from shrinkage._kernel import evidence
from shrinkage._kernel.bandwidths import negative_log_evidence
from shrinkage._kernel.kernels import RADIAL, Kernel


@pytest.mark.parametrize("name", RADIAL)
def test_value_and_gradient_match_the_definition(rng, name):
    X, Y, weights = rng.standard_normal((30, 3)), rng.random((30, 2)), rng.uniform(0.5, 2, 30)
    X[1] = X[0]
    contrasts = null_space(np.ones((1, 30)))

    def by_definition(logs):
        kernel = Kernel(name, np.exp(logs[1:]))
        matrix = kernel.between(kernel.prepare(X), kernel.prepare(X))
        covariance = contrasts.T @ (matrix + np.diag(np.exp(logs[0]) / weights)) @ contrasts
        fit = np.sum(contrasts.T @ Y * np.linalg.solve(covariance, contrasts.T @ Y))
        return np.linalg.slogdet(covariance)[1] + 29 * np.log(fit)

    def fast(logs):
        rows = Dataset(X, Y, weights)
        return negative_log_evidence(rows, RADIAL[name], np.exp(logs[1:]), np.exp(logs[0]))

    here, there = rng.normal(0, 0.5, (2, 4))
    value, by_bandwidth, by_alpha = fast(here)
    assert value - fast(there)[0] == pytest.approx(by_definition(here) - by_definition(there))
    expected = approx_fprime(here, by_definition, 1e-6)
    np.testing.assert_allclose(np.r_[by_alpha, by_bandwidth], expected, atol=1e-4)


@pytest.mark.parametrize("name", RADIAL)
@pytest.mark.parametrize("width", [0.05, 3.0])
def test_single_precision_agrees_with_double(rng, monkeypatch, name, width):
    X = rng.standard_normal((600, 3))
    rows = Dataset(X, 1e40 * (np.sin(X[:, :1]) + 0.05 * rng.standard_normal((600, 1))))
    arguments = rows, RADIAL[name], np.full(3, width), evidence._FLOAT32_ALPHA
    single = np.hstack(negative_log_evidence(*arguments))
    monkeypatch.setattr(evidence, "_FLOAT32_ROWS", 10**6)
    double = np.hstack(negative_log_evidence(*arguments))
    assert not np.array_equal(single, double)
    np.testing.assert_allclose(single / 600, double / 600, atol=2e-4)
