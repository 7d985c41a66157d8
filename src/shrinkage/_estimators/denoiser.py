"""The model behind `shrinkage denoise`."""

import warnings
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted, validate_data

from shrinkage._core.arrays import Host
from shrinkage._core.clipping import Limits
from shrinkage._errors import DataWarning, InputError
from shrinkage._estimators import settings
from shrinkage._estimators.fitting import forget
from shrinkage._estimators.supervised import FLOATS
from shrinkage._estimators.trained import device_named, interruption
from shrinkage._networks.autoencoding import saturation
from shrinkage._networks.denoising import FEWEST_EXAMPLES, examples_of, fit_denoiser
from shrinkage._networks.examples import Plan

# Operations for each network.
_WORK = {"quick": 4e11, "normal": 3e12, "thorough": 2e13}
_USUAL_CHANGE = 0.7, 1.4
_PURE_NOISE = 0.95


class Denoiser(BaseEstimator):
    """A blend of linear filters and autoencoders, for white Gaussian noise.

    `layout` says what X holds: "pictures", a signal in each of its "rows" or "columns", or "cells"
    with no order. Columns that are signals or cells each have their own `noise_`.
    """

    def __init__(
        self,
        layout: str = "rows",
        noise: Any = "auto",
        *,
        effort: str = "normal",
        device: Any = "auto",
    ) -> None:
        self.layout = layout
        self.noise = noise
        self.effort = effort
        self.device = device

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "noise_")

    def fit(self, X: Any, clean: Any = None, limits: Limits | None = None) -> Self:
        """`clean` holds other data of the same kind. `limits` are those of a pixel."""
        forget(self)
        known = settings.unless_auto("noise", self.noise, settings.number)
        work = _WORK[settings.one_of("effort", self.effort, _WORK)]
        plan = Plan(device=device_named(self.device), work=work)
        noisy, self.notes_ = self._as_pictures(self._read(X, reset=True)), list[str]()
        self._shape = noisy.shape[1:]
        if clean is not None:
            clean = self._as_pictures(check_array(clean, dtype=FLOATS, allow_nd=True))
            if 2 * clean.size < noisy.size and len(examples_of(clean)) < FEWEST_EXAMPLES:
                self.notes_.append("The clean examples are too few to learn from, and are unused.")
                clean = None
        fit = fit_denoiser(noisy, clean, known, limits or self._piled_limits(noisy), plan)
        self._model, self.curves_, self.gain_ = fit.denoising, fit.curves, fit.gain
        self.members_ = dict(zip(self._model.names, self._model.weights, strict=True))
        self.notes_ += [interruption(curve) for curve in fit.curves.values() if curve.interrupted]
        if not self.members_:
            self.notes_.append("No noise could be told from the signal, so nothing is changed.")
        elif self._model.limits is None and self._model.deviation.min() > _PURE_NOISE:
            self.notes_.append("The data look like noise alone, so little but their mean is left.")
        self.noise_ = self._model.deviation * self._model.scaling.spread
        return self

    def denoise(self, X: Any) -> Host:
        """In the shape and the units of X. It warns if X is unlike what the model was made for."""
        check_is_fitted(self)
        X = self._read(X, reset=False)
        pictures, model = self._as_pictures(X), self._model
        if pictures.shape[1:] != self._shape and not (
            model.is_local and pictures.shape[3] == self._shape[2]
        ):
            raise InputError(
                f"These are {_described(pictures.shape[1:])}, but the model was made for "
                f"{_described(self._shape)}."
            )
        result, change = model.predict(pictures)
        if model.members and not _USUAL_CHANGE[0] < change / model.usual_change < _USUAL_CHANGE[1]:
            warnings.warn(
                f"The model changes these data {change / model.usual_change:.2g} times as much as "
                "those it learnt from, so their noise or their signal is of another kind. Check "
                "the result, or run shrinkage denoise on them alone.",
                DataWarning,
                stacklevel=2,
            )
        return result.reshape(X.shape)

    def _read(self, X: Any, reset: bool) -> Host:
        if self.layout != "pictures":
            return validate_data(self, X, reset=reset, dtype=FLOATS)
        X = check_array(X, dtype=FLOATS, allow_nd=True)
        if X.ndim not in (3, 4):
            raise InputError(f"X must hold pictures, with any channels last, not {X.shape}.")
        if reset:
            self.n_features_in_ = X[0].size
        return X

    def _as_pictures(self, X: Host) -> Host:
        if self.layout == "pictures":
            return X.reshape(*X.shape[:3], -1)
        views = {"rows": X[:, None, :, None], "columns": X[None, None], "cells": X[:, None, None]}
        return views[settings.one_of("layout", self.layout, views)]

    def _piled_limits(self, pictures: Host) -> Limits | None:
        ends = saturation(pictures) if pictures.shape[3] == 1 else None
        if ends is None:
            return None
        piles = " and ".join(f"{end:g}" for end in ends if np.isfinite(end))
        self.notes_.append(f"Many values are exactly {piles}: the noise is taken as clipped there.")
        low, high = float(pictures.min()), float(pictures.max())
        return max(ends[0], low - 10 * (high - low)), min(ends[1], high + 10 * (high - low))


def _described(shape: tuple[int, ...]) -> str:
    return f"{shape[1]} × {shape[0]} {'grey' if shape[2] == 1 else 'colour'} pictures"
