"""How uncertain an exact kernel fit's predictions are."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from shrinkage._core.base.arrays import Array, Host, like, namespace, spans
from shrinkage._core.kernel.problem import KernelProblem
from shrinkage._core.linear.spectrum import Spectrum


@dataclass(frozen=True)
class KernelPosterior:
    """The predictive variance of the Gaussian process whose mean is the fit.

    Its n × n factor is rebuilt when first needed, so that a saved model stays small.
    """

    problem: KernelProblem
    alpha: Host
    prior: Host
    noise: Host

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_diagonalised"}

    @cached_property
    def _diagonalised(self) -> tuple[Spectrum, Array, Array]:
        spectrum, basis = self.problem.diagonalise()
        coef = self.problem.rows.root_weights[:, None] * basis.vectors
        return spectrum, coef, self.problem.mean_row()

    def deviation(self, X: Array) -> Array:
        rows, anchors, shares = self.problem.rows, self.problem.anchors, self.problem.shares
        kernel, xp = anchors.kernel, namespace(X)
        spectrum, coef, mean_row = self._diagonalised
        constant = like(self.noise * (rows.repeats + rows.intercept) / rows.total_weight, X)

        def variance(block: slice) -> Array:
            points = kernel.prepare(X[block, :])
            across = kernel.between(points, anchors.points)
            own = xp.linalg.diagonal(kernel.between(points, points))
            own = own - 2 * (across @ shares) + mean_row @ shares
            explained = ((across - mean_row) @ coef) ** 2 @ spectrum.inverse(self.alpha)
            return constant + like(self.prior, X) * xp.clip(own[:, None] - explained, min=0.0)

        return xp.sqrt(xp.concat([variance(block) for block in spans(X.shape[0], 256)]))
