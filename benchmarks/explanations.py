"""How long `explain` takes, and how far its estimates are from the Shapley values."""

import warnings
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from benchmarks.harness import data_file, heading, once, row
from shrinkage import TableClassifier, TableRegressor
from shrinkage._tabular import background, shapley
from shrinkage._tabular.ensemble import Ensemble
from shrinkage._tabular.prediction import ensemble_of

TABLES = {
    "bank_churn": (TableClassifier, "Exited", "CustomerId"),
    "miami_housing": (TableRegressor, "SALE_PRC", "PARCELNO"),
}
TIMED_ROWS, CHECKED_ROWS, LARGE_BACKGROUND = 1000, 20, 256
# Past so many columns, enumeration takes too long, and so many times the usual paths stand in.
MOST_ENUMERATED, REPEATS = 10, 20


def reference(ensemble: Ensemble, paths: shapley.Paths) -> NDArray:
    """From the whole model's predictions, with no closed form."""
    if paths.width <= MOST_ENUMERATED:
        return shapley._enumerated(ensemble.expected, paths)
    rng, estimates = np.random.default_rng(1), []
    for _ in range(REPEATS):
        forward = rng.permuted(paths.orders[:, 0], axis=1)
        own = replace(paths, orders=np.stack([forward, forward[:, ::-1]], axis=1))
        estimates.append(own.mean_steps(shapley._evaluated(ensemble.expected, own)))
    return np.mean(estimates, axis=0)


def run() -> None:
    warnings.simplefilter("ignore")
    columns = "Table", "Columns", "Fit", "1,000 rows", "Error", "Against 256 background rows"
    heading("Time to explain, and RMS error over the contributions' RMS", *columns)
    for name, (kind, target, identifier) in TABLES.items():
        X = pd.read_csv(data_file(f"arena/{name}.csv.gz")).sample(frac=1, random_state=0)
        y, X = X[target], X.drop(columns=[target, identifier])
        fit = once(partial(kind().fit, X[TIMED_ROWS:], y[TIMED_ROWS:]))
        ensemble, encoder = ensemble_of(fit.result), ensemble_of(fit.result).encoder
        found = fit.result.explain(X[:CHECKED_ROWS]).to_numpy()[:, :-1]
        cost = once(partial(fit.result.explain, X[:TIMED_ROWS]))

        some, training = (encoder.encode(own).matrix for own in (X[:CHECKED_ROWS], X[TIMED_ROWS:]))
        owners = np.repeat(np.arange(X.shape[1]), list(map(len, encoder.groups())))
        assert ensemble.background is not None
        exact = reference(ensemble, shapley.Paths.of(some, ensemble.background, owners))
        with patch.object(background, "_FEWEST_ROWS", LARGE_BACKGROUND):
            large = background.background_of(training, np.ones(len(training)), encoder)
        link = ensemble.targets.expected
        wider = shapley.shapley_values(ensemble.blend, link, some, large, owners)[0]
        errors = (
            f"{np.linalg.norm(found - own[..., -1]) / np.linalg.norm(own[..., -1]):.1%}"
            for own in (exact, wider)
        )
        row(name, str(X.shape[1]), f"{fit.seconds:.2g} s", f"{cost.seconds:.2g} s", *errors)
