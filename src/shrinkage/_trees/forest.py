"""A sum of decision trees as plain arrays, so that predicting and saving need no tree library."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, softmax

from shrinkage._utils.arrays import spans
from shrinkage._utils.resources import parallel_map, repays_numba

# Rule of thumb: a block of this many rows stays in the cache while every tree passes over it.
_BLOCK_ROWS = 512
# Measured in NumPy, roughly: a call, and each row's path down each tree.
_CALL_SECONDS, _PATH_SECONDS = 5e-4, 3e-7


@dataclass(frozen=True)
class Forest:
    """Tree k starts at node roots[k], and adds its leaf's value to column outputs[k] of the scores.

    A row goes from node i to children[i, 1] if its value of features[i] exceeds thresholds[i], or
    is NaN and `missing_right[i]`. A negative node ~j is leaf j. The `link` says what the scores
    are: "identity", "log", or "logit" for the log odds of classes.
    """

    roots: NDArray
    outputs: NDArray
    features: NDArray
    thresholds: NDArray
    missing_right: NDArray
    children: NDArray
    values: NDArray
    link: str = "identity"

    def __post_init__(self) -> None:
        for name in ("thresholds", "values"):  # A file may hold them in single precision.
            object.__setattr__(self, name, np.asarray(getattr(self, name), np.float64))

    @classmethod
    def constant(cls, value: float) -> Self:
        none, splits = np.zeros(0, np.int32), (np.zeros(0), np.zeros(0, bool))
        tree = np.array([~0], np.int32), np.zeros(1, np.int32)
        return cls(*tree, none, *splits, none.reshape(0, 2), np.array([value]))

    @classmethod
    def joined(cls, forests: Sequence[Self]) -> Self:
        """The forest whose scores are the sum of theirs."""
        nodes = np.cumsum([0, *(len(own.features) for own in forests)])
        leaves = np.cumsum([0, *(len(own.values) for own in forests)])

        def stacked(name: str) -> NDArray:
            return np.concatenate([getattr(own, name) for own in forests])

        def renumbered(name: str) -> NDArray:
            each = zip((getattr(own, name) for own in forests), nodes, leaves, strict=False)
            moved = [np.where(at >= 0, at + node, at - leaf) for at, node, leaf in each]
            return np.concatenate(moved).astype(np.int32)

        names = "outputs", "features", "thresholds", "missing_right", "values"
        fields = {name: stacked(name) for name in names}
        fields |= {name: renumbered(name) for name in ("roots", "children")}
        return cls(**fields, link=forests[0].link)

    def in_single_precision(self) -> Self:
        """Thresholds are rounded down, so that inputs of that precision take the same paths."""
        with np.errstate(over="ignore"):
            nearest = self.thresholds.astype(np.float32)
        thresholds = np.where(nearest > self.thresholds, np.nextafter(nearest, -np.inf), nearest)
        return replace(self, thresholds=thresholds, values=self.values.astype(np.float32))

    def scaled(self, weight: float) -> Self:
        return replace(self, values=weight * self.values)

    @property
    def arrays(self) -> tuple[NDArray, ...]:
        """As the compiled loops take them."""
        splits = self.features, self.thresholds, self.missing_right, self.children
        return self.roots, self.outputs, *splits, self.values

    def scores(self, X: NDArray) -> NDArray:
        X, result = np.ascontiguousarray(X, np.float64), np.zeros((len(X), self.outputs.max() + 1))
        if not repays_numba(_CALL_SECONDS + _PATH_SECONDS * len(X) * len(self.roots)):
            # In the order of the compiled loop, so that the sums are the same to the last bit.
            np.add.at(result.T, self.outputs, self.values[self._leaves(X)])
            return result
        from shrinkage._trees.loops import add_leaf_values

        blocks = spans(len(X), _BLOCK_ROWS)
        parallel_map(lambda some: add_leaf_values(*self.arrays, X[some], result[some]), blocks)
        return result

    def _leaves(self, X: NDArray) -> NDArray:
        """Trees × rows. All of them go down one level at a time."""
        nodes = np.repeat(self.roots, len(X))
        moving = np.flatnonzero(nodes >= 0)
        while len(moving):
            at = nodes[moving]
            cells = X[moving % len(X), self.features[at]]
            right = np.where(np.isnan(cells), self.missing_right[at], cells > self.thresholds[at])
            nodes[moving] = below = self.children[at, right.astype(np.intp)]
            moving = moving[below >= 0]
        return ~nodes.reshape(len(self.roots), len(X))

    def means(self, scores: NDArray) -> NDArray:
        """The expected targets, or a probability for each class."""
        if self.link != "logit":
            return np.exp(scores) if self.link == "log" else scores
        return expit(scores * [-1, 1]) if scores.shape[-1] == 1 else softmax(scores, axis=-1)

    def predict(self, X: NDArray) -> NDArray:
        return self.means(self.scores(X))
