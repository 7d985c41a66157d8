"""The base learners for a table that holds a spectrum: adjacent columns that vary smoothly.

They are ridge and Gaussian kernels after the usual preprocessing of chemometrics (derivatives, and
the standard normal variate or SNV), and ridge with a learned weight for each band of the spectrum.
"""

from dataclasses import dataclass, replace

import numpy as np
import scipy
from numpy.typing import NDArray

from shrinkage._base.certificate import worst
from shrinkage._base.predictors import LinearFunction
from shrinkage._data.dataset import Dataset
from shrinkage._kernel.exact import KernelInverse
from shrinkage._linear.ridge_solver import fit_ridge
from shrinkage._linear.selection import AlphaSearch
from shrinkage._tabular.encoder import Encoder
from shrinkage._tabular.features import NumericEncoding
from shrinkage._tabular.kernel_learners import EFFORTS, GAUSSIAN_KERNEL
from shrinkage._tabular.linear_learners import RIDGE
from shrinkage._tabular.task import BaseLearner, FittedLearner, RidgeSettings, Task, residuals_of
from shrinkage._utils.arrays import TINY
from shrinkage._utils.linalg import svd

# Rules of thumb: a spectrum has this many channels, and neighbours typically correlate this well.
_FEWEST_CHANNELS, _SMOOTH = 20, 0.9
# Rules of thumb: it ends where neighbours correlate less than this, or their spreads differ so.
_BREAK, _JUMP = 0.3, 5.0
# So many rows give a correlation to about 0.02, which is enough to find it and its components.
_SAMPLE_ROWS = 2000

# A rule of thumb that trades noise for resolution: derivatives are smoothed over this share of it.
_SMOOTHING = 0.01
# Each preprocessing: whether it takes the SNV, and which derivative. The first few get a kernel.
_PREPROCESSINGS = ((True, 1), (False, 2), (True, 0), (False, 1), (False, 0))
# Rules of thumb against overfitting: a kernel needs this many rows, and gets so many components.
_FEWEST_KERNEL_ROWS, _MOST_COMPONENTS = 80, 20

# Rules of thumb that trade detail for time, which is cubic in the rows that weight the bands.
_BANDS, _BAND_ROWS = 10, 400
# A weak prior on a band's log variance: its standard deviation, and bounds at 4.5 times that.
_PRIOR_STD, _BOUND = 2.0, 9.0
# A rule of thumb for where the search starts: spectra have little noise.
_FIRST_ALPHA = 0.01


@dataclass(frozen=True)
class Channels:
    """The features at `positions`, which had `centres` taken off and were divided by `scales`."""

    positions: NDArray
    centres: NDArray
    scales: NDArray

    def spectra(self, X: NDArray) -> NDArray:
        return X[:, self.positions] * self.scales + self.centres


