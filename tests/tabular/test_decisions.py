"""Costs, thresholds, their curves, and the held-out predictions that they are measured on."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics
from sklearn.utils.class_weight import compute_class_weight

from shrinkage import InputError, Ridge, TableClassifier, load, plot, save
from shrinkage._tabular.curves import ThresholdCurve
from shrinkage._tabular.prediction import ensemble_of
from shrinkage._tabular.single_model import SingleModelClassifier, SingleModelRegressor

pytestmark = pytest.mark.filterwarnings("ignore::shrinkage.DataWarning")


def customers(count, seed=0):
    """Also the true probability of "yes"."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.standard_normal((count, 2)), [f"c{n}" for n in range(count)], ["a", "b"])
    chance = 1 / (1 + np.exp(1.5 - 1.5 * X["a"]))
    return X, pd.Series(np.where(rng.random(count) < chance, "yes", "no"), X.index), chance


@pytest.fixture(scope="module")
def costly():
    return TableClassifier("quick", cost={"yes": 5}).fit(*customers(250)[:2])


def drawn(function, model):
    return np.array(function(model, Figure().subplots()).lines[0].get_data())


def test_costs_move_the_decisions_and_not_the_probabilities(costly):
    X, y, chance = customers(3000, 1)
    plain = TableClassifier("quick").fit(*customers(250)[:2])
    assert_array_equal(probabilities := costly.predict_proba(X), plain.predict_proba(X))
    assert probabilities[:, 1].mean() == pytest.approx(chance.mean(), abs=0.04)
    assert (plain.threshold_, costly.threshold_) == (0.5, pytest.approx(1 / 6))
    assert_array_equal(costly.predict(X) == "yes", probabilities[:, 1] > costly.threshold_)

    def paid(says_yes):
        return np.mean(np.where(y == "yes", 5 * ~says_yes, says_yes))

    assert paid(costly.predict(X) == "yes") < 1.15 * paid(chance > 1 / 6)
    assert paid(costly.predict(X) == "yes") < 0.8 * paid(plain.predict(X) == "yes")


def test_the_reported_errors_are_those_of_the_decisions(costly):
    truth, held = customers(250)[1] == "yes", costly.held_out_predictions_["yes"]
    assert held.index.equals(truth.index)
    decided, errors = held > costly.threshold_, costly.errors_["new rows"][0]
    counts = metrics.confusion_matrix(truth, decided)
    assert_array_equal(ensemble_of(costly).validation.metrics.counts, counts)
    expected = {
        "error_rate": 1 - metrics.accuracy_score(truth, decided),
        "cost": (5 * counts[1, 0] + counts[0, 1]) / 250,
        "constant_cost": min(5 * truth.mean(), 1 - truth.mean()),
        "auc": metrics.roc_auc_score(truth, held),
        "average_precision": metrics.average_precision_score(truth, held),
        "log_loss": metrics.log_loss(truth, held),
    }
    assert {name: errors[name] for name in expected} == pytest.approx(expected)


def test_a_loaded_model_decides_alike_and_draws_the_true_curves(costly, tmp_path):
    save(costly, tmp_path / "model.npz")
    loaded, (X, y, _) = load(tmp_path / "model.npz"), customers(250)
    assert (loaded.cost, loaded.threshold_) == ({"yes": 5}, costly.threshold_)
    assert_array_equal(loaded.predict(X), costly.predict(X))
    assert not hasattr(loaded, "held_out_predictions_")
    truth, held = (y == "yes").to_numpy(), costly.held_out_predictions_["yes"].to_numpy()
    rates = metrics.roc_curve(truth, held, drop_intermediate=False)[:2]
    assert_allclose(drawn(plot.roc, loaded) / 100, rates, atol=1e-12)
    precision, recall, _ = metrics.precision_recall_curve(truth, held)
    found = drawn(plot.precision_recall, loaded)[:, :0:-1] / 100
    assert_allclose(found, [recall[:-1], precision[:-1]], atol=1e-12)
    thresholds, costs = drawn(plot.cost_curve, loaded)
    taken = held > thresholds[:, None] / 100
    assert_allclose(costs, np.where(truth, 5 * ~taken, taken).mean(axis=1), atol=1e-12)


