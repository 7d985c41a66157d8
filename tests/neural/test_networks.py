"""What every network shares, tried through the regressor and the classifier."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_classifier
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import log_loss
from sklearn.utils.estimator_checks import parametrize_with_checks

import shrinkage
from shrinkage import (
    Autoencoder,
    ConvAutoencoder,
    InputError,
    NetworkClassifier,
    NetworkRegressor,
    Ridge,
)
from shrinkage._base.losses import LOSSES
from shrinkage._neural import trainer
from shrinkage._neural.objectives import ROW_LOSSES
from shrinkage._neural.training import Examples, TrainingPlan
from shrinkage._utils.progress import reporting_progress

SMALL = [
    NetworkRegressor(8, alpha=0.1, epochs=2),
    NetworkClassifier(8, alpha=0.1, epochs=2),
    Autoencoder(2, hidden=6, alpha=0.1, epochs=2),
    ConvAutoencoder(2, hidden=3, alpha=0.1, epochs=2),
]
SAVED_NETWORK = Path(__file__).parents[1] / "persistence/model_files/v1/command-fit-network.npz"
WITHOUT_TORCH = """
import sys
from contextlib import suppress
from importlib.machinery import PathFinder

find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name == "torch" else find(name, *rest)

import shrinkage
from shrinkage._cli import fit, main, predict, reduce

X, y = [[0, 1], [1, 0], [2, 2]], [0, 1, 1]
shrinkage.ConvexNetworkRegressor(0.1).fit(X, y)
for name in ("Autoencoder", "ConvAutoencoder", "NetworkRegressor", "NetworkClassifier"):
    try:
        getattr(shrinkage, name)().fit(X, y)
    except ImportError as error:
        print(error)
with suppress(SystemExit):
    main.app(["denoise", "script.py"])
