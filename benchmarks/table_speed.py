"""How long the table model keeps its user waiting."""

import warnings
from functools import partial

from benchmarks.harness import data_file, heading, measure, row
from shrinkage import TableClassifier, TableRegressor, read_table

TABLES = [
    ("kin8nm.csv.gz", "y", TableRegressor),
    ("diamonds.csv.gz", "price", TableRegressor),
    ("satellite.csv.gz", "classes", TableClassifier),
]


def run() -> None:
    warnings.simplefilter("ignore")
    heading("Fitting the table model", "Table", "1,000 rows", "5,000 rows")
    for name, target, model in TABLES:
        table = read_table(data_file(f"tables/{name}"))
        parts = [table.sample(rows, random_state=0) for rows in (1000, 5000)]
        costs = [measure(partial(model().fit, p.drop(columns=target), p[target])) for p in parts]
        row(f"{name.split('.')[0]}, {table.shape[1] - 1} columns", *costs)
