"""Support vector machines and logistic regression beside scikit-learn's."""

import warnings
from functools import partial

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import TfidfTransformer, TfidfVectorizer
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedShuffleSplit
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, LinearSVC

from benchmarks.harness import Measurement, data_file, measure, once, race_heading, race_row, wanted
from shrinkage import MarginClassifier

SPLITS = 20
TABLES = {"spam": "type", "golub": "class"}


def _error(model, X, y, X_test, y_test) -> float:
    return 1 - model.fit(X, y).score(X_test, y_test)


def _mnist() -> None:
    data = np.load(data_file("images/mnist.npz"))
    X, X_test = (data[name][:10_000].reshape(-1, 784) / 255 for name in ("X_train", "X_test"))
    problem = X, data["y_train"][:10_000], X_test, data["y_test"]
    theirs = measure(partial(_error, SVC(C=10), *problem))
    bandwidth = (784 * X.var()) ** 0.5
    for name, options in (
        ("tuning included", {}),
        ("SVC's C and bandwidth", {"alpha": 0.05, "bandwidth": bandwidth}),
    ):
        ours = measure(partial(_error, MarginClassifier(kernel="gaussian", **options), *problem))
        job = f"MNIST, Gaussian hinge, {name}; {ours.result:.2%} wrong against {theirs.result:.2%}"
        race_row(job, ours, "SVC(C=10)", theirs)


def _over_splits(model, problems) -> Measurement:
    """The mean time to fit after one warm-up, and the mean held-out log loss."""
    runs, losses = [], []
    model.fit(*problems[0][:2])
    for X, y, X_test, y_test in problems:
        runs.append(once(partial(model.fit, X, y)))
        losses.append(log_loss(y_test, model.predict_proba(X_test)))
    seconds, megabytes = np.mean([r.seconds for r in runs]), max(r.megabytes for r in runs)
    return Measurement(seconds, megabytes, np.mean(losses))


def _logistic(name: str, standardised: bool) -> None:
    table = pd.read_csv(data_file(f"tables/{name}.csv.gz"))
    y, X = table.pop(TABLES[name]).to_numpy(), table.to_numpy(float)
    problems = []
    for train, test in StratifiedShuffleSplit(SPLITS, test_size=0.25, random_state=2026).split(
        X, y
    ):
        Z = StandardScaler().fit(X[train]).transform(X) if standardised else X
        problems.append((Z[train], y[train], Z[test], y[test]))
    ours = _over_splits(MarginClassifier("logistic"), problems)
    for scoring in ("neg_log_loss", "accuracy"):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", (ConvergenceWarning, FutureWarning))
            theirs = _over_splits(LogisticRegressionCV(scoring=scoring), problems)
        columns = "standardised" if standardised else "as given"
        job = f"{name}, {columns}; log loss {ours.result:.4f} against {theirs.result:.4f}"
        race_row(job, ours, f"LogisticRegressionCV, {scoring}", theirs)


def _zipf_words() -> tuple:
    """Like text: a few columns are common, and most are rare."""
    rng, rows, columns, words = np.random.default_rng(0), 60_000, 100_000, 50
    indices = (columns ** rng.random(rows * words)).astype(np.int32) - 1
    starts = words * np.arange(rows + 1, dtype=np.int32)
    X = sparse.csr_array((np.full(len(indices), words**-0.5), indices, starts), (rows, columns))
    X.sum_duplicates()
    scores = X @ rng.standard_normal(columns) + 0.3 * rng.standard_normal(rows)
    return X, scores > np.median(scores)


def _topics(classes: int, rows: int, on_topic: float) -> tuple:
    """TF-IDF of documents of any length, in which some words follow their class's frequencies."""
    rng, columns = np.random.default_rng(1), 60_000
    y, lengths = rng.integers(classes, size=rows), 3 + rng.lognormal(4.3, 0.7, rows).astype(int)
    documents, zipf = np.arange(rows, dtype=np.int32).repeat(lengths), 1 / np.arange(3, columns + 3)
    topics = np.where(rng.random(len(documents)) < on_topic, y[documents], -1)
    words = np.empty_like(documents)
    for topic in range(-1, classes):
        shares = zipf * rng.lognormal(0, 1.5 * (topic >= 0) * (np.arange(columns) > 30))
        words[topics == topic] = rng.choice(
            columns, np.sum(topics == topic), p=shares / shares.sum()
        )
    counts = sparse.csr_array((np.ones(len(words)), (documents, words)), (rows, columns))
    return TfidfTransformer(sublinear_tf=True).fit_transform(counts), y


def _messages() -> tuple:
    table = pd.read_csv(data_file("arena/sms_spam.csv.gz")).sample(frac=1, random_state=0)
    return TfidfVectorizer().fit_transform(table["text"]), table["label"].to_numpy()


def _sparse(name: str, X, y) -> None:
    count = len(y) * 5 // 6
    problem = X[:count], y[:count], X[count:], y[count:]
    theirs = measure(partial(_error, LinearSVC(loss="hinge", max_iter=100_000), *problem))
    for setting, alpha in (("C=1", 0.5), ("tuning included", "auto")):
        ours = measure(partial(_error, MarginClassifier(alpha=alpha), *problem))
        job = f"Sparse hinge, {name}, {count:,} × {X.shape[1]:,}, {setting}"
        job += f"; {ours.result:.1%} wrong against {theirs.result:.1%}"
        race_row(job, ours, "LinearSVC", theirs)


def run() -> None:
    race_heading("Margin classifiers")
    if wanted("sparse"):
        _sparse("Zipf words", *_zipf_words())
        _sparse("TF-IDF, 2 classes", *_topics(2, 36_000, 0.15))
        _sparse("TF-IDF, 10 classes", *_topics(10, 14_400, 0.3))
    if wanted("sms_spam"):
        _sparse("sms_spam", *_messages())
    for name in filter(wanted, TABLES):
        for standardised in (True, False):
            _logistic(name, standardised)
    if wanted("mnist"):
        _mnist()
