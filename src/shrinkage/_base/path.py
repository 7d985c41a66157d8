"""The regularisation path, and the choice of alpha along it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shrinkage._utils.arrays import EPS

# Rule of thumb: with few rows a standard error is wide, so it is capped at this share of the loss.
_MAX_MARGIN = 0.05
# Residuals within 1e-10 of the simplest model's are rounding, and losses are their squares.
_ROUNDING = 1e-20
# Rule of thumb: steps of a third in alpha. A finer grid costs fits and hardly lowers the loss.
_PER_DECADE = 8


@dataclass(frozen=True)
class RegularisationPath:
    """What a search saw at each of the `alphas`: the mean held-out `loss`, and the model's `norm`.

    With one alpha for each target, those two have a column for each. `size` is the rank, or the
    number of groups selected. It and `degrees_of_freedom` are None where they are not defined.
    """

    alphas: NDArray
    loss: NDArray
    norm: NDArray
    size: Any = None
    degrees_of_freedom: Any = None

    @classmethod
    def of_targets(
        cls, alphas: NDArray, loss: NDArray, freedom: Any, squares: NDArray, per_target: bool
    ) -> "RegularisationPath":
        """From each target's loss and squared norm (k × t)."""
        if not per_target:
            loss, squares = loss.mean(axis=1), squares.sum(axis=1)
        return cls(alphas, loss, np.sqrt(squares), None, freedom)


@dataclass(frozen=True)
class PathOptions:
    """A fixed `alpha`, or a search over `alphas` or else over the data's own range."""

    alpha: float | None = None
    alphas: NDArray | None = None
    tol: float = 1e-6
    max_iter: int = 500


class WarmStartedPath:
    """One problem, solved at decreasing alphas, each starting from the previous solution.

    The problem gives `alpha_max()`, the least alpha at which its solution is 0, and
    `solve(alpha, start, tol, max_iter)`, whose result has a `start` for the next call. Alpha falls
    by at most a factor of `stride` at a time. Those steps and the fits of a search need few digits,
    so they stop at a duality gap of `loose`.
    """

    def __init__(
        self, problem: Any, options: PathOptions, loose: float = 1e-5, stride: float = 4
    ) -> None:
        self.problem, self.options, self.loose = problem, options, max(options.tol, loose)
        self.alpha = self.alpha_max = problem.alpha_max()
        self.start, self.stride = None, stride

    def at(self, alpha: float, search: bool = False) -> Any:
        max_iter = self.options.max_iter
        while self.alpha > self.stride * alpha > 0 and self.alpha > EPS * self.alpha_max:
            self.alpha /= self.stride
            self.start = self.problem.solve(self.alpha, self.start, self.loose, max_iter).start
        # Half the tolerance is left for rounding between the factorisation and the rows.
        tol = self.loose if search else self.options.tol / 2
        solution = self.problem.solve(alpha, self.start, tol, max_iter)
        self.alpha, self.start = min(alpha, self.alpha), solution.start
        return solution


def follow_path(
    solver: WarmStartedPath,
    default_alphas: NDArray,
    mean_loss: Callable[[float], float],
    enough: Callable[[list[float], Any], bool],
) -> RegularisationPath:
    """Evaluate each of the solver's `alphas`, or else of the `default_alphas`.

    The defaults are cut short once `enough(mean losses so far, solution on all the rows)` holds.
    """
    given = solver.options.alphas
    alphas = default_alphas if given is None else np.sort(given)[::-1]
    loss, norms, sizes = [], [], []
    for alpha in alphas:
        solution = solver.at(float(alpha), search=True)
        loss.append(mean_loss(float(alpha)))
        norms.append(solution.norm)
        sizes.append(solution.size)
        if given is None and enough(loss, solution):
            break
    return RegularisationPath(alphas[: len(loss)], np.array(loss), np.array(norms), np.array(sizes))


def search_path(
    solver: WarmStartedPath,
    default_alphas: NDArray,
    held_out_losses: Callable[[float], NDArray],
    weights: NDArray,
    enough: Callable[[list[float], Any], bool],
    by_norm: bool = False,
) -> tuple[float, RegularisationPath]:
    """The alpha chosen along `follow_path`, from the loss of each held-out row, and the path.

    The simplest model is that of least size, or of least norm if `by_norm`.
    """
    losses = []

    def mean_loss(alpha: float) -> float:
        losses.append(held_out_losses(alpha))
        return float(np.average(losses[-1], weights=weights))

    path = follow_path(solver, default_alphas, mean_loss, enough)
    best = one_standard_error_rule(np.array(losses), weights, path.norm if by_norm else path.size)
    return float(path.alphas[best]), path


def alpha_grid(alpha_max: float, decades: int = 12) -> NDArray:
    """Decreasing alphas, from just above the one at which the model vanishes."""
    steps = np.arange(decades * _PER_DECADE + 1) / _PER_DECADE
    return (alpha_max or 1.0) * (1 + 1e-9) * 10**-steps


def one_standard_error_rule(losses: NDArray, weights: NDArray, sizes: NDArray) -> int:
    """The one-standard-error rule: the smallest model whose loss is that close to the least.

    losses (k × m) are those of each held-out row. Ties in size go to the lower loss. The least mean
    alone would keep directions that carry only noise.
    """
    loss = np.average(losses, axis=1, weights=weights)
    best = int(loss.argmin())
    return one_standard_error_from_sums(
        loss, standard_error_sums(losses[best], weights, loss[best]), sizes
    )


def standard_error_sums(losses: NDArray, weights: NDArray, mean: float) -> NDArray:
    """The sums over rows that give the standard error of their mean loss."""
    fractional = np.count_nonzero(weights % 1)
    return np.array([weights.sum(), weights @ weights, fractional, weights @ (losses - mean) ** 2])


def one_standard_error_from_sums(loss: NDArray, sums: NDArray, sizes: NDArray) -> int:
    """The same rule, from each model's mean loss and the best one's sums over rows."""
    weight, squares, fractional, squared_errors = sums
    error = np.sqrt(squared_errors / weight / (weight**2 / squares if fractional else weight))
    margin = min(error, _MAX_MARGIN * loss.min()) + _ROUNDING * loss[sizes.argmin()]
    good = np.flatnonzero(loss <= loss.min() + margin)
    smallest = good[sizes[good] == sizes[good].min()]
    return int(smallest[loss[smallest].argmin()])
