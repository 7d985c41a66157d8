"""LowRankImputer beside scikit-learn's imputers, and on a matrix too large to hold dense."""

import tempfile
import warnings
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer, KNNImputer

from benchmarks.harness import data_file, heading, measure, once, race_heading, race_row, row
from shrinkage import LowRankImputer
from shrinkage._cli.clean import clean_file
from shrinkage._cli.clean_table import CleanOptions
from shrinkage._cli.source import Source

MATRICES = "jester5k", "birmingham_parking", "satellite", "hangzhou_metro"
ROWS_A_DAY = {"birmingham_parking": 18, "hangzhou_metro": 108}


def matrix(name: str) -> np.ndarray:
    """A public matrix, or the numeric columns of a public table."""
    if file := {"satellite": "satellite.csv.gz", "concrete": "concrete.csv"}.get(name):
        return pd.read_csv(data_file(f"tables/{file}")).select_dtypes("number").to_numpy(float)
    (values,) = np.load(data_file(f"matrices/{name}.npz")).values()
    return values.astype(float)


def hide_a_fifth(X: np.ndarray) -> np.ndarray:
    return np.where(np.random.default_rng(0).random(X.shape) < 0.2, np.nan, X)


def hide_days(X: np.ndarray, day: int, together: bool) -> np.ndarray:
    """A tenth of the days: of each column by itself, or of all the columns `together`."""
    rng, days = np.random.default_rng(0), len(X) // day
    draws = [rng.permutation(days) < days / 10 for _ in range(1 if together else X.shape[1])]
    return np.where(np.repeat(np.transpose(draws), day, axis=0), np.nan, X)


def cases() -> Iterator[tuple[str, str, np.ndarray, np.ndarray]]:
    """A matrix's name, what is hidden, the matrix, and what is shown of it."""
    for name in MATRICES:
        X = matrix(name)
        yield name, "20% of cells", X, hide_a_fifth(X)
        if day := ROWS_A_DAY.get(name):
            yield name, "days of one column", X, hide_days(X, day, together=False)
            yield name, "days of all columns", X, hide_days(X, day, together=True)
    X = np.nansum(matrix("hangzhou_metro").reshape(25, 108, -1), axis=1)
    yield "hangzhou_metro, daily totals", "20% of cells", X, hide_a_fifth(X)


def interpolated(shown: np.ndarray) -> np.ndarray:
    return pd.DataFrame(shown).interpolate(limit_direction="both").to_numpy()


PEERS = {
    "IterativeImputer": IterativeImputer(random_state=0).fit_transform,
    "KNNImputer": KNNImputer().fit_transform,
    "Interpolation": interpolated,
}


def error(filled: np.ndarray, X: np.ndarray, shown: np.ndarray) -> float:
    """The RMSE of the hidden cells, in standard deviations of their columns."""
    return np.sqrt(np.nanmean((((filled - X) / np.nanstd(X, axis=0)) ** 2)[np.isnan(shown)]))


