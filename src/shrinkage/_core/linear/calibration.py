"""Class probabilities from scores."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_softmax

from shrinkage._core.base.arrays import Host

# Logs of the sharpness and the power, and the knee, of the link that merely clips and normalises.
_PLAIN = np.array([np.log(20.0), 0.0, 0.0])
# The same of a link that is nearly a softmax, which suits scores that do not estimate indicators.
_GENTLE = np.array([0.0, 0.7, 1.5])
_PRIOR_PRECISION = np.array([0.25, 0.25, 2.0])
_MOST_SCORES = 200_000


def _log_softplus(values: Host) -> tuple[Host, Host]:
    """log log(1 + eᵛ) and its derivative."""
    bounded = np.maximum(values, -30)
    softplus = np.logaddexp(0, bounded)
    return np.log(softplus) + values - bounded, expit(bounded) / softplus


@dataclass(frozen=True)
class Link:
    """p ∝ softplus(sharpness · (score − knee))^power, for scores that estimate class indicators.

    It spans clipping (right for rare classes) and softmax (right for separable ones). Every class
    gets the same increasing function, so the likeliest class is the one with the highest score.
    """

    sharpness: float = 20.0
    power: float = 1.0
    knee: float = 0.0

    def probabilities(self, scores: Host) -> Host:
        logs = _log_softplus(self.sharpness * (scores - self.knee))[0]
        return np.exp(log_softmax(self.power * logs, axis=1))


# Far below its knee the link is the softmax, which for two classes is the logistic function.
SOFTMAX = Link(1.0, 1.0, 1e3)


def indicators(decisions: Host) -> Host:
    """From the ±1 scale, with one column for two classes, to a 0-or-1 column for each class."""
    return (np.hstack([-decisions, decisions]) if decisions.shape[1] == 1 else decisions) / 2 + 0.5


def calibrate_any_scale(scores: Host, labels: Host, weights: Host) -> Link:
    """`calibrate`, for scores that lie around ½ but may spread any distance from it."""
    size = float(np.average(np.abs(2 * scores - 1).mean(axis=1), weights=weights)) or 1.0
    link = calibrate((scores - 0.5) / size + 0.5, labels, weights, _GENTLE)
    return Link(link.sharpness / size, link.power, 0.5 + size * (link.knee - 0.5))


def calibrate(scores: Host, labels: Host, weights: Host, prior: Host = _PLAIN) -> Link:
    """The link of least log loss on held-out scores (m × c), with weights that count rows."""
    classes, stride = scores.shape[1], scores.size // _MOST_SCORES + 1
    if stride > 1:  # Three settings need no more. Sorted, every class keeps its share of the rows.
        some = np.argsort(labels, kind="stable")[::stride]
        scores, labels, weights = scores[some], labels[some], weights[some]
    # One imagined row of no particular class keeps separable data from giving certainty.
    doubt = 1 / (weights.sum() + 1)
    truth = (1 - doubt) * np.eye(classes)[labels] + doubt / classes

    def objective(variables: Host) -> tuple[float, Host]:
        sharpness, power, knee = np.exp(variables[0]), np.exp(variables[1]), variables[2]
        stretched = sharpness * (scores - knee)
        logs, slopes = _log_softplus(stretched)
        log_probabilities = log_softmax(power * logs, axis=1)
        excess = power * weights[:, None] * (np.exp(log_probabilities) - truth)
        gradient = np.array(
            [
                np.sum(excess * slopes * stretched),
                np.sum(excess * logs),
                -sharpness * np.sum(excess * slopes),
            ]
        )
        pull = _PRIOR_PRECISION * (variables - prior)
        loss = pull @ (variables - prior) / 2 - weights @ np.sum(truth * log_probabilities, axis=1)
        return loss * doubt, (gradient + pull) * doubt

    best = minimize(
        objective,
        prior,
        jac=True,
        method="L-BFGS-B",
        bounds=[(-5, 7), (-5, 5), (-2, 2)],
        options={"ftol": 1e-14, "gtol": 1e-10, "maxfun": 100},
    ).x
    return Link(float(np.exp(best[0])), float(np.exp(best[1])), float(best[2]))
