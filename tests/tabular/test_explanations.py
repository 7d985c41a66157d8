"""`explain` and `date_importances_`: from Python, from the commands and in the report."""

import copy
import io
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal

import shrinkage
from shrinkage import InputError, TableClassifier, TableRegressor, plot
from shrinkage._tabular import explanations
from shrinkage._tabular.background import background_of
from shrinkage._tabular.encoder import Encoder
from shrinkage._tabular.prediction import ensemble_of
from shrinkage._tabular.training_table import read_columns

pytestmark = pytest.mark.filterwarnings("ignore::shrinkage.DataWarning")

KEPT = Path(__file__).parents[1] / "persistence" / "model_files" / "v1"


def table(count, seed=0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.uniform(-1, 1, (count, 4)), columns=["dose", "baseline", "age", "noise"])
    X = X.assign(site=rng.choice(["north", "south"], count), same=1.0)
    X["noise"] = X["noise"].mask(rng.random(count) < 0.1)
    effects = pd.DataFrame(
        {"dose": 3 * X["dose"], "age": X["age"] ** 2, "site": 2.0 * (X["site"] == "north")}
    )
    return X, effects.sum(axis=1) + X["baseline"] + rng.normal(0, 0.1, count), effects


@pytest.fixture(scope="module")
def regressor():
    return TableRegressor("quick").fit(*table(200)[:2])


@pytest.fixture(scope="module")
def classifier():
    X, y, _ = table(120)
    return TableClassifier("quick").fit(X, pd.cut(y, 3, labels=["low", "mid", "high"]).astype(str))


def test_planted_effects_are_found_and_sum_to_the_prediction(regressor):
    X, _, effects = table(30, seed=1)
    why = regressor.explain(X.set_axis(X.index + 100))
    assert list(why) == ["dose", "baseline (input)", "age", "noise", "site", "same", "baseline"]
    assert_array_equal(why.index, X.index + 100)
    assert_allclose(why.sum(axis=1), regressor.predict(X), atol=1e-12)
    assert_allclose(why[list(effects)], effects - [0, 1 / 3, 1], atol=0.35)
    assert_allclose(why["baseline (input)"], X["baseline"], atol=0.25)
    assert_array_equal(why["same"], 0)
    assert_allclose(regressor.explain(X.iloc[7].to_dict()), why[7:8], atol=1e-10)


def test_a_loaded_model_explains_alike(regressor, tmp_path):
    shrinkage.save(regressor, tmp_path / "model.npz")
    X = table(5, seed=1)[0]
    assert_frame_equal(shrinkage.load(tmp_path / "model.npz").explain(X), regressor.explain(X))


def test_each_class_sums_to_its_probability(classifier):
    X = table(6, seed=1)[0]
    for label, chances in zip(classifier.classes_, classifier.predict_proba(X).T, strict=True):
        assert_allclose(classifier.explain(X, label=label).sum(axis=1), chances, atol=1e-12)
    with pytest.raises(InputError, match=r"which of the classes to explain, with label=.*'mid'"):
        classifier.explain(X)
    with pytest.raises(InputError, match="label='top' is not one of the classes"):
        classifier.explain(X, label="top")


def test_branches_and_floors_are_explained_and_repeats_are_shared_out(rng):
    X = pd.DataFrame({"x": rng.uniform(-1, 1, 80), "z": rng.random(80), "day": np.arange(80.0)})
    y = np.maximum(3 * X["x"] + X["day"] / 40 + rng.normal(0, 0.3, 80), 0)
    model = TableRegressor("quick").fit(pd.concat([X, X[:30]]), pd.concat([y, y[:30]]))
    ensemble, fresh = ensemble_of(model), X.assign(x=1.5 * X["x"], day=X["day"] + 40)
    assert ensemble.branches
    assert ensemble.duplicates
    assert (model.predict(fresh) == 0).any()
    # Before any remainder is shared out.
    parts = explanations._routed(ensemble, fresh, ensemble.encoder.encode(fresh))
    assert_allclose(parts.sum(axis=(1, 2)), model.predict(fresh), atol=1e-9)
    assert model.explain(fresh)["baseline"].nunique() == 2
    assert_allclose(model.explain(X[:30]).sum(axis=1), model.predict(X[:30]), atol=1e-12)


def test_the_background_has_the_columns_distributions_and_no_training_row(rng):
    x = rng.standard_normal(400)
    frame = pd.DataFrame(
        {"x": x, "near": x + rng.normal(0, 0.05, 400), "site": np.repeat(["a", "b"], [100, 300])}
    )
    encoder, encoded = Encoder.fit(read_columns(frame, []), None)
    rows = background_of(X := encoded.matrix, np.ones(400), encoder)
    assert not np.isin(rows[:, :2], X).any()
    rows_below = (X[:, :1] < np.sort(rows[:, 0])).sum(axis=0)
    assert_array_equal(rows_below, np.floor(np.arange(0.5, 16) / 16 * 400))
    assert np.corrcoef(rows[:, :2].T)[0, 1] > 0.95
    sites = (rows * encoder.scales + encoder.centres)[:, 2:].round()
    assert_array_equal(sites.sum(axis=0), [4, 12])
    assert_array_equal(sites.sum(axis=1), 1)
    weighted = background_of(X, np.repeat([3.0, 1.0], [100, 300]), encoder)
    assert (weighted[:, 2] > 0).sum() == 8


