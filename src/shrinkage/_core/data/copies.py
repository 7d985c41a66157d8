"""Rows that were copied, as by a join or a file appended twice.

A held-out row whose copy stays in training looks perfectly predictable. Rows of a few categories
also repeat, but by chance, as new rows will: holding those out together would understate the model.
"""

from typing import Any

import numpy as np
from scipy import sparse

from shrinkage._core.base.arrays import Array, Host, evenly, row_blocks, take, to_host

# Enough columns to tell most rows apart cheaply, and to rule out a repeat by chance.
_FIRST_COLUMNS, _MOST_COLUMNS = 8, 256
# A repeat with less chance than this is a copy, even if few rows have one.
_UNLIKELY = 0.01
# From this many rows for each distinct one, over 99% of random draws repeat an earlier draw.
_SATURATED = 5


def row_hashes(X: Array) -> Host:
    """A 64-bit number for each dense or sparse row, equal where the rows are."""
    # Model files hold these, and NumPy keeps a bit generator's raw stream the same for ever.
    factors: Any = np.random.PCG64(0).random_raw(X.shape[1]) | np.uint64(1)

    def mixed(values: Host, factors: Host) -> Host:
        bits = np.add(values, 0.0, dtype=np.float64).view(np.uint64)  # −0 becomes 0.
        bits = (bits ^ (bits >> 32)) * factors
        return bits ^ (bits >> 29)

    if sparse.issparse(X):
        X = sparse.csr_array(X)
        sums = np.r_[np.uint64(0), np.cumsum(mixed(X.data, factors[X.indices]))]
        return np.diff(sums[X.indptr])
    return np.concatenate([mixed(X[some], factors).sum(axis=1) for some in row_blocks(*X.shape)])


def _repeats(keys: Host) -> bool:
    ordered = np.sort(keys)
    return bool((ordered[1:] == ordered[:-1]).any())


def _others_alike(values: Host) -> Host:
    """For each value, how many others equal it."""
    _, labels, counts = np.unique(values, return_inverse=True, return_counts=True)
    return counts[labels] - 1


def _chance_of_inputs(X: Array) -> Host:
    """That a new row equals each of these distinct rows, if the columns are independent."""
    if sparse.issparse(X):
        X = X[:, np.argsort(-np.bincount(X.indices, minlength=X.shape[1]))[:_MOST_COLUMNS]].tocsc()
    chance = np.ones(X.shape[0])
    for j in evenly(X.shape[1], _MOST_COLUMNS):
        column = X[:, [j]].toarray()[:, 0] if sparse.issparse(X) else X[:, j]
        chance *= _others_alike(column) / (len(column) - 1)
        if chance.max() * len(column) < _UNLIKELY**2:
            break
    return chance


def copy_labels(X: Array, Y: Host) -> Host | None:
    """A label for each row, shared by its copies and counted from 0 in order. None without any.

    X (n × d) is dense or sparse. Y (n × t) may have no columns.
    """
    count, Y = X.shape[0], to_host(Y)
    targets = row_hashes(Y) * np.uint64(2**61 - 1) if Y.shape[1] else np.zeros(count, np.uint64)
    if not _repeats(targets):
        return None
    if sparse.issparse(X):
        X = sparse.csr_array(X)
    else:
        some = take(X, np.array(evenly(X.shape[1], _FIRST_COLUMNS)), axis=1)
        if not _repeats(targets + row_hashes(to_host(some))):
            return None
        X = to_host(X)
    inputs = row_hashes(X)
    _, first, labels, sizes = np.unique(
        inputs + targets, return_index=True, return_inverse=True, return_counts=True
    )
    # Sizes as uneven as random draws', with hardly a lone row, come from a small population.
    saturated = sizes.mean() >= _SATURATED and sizes.var() > sizes.mean() / 4
    if len(first) in (1, count) or saturated:
        return None
    # Related columns recur more than independent ones. Rows with the same inputs and another
    # target show how much more: twice their share allows for targets that the inputs foretell.
    agreement = _others_alike(targets[first]) / (len(first) - 1)
    differing = _others_alike(inputs)[first] + 1 - sizes
    usual = 2 * _others_alike(inputs[first]).mean() / max(1 - agreement.mean(), _UNLIKELY)
    alone = count * _chance_of_inputs(X[first])
    # No relation between columns makes up for odds as long as these.
    twins = np.maximum(alone, np.maximum(differing, usual * (alone > _UNLIKELY**4)))
    chance = -np.expm1(-twins * agreement)
    excess = (np.mean(sizes > 1) - chance.mean()) / max(1 - chance.mean(), _UNLIKELY)
    copied = (sizes > 1) & (chance < max(excess / 2, _UNLIKELY))
    if not copied.any():
        return None
    originals = np.where(copied[labels], first[labels], np.arange(count))
    return np.unique(originals, return_inverse=True)[1]
