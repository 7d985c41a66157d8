"""PCA beside scikit-learn's."""

from functools import partial

import numpy as np
from scipy import sparse
from sklearn import decomposition

from benchmarks.harness import data_file, heading, measure, race_heading, race_row, row
from shrinkage import PCA


def race(job: str, X: np.ndarray, ours: object, theirs: object) -> None:
    mine = measure(partial(PCA(ours).fit, X))
    peer = measure(partial(decomposition.PCA(theirs, random_state=0).fit, X))
    leading = [run.result.explained_variance_[:5] for run in (mine, peer)]
    np.testing.assert_allclose(*leading, rtol=1e-2)
    race_row(job, mine, f"scikit-learn, {peer.result._fit_svd_solver}", peer)


def real_data() -> None:
    frames = np.load(data_file("video/escalator.npz"))["frames"].reshape(200, -1)
    race("escalator, 200 × 20,800, all components", frames.astype(float), None, None)
    race("escalator in float32", frames.astype(np.float32), None, None)
    digits = np.load(data_file("images/mnist.npz"))["X_train"].reshape(60_000, -1) / 255
    race("MNIST, 60,000 × 784, all components", digits, None, None)
    race("MNIST, 50 components", digits, 50, 50)
    race("MNIST in float32, 50 components", digits.astype(np.float32), 50, 50)


def large_data() -> None:
    rng = np.random.default_rng(0)
    X = (rng.standard_normal((8000, 100)) / np.arange(1, 101)) @ rng.standard_normal((100, 5000))
    X += rng.standard_normal(X.shape)
    race("8,000 × 5,000, 20 components", X, 20, 20)
    X = sparse.random_array((100_000, 20_000), density=1e-3, format="csr", rng=rng)
    X = X @ sparse.diags_array(np.arange(1, 20_001) ** -0.5)
    race("sparse 100,000 × 20,000, 20 components", X, 20, 20)


def beside_the_gram_matrix() -> None:
    heading("PCA beside XᵀX", "Job", "shrinkage", "XᵀX", "Ratio of times")
    X = np.random.default_rng(0).standard_normal((100_000, 500))
    ours, floor = measure(partial(PCA(None).fit, X)), measure(lambda: X.T @ X)
    row("100,000 × 500, all components", ours, floor, f"{ours.seconds / floor.seconds:.2f}")


def accuracy() -> None:
    heading("PCA on hard inputs", "Input", "Right answer", "shrinkage", "scikit-learn")
    rng, kinds = np.random.default_rng(0), (PCA, decomposition.PCA)
    X = (rng.standard_normal((2000, 3)) * [3, 2, 1] + 10_000).astype(np.float32)
    found = [kind(3).fit(X).explained_variance_ for kind in kinds]
    found = [", ".join(f"{value:.1f}" for value in values) for values in found]
    row("float32 shifted by 10,000: variances", "near 9, 4, 1", *found)
    left, right = (np.linalg.qr(rng.standard_normal((size, 11)))[0] for size in (2000, 11))
    X = (left * np.logspace(0, -10, 11)) @ right
    found = [np.abs(kind(11, whiten=True).fit_transform(X).std(0, ddof=1) - 1) for kind in kinds]
    row(
        "σ from 1 to 1e-10, whitened: worst error of a standard deviation",
        0,
        *(f"{f.max():.0e}" for f in found),
    )


def run() -> None:
    accuracy()
    beside_the_gram_matrix()
    race_heading("PCA")
    large_data()
    real_data()
