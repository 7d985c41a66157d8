"""A table model's validation metrics, and whether it beats a constant by more than chance."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import fdtrc, stdtr

from shrinkage._base.losses import RegressionLoss
from shrinkage._tabular.costs import decide
from shrinkage._tabular.curves import ThresholdCurve
from shrinkage._tabular.dependence import intraclass_correlation
from shrinkage._tabular.features import group_sums
from shrinkage._utils.arrays import TINY, reciprocal

# Chosen for legibility: the worst rows that a report lists, and the histogram's bins on each axis.
_WORST, _HISTOGRAM_BINS = 10, 24
# Rules of thumb for the reliability diagram, which trade its detail for the noise in each bin.
_MOST_BINS, _ROWS_PER_BIN = 10, 12
# The gain in log-likelihood that chance gives one column on held-out rows in under 1 table in 100,
# and what it gains for each column by tuning on those rows. Both are from simulations on noise.
_LEAST_GAIN, _TUNED_GAIN = 3.5, 3.0
# The chance allowed that any of a table's useless columns is taken to matter. A rule of thumb.
SIGNIFICANCE = 0.02


def wilson_interval(share: Any, count: Any) -> tuple[Any, Any]:
    """Wilson's 90% interval around a share of so many rows."""
    z2 = 1.645**2 / count
    middle, half = share + z2 / 2, np.sqrt(z2 * (np.abs(share * (1 - share)) + z2 / 4))
    return (middle - half) / (1 + z2), (middle + half) / (1 + z2)


class Member(NamedTuple):
    """One base learner of the ensemble. `loss` is its mean squared held-out error."""

    name: str
    weight: float
    loss: float


@dataclass(frozen=True)
class Predictions:
    """The model's answers for m rows, beside a constant guess.

    truth, predicted and constant (m × t) are target values, or class indicators and probabilities.
    `folds` numbers each row's fold, if rows were held out together. `costs` are those of missing
    each class, if they were given, and `loss` is any other than squared error.
    """

    truth: NDArray
    predicted: NDArray
    constant: NDArray
    weights: NDArray
    folds: NDArray | None = None
    costs: NDArray | None = None
    loss: RegressionLoss | None = None

    @property
    def decisions(self) -> NDArray:
        """The position of the class that `predict` gives each row."""
        return decide(self.predicted, self.costs)

    @property
    def effective_count(self) -> float:
        return float(self.weights.sum() ** 2 / (self.weights @ self.weights))

    def mean(self, values: NDArray) -> NDArray:
        return np.average(values, axis=0, weights=self.weights)

    def worst(self, classes: bool) -> NDArray:
        """The positions of the largest errors, each in units of its target's standard deviation.

        Of classes, those that `predict` gets wrong come first.
        """
        errors, std = self.truth - self.predicted, self.truth.std(axis=0)
        if classes:
            wrong = self.decisions != self.truth.argmax(axis=1)
            return np.lexsort((-(errors * self.truth).sum(axis=1), ~wrong))[:_WORST]
        sizes = (errors * reciprocal(std, std > 0)) ** 2
        return np.argsort(-sizes.sum(axis=1), kind="stable")[:_WORST]


