"""From an estimator's `kernel`, `bandwidth`, `degree` and `coef0` to a kernel for its rows."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from shrinkage._base import validation
from shrinkage._base.estimator import TrainingSet
from shrinkage._base.losses import RegressionLoss
from shrinkage._base.validation import dense, is_auto, is_named
from shrinkage._data.dataset import Dataset
from shrinkage._data.partitions import AnyDataset
from shrinkage._kernel import bandwidths
from shrinkage._kernel.auto_bandwidth import auto_bandwidth
from shrinkage._kernel.kernels import ALIASES, KERNELS, Kernel
from shrinkage._linear.selection import AlphaSearch
from shrinkage._utils.arrays import Array, evenly_spaced, namespace, row_blocks, to_numpy
from shrinkage._utils.errors import InputError

_CHOICES = ("auto", "isotropic", "per_feature")
# Rule of thumb: a sample that shows whether the kernel's rank drops, and is quick to factorise.
_CHECKED_ROWS = 200
# The margin solvers' smallest alpha, as a share of the kernel matrix's trace.
_RESOLVED = 1e-10
# About 100 float32 epsilons: how far rounding may leave a precomputed kernel from symmetric.
_ASYMMETRY = 1e-5


@dataclass(frozen=True)
class KernelOptions:
    """`precision` is the smallest alpha that the solver resolves, as a share of K's trace."""

    kernel: Any
    bandwidth: Any
    degree: int
    coef0: float
    random_state: Any
    alpha: Any
    precision: float

    @classmethod
    def of(cls, model: Any, precision: float = _RESOLVED) -> Self:
        own = model.kernel, model.bandwidth, model.degree, model.coef0, model.random_state
        return cls(*own, getattr(model, "alpha", "auto"), precision)

    @property
    def linear(self) -> bool:
        return is_named(self.kernel, "linear")

    @property
    def precomputed(self) -> bool:
        return is_named(self.kernel, "precomputed")

    def prepared(self, data: TrainingSet) -> TrainingSet:
        """With dense inputs. A precomputed kernel is checked."""
        if data.is_distributed:
            return data
        if self.precomputed:
            _check_kernel_matrix(dense(data.all_rows.X))
        return data.with_inputs(dense(X)) if sparse.issparse(X := data.all_rows.X) else data

    def require_rows(self, option: str) -> None:
        if self.precomputed:
            raise InputError(f"{option} cannot use a precomputed kernel. Pass it as a callable.")

    def kernel_for(self, rows: AnyDataset, request: AlphaSearch, scale: bool = False) -> Kernel:
        """With its bandwidth chosen. With `scale`, it is a kernel of the standardised columns.

        Here "auto" is "isotropic".
        """
        function = self.kernel
        if not callable(function):
            name = validation.one_of("kernel", function, (*KERNELS, *ALIASES))
            function = ALIASES.get(name, name)
        degree = validation.whole_number("degree", self.degree)
        plain = Kernel(function, 1.0, degree, validation.number("coef0", self.coef0, zero=True))
        has_bandwidth = plain.definition.has_bandwidth
        if plain.definition.may_lose_digits and not has_bandwidth:
            scale = scale or self._loses_digits(rows, plain)
        # Moving the origin changes no radial kernel, nor a linear one beside an intercept.
        centred = plain.radial or scale or (plain.is_linear and rows.intercept)
        if not (centred or has_bandwidth):
            return plain
        mean, stds = bandwidths.means_and_stds(rows)
        kernel = replace(plain, origin=mean if centred else None)
        if scale:
            self.require_rows("scale=True")
            kernel = replace(kernel, bandwidth=np.where(stds > 0, stds, 1.0))
        if not has_bandwidth:
            return kernel
        if not scale:
            return replace(kernel, bandwidth=self._bandwidth(rows, kernel, request, stds))
        assert isinstance(rows, Dataset)
        standardised = replace(rows, X=kernel.prepare(rows.X))
        within = self._bandwidth(standardised, plain, request, 1.0 * (stds > 0))
        return replace(kernel, bandwidth=kernel.bandwidth * within)

    def kernel_for_ridge(self, rows: AnyDataset, search: AlphaSearch) -> tuple[Kernel, float]:
        """`kernel_for`, where "auto" may give each column a bandwidth, and its optimism."""
        if is_auto(self.bandwidth):
            kernel = replace(self, bandwidth=1.0).kernel_for(rows, search)
            if kernel.radial:
                stds, seed = bandwidths.means_and_stds(rows)[1], validation.seed(self.random_state)
                choice = auto_bandwidth(rows, kernel, search, stds, seed)
                return replace(kernel, bandwidth=choice.bandwidth), choice.optimism
        return self.kernel_for(rows, search), 1.0

    def kernel_for_loss(
        self, rows: Dataset, loss: RegressionLoss, offset: NDArray | None, search: AlphaSearch
    ) -> Kernel:
        """`kernel_for`, with a bandwidth that suits a loss other than squared error."""
        if not isinstance(self.bandwidth, str):
            return self.kernel_for(rows, search)
        kernel = replace(self, bandwidth=1.0).kernel_for(rows, search)
        if not kernel.definition.has_bandwidth:
            return kernel
        choice = self._per_feature(), validation.seed(self.random_state)
        chosen = bandwidths.choose_glm_bandwidth(rows, kernel, loss, offset, search, *choice)
        return replace(kernel, bandwidth=chosen)

    def _per_feature(self) -> bool:
        name = "bandwidth, unless it is in numbers,"
        return validation.one_of(name, self.bandwidth, _CHOICES) == "per_feature"

    def _loses_digits(self, rows: AnyDataset, kernel: Kernel) -> bool:
        """Whether powers of large values would round away terms that the penalty lets count."""
        sample = to_numpy(rows[np.array(evenly_spaced(len(rows), _CHECKED_ROWS))].X).astype(
            np.float64
        )
        stds = sample.std(axis=0)
        standardised = (sample - sample.mean(axis=0)) / np.where(stds > 0, stds, 1.0)
        with np.errstate(over="ignore"):
            raw, scaled = (kernel.between(points, points) for points in (sample, standardised))
        if not np.isfinite(size := raw.diagonal().mean() * len(rows)):
            return True
        # An alpha that the caller fixed defines the problem, for as long as it can be solved.
        fixed = 0.0 if is_auto(self.alpha) else float(np.min(self.alpha))
        if size * (self.precision if fixed else _RESOLVED) < (fixed or 1.0):
            return False
        ranks = [
            np.linalg.matrix_rank(own, hermitian=True, rtol=_RESOLVED) for own in (raw, scaled)
        ]
        return bool(ranks[0] < ranks[1])

    def _bandwidth(
        self, rows: AnyDataset, kernel: Kernel, search: AlphaSearch, stds: NDArray
    ) -> Any:
        if not isinstance(self.bandwidth, str):
            each = validation.one_or_each("bandwidth", self.bandwidth, rows.width, "column")
            return each if np.ndim(self.bandwidth) else float(each[0])
        per_feature, seed = self._per_feature(), validation.seed(self.random_state)
        return bandwidths.choose_bandwidth(rows, kernel, search, stds, per_feature, seed)


def _check_kernel_matrix(matrix: Array) -> None:
    if matrix.shape[0] != matrix.shape[1]:
        raise InputError(f"A precomputed kernel must be a square matrix, not {matrix.shape}.")
    xp = namespace(matrix)
    tolerance = _ASYMMETRY * max(float(xp.max(matrix)), -float(xp.min(matrix)))
    for block in row_blocks(*matrix.shape):
        if float(xp.max(xp.abs(matrix[block, :] - matrix[:, block].T))) > tolerance:
            raise InputError("A precomputed kernel must be a symmetric matrix.")