def test_the_curve_of_many_weighted_rows_is_short_and_exact_at_its_points(rng):
    chances, weights = rng.beta(0.3, 20, 5000).round(5), rng.uniform(0.1, 3, 5000)
    truth = rng.random(5000) < chances
    curve = ThresholdCurve.of(1, truth, chances, weights)
    assert len(curve.thresholds) <= 300
    taken = chances > curve.thresholds[:-1, None]
    assert_allclose(curve.recall[:-1], (taken & truth) @ weights / weights[truth].sum())
    area = metrics.auc(curve.false_positive_rate, curve.recall)
    assert area == pytest.approx(
        metrics.roc_auc_score(truth, chances, sample_weight=weights), abs=2e-3
    )


def test_of_three_classes_the_decision_has_the_least_expected_cost(rng):
    X = rng.standard_normal((300, 2))
    y = np.digitize(X[:, 0] + 0.7 * rng.standard_normal(300), [0.3, 1.4])
    model = SingleModelClassifier(class_weight="balanced", cost={1: 2}).fit(X, y)
    costs = compute_class_weight("balanced", classes=np.arange(3), y=y) * [1, 2, 1]
    expected = model.predict_proba(X) @ (costs[:, None] * (1 - np.eye(3)))
    assert_array_equal(model.predict(X), expected.argmin(axis=1))
    assert model.threshold_ is None
    assert len(plot.roc(model, Figure().subplots()).lines) == 3 + 1
    with pytest.raises(InputError, match="two classes"):
        plot.cost_curve(model, Figure().subplots())


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"cost": {"maybe": 2}}, "cost names 'maybe', which is not a class.*'no', 'yes'"),
        ({"class_weight": {1: 2}}, "class_weight names 1, which is not a class"),
        ({"cost": {"yes": -1}}, r"cost\['yes'\] must be a number > 0"),
        ({"cost": 5}, "cost must be a dict"),
        ({"class_weight": "equal"}, '"balanced" or a dict'),
    ],
)
def test_a_bad_cost_is_named(given, message):
    with pytest.raises(InputError, match=message):
        TableClassifier(**given).fit(*customers(30)[:2])


@pytest.mark.parametrize("cv", [None, 4])
def test_held_out_predictions_are_real_refits_under_the_rows_labels(rng, cv):
    X = customers(120)[0]
    y = 3 * X["a"] + rng.standard_normal(120)
    given = rng.permutation(np.tile(np.arange(120), 2))
    twice, labels = X.iloc[given].reset_index(drop=True), y.iloc[given].reset_index(drop=True)
    twice.loc[240], labels.loc[240] = [0.1, 0.2], np.nan
    model = SingleModelRegressor(cv=cv).fit(twice[::-1], labels[::-1])
    held = model.held_out_predictions_
    assert held.index.tolist() == list(range(239, -1, -1))
    assert (held.sort_index().groupby(given).nunique() == 1).all()
    error = metrics.root_mean_squared_error(labels[held.index], held)
    assert error == pytest.approx(model.errors_["new rows"][0]["rmse"])
    if cv is None:
        others = np.arange(120) != given[0]
        refit = Ridge(ensemble_of(model).alpha, scale=True).fit(X[others], y[others])
        assert held[0] == pytest.approx(refit.predict(X[~others])[0], abs=0.01)


def test_only_later_rows_have_a_held_out_prediction_in_time(rng):
    X = customers(100)[0]
    Y = pd.DataFrame({"u": X["a"], "v": -X["b"]}) + 0.01 * rng.standard_normal((100, 2))
    held = SingleModelRegressor().fit(X, Y, time=-np.arange(100)).held_out_predictions_
    assert held.index.tolist() == X.index[:50].tolist()
    pd.testing.assert_frame_equal(held, Y[:50], atol=0.05)


def test_a_dict_is_one_row(costly, rng):
    X = customers(60)[0].assign(site=rng.choice(["north", "south"], 60))
    regressor = SingleModelRegressor().fit(X, X["a"] + (X["site"] == "north"))
    row = {"site": "north", "unused": "text", "b": None, "a": 1}
    frame = pd.DataFrame({"a": [1.0], "b": [np.nan], "site": ["north"]})
    for method in (
        *(costly.predict, costly.predict_proba, costly.unusual),
        *(regressor.predict, regressor.predict_interval, regressor.unusual),
    ):
        assert_array_equal(method(row), method(frame), strict=True)
    assert_array_equal(regressor.predict(X.to_dict("list")), regressor.predict(X))
    with pytest.raises(InputError, match="no column 'b'"):
        costly.predict({"a": 1})
    with pytest.raises(InputError, match="one value for each column"):
        costly.predict({"a": 1, "b": [2, 3]})
    unnamed = SingleModelRegressor().fit(X[["a", "b"]].to_numpy(), X["a"])
    with pytest.raises(InputError, match="no names"):
        unnamed.predict({"b": 1, "a": 2})