@dataclass(frozen=True)
class Metrics:
    """All that a summary or a figure needs of `Predictions`, with no row in it.

    `errors` has each target's figures. Without `skill`, they are no better than the constant's.
    For classes, `counts` is the confusion matrix of the decisions, and each row of `bins` has a
    mean confidence, its accuracy and its count. `shares` are those of the classes' weight, and the
    `curves` are of the classes that the AUC is of.

    For numbers, `counts` (t × k × k) is a histogram of predictions and true values over the ranges
    in `bins`, and `nine_in_ten` has the 90th percentile of the model's absolute error and of the
    constant's.
    """

    n_rows: int
    effective_rows: float
    skill: bool
    errors: list[dict[str, float]]
    counts: NDArray
    bins: NDArray
    nine_in_ten: tuple[float, ...]
    shares: tuple[float, ...] = ()
    curves: tuple[ThresholdCurve, ...] = ()

    @classmethod
    def of(cls, rows: Predictions, classes: bool, least: float | None = None) -> "Metrics":
        """Skill takes the `least` gain in log-likelihood. With None, errors stand as measured."""
        own, base = (
            _losses(rows.truth, guess, classes) for guess in (rows.predicted, rows.constant)
        )
        loss, baseline = rows.mean(own), rows.mean(base)
        gains = baseline - loss
        if not classes:
            gains = np.log((baseline + TINY) / (loss + 1e-30 * baseline + TINY)) / 2
        count = rows.effective_count
        skill = _beats_constant(gains, base - own, count, rows.folds, least or 0.0)
        # Without skill, no figure may look better than the constant's.
        capped = not skill and least is not None
        if classes:
            errors = _class_errors(rows, float(loss[0]), float(baseline[0]), capped)
            tables, shares = (_confusion(rows), _reliability(rows)), rows.mean(rows.truth).tolist()
            return cls(len(own), count, skill, [errors], *tables, (), tuple(shares), _curves(rows))
        pairs = np.sqrt([np.maximum(loss, capped * baseline), baseline]).T.tolist()
        each = [
            {"rmse": rmse, "constant_rmse": plain, "r2": 1 - (rmse / plain) ** 2 if plain else 0.0}
            for rmse, plain in pairs
        ]
        if rows.loss:
            own_deviance, plain_deviance = (
                _deviance(rows, g) for g in (rows.predicted, rows.constant)
            )
            # In squared error, a few large targets can hide a real gain in deviance.
            skill = skill or _deviance_beats_constant(rows, own_deviance, plain_deviance, least)
            found, plain = float(rows.mean(own_deviance)[0]), float(rows.mean(plain_deviance)[0])
            capped = not skill and least is not None
            each[0] |= {"deviance": max(found, capped * plain), "constant_deviance": plain}
        absolute = np.sqrt(np.column_stack([own[:, 0], base[:, 0]]))
        bounds = np.quantile(absolute, 0.9, axis=0, weights=rows.weights, method="inverted_cdf")
        return cls(len(own), count, skill, each, *_histograms(rows), tuple(bounds.tolist()))


@dataclass(frozen=True)
class ValidationResults:
    """How the model did on rows that it had not seen. `rows` counts the training rows.

    `method` is "rows", "folds", "groups" or "time". The `fingerprint` recognises the training X and
    y. The `held_out` rows, and the table's labels for the worst of them, are never saved.
    """

    method: str
    rows: int
    metrics: Metrics
    fingerprint: tuple[int, ...] = ()
    held_out: Predictions | None = None
    worst_labels: tuple[str, ...] = ()


def required_gain(columns: int, rows: int, tuned: bool) -> float:
    """The log-likelihood to gain over a constant. A model may be `tuned` on its validation rows."""
    return float(_LEAST_GAIN + np.log(columns) + tuned * _TUNED_GAIN * min(columns, rows - 1))


def linear_fit_is_significant(X: NDArray, Y: NDArray) -> bool:
    """By the F-test, which is exact however few the rows."""
    X, Y = X - X.mean(axis=0), Y - Y.mean(axis=0)
    coef, _, rank, _ = np.linalg.lstsq(X, Y)
    if not 0 < rank < len(X) - 1:
        return False
    dof, left = len(X) - 1 - rank, np.sum((Y - X @ coef) ** 2)
    ratio = np.sum((X @ coef) ** 2) / rank / (left / dof + 1e-100)
    return bool(fdtrc(rank, dof, ratio) < SIGNIFICANCE / 2)


def _beats_constant(
    gains: NDArray, savings: NDArray, count: float, folds: NDArray | None, least: float
) -> bool:
    """Whether a model beats a constant on any target, by the `least` gain that counts.

    `gains` are in log-likelihood per row, over `count` rows. `savings` (m × t) are each row's
    loss under the constant less that under the model.
    """
    best, least = gains.argmax(), least + np.log(len(gains))
    if count * gains[best] <= least:
        return False
    if folds is None or np.ptp(folds) == 0:
        return True
    # Rows of one fold are not independent: the folds must agree, or the gain must be larger.
    own, sizes = savings[:, [best]], np.bincount(folds)
    design_effect = 1 + (sizes @ sizes / len(folds) - 1) * intraclass_correlation(own, folds)[0]
    means = group_sums(folds, own)[sizes > 0, 0] / sizes[sizes > 0]
    score = means.mean() * len(means) ** 0.5 / max(means.std(ddof=1), TINY)
    steady = stdtr(len(means) - 1, -score) < SIGNIFICANCE or (len(means) >= 5 and means.min() > 0)
    return bool(steady or count / design_effect * gains[best] > least)


def _deviance(rows: Predictions, guess: NDArray) -> NDArray:
    assert rows.loss is not None
    eta = rows.loss.link(np.maximum(guess, TINY) if rows.loss.log_link else guess)
    return rows.loss.deviance(rows.truth, eta)


