import numpy as np
from numpy.testing import assert_allclose
from scipy import stats

from shrinkage._decomposition import robust_statistics
from shrinkage._decomposition.robust_statistics import (
    OUTLIER_Z,
    Marginals,
    StudentTails,
    column_quantiles,
    tail_thresholds,
)


def test_quantiles_match_numpy(rng):
    values = np.where(rng.random((40, 6)) < 0.3, np.nan, rng.normal(size=(40, 6)))
    for share in (0, 0.37, 1):
        assert_allclose(column_quantiles(values, share), np.nanquantile(values, share, axis=0))


def test_thresholds_follow_a_heavy_tail_but_not_a_cluster_of_errors(rng):
    gaussian, heavy = np.abs(rng.normal(size=50_000)), np.abs(rng.laplace(size=50_000))
    contaminated = np.where(rng.random(50_000) < 0.15, 20, gaussian)
    thresholds = tail_thresholds(np.column_stack([gaussian, contaminated, heavy]))
    assert_allclose(thresholds[:2], OUTLIER_Z, rtol=0.03)
    assert np.mean(heavy > thresholds[2]) < 0.002


def test_marginals_match_their_definition_in_every_block_of_columns(rng, monkeypatch):
    monkeypatch.setattr(robust_statistics, "_BLOCK_CELLS", 1)
    X = np.where(rng.random((30, 150)) < 0.3, np.nan, rng.normal(size=(30, 150)).round(1))
    found = Marginals.of(X)
    for j, column in enumerate(X.T):
        values = column[~np.isnan(column)]
        steps, sizes = np.sort(np.diff(np.unique(values))), np.abs(values - np.median(values))
        std = np.quantile(sizes[sizes > 0], 2 / 3) / 0.967
        expected = np.median(values), std, steps[(len(steps) - 1) // 2]
        assert_allclose((found.median[j], found.std[j], found.step[j]), expected, atol=1e-12)


def test_students_thresholds_match_scipy():
    degrees = np.array([[0.3, 1, 2.5], [3.3, 4.9, 5]])
    for p_value in 0.05, 1e-9:
        found = StudentTails(np.ones((2, 3)), degrees).thresholds(p_value)
        assert_allclose(found, stats.t.isf(p_value / 2, degrees), rtol=1e-3)
