"""What each `effort` costs and gains, on 2,000 rows of three tables."""

import warnings
from functools import partial

import numpy as np

from benchmarks.harness import data_file, heading, once, row
from shrinkage import TableRegressor, read_table

EFFORTS = ("quick", "normal", "thorough")
TABLES = {"california_housing": "median_house_value", "kin8nm": "y", "power_plant": "PE"}
TRAINING_ROWS = 2000


def run() -> None:
    warnings.simplefilter("ignore")
    heading("RMSE on the other rows, and the time to fit", "Table", *EFFORTS)
    for name, target in TABLES.items():
        X = read_table(data_file(f"tables/{name}.csv.gz")).sample(frac=1, random_state=0)
        y, train, test = X.pop(target).to_numpy(), slice(TRAINING_ROWS), slice(TRAINING_ROWS, 8000)
        costs = [
            once(partial(TableRegressor(effort).fit, X[train], y[train])) for effort in EFFORTS
        ]
        errors = [np.sqrt(np.mean((cost.result.predict(X[test]) - y[test]) ** 2)) for cost in costs]
        row(
            name, *(f"{e:.5g}, {cost.seconds:.2g} s" for e, cost in zip(errors, costs, strict=True))
        )
