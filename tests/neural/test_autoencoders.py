from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.decomposition import PCA

from shrinkage import Autoencoder, ConvAutoencoder, DataWarning, InputError, LinearAutoencoder
from shrinkage._neural import architecture, modules
from shrinkage._neural.initialisation import random_weights
from shrinkage._neural.trainer import train
from shrinkage._neural.training import Examples, TrainingPlan


def error(first, second):
    return np.mean((first - second) ** 2)


def projected(X, rank, new):
    pca = PCA(rank).fit(X)
    return pca.inverse_transform(pca.transform(new))


def test_a_short_code_beats_pca_on_a_curve(bumps):
    X, new = 50 * bumps(500) + 1e6, 50 * bumps(100) + 1e6
    model = Autoencoder(2, hidden=(32, 32), alpha=0, epochs=60).fit(X)
    rebuilt = model.inverse_transform(model.transform(new))
    assert error(rebuilt, new) < error(projected(X, 2, new), new) / 10
    assert_allclose(model.denoise(new), rebuilt, atol=1e-6)
    assert_allclose(model.reconstruction_error(new), np.sum((rebuilt - new) ** 2, axis=1), 1e-6)


@pytest.mark.parametrize("activation", ["relu", "gelu", "linear"])
@pytest.mark.parametrize("hidden", [(), (3,), (16, 8, 6)])
def test_it_is_never_worse_than_pca(rng, hidden, activation):
    X = rng.standard_normal((80, 8)) * np.arange(1, 9)
    model = Autoencoder(3, hidden=hidden, activation=activation, alphas=[0], epochs=3).fit(X)
    assert error(model.denoise(X), X) <= error(projected(X, 3, X), X) * (1 + 1e-4)


def test_a_linear_network_with_decay_reaches_the_convex_optimum(rng):
    X, alpha = rng.standard_normal((60, 6)) * [9, 7, 5, 3, 1, 1] + 20, 1000.0
    best = LinearAutoencoder(alpha).fit(X)
    assert best.rank_ == 3

    def objective(network):
        penalty = alpha * sum(np.sum(weight**2) for weight in network.weights)
        return (np.sum((network.predict(X) - X) ** 2) + penalty) / 2

    network = Autoencoder(5, activation="linear", alpha=alpha).fit(X)._model
    assert objective(network) == pytest.approx(best.certificate_.objective, rel=1e-5)
    weights, biases = random_weights(network.layers, rng)
    start = replace(network, weights=weights, biases=biases)
    Z, rows = network.inputs.apply(X, np.float32), np.arange(60)
    examples = Examples(Z, Z, np.ones(60), rows, rows[:0])
    scaled = alpha / network.inputs.scale[0] ** 2
    descended = train(start, examples, scaled, TrainingPlan(epochs=400, learning_rate=0.03)).network
    assert objective(descended) == pytest.approx(best.certificate_.objective, rel=1e-3)


def test_input_noise_teaches_it_to_beat_any_pca(bumps, rng):
    X, new = 100 * bumps(600), 100 * bumps(200)
    noisy = new + 30 * rng.standard_normal(new.shape)
    model = Autoencoder(hidden=48, input_noise=30, alpha=0, epochs=50).fit(X)
    best = min(error(projected(X, rank, noisy), new) for rank in range(1, 24))
    assert error(model.denoise(noisy), new) < best / 10**0.2


def test_the_absolute_loss_learns_through_gross_corruption(bumps, rng):
    clean = bumps(500)
    X = clean + 2 * (rng.random(clean.shape) < 0.1) * rng.random(clean.shape)
    models = (Autoencoder(3, hidden=32, loss=loss, alpha=0, epochs=50) for loss in ("l1", "l2"))
    robust, squared = (error(model.fit(X).denoise(X), clean) for model in models)
    assert robust < 0.7 * squared


def test_the_reference_denoiser(rng):
    X = np.tile(np.arange(150, dtype=np.float32).reshape(15, 10) ** 2, (100, 1, 1))
    model = ConvAutoencoder(input_noise=2000, alpha=0, epochs=4, batch_size=4).fit(X)
    assert sum(value.numel() for value in model.module_.parameters()) == 85_569
    noisy = X[:20] + 2000 * rng.standard_normal((20, 15, 10), np.float32)
    assert error(model.denoise(noisy), X[:20]) < error(noisy, X[:20]) / 10