def _find_channels(X: NDArray, encoder: Encoder) -> Channels | None:
    """The longest run of numeric columns that reads as one spectrum, if there is one."""
    numbers = [
        features[0]
        for item, features in encoder.features_by_input()
        if item.format.kind == "number" and isinstance(item.encoding, NumericEncoding)
    ]
    candidates, centres, scales = np.array(numbers, int), encoder.centres, encoder.scales
    if len(candidates) < _FEWEST_CHANNELS:
        return None
    sample = X[:: len(X) // _SAMPLE_ROWS + 1, candidates]
    sample = sample - sample.mean(axis=0)
    sample /= np.maximum(sample.std(axis=0), TINY)
    correlations = np.mean(sample[:, 1:] * sample[:, :-1], axis=0)
    jumps = np.abs(np.diff(np.log(scales[candidates])))
    ends = np.flatnonzero((correlations < _BREAK) | (jumps > np.log(_JUMP))) + 1
    run = max(np.split(np.arange(len(candidates)), ends), key=len)
    if len(run) < max(_FEWEST_CHANNELS, len(candidates) / 4):
        return None
    levels = 1 + np.count_nonzero(np.diff(np.sort(sample[:, run], axis=0), axis=0), axis=0)
    if np.median(correlations[run[:-1]]) < _SMOOTH or np.median(levels) <= 2:
        return None
    return Channels(candidates[run], centres[candidates[run]], scales[candidates[run]])


@dataclass(frozen=True)
class Preprocessing:
    """A map to each spectrum's `derivative` times `projection`, followed by the other features.

    A derivative is smoothed over `width` channels. With `normalised`, each spectrum is first
    standardised by itself (the SNV), which removes differences of scatter and path length.
    """

    channels: Channels
    normalised: bool
    derivative: int
    width: float
    projection: NDArray

    def spectra(self, X: NDArray) -> NDArray:
        spectra = self.channels.spectra(X)
        if self.normalised:
            spectra -= spectra.mean(axis=1, keepdims=True)
            floor = 1e-9 * self.channels.scales.max()
            spectra /= np.maximum(spectra.std(axis=1, keepdims=True), floor)
        spectra = np.diff(spectra, self.derivative, axis=1)
        return (
            scipy.ndimage.gaussian_filter1d(spectra, self.width, axis=1)
            if self.derivative
            else spectra
        )

    def apply(self, X: NDArray) -> NDArray:
        spectra, others = self.spectra(X), np.delete(X, self.channels.positions, axis=1)
        return np.hstack([np.dot(spectra, self.projection), others])

    @property
    def name(self) -> str:
        spectrum = "the SNV spectrum" if self.normalised else "the spectrum"
        return ("", "the first derivative of ", "the second derivative of ")[
            self.derivative
        ] + spectrum


def _band_scales(rows: Dataset, channels: NDArray) -> NDArray:
    """A multiplier for each standardised feature, by marginal likelihood.

    The prior variance is linear between the centres of the bands, which cover the `channels` in
    order. The other features make one more band.
    """
    width, positions = rows.X.shape[1], np.linspace(0, _BANDS - 1, len(channels))
    shares = np.zeros((_BANDS + 1, width))
    shares[-1] = 1
    shares[:, channels] = np.maximum(0, 1 - np.abs(positions - np.arange(_BANDS + 1)[:, None]))
    roots = (rows.all_weights * len(rows) / rows.total_weight) ** 0.5
    X, Y = roots[:, None] * rows.X, roots[:, None] * (rows.Y - rows.Y.mean(axis=0))
    terms = np.array(
        [*((X * share) @ X.T / width for share in shares), _FIRST_ALPHA * np.eye(len(X))]
    )
    precisions = np.r_[np.full(_BANDS + 1, _PRIOR_STD**-2), 0]

    def objective(logs: NDArray) -> tuple[float, NDArray]:
        inverse = KernelInverse.of(np.tensordot(np.exp(logs), terms, 1), 0.0, roots)
        dual, dof = inverse.times(Y), len(X) - 1
        fit = max(float(np.sum(Y * dual)), TINY**0.5)
        value = inverse.log_determinant() + dof * np.log(fit) + precisions @ logs**2
        sensitivity = inverse.dense() - dof / fit * dual @ dual.T
        return value / 2, np.exp(logs) * np.tensordot(terms, sensitivity) / 2 + precisions * logs

    bounds = [(-_BOUND, _BOUND)] * len(terms)
    logs = scipy.optimize.minimize(
        objective, 0 * precisions, jac=True, bounds=bounds, options={"maxfun": 50}
    ).x
    return np.sqrt(np.exp(logs[:-1]) @ shares)


def _fit_spectral(task: Task) -> list[FittedLearner]:
    """Ridge after each preprocessing, and a kernel on the principal components of some."""
    if (channels := _find_channels(task.rows.X, task.encoder)) is None:
        return []
    sample = task.rows.X[:: len(task.rows) // _SAMPLE_ROWS + 1]
    width = max(0.75, _SMOOTHING * len(channels.positions))
    members = [_band_ridge(task, channels)]
    for number, (normalised, derivative) in enumerate(_PREPROCESSINGS):
        step = Preprocessing(channels, normalised, derivative, width, np.ones(()))
        spectra = step.spectra(sample)
        _, values, axes = svd(spectra - spectra.mean(axis=0))
        values = values / len(sample) ** 0.5
        if not values[0] > 1e-9 * np.abs(spectra).max():
            continue
        # The channels keep their relative sizes, and together weigh as they did standardised.
        scale = np.array(spectra.shape[1] ** 0.5 / np.linalg.norm(values))
        if derivative < 2:  # The second amplifies noise, which only the components leave out.
            members += _fit_after(replace(step, projection=scale), RIDGE, task)
        if number < len(EFFORTS[task.effort].kernels) and len(sample) >= _FEWEST_KERNEL_ROWS:
            rank = int(np.sum(values > 1e-6 * values[0]))
            kept = min(_MOST_COMPONENTS, len(sample) // 8 + 1, rank)
            whitening = axes[:, :kept] / values[:kept]
            members += _fit_after(replace(step, projection=whitening), GAUSSIAN_KERNEL, task)
    return members


def _band_ridge(task: Task, channels: Channels) -> FittedLearner:
    """The mean of ridge fits, each with the bands weighted on the rows outside one outer fold."""
    fits, functions, variances = [], [], []
    residuals = np.full((len(task.positions), task.rows.Y.shape[1]), np.nan)
    for outer in task.rounds:
        sample = outer.rows[:: len(outer.rows) // _BAND_ROWS + 1]
        scales = _band_scales(task.rows[sample], channels.positions)
        rows, search = replace(task.rows, X=task.rows.X * scales), AlphaSearch(folds=outer.inside)
        if outer.outside:
            tuned = fit_ridge(rows, AlphaSearch(folds=outer.outside))
            search = replace(search, alpha=tuned.choice.alpha)
        fits.append(fit := fit_ridge(rows, search))
        variances.append(scales**2 / np.mean(scales**2))
        functions.append((scales[:, None] * fit.coef, fit.intercept))
        residuals[outer.validation] = outer.select(residuals_of(fit))
    mean = LinearFunction(*(np.mean(values, axis=0) for values in zip(*functions, strict=True)))
    certificate = worst(fit.certificate for fit in fits)
    settings = (RidgeSettings(None, np.mean(variances, axis=0) ** 0.5),)
    return FittedLearner("ridge on weighted bands", mean, residuals, certificate, settings=settings)


def _fit_after(step: Preprocessing, learner: BaseLearner, task: Task) -> list[FittedLearner]:
    X = step.apply(task.rows.X)
    groups, stationary = (
        np.delete(values, step.channels.positions)
        for values in (task.scale_groups, task.stationary)
    )
    added = X.shape[1] - len(groups)
    preprocessed = replace(
        task,
        rows=replace(task.rows, X=X),
        scale_groups=np.unique(np.r_[np.arange(-added, 0), groups], return_inverse=True)[1],
        stationary=np.r_[np.ones(added, bool), stationary],
    )
    return [
        replace(member.after(step), name=f"{member.name} on {step.name}", path=None, alpha=None)
        for member in learner.fit(preprocessed)
    ]


SPECTRAL = BaseLearner(_fit_spectral, tuning="metric")
