"""`compact`: the file's size and contents, the answers, and the account of what was lost."""

import re
from copy import copy
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from shrinkage import load, save
from shrinkage._base.predictors import Blend, FeaturePipeline
from shrinkage._data.dataset import Dataset
from shrinkage._kernel.kernels import Anchors, Expansion, Kernel
from shrinkage._kernel.metric import Metric
from shrinkage._kernel.reduced import Centres
from shrinkage._tabular.prediction import ensemble_of
from shrinkage._tabular.single_model import SingleModelClassifier, SingleModelRegressor
from shrinkage._tabular.spectral_learners import Channels, Preprocessing
from shrinkage._tabular.synthetic import anchors_of, nodes
from shrinkage._tabular.tree_inputs import TreeInputs
from shrinkage._trees.boosting import Boosting
from shrinkage._utils.errors import InputError
from tests.tabular.helpers import coverage, curved, error_on, quick, reported_error

pytestmark = pytest.mark.filterwarnings("ignore::shrinkage._utils.errors.DataWarning")


def saved(model, folder):
    save(model, folder / "model.npz")
    return folder / "model.npz"


def least_bytes(model):
    with pytest.raises(InputError, match="Raise max_bytes") as refusal:
        model.compact(1)
    return int(re.search(r"([\d,]+) bytes", str(refusal.value))[1].replace(",", ""))


@pytest.fixture(scope="module")
def fitted():
    """Some training rows repeat. The last two items are new rows."""
    X, y = curved(np.random.default_rng(0), 2090)
    rows = np.r_[:90, :20]
    return quick(X[rows], y[rows]), X[:90], X[90:], y[90:]


def test_it_is_nearly_as_good_and_leaves_the_full_model_alone(fitted, tmp_path):
    model, _, X, y = fitted
    before = saved(model, tmp_path).read_bytes()
    small = model.compact(60_000)
    assert saved(model, tmp_path).read_bytes() == before
    assert len(before) > 60_000 >= saved(small, tmp_path).stat().st_size
    assert error_on(small, X, y) < 1.05 * error_on(model, X, y)
    assert_array_equal(load(tmp_path / "model.npz").predict_interval(X), small.predict_interval(X))
    assert small.unusual([[0, 0, 0, 0], [9, 0, 0, 0]]).tolist() == [False, True]
    assert small.compact().notes_ == small.notes_
    assert not model.compaction_loss_
    assert not hasattr(small, "held_out_predictions_")
    assert ensemble_of(small).validation.held_out is None


def test_the_file_of_a_loaded_model_keeps_no_row(fitted, tmp_path):
    model, X, *_ = fitted
    full = ensemble_of(model)
    small = load(saved(model, tmp_path)).compact(60_000)
    rows = full.encoder.encode(pd.DataFrame(X, columns=full.columns)).matrix

    def arrays_with_rows(model):
        """As they are, encoded, or under any of its metrics. Distances ignore a shift."""
        mappings = [n.mapping for n in nodes(ensemble_of(model).blend) if hasattr(n, "mapping")]
        forms = [X, rows, *(own.apply(rows) for own in mappings if isinstance(own, Metric))]
        with np.load(saved(model, tmp_path)) as file:
            arrays = {name: file[name] for name in file}
        shifts = [0, *(own for name, own in arrays.items() if name.endswith("origin"))]
        return [
            name
            for name, own in arrays.items()
            if (own.shape == (len(X),) and own.dtype.kind in "iu")
            or (
                own.shape[1:] == (4,)
                and min(cdist(own + by, form).min() for form in forms for by in shifts) < 1e-3
            )
        ]

    found = " ".join(arrays_with_rows(model))
    assert all(part in found for part in ("support.points", "range.points", "duplicates.hashes"))
    assert arrays_with_rows(small) == []


def test_the_least_size_is_enough_and_its_errors_and_intervals_own_up(fitted, tmp_path):
    model, _, X, y = fitted
    small = model.compact(least := least_bytes(model))
    assert saved(small, tmp_path).stat().st_size == least
    (lost,) = small.compaction_loss_.values()
    assert lost == pytest.approx(reported_error(small) / reported_error(model) - 1)
    assert f"{lost:.1%} above the full model's" in small.notes_[-1]
    added = reported_error(small) ** 2 - reported_error(model) ** 2
    assert 0.5 < added / error_on(small, X, model.predict(X)) ** 2 < 2
    assert lost > 0.1
    assert coverage(small, X, y) > 0.85


@pytest.mark.parametrize("size", [0, -1, "1 MB", None, np.nan])
def test_a_size_must_be_a_positive_number(fitted, size):
    with pytest.raises(InputError, match="max_bytes must be"):
        fitted[0].compact(size)


