"""Products of Legendre polynomials on each input's range, and their expansion in plain powers."""

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np
from numpy.polynomial import Legendre, Polynomial, legendre

from shrinkage._core.base.arrays import Host


def term_count(inputs: int, degree: int) -> int:
    return math.comb(inputs + degree, degree) - 1


@dataclass(frozen=True)
class LegendreBasis:
    """`powers` (terms × d) holds each term's degree in each input, lowest total degree first."""

    low: Host
    high: Host
    powers: Host
    varies: Host

    @classmethod
    def of(cls, X: Host, degree: int) -> "LegendreBasis":
        inputs = X.shape[1]
        terms = [
            np.bincount(factors, minlength=inputs).astype(np.int16)
            for total in range(1, degree + 1)
            for factors in combinations_with_replacement(range(inputs), total)
        ]
        low, high = X.min(axis=0).astype(float), X.max(axis=0).astype(float)
        margin = np.where(high > low, 0, np.maximum(np.abs(low), 1))
        return cls(low - margin, high + margin, np.array(terms), high > low)

    def features(self, X: Host) -> Host:
        unit = (X - (self.low + self.high) / 2) / ((self.high - self.low) / 2)
        result = np.ones((len(X), len(self.powers)))
        result[:, self.powers[:, ~self.varies].any(axis=1)] = 0  # Nothing is known of such terms.
        for column, powers in zip(unit.T, self.powers.T, strict=True):
            terms = np.flatnonzero(powers)
            result[:, terms] *= legendre.legvander(column, powers.max())[:, powers[terms]]
        return result

    def to_powers(self, coef: Host, intercept: Host) -> tuple[Host, Host]:
        """Coefficients (terms × t) and intercept of the same polynomial in the inputs as given."""
        position = {tuple(term): i for i, term in enumerate(self.powers.tolist())}
        position[(0,) * len(self.low)] = len(coef)
        result = np.vstack([coef, intercept])
        for j, domain in enumerate(zip(self.low, self.high, strict=True)):
            expansions = [
                Legendre.basis(power, domain).convert(kind=Polynomial).coef
                for power in range(self.powers[:, j].max() + 1)
            ]
            changes: dict[int, Host] = defaultdict(lambda: np.zeros(len(intercept)))
            for i in np.flatnonzero(self.powers[:, j]).tolist():
                term = self.powers[i].tolist()
                for power, factor in enumerate(expansions[term[j]]):
                    changes[position[(*term[:j], power, *term[j + 1 :])]] += factor * result[i]
                result[i] = 0
            for i, change in changes.items():
                result[i] += change
        return result[:-1], result[-1]
