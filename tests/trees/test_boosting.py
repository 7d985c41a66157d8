"""A forest of plain arrays gives what LightGBM itself does."""

import lightgbm
import numpy as np
import pytest

from shrinkage._data.dataset import Dataset
from shrinkage._data.folds import Fold
from shrinkage._trees import forest
from shrinkage._trees.boosting import Boosting, read_trees
from shrinkage._trees.forest import Forest


@pytest.mark.parametrize("objective", ["l2", "poisson", "binary", "multiclass"])
@pytest.mark.parametrize("signal", [0, 1])
def test_predictions_equal_lightgbms_with_missing_values(objective, signal, rng, monkeypatch):
    X = rng.normal(size=(600, 4))
    y = (X[:, 0] > 0) * 1 + (X[:, 1] > 0.3) * (objective != "binary")
    X[:400, 1][rng.random(400) < 0.2] = np.nan
    X[400:][rng.random((200, 4)) < 0.2] = np.nan  # Also in columns that training had whole.
    parameters = {"objective": objective, "num_class": 3 if objective == "multiclass" else 1}
    parameters |= {"verbose": -1, "num_threads": 1, "min_gain_to_split": 1e9 * (1 - signal)}
    booster = lightgbm.train(parameters, lightgbm.Dataset(X[:400], y[:400]), 12)
    expected = booster.predict(X[400:]).reshape(200, -1)
    trees = read_trees(booster.model_to_string())
    monkeypatch.setattr(forest, "repays_numba", lambda seconds: True)
    found = trees.predict(X[400:])
    monkeypatch.setattr(forest, "repays_numba", lambda seconds: False)
    np.testing.assert_array_equal(trees.predict(X[400:]), found)
    np.testing.assert_allclose(found[:, -expected.shape[1] :], expected, atol=1e-12)


def test_joined_forests_average_their_scores_for_each_target(rng):
    X = rng.normal(size=(300, 3))
    Y = np.column_stack([X[:, 0] > 0, 5.0 * (X[:, 1] > 1)])
    folds = [Fold(np.arange(k, 300, 2)) for k in range(2)]
    forests, _ = Boosting(Dataset(X, Y), {"learning_rate": 0.5}).validated(folds, 40)
    mean = Forest.joined(forests).scaled(0.5).predict(X)
    np.testing.assert_allclose(mean, sum(own.predict(X) for own in forests) / 2, atol=1e-12)
    assert np.median(np.abs(mean - Y), axis=0).max() < 0.05


def test_boosting_stops_at_once_on_noise(rng):
    rows = Dataset(rng.normal(size=(400, 3)), rng.normal(size=(400, 1)))
    assert Boosting(rows, {}).validated([Fold(np.arange(200))], 500)[1][0] <= 10