def test_text_is_pruned_and_the_classes_figures_get_no_better(rng, tmp_path):
    words = np.array(["".join(rng.choice(list("abcdefghij"), 6)) for _ in range(150)])
    y = rng.integers(2, size=380)
    texts = [" ".join([*rng.choice(words, 6), *rng.choice(words[k:20:2], 2)]) for k in y]
    X = pd.DataFrame({"text": texts})
    model = SingleModelClassifier("kernel-ridge", "quick", cost={1: 2}).fit(X[:80], y[:80])
    small = model.compact(budget := least_bytes(model) + 6000)
    assert saved(small, tmp_path).stat().st_size <= budget
    before, after = (ensemble_of(own).encoder.inputs[0].encoding for own in (model, small))
    assert len(after.ngrams) < len(before.ngrams)
    assert small.score(X[80:], y[80:]) > model.score(X[80:], y[80:]) - 0.05
    (full,), (own,) = model.errors_["new rows"], small.errors_["new rows"]
    assert own["log_loss"] > full["log_loss"]
    assert own["cost"] >= full["cost"]
    assert own["auc"] <= full["auc"]


def test_each_branch_and_target_is_compacted(rng):
    site, x = np.arange(72) % 8, rng.uniform(-2, 2, 72)
    X = pd.DataFrame({"site": [f"s{k}" for k in site], "x": x})
    Y = np.column_stack([np.sin(2 * x) + site, x**2 - site]) + 0.3 * rng.standard_normal((72, 2))
    model = SingleModelRegressor("kernel-ridge", "quick").fit(X, Y, groups="site")
    small = model.compact(60_000)
    assert set(small.compaction_loss_) == {"known groups", "new groups"}
    for kind in ensemble_of(small).kinds_of_row():
        anchors = filter(None, map(anchors_of, nodes(kind.ensemble.blend)))
        assert {type(own) for own in anchors} == {Centres}
    new = pd.DataFrame({"site": ["s1", "s6", "elsewhere"], "x": [0.5, -1.0, 1.0]})
    assert_allclose(small.predict(new), model.predict(new), atol=0.3)


def test_a_kernel_on_a_preprocessed_spectrum_is_replaced(fitted, rng):
    model, X = copy(fitted[0]), fitted[2][:200]
    full = ensemble_of(model)
    rows = full.encoder.encode(pd.DataFrame(X, columns=full.columns)).matrix
    step = Preprocessing(Channels(np.arange(4), np.zeros(4), np.ones(4)), False, 0, 1, np.eye(4, 2))
    metric = Metric(np.array([0, 4, 8]), *[np.tile([-9.0, -3, 3, 9], 2)] * 2)
    anchors = Anchors(Kernel("gaussian"), step.apply(full.training_range.points))
    kernel = Expansion(anchors, rng.standard_normal((len(anchors), 1)) / 10, np.zeros(1))
    blend = Blend((FeaturePipeline(step, FeaturePipeline(metric, kernel)),), (1.0,))
    model._ensemble = replace(full, blend=blend)
    student = ensemble_of(model.compact(40_000)).blend
    assert {type(own) for own in map(anchors_of, nodes(student)) if own} == {Centres}
    assert np.std(student.predict(rows) - blend.predict(rows)) < 0.1 * np.std(blend.predict(rows))


def test_trees_that_must_shrink_stay_monotone(rng, tmp_path):
    X = rng.uniform(-2, 2, (600, 2))
    y = np.tanh(3 * X[:, 1]) * (X[:, 0] > 0) + 0.3 * rng.standard_normal(600)
    model = SingleModelRegressor().fit(X, y)
    full, every = ensemble_of(model), np.ones(2, bool)
    rows = full.encoder.encode(pd.DataFrame(X, columns=full.columns)).matrix
    inputs = TreeInputs.of(rows, full.encoder, every, ~every)
    data = Dataset(inputs.apply(rows), full.targets.encode(pd.DataFrame(y)))
    forest = Boosting(data, {"monotone_constraints": [0, 1], "min_data_in_leaf": 3}).fitted([100])
    blend = Blend((FeaturePipeline(inputs, forest),), (1.0,))
    model._ensemble = replace(full, blend=blend, monotone={1: 1})
    small = load(path := saved(model, tmp_path)).compact(path.stat().st_size // 2)
    assert len(ensemble_of(small).blend.members[0].inner.values) < len(forest.values) / 2
    grid = np.stack(np.meshgrid(*[np.linspace(-2, 2, 60)] * 2, indexing="ij"), -1).reshape(-1, 2)
    assert np.diff(small.predict(grid).reshape(60, 60)).min() >= 0
    assert error_on(small, grid, model.predict(grid)) < 0.1
    assert_allclose(forest.in_single_precision().predict(data.X), forest.predict(data.X), atol=1e-5)