main.app(sys.argv[1:])
"""
each = pytest.mark.parametrize("model", SMALL, ids=lambda model: type(model).__name__)


def curved(rng, rows=300):
    X = rng.standard_normal((rows, 2))
    return X, np.abs(X[:, 0]) + X[:, 0] * X[:, 1] / 2


def outputs(model, X):
    method = next(m for m in ("predict_proba", "predict", "transform") if hasattr(model, m))
    return getattr(model, method)(X)


def fitted(model, X, y):
    return clone(model).fit(X, y > 0.7 if is_classifier(model) else y)


@parametrize_with_checks(SMALL)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_a_curved_target_is_learnt_in_any_units(rng):
    X, y = curved(rng, 600)
    model = NetworkRegressor(32, alpha=0.01, epochs=120)
    plain = clone(model).fit(X[:400], y[:400]).predict(X[400:])
    assert np.mean((plain - y[400:]) ** 2) < 0.03 * y.var()
    X = np.c_[X * [1e-9, 1e6] + [0, 1e12], np.full(600, 7)]
    moved = model.fit(X[:400], 1e-7 * y[:400] + 1).predict(X[400:])
    assert np.mean(((moved - 1) * 1e7 - y[400:]) ** 2) < 0.03 * y.var()


def test_the_absolute_loss_resists_outliers(rng):
    X, y = curved(rng, 400)
    corrupted = y + 8 * (rng.random(400) < 0.15)
    models = (NetworkRegressor(16, loss=loss, alpha=0.01, epochs=40) for loss in ("l1", "l2"))
    robust, squared = (np.mean((model.fit(X, corrupted).predict(X) - y) ** 2) for model in models)
    assert robust < squared / 5


@pytest.mark.parametrize("loss", LOSSES)
def test_each_loss_is_the_familys_and_learns_a_ring(rng, loss):
    margins = np.linspace(-4, 4, 17)
    ours = ROW_LOSSES[loss](torch.tensor(-margins[:, None]), -torch.ones(17, 1))
    assert_allclose(ours, LOSSES[loss].value(margins), rtol=1e-6)
    X = rng.standard_normal((600, 2))
    y = np.where(np.hypot(*X.T) < 1.2, "in", "out")
    model = NetworkClassifier(32, loss=loss, alpha=0.01, epochs=30).fit(X[:400], y[:400])
    assert model.score(X[400:], y[400:]) > 0.9
    assert_array_equal(model.classes_[model.predict_proba(X).argmax(axis=1)], model.predict(X))


def test_weight_decay_has_ridges_scale_and_spares_the_bias(rng):
    X = rng.standard_normal((40, 3)).astype(np.float32) + 1
    Y, rows = X @ np.float32([[1], [-2], [0]]) + 3, np.arange(40)
    weights = rng.uniform(0.5, 3, 40)
    start = NetworkRegressor((), alpha=0, epochs=1).fit(X, Y)._model
    examples = Examples(X, Y, weights, rows, rows[:0])
    network = trainer.train(
        start, examples, 30.0, TrainingPlan(epochs=400, learning_rate=0.05)
    ).network
    ridge = Ridge(30.0).fit(X, Y, weights)
    assert_allclose(network.weights[0], ridge.coef_, atol=2e-3)
    assert_allclose(network.biases[0], ridge.intercept_, atol=2e-3)


def test_input_noise_on_a_linear_network_is_ridges_penalty(rng):
    X = rng.standard_normal((200, 3)).astype(np.float32)
    Y, rows, before = X @ np.float32([[1], [-2], [0]]) + 3, np.arange(200), X.copy()
    start = NetworkRegressor((), alpha=0, epochs=1).fit(X, Y)._model
    examples = Examples(X, Y, np.ones(200), rows, rows[:0])
    plan = TrainingPlan(epochs=300, learning_rate=0.02, batch_size=200, input_noise=0.7)
    network = trainer.train(start, examples, 0.0, plan).network
    assert_allclose(network.weights[0], Ridge(200 * 0.7**2).fit(X, Y).coef_, atol=0.03)
    assert_array_equal(X, before)


def test_a_classifier_that_overfits_gains_from_input_noise():
    X, y = load_digits(return_X_y=True)
    X, new, y, truth = X[::3], X[1::3], y[::3], y[1::3]
    noisy = NetworkClassifier(64, epochs=30).fit(X, y)
    plain = NetworkClassifier(64, epochs=30, alpha=noisy.alpha_).fit(X, y)
    assert plain.input_noise_ == 0 < noisy.input_noise_
    assert log_loss(truth, noisy.predict_proba(new)) < log_loss(truth, plain.predict_proba(new))


def test_only_the_first_trial_of_a_search_adapts_its_noise(rng, monkeypatch):
    (X, y), noises, train = curved(rng, 60), [], trainer.train

    def recording(initial, examples, alpha, plan):
        noises.append(plan.input_noise)
        return train(initial, examples, alpha, plan)

    monkeypatch.setattr(trainer, "train", recording)
    NetworkClassifier(4, epochs=1).fit(X, y > 0.7)
    assert (noises[0], set(noises[1:])) == (None, {0})
    noises.clear()
    NetworkClassifier(4, epochs=1, input_noise=0.3).fit(X, y > 0.7)
    assert set(noises) == {0.3}
    with pytest.raises(InputError, match="input_noise"):
        NetworkClassifier(input_noise=-1).fit(X, y > 0.7)


def test_training_stops_early_and_restores_the_best_weights(rng):
    X, y = curved(rng, 80)
    y, validation = y + 0.5 * rng.standard_normal(80), np.arange(40)
    model = NetworkRegressor(64, alpha=0, epochs=10_000, cv=[(validation + 40, validation)]).fit(
        X, y
    )
    curve = model.history_
    assert 0 < curve.epochs[curve.best] < model.epochs_ < 3000
    assert curve.validation[curve.best] == curve.validation.min()
    loss = np.mean((model.predict(X[validation]) - y[validation]) ** 2) / y.var() / 2
    assert loss == pytest.approx(curve.validation.min(), rel=1e-4)


@pytest.mark.parametrize("repeats", [1, 5])
def test_noise_is_not_learnt_from_few_rows_even_if_they_repeat(rng, repeats):
    X, new = rng.standard_normal((100, 5)), rng.standard_normal((500, 5))
    y = X[:, 0] + X[:, 1] + rng.standard_normal(100)
    own, linear = (
        np.std(model.fit(X, y, np.full(100, repeats)).predict(new) - new[:, 0] - new[:, 1])
        for model in (NetworkRegressor(alphas=[0.1], epochs=40), Ridge(scale=True))
    )
    assert own < 1.05 * linear


def test_a_pixel_that_is_rarely_lit_does_not_swamp_the_rest(rng):
    X = rng.integers(0, 2, (200, 20)).astype(float)
    X[:, 0], X[0, 0] = 0, 0.001
    model = NetworkRegressor(16, alpha=0.01, epochs=10).fit(X, X[:, 1] * X[:, 2])
    assert_allclose(model.predict(X + np.eye(20)[0]), model.predict(X), atol=0.5)


def test_a_truth_table_is_learnt_whole(rng):
    X = rng.integers(0, 2, (300, 3))
    model = NetworkRegressor(32, alphas=[0.01], epochs=60).fit(X, X.sum(axis=1) % 2)
    assert_allclose(model.predict(X), X.sum(axis=1) % 2, atol=0.1)


def test_a_search_keeps_the_alpha_of_least_loss(rng):
    model = NetworkRegressor(16, alphas=[1e4, 0.01], epochs=20).fit(*curved(rng))
    assert model.alpha_ == 0.01
    assert model.path_.loss[0] > 2 * model.path_.loss[1]


@each
def test_the_seed_alone_decides(model, rng):
    (X, y), model = curved(rng, 100), clone(model).set_params(epochs=10)
    state = torch.get_rng_state()
    first, again = (outputs(fitted(model, X, y), X) for _ in range(2))
    assert_array_equal(first, again)
    assert torch.equal(torch.get_rng_state(), state)
    assert not np.allclose(outputs(fitted(model.set_params(random_state=1), X, y), X), first)


@each
def test_a_loaded_network_reports_how_it_learned(model, rng, tmp_path):
    shrinkage.save(
        fitted(model, *curved(rng, 60)).set_params(device=torch.device("cpu")),
        tmp_path / "model.npz",
    )
    shrinkage.report(shrinkage.load(tmp_path / "model.npz"), tmp_path / "report.html")
    assert "How the network learned" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_the_module_works_in_the_datas_units(rng):
    X, y = curved(rng, 60)
    model = NetworkRegressor(8, alpha=0.1, epochs=5).fit(100 * X + 500, 10 * y)
    with torch.no_grad():
        direct = model.module_(torch.tensor(100 * X + 500, dtype=torch.float32))
    assert_allclose(direct[:, 0], model.predict(100 * X + 500), atol=1e-3)


def test_ctrl_c_keeps_the_best_model_so_far(rng):
    (X, y), steps = curved(rng), []

    def press(step):
        steps.append(step)
        if len(steps) == 12:
            raise KeyboardInterrupt

    with reporting_progress(press), pytest.warns(ConvergenceWarning, match="interrupted"):
        model = NetworkRegressor(32, learning_rate=0.1).fit(X, y)
    assert (len(steps), model.history_.interrupted) == (12, True)
    assert steps[0].startswith("Training: epoch")
    assert model.score(X, y) > 0.8


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"learning_rate": 1e6}, "diverged.*smaller learning_rate"),
        ({"learning_rate": 1e30}, "diverged"),
        ({"device": "cuda:99"}, "cuda:99.*GPUs"),
        ({"device": "tpu"}, "device must be"),
        ({"loss": "hinge"}, "loss"),
        ({"hidden": (8, 0)}, "hidden"),
        ({"epochs": 0}, "epochs"),
        ({"activation": "tanh"}, "activation"),
    ],
)
def test_what_cannot_be_trained_is_named(rng, parameters, message):
    with pytest.raises(InputError, match=message):
        NetworkRegressor(8, epochs=5).set_params(**parameters).fit(*curved(rng))


def test_without_torch_the_rest_works_and_networks_name_the_remedy(tmp_path):
    (tmp_path / "script.py").write_text(WITHOUT_TORCH)
    (tmp_path / "sales.csv").write_text("size,price,shop\n0.5,1.2,web\n")
    command = [sys.executable, "script.py", "predict", SAVED_NETWORK, "sales.csv"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.stdout.count("pip install torch") == 4, run.stderr
    assert (run.returncode, run.stderr.count("pip install torch")) == (2, 2)
    assert "sales.csv" not in run.stderr
