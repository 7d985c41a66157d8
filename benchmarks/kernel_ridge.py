"""Kernel ridge beside its peers and one Cholesky factor, with irrelevant columns, and large."""

from functools import partial

import numpy as np
from himalaya.kernel_ridge import KernelRidgeCV
from scipy.linalg import cholesky
from sklearn import kernel_ridge
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV

from benchmarks.harness import heading, measure, once, race_heading, race_row, row
from shrinkage import KernelRidge

ALPHAS = np.logspace(-4, 2, 20)
COLUMNS = 20


def problem(rows: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    X = rng.standard_normal((rows, COLUMNS))
    return X, np.sin(X[:, 0]) + X[:, 1] * X[:, 2] + 0.3 * rng.standard_normal(rows)


def beside_cholesky() -> None:
    X, y = problem(4000)
    matrix = rbf_kernel(X) + 0.1 * np.eye(len(X))
    of_all = np.sin(X.sum(axis=1) / 4) + np.random.default_rng(1).normal(0, 0.3, len(X))
    jobs = {
        "20 alphas at one bandwidth": (KernelRidge(alphas=ALPHAS, bandwidth=COLUMNS**0.5), X, y),
        "Its own alphas at one bandwidth": (KernelRidge(bandwidth=COLUMNS**0.5), X, y),
        "`KernelRidge()`, 3 of 20 columns matter": (KernelRidge(), X, y),
        "`KernelRidge()`, all 3 columns matter": (KernelRidge(), X[:, :3], y),
        "`KernelRidge()`, all 20 columns matter": (KernelRidge(), X, of_all),
    }
    heading("Tuned kernel ridge on 4,000 rows", "Job", "Cost", "One Cholesky factor", "Ratio")
    for job, (model, *data) in jobs.items():
        factor, fit = measure(partial(cholesky, matrix)), measure(partial(model.fit, *data))
        row(job, fit, f"{factor.seconds:.3g} s", f"{fit.seconds / factor.seconds:.1f}")


def irrelevant_columns() -> None:
    """The test RMSE, where the noise has a standard deviation of 0.1."""
    functions = {
        "sin(2x₁) cos(x₂)": (2, lambda X: np.sin(2 * X[:, 0]) * np.cos(X[:, 1])),
        "sin(4x₁) + x₂": (2, lambda X: np.sin(4 * X[:, 0]) + X[:, 1]),
        "sin(x₁) + x₂x₃": (3, lambda X: np.sin(X[:, 0]) + X[:, 1] * X[:, 2]),
        "cos(1.5‖x‖), 4 columns": (4, lambda X: np.cos(1.5 * np.linalg.norm(X[:, :4], axis=1))),
    }
    names = "Without them", "With them", 'With them, `"isotropic"`'
    heading("Kernel ridge with 20 irrelevant columns", "Function", "Rows", *names)
    for name, (width, function) in functions.items():
        for rows in (300, 2000):
            rng = np.random.default_rng(1)
            X = rng.standard_normal((rows + 2000, width + 20))
            y, errors = function(X) + 0.1 * rng.standard_normal(len(X)), []
            for inputs, bandwidth in ((X[:, :width], "auto"), (X, "auto"), (X, "isotropic")):
                model = KernelRidge(bandwidth=bandwidth).fit(inputs[:rows], y[:rows])
                errors.append(np.mean((model.predict(inputs[rows:]) - y[rows:]) ** 2) ** 0.5)
            row(name, f"{rows:,}", *(f"{error:.3f}" for error in errors))


def run() -> None:
    beside_cholesky()
    irrelevant_columns()
    X, y = problem(5000)
    train, test, gamma = slice(4000), slice(4000, None), 1 / COLUMNS
    models = {
        "shrinkage": KernelRidge(alphas=ALPHAS, bandwidth=gamma**-0.5),
        "GridSearchCV, 5 folds": GridSearchCV(
            kernel_ridge.KernelRidge(kernel="rbf", gamma=gamma), {"alpha": ALPHAS}
        ),
        "himalaya, 5 folds": KernelRidgeCV(ALPHAS, kernel="rbf", kernel_params={"gamma": gamma}),
    }
    runs = {name: measure(partial(m.fit, X[train], y[train])) for name, m in models.items()}
    errors = {name: np.std(m.predict(X[test]) - y[test]) for name, m in models.items()}
    race_heading("Kernel ridge over 20 alphas")
    for peer in list(models)[1:]:
        job = f"4,000 rows; test RMSE {errors['shrinkage']:.3f} against {errors[peer]:.3f}"
        race_row(job, runs["shrinkage"], peer, runs[peer])

    heading("Kernel ridge at one alpha", "Rows", "Cost", "Duality gap")
    large = once(
        partial(KernelRidge(0.1, bandwidth=gamma**-0.5, solver="exact").fit, *problem(18_000))
    )
    row("18,000", large, f"{large.result.certificate_.gap:.0e}")
