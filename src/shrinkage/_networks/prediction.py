"""A dense network that predicts targets, started from ridge regression."""

import math
from dataclasses import replace

import numpy as np

from shrinkage._core.base.arrays import Host
from shrinkage._core.data.folds import Fold, HeldOut
from shrinkage._core.data.rows import Rows
from shrinkage._core.linear.ridge import fit_ridge
from shrinkage._core.linear.selection import Request
from shrinkage._core.penalised.search import Settings
from shrinkage._networks import layout
from shrinkage._networks.examples import Examples, Plan, split
from shrinkage._networks.network import Network, Scaling
from shrinkage._networks.starts import LinearMap, carrying
from shrinkage._networks.strength import NetworkFit, train_searching

_MANY_ROWS, _FEWEST_ALIKE = 5000, 16
_STANDARD_ERRORS = 1.5


def usual_hidden(rows: Rows) -> tuple[int, ...]:
    """Wide enough to carry the ridge fit, with units to spare."""
    return (max(128 if rows.repeats < _MANY_ROWS else 256, 2 * rows.Y.shape[1] + 64),) * 2


def _share_a_range(X: Host) -> bool:
    """As pixels do. Standardising each would blow up those that are rarely lit."""
    ranges = np.ptp(X, axis=0)
    return len(ranges) >= _FEWEST_ALIKE and bool(np.median(ranges) >= 0.99 * ranges.max())


def fit_predictor(
    rows: Rows,
    hidden: tuple[int, ...],
    activation: str,
    request: Settings,
    plan: Plan,
    fold: Fold | None,
    signs: bool,
) -> tuple[NetworkFit, HeldOut]:
    """Columns are standardised, and so are the targets unless they are `signs`."""
    width, targets = rows.X.shape[1], rows.Y.shape[1]
    inputs = Scaling.of(rows.X, rows.weights, each=not _share_a_range(rows.X), constant=math.inf)
    outputs = Scaling(np.zeros(targets), np.ones(targets))
    if not signs:
        outputs = Scaling.of(rows.Y, rows.weights, each=True, constant=math.inf)
    Z, Y = inputs.apply(rows.X), outputs.apply(rows.Y)
    outputs = replace(outputs, spread=np.nan_to_num(outputs.spread, posinf=0))
    examples = Examples(Z, Y, *split([Z, Y], rows.weights, plan.seed, fold))
    layers = layout.dense([width, *hidden, targets], activation)

    def ridge_on(positions: Host) -> Network:
        some = Rows(Z[positions], Y[positions].astype(float), examples.weights[positions])
        fit, unit = fit_ridge(some, Request()), np.eye(targets)
        extent = np.abs(some.X @ fit.coef + fit.intercept).max(axis=0)
        linear = LinearMap(fit.coef, fit.intercept, unit, np.zeros(targets), extent)
        weights = carrying(linear, layers, np.random.default_rng(plan.seed))
        return Network(layers, len(layers), *weights, inputs, outputs, ((width,), (targets,)))

    start = ridge_on(examples.training)
    fit = train_searching(lambda alpha: start, examples, request, plan)
    judges, gained = examples.judges, fit.gained
    linear, own = (
        rows.Y[judges] - network.predict(rows.X[judges].astype(float))
        for network in (start, fit.network)
    )
    if gained and request.alpha is None and not signs and len(examples.held_out):
        power = 2 if plan.loss == "l2" else 1
        units = np.where(outputs.spread > 0, outputs.spread, 1)
        gains = np.sum(np.abs(linear / units) ** power - np.abs(own / units) ** power, axis=1)
        gained = _is_clear(gains, examples.weights[judges])
    kept = fit if gained else fit.back_to(ridge_on(examples.used))
    return kept, HeldOut(judges, own if gained else linear)


def _is_clear(gains: Host, weights: Host) -> bool:
    """The best of many checks on a few rows gains a little by luck alone."""
    gains, places = np.unique(gains.astype(np.float32), return_inverse=True)  # Repeats count once.
    shares = np.bincount(places, weights) / weights.sum()
    mean = shares @ gains
    return bool(mean > _STANDARD_ERRORS * np.linalg.norm(shares * (gains - mean)))
