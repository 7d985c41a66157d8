"""From an estimator's `kernel`, `bandwidth`, `degree` and `coef0` to a kernel for its rows."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils import Tags

from shrinkage._core.base.arrays import Array, Host, evenly, namespace, row_blocks, to_host
from shrinkage._core.base.resources import require_memory
from shrinkage._core.data.rows import Rows
from shrinkage._core.data.scattered import AnyRows
from shrinkage._core.kernel import bandwidths, kernels
from shrinkage._core.kernel.kernels import Kernel
from shrinkage._core.linear.selection import Request
from shrinkage._errors import InputError
from shrinkage._estimators import settings

_CHECKED_ROWS = 200
# The margin solvers' weakest strength, as a share of the trace.
_RESOLVED = 1e-10


def dense(X: Any) -> Host:
    if not sparse.issparse(X):
        return X
    job = f"A kernel on sparse input of {X.shape[0]:,} × {X.shape[1]:,}, made dense,"
    require_memory(3 * X.shape[0] * X.shape[1], job, "Use a linear model, which keeps it sparse.")
    return X.toarray()


def _check_kernel_matrix(matrix: Array) -> None:
    if matrix.shape[0] != matrix.shape[1]:
        raise InputError(f"A precomputed kernel must be a square matrix, not {matrix.shape}.")
    xp = namespace(matrix)
    tolerance = 1e-5 * max(float(xp.max(matrix)), -float(xp.min(matrix)))
    for block in row_blocks(*matrix.shape):
        if float(xp.max(xp.abs(matrix[block, :] - matrix[:, block].T))) > tolerance:
            raise InputError("A precomputed kernel must be a symmetric matrix.")


class KernelSettings(BaseEstimator):
    kernel: Any
    bandwidth: Any
    degree: int
    coef0: float
    random_state: Any
    # The least strength that the solver resolves, as a share of the kernel matrix's trace.
    _precision = _RESOLVED

    def _is(self, name: str) -> bool:
        return isinstance(self.kernel, str) and self.kernel == name

    @property
    def _precomputed(self) -> bool:
        return self._is("precomputed")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self._precomputed
        return tags

    def _for_kernel(self, X: Any) -> Host:
        """Training rows as a kernel takes them."""
        X = dense(X)
        if self._precomputed:
            _check_kernel_matrix(X)
        return X

    def _require_rows(self, setting: str) -> None:
        if self._precomputed:
            raise InputError(f"{setting} needs the rows themselves. Pass the kernel as a callable.")

    def _make_kernel(self, rows: AnyRows, request: Request, scale: bool = False) -> Kernel:
        """With `scale`, it is a kernel of the standardised columns."""
        function = self.kernel
        if not callable(function):
            function = settings.one_of("kernel", function, (*kernels.NAMES, "rbf"))
        kernel = Kernel(
            "gaussian" if function == "rbf" else function,
            degree=settings.whole_number("degree", self.degree),
            coef0=settings.number("coef0", self.coef0, zero=True),
        )
        scale = scale or (function == "polynomial" and self._loses_digits(rows, kernel))
        # Moving the origin changes no radial kernel, nor a linear one beside an intercept.
        if not (kernel.radial or scale or (function == "linear" and rows.intercept)):
            return kernel
        origin, deviations = bandwidths.middle_and_spreads(rows)
        kernel = replace(kernel, origin=origin)
        if not scale:
            return replace(kernel, bandwidth=self._bandwidth(rows, kernel, request, deviations))
        self._require_rows("scale=True")
        kernel = replace(kernel, bandwidth=np.where(deviations > 0, deviations, 1.0))
        if not kernel.radial:
            return kernel
        assert isinstance(rows, Rows)
        standardised, plain = replace(rows, X=kernel.prepare(rows.X)), Kernel(kernel.function)
        within = self._bandwidth(standardised, plain, request, 1.0 * (deviations > 0))
        return replace(kernel, bandwidth=kernel.bandwidth * within)

    def _loses_digits(self, rows: AnyRows, kernel: Kernel) -> bool:
        """Whether powers of large values would round away terms that the penalty lets count."""
        sample = to_host(rows[np.array(evenly(len(rows), _CHECKED_ROWS))].X).astype(np.float64)
        spreads = sample.std(axis=0)
        standardised = (sample - sample.mean(axis=0)) / np.where(spreads > 0, spreads, 1.0)
        with np.errstate(over="ignore"):
            raw, scaled = (kernel.between(points, points) for points in (sample, standardised))
        if not np.isfinite(size := raw.diagonal().mean() * len(rows)):
            return True
        alpha = getattr(self, "alpha", "auto")
        # A strength that the caller fixed defines the problem, for as long as it can be solved.
        fixed = 0.0 if settings.is_auto(alpha) else float(np.min(alpha))
        if size * (self._precision if fixed else _RESOLVED) < (fixed or 1.0):
            return False
        ranks = [
            np.linalg.matrix_rank(own, hermitian=True, rtol=_RESOLVED) for own in (raw, scaled)
        ]
        return bool(ranks[0] < ranks[1])

    def _bandwidth(self, rows: AnyRows, kernel: Kernel, request: Request, deviations: Host) -> Any:
        if not kernel.radial:
            return 1.0
        if not isinstance(self.bandwidth, str):
            each = settings.one_or_each("bandwidth", self.bandwidth, rows.width, "column")
            return each if np.ndim(self.bandwidth) else float(each[0])
        settings.one_of(
            "bandwidth, unless it is in numbers,", self.bandwidth, ("auto", "per_feature")
        )
        rng = np.random.default_rng(settings.seed(self.random_state))
        samples = bandwidths.sample_blocks(len(rows), 2, bandwidths.BLOCK_ROWS, rng)
        name = kernel.function
        bandwidth: Any = bandwidths.natural_bandwidth(deviations, name)
        if self.bandwidth == "per_feature":
            start = bandwidths.natural_bandwidths(deviations, name)
            bandwidth = bandwidths.per_feature(rows, name, samples, start).bandwidth
            if not request.folds:
                return bandwidth
        kernel = replace(kernel, bandwidth=bandwidth)
        return bandwidth * bandwidths.stretch_by_held_out_loss(rows, kernel, request, samples[0])
