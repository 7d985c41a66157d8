"""Free text, through ridge on the TF-IDF weights of its word and character n-grams.

The ridge's scores become features, which every base learner can use. Those of the training rows are
out-of-fold.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from shrinkage._base.certificate import Certificate
from shrinkage._data.dataset import Dataset
from shrinkage._linear.sparse_products import cores_for
from shrinkage._linear.sparse_solver import Accuracy, SparseDesign, SparseProblem
from shrinkage._tabular.features import BagOfWords, TargetEncoder, matching_keys
from shrinkage._utils.arrays import TINY
from shrinkage._utils.errors import InputError

# Words and pairs of words, then runs of letters. Model files depend on these: never change them.
_ANALYSERS = (("word", (1, 2)), ("char_wb", (2, 5)))
_HASHES = 2**20
# Rules of thumb that bound the time and the model's size: the characters that are read of each
# text, and the most frequent n-grams that are kept.
_MOST_CHARACTERS, _MOST_NGRAMS = 5000, 100_000
# Rule of thumb: for rows of unit length, the best alpha is among these, searched downhill.
_ALPHAS = (30.0, 5.0, 1.0, 0.2)
# Rules of thumb: a relative duality gap far below the noise, and steps enough to reach it.
_ACCURACY = Accuracy(gap=1e-4, max_iter=1000)
# Rules of thumb: the fewest n-grams that pruning leaves, and the texts that show what it loses.
_FEWEST_NGRAMS, _SIMULATED_TEXTS = 100, 1000


def _counts(values: pd.Series) -> sparse.csr_array:
    from sklearn.feature_extraction.text import HashingVectorizer

    codes, keys = matching_keys(values)
    texts = [key[:_MOST_CHARACTERS] for key in keys]
    options = {"n_features": _HASHES, "alternate_sign": False, "norm": None}
    each = [HashingVectorizer(analyzer=a, ngram_range=n, **options) for a, n in _ANALYSERS]
    return sparse.csr_array(sparse.hstack([own.transform(texts) for own in each], "csr"))[codes]


def _weighted(counts: sparse.csr_array, ngrams: NDArray, idf: NDArray) -> sparse.csr_array:
    """Each row has unit length, shared equally by its words and its runs of letters."""
    from sklearn.preprocessing import normalize

    matrix = counts[:, ngrams]
    matrix.data = (1 + np.log(matrix.data)) * idf[matrix.indices]
    split = int(np.searchsorted(ngrams, _HASHES))
    parts = [normalize(own) for own in (matrix[:, :split], matrix[:, split:]) if own.shape[1]]
    return sparse.csr_array(sparse.hstack(parts, "csr")) / len(parts) ** 0.5


@dataclass(frozen=True)
class NGramEncoding:
    """Indicators of some frequent `words`, and the ridge's scores.

    `ngrams` are hashes, each with its inverse document frequency `idf` and its row of `coef`.
    """

    words: BagOfWords
    ngrams: NDArray
    idf: NDArray
    coef: NDArray
    intercept: NDArray
    certificate: Certificate

    @classmethod
    def of(cls, values: pd.Series, words: BagOfWords, by: TargetEncoder) -> tuple[Self, NDArray]:
        """Also the training rows' features, in which no row sees its own target."""
        counts = _counts(values)
        rows_with = np.bincount(counts.indices, minlength=counts.shape[1])
        frequent = np.argsort(-rows_with, kind="stable")[:_MOST_NGRAMS]
        ngrams = np.sort(frequent[rows_with[frequent] > 1]).astype(np.int32)
        if not len(ngrams):
            raise InputError(f"Column {values.name!r} has too little text to learn from. Use fit.")
        idf = (1 + np.log((1 + len(values)) / (1 + rows_with[ngrams]))).astype(np.float32)
        X, (trains, fold_of) = _weighted(counts, ngrams, idf), by.folds()
        coef, intercept, certificate, scores = _tuned_ridge(
            Dataset(X, by.targets, by.weights), trains, fold_of
        )
        encoding = cls(words, ngrams, idf, coef.astype(np.float32), intercept, certificate)
        return encoding, np.hstack([words.features(values), scores])

    def parts(self) -> list[list[str]]:
        scores = [[f" (n-gram score {k + 1})"] for k in range(len(self.intercept))]
        return [*self.words.parts(), *scores]

    def named(self, values: pd.Series) -> Self:
        return replace(self, words=self.words.named(values))

    def features(self, values: pd.Series) -> NDArray:
        return np.hstack([self.words.features(values), self._scores(_counts(values))])

    def _scores(self, counts: sparse.csr_array) -> NDArray:
        return _weighted(counts, self.ngrams, self.idf) @ self.coef + self.intercept

    @property
    def ngram_bytes(self) -> int:
        """In a file, once pruned. A compressed hash takes about two."""
        return 4 + 2 * self.coef.shape[1]

    def pruned(self, count: int) -> tuple[Self, NDArray]:
        """With the n-grams that move the scores most, in half precision. Also each score's error.

        That is a share of its standard deviation, on texts that have each n-gram as often as the
        training rows did.
        """
        shares, rng = np.exp(1.0 - self.idf.astype(float)), np.random.default_rng(0)
        effects = shares * self.idf**2.0 * np.sum(self.coef.astype(float) ** 2, axis=1)
        kept = np.sort(np.argsort(-effects, kind="stable")[: max(count, _FEWEST_NGRAMS)])
        small = replace(self, ngrams=self.ngrams[kept], idf=self.idf[kept], coef=self.coef[kept])
        columns = np.repeat(self.ngrams, rng.binomial(_SIMULATED_TEXTS, shares.clip(0, 1)))
        cells = np.ones(len(columns)), (rng.integers(_SIMULATED_TEXTS, size=len(columns)), columns)
        texts = sparse.csr_array(cells, (_SIMULATED_TEXTS, len(_ANALYSERS) * _HASHES))
        before, after = (own._scores(texts) - self.intercept for own in (self, small))
        # A text is scaled to unit length over fewer n-grams, so each of those counts for more.
        factors = np.sum(before * after, axis=0) / (np.sum(after**2, axis=0) + TINY)
        lost = np.sqrt(np.mean((before - factors * after) ** 2, axis=0))
        idf, coef = small.idf.astype(np.float16), (factors * small.coef).astype(np.float16)
        return replace(small, idf=idf, coef=coef), lost / (before.std(axis=0) + TINY)


def _tuned_ridge(
    rows: Dataset, trains: NDArray, fold_of: NDArray
) -> tuple[NDArray, NDArray, Certificate, NDArray]:
    """The coefficients (d × t), intercepts and certificate, and the out-of-fold scores (n × t).

    `trains` (n × folds) marks the rows that train each fold.
    """
    weights = rows.all_weights * np.vstack([trains.T, np.ones(len(rows))])
    best, start = None, None
    with cores_for(rows.X):
        design = SparseDesign.of(rows)
        problem = SparseProblem.of(design, rows, weights)
        for alpha in _ALPHAS:
            fits = problem.solve(np.full(rows.Y.shape[1], alpha), [_ACCURACY] * len(weights), start)
            residuals, start = fits.residuals[fold_of, :, np.arange(len(rows))], fits.coef
            loss = rows.all_weights @ np.sum(residuals**2, axis=1)
            if best and loss >= best[0]:
                break
            best = loss, residuals, fits[-1]
    assert best is not None
    _, residuals, whole = best
    return *design.in_data_units(whole), whole.certificate(_ACCURACY.gap), rows.Y - residuals
