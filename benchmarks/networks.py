"""Autoencoders and the network classifier with their default settings, mostly on MNIST."""

import time
import warnings
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from sklearn.metrics import log_loss
from sklearn.neural_network import MLPClassifier
from torch import nn

from benchmarks.harness import data_file, heading, once, row, wanted
from shrinkage import PCA, Autoencoder, ConvAutoencoder, LinearAutoencoder, NetworkClassifier
from shrinkage._neural.initialisation import random_weights
from shrinkage._neural.trainer import train
from shrinkage._neural.training import Examples, TrainingPlan

# The last 2,000 are validation rows, for early stopping.
REFERENCE_ROWS = 56_000 + 2_000


def mnist(part: str) -> tuple[np.ndarray, np.ndarray]:
    with np.load(data_file("images/mnist.npz")) as data:
        return data[f"X_{part}"].reshape(-1, 28, 28).astype(np.float32) / 255, data[f"y_{part}"]


def flat(pictures):
    return pictures.reshape(len(pictures), -1)


def mse(first, second) -> float:
    return float(np.mean((flat(first) - flat(second)) ** 2, dtype=float))


def decibels(before: float, after: float) -> float:
    return 10 * np.log10(before / after)


def plain_loop(X, seconds: float):
    """The usual training for the same layers: a random start, a sigmoid, and Adam at 0.001."""
    torch.manual_seed(0)
    sizes, layers = [784, 256, 256, 32, 256, 256, 784], []
    for k in range(6):
        layers += [
            nn.Linear(sizes[k], sizes[k + 1]),
            {2: nn.Identity, 5: nn.Sigmoid}.get(k, nn.ReLU)(),
        ]
    network, rows = nn.Sequential(*layers), torch.from_numpy(flat(X))
    optimiser, end = torch.optim.Adam(network.parameters(), fused=True), time.time() + seconds
    while time.time() < end:
        batch = rows[torch.randint(len(rows), (256,))]
        optimiser.zero_grad()
        nn.functional.mse_loss(network(batch), batch).backward()
        optimiser.step()
    return lambda new: network(torch.from_numpy(flat(new))).detach().numpy()


def compression() -> None:
    X, new = mnist("train")[0], mnist("test")[0]
    heading("MNIST with a code of 32", "Model", "Test MSE", "Cost")
    fit = once(partial(PCA(32).fit, flat(X)))
    row(
        "`PCA`",
        f"{mse(fit.result.inverse_transform(fit.result.transform(flat(new))), new):.4f}",
        fit,
    )
    for kind in (ConvAutoencoder, Autoencoder):
        fit = once(partial(kind(32).fit, X))
        row(f"`{kind.__name__}`", f"{mse(fit.result.denoise(new), new):.4f}", fit)
    peer = once(partial(plain_loop, X, fit.seconds))
    row("A plain torch loop for as long", f"{mse(peer.result(new), new):.4f}", peer)


def denoising() -> None:
    X, new = mnist("train")[0], mnist("test")[0]
    noisy = new + 0.5 * np.random.default_rng(0).standard_normal(new.shape, np.float32)
    pca = PCA(None).fit(flat(X))
    codes, variances = pca.transform(flat(noisy)), pca.explained_variance_
    cuts = [np.arange(784) < rank for rank in range(10, 120, 2)]
    truncated = min(mse(pca.inverse_transform(codes * cut), new) for cut in cuts)
    shrunk = mse(pca.inverse_transform(codes * variances / (variances + 0.25)).clip(0, 1), new)
    columns = "Test MSE", "Over the best PCA", "Cost"
    heading("MNIST with noise of standard deviation 0.5", "Model", *columns)
    row("PCA, at the best rank for the test set", f"{truncated:.4f}", "", "")
    row("PCA, with Wiener's shrinking, clipped to 0 to 1", f"{shrunk:.4f}", "", "")
    for kind in (Autoencoder, ConvAutoencoder):
        fit = once(partial(kind(input_noise=0.5).fit, X))
        error = mse(fit.result.denoise(noisy), new)
        gain = decibels(min(truncated, shrunk), error)
        row(f"`{kind.__name__}`", f"{error:.4f}", f"{gain:.1f} dB", fit)