def _deviance_beats_constant(
    rows: Predictions, own: NDArray, base: NDArray, least: float | None
) -> bool:
    """The gain in log-likelihood is half that in deviance, over the dispersion."""
    assert rows.loss is not None
    variances = np.maximum(rows.constant, TINY) ** rows.loss.variance_power
    pearson = (rows.truth - rows.constant) ** 2 / variances if rows.loss.log_link else base
    gains = rows.mean(base - own) / (2 * rows.mean(pearson) + TINY)
    return _beats_constant(gains, base - own, rows.effective_count, rows.folds, least or 0.0)


def _losses(truth: NDArray, guess: NDArray, classes: bool) -> NDArray:
    if classes:
        return -np.log(np.maximum((guess * truth).sum(axis=1, keepdims=True), TINY))
    return (guess - truth) ** 2


def _class_errors(
    rows: Predictions, loss: float, baseline: float, capped: bool
) -> dict[str, float]:
    labels, shares = rows.truth.argmax(axis=1), rows.mean(rows.truth)
    wrong, plain = (
        float(rows.mean(guess != labels))
        for guess in (rows.decisions, rows.constant.argmax(axis=1))
    )
    errors = {
        "error_rate": max(wrong, capped * plain) if rows.costs is None else wrong,
        "log_loss": max(loss, capped * baseline),
        "constant_error_rate": plain,
        "constant_log_loss": baseline,
    }
    if rows.costs is not None:
        cost, fixed = (
            float(rows.mean(rows.costs[labels] * (guess != labels)))
            for guess in (rows.decisions, decide(shares[None], rows.costs))
        )
        errors |= {"cost": max(cost, capped * fixed), "constant_cost": fixed}
    if not (positive := _positive_classes(rows)):
        return errors
    from sklearn.metrics import average_precision_score, roc_auc_score

    chance = float(shares[positive].mean())
    for name, score, baseline_score in (
        ("auc", roc_auc_score, 0.5),
        ("average_precision", average_precision_score, chance),
    ):
        each = [
            score(labels == k, rows.predicted[:, k], sample_weight=rows.weights) for k in positive
        ]
        errors[name] = min(float(np.mean(each)), baseline_score if capped else 1.0)
    return errors | {"constant_average_precision": chance}


def _positive_classes(rows: Predictions) -> list[int]:
    """Of two classes, the one that was rarer in training. Of more, all that are present."""
    if len(present := np.flatnonzero(rows.mean(rows.truth)).tolist()) < 2:
        return []
    first, second, *others = rows.mean(rows.constant)
    return present if others else [int(second <= first)]


def _curves(rows: Predictions) -> tuple[ThresholdCurve, ...]:
    return tuple(
        ThresholdCurve.of(k, rows.truth[:, k] > 0, rows.predicted[:, k], rows.weights)
        for k in _positive_classes(rows)
    )


def _confusion(rows: Predictions) -> NDArray:
    counts = np.zeros((rows.truth.shape[1],) * 2, np.int64)
    np.add.at(counts, (rows.truth.argmax(axis=1), rows.decisions), 1)
    return counts


def _reliability(rows: Predictions) -> NDArray:
    confidence = rows.predicted.max(axis=1)
    right = rows.predicted.argmax(axis=1) == rows.truth.argmax(axis=1)
    groups = _confidence_groups(confidence)
    weights = np.bincount(groups, rows.weights)
    stated, observed = (
        np.bincount(groups, rows.weights * x) / weights for x in (confidence, right)
    )
    return np.column_stack([stated, observed, weights**2 / np.bincount(groups, rows.weights**2)])


def _confidence_groups(confidence: NDArray) -> NDArray:
    """Equal steps of confidence, with the sparse ones joined to the next."""
    steps = ((confidence - confidence.min()) / (np.ptp(confidence) or 1.0) * _MOST_BINS).astype(int)
    counts, joined = np.bincount(steps), []
    group = held = 0
    for step, count in enumerate(counts):
        joined.append(group)
        if (held := held + count) >= _ROWS_PER_BIN <= counts[step + 1 :].sum():
            group, held = group + 1, 0
    return np.array(joined)[steps]


def _histograms(rows: Predictions) -> tuple[NDArray, NDArray]:
    both, size = np.array([rows.predicted, rows.truth]), _HISTOGRAM_BINS
    low, high = both.min(axis=(0, 1)), both.max(axis=(0, 1))
    # The margin keeps the least and the greatest target out of the file.
    margin = both.std(axis=(0, 1)) / 10
    low, high = low - margin, high + margin
    cells = ((both - low) * reciprocal(high - low, high > low) * size).astype(int).clip(0, size - 1)
    flat = (np.arange(len(low)) * size + cells[0]) * size + cells[1]
    counts = np.bincount(flat.ravel(), minlength=len(low) * size**2)
    return counts.reshape(-1, size, size).astype(np.int32), np.column_stack([low, high])