@pytest.mark.parametrize("shape", [(13,), (7, 10), (9, 6, 3), (11, 1, 2), (1, 1)])
@pytest.mark.parametrize("code", [None, 4])
def test_signals_and_images_keep_their_shapes(rng, shape, code):
    X = rng.random((12, *shape), np.float32)
    model = ConvAutoencoder(code, hidden=(6, 4), alpha=0, epochs=1).fit(X)
    codes, rebuilt = model.transform(X), model.denoise(X)
    assert (rebuilt.shape, rebuilt.dtype, codes.ndim) == (X.shape, np.float32, 2)
    assert code in (None, codes.shape[1])
    assert_allclose(model.inverse_transform(codes), rebuilt, atol=1e-5)
    assert_allclose(model.transform(X.reshape(12, -1)), codes, atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "hidden", "activation"),
    [
        ((8, 12), "auto", "relu"),
        ((7, 10), (32,), "gelu"),
        ((9, 6, 3), (96, 96, 96), "relu"),
        ((21,), (4, 4, 8), "linear"),
        ((3, 1, 20), "auto", "relu"),
    ],
)
def test_a_compressing_network_starts_as_pca(rng, shape, hidden, activation):
    X = 3 * rng.standard_normal((9, *shape)) + 50  # Too few for any to be held out.
    options = {"activation": activation, "alpha": 0, "epochs": 1, "learning_rate": 1e-12}
    rebuilt = ConvAutoencoder(3, hidden=hidden, **options).fit(X).denoise(X)
    rows = X.reshape(9, -1)
    assert_allclose(rebuilt.reshape(9, -1), projected(rows, 3, rows), atol=1e-3)


def test_convolutions_beat_pca_on_a_bump_that_moves(bumps):
    X, new = bumps(400), bumps(100)
    model = ConvAutoencoder(2, hidden=(16, 16), alpha=0, epochs=20).fit(X)
    assert error(model.denoise(new), new) < error(projected(X, 2, new), new) / 5


@pytest.mark.parametrize("shape", [(70, 50), (3000,)])
def test_large_images_are_done_in_tiles_without_seams(rng, monkeypatch, shape):
    X = rng.random((2, *shape))
    model = ConvAutoencoder(hidden=(4, 3), input_noise=0.3, alpha=0, epochs=10).fit(X)
    whole = model.denoise(X)
    assert error(whole, X) > 1e-4
    monkeypatch.setattr(architecture, "_MOST_OUTPUTS", 3000)
    assert_allclose(model.denoise(X), whole, atol=1e-9)


def test_nothing_of_a_network_stays_behind_when_it_moves_to_a_device(rng):
    X = rng.random((30, 6, 6)).round()
    network = ConvAutoencoder(2, hidden=3, alpha=0, epochs=1).fit(X)._model
    assert network.limits == (0, 1)
    rows = torch.zeros(2, 6, 6, 1, device="meta")
    for module in (
        modules.for_training(network, "meta"),
        modules.for_inference(network, "float32").to("meta"),
    ):
        assert module(rows).device.type == "meta"


@pytest.mark.parametrize("kind", [Autoencoder, ConvAutoencoder])
@pytest.mark.parametrize("X", [np.full((30, 5), 3.0), np.full((1, 5), 3.0)])
def test_rows_that_never_change_come_back(kind, X):
    assert_allclose(kind(epochs=2).fit(X).denoise(X), X, atol=1e-4)


def test_a_layer_narrower_than_the_code_is_pointed_out(rng):
    with pytest.warns(DataWarning, match="2 units cannot pass on a code of 3"):
        Autoencoder(3, hidden=2, alpha=0, epochs=1).fit(rng.random((20, 5)))


def test_misshapen_images_are_named(rng):
    with pytest.raises(InputError, match="channels seem to come first"):
        ConvAutoencoder().fit(rng.random((5, 3, 8, 8)))
    model = Autoencoder(2, activation="linear").fit(rng.random((9, 4, 6)))
    with pytest.raises(InputError, match=r"\(6, 4\).*\(4, 6\)"):
        model.transform(rng.random((2, 6, 4)))