def cleaned(shown: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What `shrinkage clean` fills in, and its standard deviations. Other cells are NaN."""
    values, std = np.full((2, *shown.shape), np.nan)
    frame = pd.DataFrame(shown).add_prefix("sensor ").rename_axis("id")
    with tempfile.TemporaryDirectory() as folder:
        frame.to_csv(path := Path(folder, "table.csv"))
        clean_file(Source(path), CleanOptions(["id"]), Path(folder, "out"))
        filled = pd.read_csv(Path(folder, "out", "filled.csv"))
    cells = filled["row"] - 2, frame.columns.get_indexer(filled["column"])
    values[cells], std[cells] = filled["value"], filled["std"]
    return values, std


def with_coverage(filled: np.ndarray, std: np.ndarray, X: np.ndarray, shown: np.ndarray) -> str:
    """The error, and the share of cells within 1.645 standard deviations, which should be 90%."""
    hidden = np.isnan(shown) & ~np.isnan(X)
    if np.isnan(filled[hidden]).any():
        return "not filled"
    covered = np.mean(np.abs(filled - X)[hidden] <= 1.645 * std[hidden])
    return f"{error(filled, X, shown):.3f} ({covered:.0%})"


def accuracy() -> None:
    heading(
        "Imputation: RMSE in standard deviations (coverage of 90% intervals)",
        *("Matrix", "Hidden", "`LowRankImputer`", "`use_order=False`", "`clean`", *PEERS),
    )
    for name, hidden, X, shown in cases():
        model = LowRankImputer().fit(shown)
        ours = with_coverage(*model.transform(shown, return_std=True), X, shown)
        model = LowRankImputer(use_order=False).fit(shown) if model.uses_order_ else model
        errors = [error(fill(shown), X, shown) for fill in (model.transform, *PEERS.values())]
        alone, *theirs = (f"{value:.3f}" if value < 100 else "diverges" for value in errors)
        row(name, hidden, ours, alone, with_coverage(*cleaned(shown), X, shown), *theirs)


def speed() -> None:
    race_heading("Imputation: speed")
    shown = hide_a_fifth(matrix("jester5k"))
    ours = measure(partial(LowRankImputer().fit_transform, shown))
    theirs = measure(partial(IterativeImputer(random_state=0).fit_transform, shown))
    race_row("jester5k, tuning included", ours, "IterativeImputer", theirs)


def planted(rows: int, width: int, missing: float) -> tuple[np.ndarray, np.ndarray]:
    """A matrix of rank 10 and variance 1, with noise of 0.5, and what is shown of it."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((rows, 10)) @ rng.standard_normal((10, width)) / np.sqrt(10)
    X += 0.5 * rng.standard_normal(X.shape)
    return X, np.where(rng.random(X.shape) < missing, np.nan, X)


def widths() -> None:
    heading(
        "Imputation of a planted matrix: time, and RMSE (coverage of 90% intervals)",
        *("Rows", "Missing", "200 columns", "2,000 columns", "Ratio of times"),
    )
    for width in 200, 400:  # Each model of the rows has its own loops to load.
        LowRankImputer().fit(planted(100, width, 0.2)[1])
    for rows, missing in product((1000, 2000), (0.2, 0.7)):
        seconds, results = [], []
        for width in 200, 2000:
            X, shown = planted(rows, width, missing)
            model = LowRankImputer()
            seconds.append(once(partial(model.fit_transform, shown)).seconds)
            quality = with_coverage(*model.transform(shown, return_std=True), X, shown)
            results.append(f"{seconds[-1]:.3g} s, {quality}")
        row(f"{rows:,}", f"{missing:.0%}", *results, f"{seconds[1] / seconds[0]:.1f}")


def large_sparse() -> None:
    rng, (rows, width), rank, noise = np.random.default_rng(0), (100_000, 20_000), 10, 0.5
    left, right = (rng.standard_normal((size, rank)) / rank**0.25 for size in (rows, width))

    def truth(i: np.ndarray, j: np.ndarray) -> np.ndarray:
        return sum(left[i, k] * right[j, k] for k in range(rank))

    X = sparse.random_array((rows, width), density=0.005, format="coo", rng=rng)
    X.data = truth(*X.coords) + noise * rng.standard_normal(X.nnz)
    X = X.tocsr()
    before = psutil.Process().memory_info().rss / 1e6
    fit = once(partial(LowRankImputer().fit, X))
    cells = rng.integers(rows, size=100_000), rng.integers(width, size=100_000)
    missed = np.sqrt(np.mean((fit.result.predict_cells(*cells) - truth(*cells)) ** 2))
    heading(
        f"{rows:,} × {width:,}, {X.nnz:,} observed cells, rank {rank}, noise {noise}",
        *("Fit, tuning included", "Whole process", "Rank found", "Duality gap"),
        "RMSE against the noiseless cells, of standard deviation 1",
    )
    peak, gap = f"{before + fit.megabytes:,.0f} MB", f"{fit.result.certificate_.gap:.0e}"
    row(f"{fit.seconds:.0f} s", peak, fit.result.rank_, gap, f"{missed:.3f}")


def run() -> None:
    warnings.filterwarnings("ignore", r"\[IterativeImputer\]", ConvergenceWarning)
    large_sparse()
    accuracy()
    speed()
    widths()
