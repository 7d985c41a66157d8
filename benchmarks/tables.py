"""The table model's accuracy on real tables, beside gradient boosting, with 25% held out."""

import json
import os
import warnings
from functools import partial

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.model_selection import train_test_split

from benchmarks.harness import data_file, heading, once, row
from shrinkage import TableClassifier, TableRegressor, read_table

MOST_ROWS = 10_000


def _split_count(rows: int) -> int:
    return 10 if rows < 500 else 3 if rows < 2000 else 1


def _trial(X: pd.DataFrame, y: pd.Series, classes: bool, seed: int) -> list[float]:
    """Our loss, boosting's, the coverage of 90% intervals, and our seconds."""
    train, test, known, truth = train_test_split(
        X, y, test_size=0.25, random_state=seed, stratify=y if classes else None
    )
    ours = TableClassifier() if classes else TableRegressor()
    peer = (HistGradientBoostingClassifier if classes else HistGradientBoostingRegressor)(
        random_state=0
    )
    seconds = once(partial(ours.fit, train, known)).seconds
    guesses = ours.predict(test), peer.fit(train, known).predict(test)
    if classes:
        return [*(np.mean(guess != truth) for guess in guesses), np.nan, seconds]
    lower, upper = ours.predict_interval(test)
    covered = np.mean((lower <= truth) & (truth <= upper))
    return [*(np.mean((guess - truth) ** 2) for guess in guesses), covered, seconds]


def run() -> None:
    warnings.simplefilter("ignore")
    only = os.environ.get("SHRINKAGE_TABLES", "").split()
    columns = "Table", "Rows", "shrinkage", "Boosting", "Ratio", "90% intervals cover", "Fit"
    heading("RMSE or error rate on held-out rows", *columns)
    for entry in json.loads(data_file("tables/index.json").read_text()):
        name, classes = entry["file"].split(".")[0], entry["task"] == "classification"
        if entry["rows"] > MOST_ROWS or not isinstance(entry["target"], str):
            continue
        if only and name not in only:
            continue
        X = read_table(data_file(f"tables/{entry['file']}")).drop(columns=entry["drop"])
        y = X.pop(entry["target"])
        X = X.astype(dict.fromkeys(X.select_dtypes("str"), "category"))
        trials = [_trial(X, y, classes, seed) for seed in range(_split_count(len(X)))]
        *losses, covered, seconds = np.mean(trials, axis=0)
        ours, theirs = losses if classes else np.sqrt(losses)
        shown = [f"{error:.1%}" if classes else f"{error:.3g}" for error in (ours, theirs)]
        coverage = "" if classes else f"{covered:.1%}"
        row(name, f"{len(X):,}", *shown, f"{ours / theirs:.2f}", coverage, f"{seconds:.2g} s")