def powers(count: int, rng) -> np.ndarray:
    """a (n/149)^p + b, at the scale of n²."""
    a, b, p = (rng.uniform(*ends, (count, 1)) for ends in ((0.3, 1), (-0.2, 0.2), (0.5, 4)))
    return (149**2 * (a * np.linspace(0, 1, 150) ** p + b)).reshape(-1, 15, 10).astype(np.float32)


def reference() -> None:
    rng, std = np.random.default_rng(0), 149**2 / 10
    square = np.tile(np.arange(150, dtype=np.float32).reshape(15, 10) ** 2, (REFERENCE_ROWS, 1, 1))
    tests = square[:2000], powers(2000, rng)
    columns = "Parameters", "Gain on n²", "Gain on unseen powers", "Cost"
    heading("The reference denoiser", "Trained on", *columns)
    for name, X in (("n²", square), ("Other powers", powers(REFERENCE_ROWS, rng))):
        fit, gains = once(partial(ConvAutoencoder(input_noise=std).fit, X)), []
        for clean in tests:
            noisy = clean + std * rng.standard_normal(clean.shape, np.float32)
            gains.append(decibels(mse(noisy, clean), mse(fit.result.denoise(noisy), clean)))
        count = sum(value.numel() for value in fit.result.module_.parameters())
        row(name, f"{count:,}", *(f"{gain:.1f} dB" for gain in gains), fit)


def corruption() -> None:
    rng = np.random.default_rng(0)

    def spoilt(pictures):
        wrong = rng.random(pictures.shape) < 0.2
        return np.where(wrong, rng.integers(0, 2, pictures.shape, np.uint8), pictures)

    X, new = spoilt(mnist("train")[0]), mnist("test")[0]
    title = "MNIST with 20% of pixels set to black or white, and a code of 32"
    heading(title, "Loss", "MSE from the clean test images", "Cost")
    for loss in ("l2", "l1"):
        fit = once(partial(Autoencoder(32, loss=loss).fit, X))
        row(loss, f"{mse(fit.result.denoise(spoilt(new)), new):.4f}", fit)


def linear() -> None:
    X, alpha = flat(mnist("train")[0][:10_000]).astype(float), 5000.0
    best = LinearAutoencoder(alpha, rank=32).fit(X)
    heading(
        "A linear network with weight decay 5,000, on 10,000 images", "Fit", "Objective", "Cost"
    )
    row(f"`LinearAutoencoder`, of rank {best.rank_}", f"{best.certificate_.objective:,.1f}", "")

    def objective(network) -> str:
        penalty = alpha * sum(np.sum(weight.astype(float) ** 2) for weight in network.weights)
        return f"{(np.sum((network.predict(X) - X) ** 2) + penalty) / 2:,.1f}"

    fit = once(partial(Autoencoder(32, activation="linear", alpha=alpha).fit, X))
    network, every = fit.result._model, np.arange(len(X))
    row("`Autoencoder`", objective(network), fit)
    weights, biases = random_weights(network.layers, np.random.default_rng(0))
    start, Z = replace(network, weights=weights, biases=biases), network.inputs.apply(X)
    examples = Examples(Z, Z, np.ones(len(X)), every, every[:0])
    fit = once(
        partial(train, start, examples, alpha / network.inputs.scale[0] ** 2, TrainingPlan())
    )
    row("Its trainer, from a random start", objective(fit.result.network), fit)


def classification() -> None:
    (X, y), (new, truth) = mnist("train"), mnist("test")
    heading("MNIST's classes", "Model", "Seed", "Test error", "Log loss", "Cost")
    for model in (
        *(NetworkClassifier(random_state=seed) for seed in range(3)),
        MLPClassifier((256, 256), early_stopping=True, random_state=0),
    ):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="sklearn.neural_network")
            fit = once(partial(model.fit, flat(X), y))
        error, loss = (
            1 - model.score(flat(new), truth),
            log_loss(truth, model.predict_proba(flat(new))),
        )
        row(
            f"`{type(model).__name__}`", str(model.random_state), f"{error:.2%}", f"{loss:.3f}", fit
        )


def run() -> None:
    for part in (reference, compression, denoising, corruption, linear, classification):
        if wanted(part.__name__):
            part()
