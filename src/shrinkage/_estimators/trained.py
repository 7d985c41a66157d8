"""What every estimator that trains a network shares: its settings, and its results."""

import warnings
from collections.abc import Collection
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from shrinkage._core.penalised.search import Settings
from shrinkage._errors import InputError
from shrinkage._estimators import settings
from shrinkage._estimators.strengths import strength
from shrinkage._networks import require_torch
from shrinkage._networks.examples import Plan, TrainingCurve
from shrinkage._networks.layout import ACTIVATIONS
from shrinkage._networks.network import Network
from shrinkage._networks.strength import NetworkFit

ERRORS = ("l2", "l1")


def device_named(name: Any) -> str:
    require_torch()
    from shrinkage._networks.modules import choose_device

    return choose_device(name)


def interruption(curve: TrainingCurve) -> str:
    return (
        f"Training was interrupted. The best weights so far were kept, those of epoch "
        f"{curve.epochs[curve.best]:.3g}."
    )


class NetworkModel(BaseEstimator):
    hidden: Any
    activation: str
    loss: str
    alpha: Any
    alphas: Any
    epochs: Any
    learning_rate: Any
    batch_size: Any
    device: Any
    random_state: Any

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "history_")

    @property
    def module_(self) -> Any:
        """The torch module, scaling included: a float32 copy on the CPU, made on first use."""
        check_is_fitted(self)
        return self._model.module

    def _plan(self, losses: Collection[str]) -> Plan:
        return Plan(
            settings.one_of("loss", self.loss, losses),
            settings.unless_auto("epochs", self.epochs, settings.whole_number),
            settings.unless_auto("learning_rate", self.learning_rate, settings.number),
            settings.unless_auto("batch_size", self.batch_size, settings.whole_number),
            settings.seed(self.random_state),
            device_named(self.device),
        )

    def _request(self) -> Settings:
        return strength(self.alpha, self.alphas)

    def _activation(self) -> str:
        return settings.one_of("activation", self.activation, ACTIVATIONS)

    def _hidden(self) -> tuple[int, ...] | None:
        if settings.is_auto(self.hidden):
            return None
        sizes = [self.hidden] if isinstance(self.hidden, Integral) else self.hidden
        if not isinstance(sizes, list | tuple | range | np.ndarray):
            raise InputError(
                f'hidden must be "auto" or the layers\' sizes, such as (128, 64), not {sizes!r}.'
            )
        return tuple(settings.whole_number("Each size in hidden", size) for size in sizes)

    def _adopt(self, fit: NetworkFit, hidden: tuple[int, ...]) -> None:
        self._model: Network = fit.network
        self.hidden_, self.alpha_, self.device_ = hidden, fit.alpha, fit.network.device
        if fit.path is not None:
            self.path_ = fit.path
        self.epochs_, self.history_ = float(fit.curve.epochs[-1]), fit.curve
        self.learning_rate_, self.batch_size_ = fit.curve.rate, fit.curve.batch
        if fit.curve.interrupted:
            warnings.warn(interruption(fit.curve), ConvergenceWarning, stacklevel=3)
