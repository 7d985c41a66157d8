"""A dense network that predicts targets, started from ridge regression."""

import math
from dataclasses import replace

import numpy as np

from shrinkage._core.arrays import Host
from shrinkage._core.folds import Fold, HeldOut
from shrinkage._core.ridge import fit_ridge
from shrinkage._core.rows import Rows
from shrinkage._core.search import Settings
from shrinkage._core.selection import Request
from shrinkage._networks import layout
from shrinkage._networks.examples import Examples, Plan, split
from shrinkage._networks.network import Network, Scaling
from shrinkage._networks.starts import LinearMap, carrying
from shrinkage._networks.strength import NetworkFit, train_searching

_MANY_ROWS = 5000


def usual_hidden(rows: Rows) -> tuple[int, ...]:
    """Wide enough to carry the ridge fit, with units to spare."""
    return (max(128 if rows.repeats < _MANY_ROWS else 256, 2 * rows.Y.shape[1] + 64),) * 2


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
    inputs = Scaling.of(rows.X, rows.weights, each=True, constant=math.inf)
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
    judges, judged = examples.judges, fit.network if fit.gained else start
    held_out = HeldOut(judges, rows.Y[judges] - judged.predict(rows.X[judges].astype(float)))
    return fit if fit.gained else fit.back_to(ridge_on(examples.used)), held_out
