"""A logarithmic scale for a skewed target, on which effects that multiply become sums."""

from dataclasses import dataclass, replace

import numpy as np

from shrinkage._core.base.arrays import Host
from shrinkage._core.linear.predictors import Predictor

_SKEWED = 1.0
# The log's origin lies this share of the way from the least value to the mean, below the least.
_OFFSET = 0.2


@dataclass(frozen=True)
class LogScale:
    """log(sign · (y − origin)). Going back, `factor` makes up for the mean that a log loses."""

    sign: float
    origin: float
    highest: float
    factor: float = 1.0

    @classmethod
    def of(cls, Y: Host) -> "LogScale | None":
        """None unless there is a single target, and it is skewed."""
        centred = Y - Y.mean()
        skew = float(np.mean(centred**3))
        if Y.shape[1] > 1 or abs(skew) <= _SKEWED * np.mean(centred**2) ** 1.5:
            return None
        rising = np.sign(skew) * Y
        origin = float(rising.min() - _OFFSET * (rising.mean() - rising.min()))
        highest = float(np.log(2 * (rising.max() - origin)))
        return cls(float(np.sign(skew)), float(np.sign(skew)) * origin, highest)

    def logs(self, Y: Host) -> Host:
        return np.log(self.sign * (Y - self.origin))

    def restore(self, logs: Host) -> Host:
        return self.origin + self.sign * self.factor * np.exp(np.minimum(logs, self.highest))

    def calibrated(self, logs: Host, Y: Host, weights: Host) -> "LogScale":
        """With the factor at which these held-out predictions have the targets' mean.

        Their mean error in logs is taken off first: it would be a peek at a later period's level.
        """
        logs = logs + np.average(self.logs(Y) - logs, axis=0, weights=weights)
        shares = weights @ (Y - self.origin) / (weights @ (self.restore(logs) - self.origin))
        return replace(self, factor=self.factor * float(shares[0]))


@dataclass(frozen=True)
class OnLogScale:
    scale: LogScale
    inner: Predictor

    def predict(self, X: Host) -> Host:
        return self.scale.restore(self.inner.predict(X))