@pytest.mark.parametrize("name", ["command-fit", "command-fit-ridge"])
def test_a_format_1_file_is_explained_against_the_rows_that_it_holds(name):
    model = shrinkage.load(KEPT / f"{name}.npz")
    ensemble = ensemble_of(model)
    X = ensemble.training_range.points[:3]
    parts = explanations._of_blend(ensemble, X)
    assert_allclose(parts.sum(axis=1), ensemble.expected(X), atol=1e-6)
    assert np.abs(parts[:, :-1]).max() > 0
    assert model.date_importances_ == {}


def test_a_model_with_nothing_to_explain_against_says_so(regressor):
    model, ensemble = copy.copy(regressor), ensemble_of(regressor)
    model._ensemble = replace(ensemble, background=None, training_range=None)
    with pytest.raises(InputError, match="Fit it again"):
        model.explain(table(2)[0])


def test_the_figure_leads_from_the_baseline_to_the_prediction(regressor):
    X = table(5, seed=1)[0]
    ax, why = plot.contributions(regressor, X, 2, Figure().subplots()), regressor.explain(X).iloc[2]
    steps = why[:-1][why[:-1] != 0].sort_values(key=abs, ascending=False)
    assert_allclose([bar.get_width() for bar in ax.patches], steps, atol=1e-10)
    assert_allclose(ax.lines[0].get_xdata(), [why["baseline"], regressor.predict(X)[2]])
    assert f"site = {X['site'][2]}" in [tick.get_text() for tick in ax.get_yticklabels()]
    with pytest.raises(InputError, match="row must be a position among 5 rows"):
        plot.contributions(regressor, X, 5)


def test_the_command_explains_the_predicted_class(cli, classifier):
    shrinkage.save(classifier, "model.npz")
    table(8, seed=1)[0].to_csv("new.csv", index=False)
    found = pd.read_csv(io.StringIO(cli("predict model.npz new.csv --explain").stdout))
    why = found.loc[:, "contribution_dose":"baseline"]
    assert why.shape == (8, 7)
    assert found["prediction"].nunique() > 1
    assert_allclose(why.sum(axis=1), found.filter(like="probability_").max(axis=1), atol=1e-5)
    shrinkage.save(shrinkage.Ridge().fit(np.eye(4), np.arange(4.0)), "ridge.npz")
    assert "--explain is for" in cli("predict ridge.npz new.csv --explain", status=2).output


def test_several_targets_are_explained_one_by_one(cli):
    X, y, _ = table(40)
    X.assign(y=y, z=X["age"] - y).to_csv("table.csv", index=False)
    cli("fit table.csv --target y --target z --model ridge --out run")
    found = pd.read_csv(io.StringIO(cli("predict run/model.npz table.csv --explain").stdout))
    model = shrinkage.load("run/model.npz")
    why = model.explain(X, target="z")
    assert_allclose(why.sum(axis=1), model.predict(X)[:, 1], atol=1e-12)
    assert_allclose(found.loc[:, "contribution_dose_z":"baseline_z"], why, atol=1e-4)
    assert_frame_equal(model.explain(X, target=1), why)
    with pytest.raises(InputError, match="which of the targets to explain, with target="):
        model.explain(X)


def test_a_dates_importance_is_split_as_planted(cli, rng):
    days = rng.uniform(0, 1461, 300)
    waves = {
        "trend": (days / 1461 - 0.5) * 6**0.5,
        "season": np.sin(2 * np.pi * days / 365.2425),
        "weekday": np.sin(2 * np.pi * days / 7),
        "hour": np.cos(2 * np.pi * days),
    }
    planted = {"trend": 0.15, "season": 0.3, "weekday": 0.0, "hour": 0.55}
    y = sum(planted[part] ** 0.5 * wave for part, wave in waves.items()) + rng.normal(0, 0.05, 300)
    when = pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D").round("s")
    pd.DataFrame({"when": when, "x": rng.random(300), "y": y}).to_csv("table.csv", index=False)
    cli("fit table.csv --target y --model ridge --out run")
    model = shrinkage.load("run/model.npz")
    found = model.date_importances_["when"]
    assert found == pytest.approx(planted, abs=0.07)
    assert sum(found.values()) == pytest.approx(model.feature_importances_[0])
    row = pd.read_csv("run/columns.csv").iloc[0]
    assert {part: row[f"importance_{part}"] for part in found} == pytest.approx(found, abs=1e-5)
    page = Path("run/report.html").read_text(encoding="utf-8")
    assert "What in the dates matters" in page
    assert "Why one row gets its prediction" in page
