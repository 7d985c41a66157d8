import numpy as np
from scipy import sparse


def overlapping(rng, rows=120, columns=4):
    X = rng.standard_normal((rows, columns))
    return X, np.sign(X[:, 0] - X[:, 1] + 0.5 + rng.standard_normal(rows))


def weighted(rng, rows=80, columns=5):
    X = rng.standard_normal((rows, columns))
    return X, np.sign(X[:, 0] + 0.5 + rng.standard_normal(rows)), rng.uniform(0.5, 2, rows)


def rings(rng, rows):
    X = rng.standard_normal((rows, 2))
    return X, np.digitize((X**2).sum(axis=1), [0.8, 2.2])


def words(rng, rows, columns, length=12):
    """Sparse counts with Zipf frequencies. A row's entries are unsorted, and a word may recur."""
    indices = (columns ** rng.random(rows * length)).astype(np.int32) - 1
    entries = np.ones(len(indices)), indices, length * np.arange(rows + 1)
    X = sparse.csr_array(entries, (rows, columns))
    scores = X @ rng.standard_normal(columns) + rng.standard_normal(rows)
    return X, np.where(scores > np.median(scores), 1, -1)
