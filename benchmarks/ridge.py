"""Ridge on dense and on sparse rows, beside scikit-learn's and himalaya's."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from himalaya.ridge import RidgeCV as HimalayaRidgeCV
from scipy import sparse
from sklearn import linear_model
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.linear_model import RidgeCV

from benchmarks.harness import heading, measure, race_heading, race_row, row
from shrinkage import Ridge

ALPHAS = np.logspace(-2, 6, 25)


def problem(rows: int, columns: int, targets: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    X = rng.standard_normal((rows, columns))
    Y = X @ rng.standard_normal((columns, targets)) / columns**0.5
    Y += rng.standard_normal(Y.shape)
    return X, Y.squeeze()


def zipf_counts(rng: np.random.Generator, rows: int, columns: int, draws: int) -> sparse.csr_array:
    """In each row, counts of `draws` columns whose frequencies follow Zipf's law."""
    shares = 1 / np.arange(1, columns + 1)
    drawn = rng.choice(columns, rows * draws, p=shares / shares.sum())
    cells = np.ones(len(drawn)), (np.repeat(np.arange(rows), draws), drawn)
    return sparse.csr_array(cells, shape=(rows, columns))


def sparse_inputs(rng: np.random.Generator) -> Iterator[tuple[str, sparse.csr_array]]:
    def random(rows: int, columns: int, entries: int) -> sparse.csr_array:
        options = {"density": entries / columns, "rng": rng, "data_sampler": rng.standard_normal}
        return sparse.random_array((rows, columns), format="csr", **options)

    yield "20 random entries a row", random(50_000, 50_000, 20)
    yield "20 random entries a row", random(5000, 5000, 20)
    yield "TF-IDF", TfidfTransformer().fit_transform(zipf_counts(rng, 50_000, 100_000, 60))
    yield "Word counts", zipf_counts(rng, 25_000, 100_000, 60)
    sizes = (3, 7, 20, 100, 1000, 5000, 20_000)
    yield "One-hot", sparse.hstack([zipf_counts(rng, 200_000, size, 1) for size in sizes], "csr")
    dense = (rng.standard_normal((50_000, 8)) + rng.normal(5, 3, (50_000, 1))) * np.logspace(
        0, 6, 8
    )
    yield (
        "With 8 dense columns of up to 1e6",
        sparse.hstack([random(50_000, 25_000, 15), dense], "csr"),
    )


def sparse_rows() -> None:
    """The excess is how far an objective lies above the certified lower bound, as a share of it."""
    columns = (
        "Alpha 1",
        "Excess",
        "scikit-learn",
        "Its excess",
        "Faster by",
        "Tuned",
        "Over one fit",
    )
    heading("Ridge on sparse rows", "Input", "Shape", *columns)
    rng = np.random.default_rng(0)
    for name, X in sparse_inputs(rng):
        sizes = np.maximum(abs(X).max(axis=0).toarray().ravel() / 100, 1)
        y = X @ (rng.standard_normal(X.shape[1]) / sizes)
        y += rng.normal(0, y.std() / 2, len(y))
        models = Ridge(1.0), linear_model.Ridge(1.0), Ridge()
        ours, theirs, tuned = (measure(partial(model.fit, X, y)) for model in models)
        bound = ours.result.certificate_.lower_bound
        objectives = (np.sum((y - m.predict(X)) ** 2) + m.coef_ @ m.coef_ for m in models[:2])
        mine, peers = (f"{objective / bound - 1:.1e}" for objective in objectives)
        faster, path = (f"{run.seconds / ours.seconds:.1f}×" for run in (theirs, tuned))
        row(
            name, f"{X.shape[0]:,} × {X.shape[1]:,}", ours, mine, theirs, peers, faster, tuned, path
        )


def beside_the_gram_matrix() -> None:
    heading("Ridge beside XᵀX", "Job", "shrinkage", "XᵀX", "Ratio of times")
    X, y = problem(100_000, 500, 1)
    ours, floor = measure(partial(Ridge().fit, X, y)), measure(lambda: X.T @ X)
    row("Tuned, 100,000 × 500", ours, floor, f"{ours.seconds / floor.seconds:.2f}")


def run() -> None:
    sparse_rows()
    beside_the_gram_matrix()
    race_heading("Ridge over 25 alphas")
    for rows, columns in [(500_000, 100), (100_000, 500)]:
        X, y = problem(rows, columns, 1)
        ours = measure(partial(Ridge(alphas=ALPHAS).fit, X, y))
        theirs = measure(partial(RidgeCV(alphas=ALPHAS).fit, X, y))
        np.testing.assert_allclose(ours.result.coef_, theirs.result.coef_, atol=1e-8)
        job = f"{rows:,} × {columns} ({X.nbytes / 1e6:.0f} MB)"
        race_row(job, ours, "RidgeCV", theirs)

    X, Y = problem(8000, 1000, 2000)
    job = "8,000 × 1,000, with 2,000 targets"
    ours = measure(partial(Ridge(alphas=ALPHAS, per_target=True).fit, X, Y))
    theirs = measure(partial(RidgeCV(alphas=ALPHAS, alpha_per_target=True).fit, X, Y))
    np.testing.assert_allclose(ours.result.coef_, theirs.result.coef_, atol=1e-8)
    race_row(job, ours, "RidgeCV", theirs)
    theirs = measure(partial(HimalayaRidgeCV(alphas=ALPHAS, fit_intercept=True).fit, X, Y))
    race_row(job, ours, "himalaya, 5 folds", theirs)
