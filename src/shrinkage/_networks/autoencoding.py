"""Networks that rebuild their rows: ½‖f(X + N) − X‖² or ‖f(X + N) − X‖₁, + (α/2) Σ‖W‖²."""

import math
from dataclasses import dataclass, replace

import numpy as np

from shrinkage._core.base.arrays import Host
from shrinkage._core.data.folds import Fold
from shrinkage._core.penalised.search import Settings
from shrinkage._core.pictures.clipping import Limits
from shrinkage._core.pictures.patches import pieces
from shrinkage._networks import layout
from shrinkage._networks.examples import Examples, Noise, Plan, split
from shrinkage._networks.linear_code import Principal
from shrinkage._networks.network import Network, Scaling
from shrinkage._networks.starts import LinearMap, carrying, random_weights
from shrinkage._networks.strength import NetworkFit, train_searching

_MANY_ROWS = 2000
_REFERENCE_CHANNELS, _HALVING_CHANNELS = (128, 32), (32, 64)
# Data saturate if this share of the cells, at this share of the places in a row, sit on a limit.
_SATURATED_CELLS, _SATURATED_PLACES = 0.005, 0.25
# Larger pictures and longer signals are cut into pieces to train on.
_PIECE_PIXELS = 1024


@dataclass(frozen=True)
class Recipe:
    """None leaves `hidden` or `code` to the data. `noise` is in the data's units.

    `scale` standardises each column or channel. Otherwise they share a scale, which leaves the
    objective and the weights as they are in the data's units.
    """

    hidden: tuple[int, ...] | None = None
    code: int | None = None
    activation: str = "relu"
    scale: bool = False
    noise: Noise | None = None


def saturation(X: Host) -> Limits | None:
    """The least and the greatest value, where data pile up on them, as pixels do on black."""

    def piled(value: float, otherwise: float) -> float:
        counts = np.equal(X, value).sum(axis=0)
        many = counts.sum() >= max(_SATURATED_CELLS * X.size, 20)
        return value if many and (counts > 0).mean() >= _SATURATED_PLACES else otherwise

    low, high = float(X.min()), float(X.max())
    limits = piled(low, -math.inf), piled(high, math.inf)
    return limits if low < high and any(map(math.isfinite, limits)) else None


def _scaled(X: Host, weights: Host | None, recipe: Recipe) -> tuple[Scaling, Host, Noise | None]:
    noise = recipe.noise
    scaling = Scaling.of(X, weights, recipe.scale, float(np.max(noise.deviation)) if noise else 1.0)
    if noise:
        limits = noise.limits and scaling.limits(noise.limits)
        noise = replace(noise, deviation=noise.deviation / scaling.spread, limits=limits)
    return scaling, scaling.apply(X), noise


def _unit(scaling: Scaling, recipe: Recipe, plan: Plan) -> float:
    """The loss in the data's units, over the loss of the scaled rows."""
    return 1.0 if recipe.scale else float(scaling.spread[0]) ** (2 if plan.loss == "l2" else 1)


def _limits(X: Host, recipe: Recipe) -> Limits | None:
    return None if recipe.activation == "linear" else saturation(X)


def fit_dense(
    X: Host,
    weights: Host | None,
    recipe: Recipe,
    request: Settings,
    plan: Plan,
    fold: Fold | None = None,
) -> NetworkFit:
    """It starts from the best linear map, and returns to that unless it does better."""
    from shrinkage._networks.trainer import mean_loss

    shape, linear = X.shape[1:], recipe.activation == "linear"
    scaling, Z, noise = _scaled(X.reshape(len(X), -1), weights, recipe)
    examples = Examples(Z, Z, *split([Z], weights, plan.seed, fold), noise)
    if linear and request.alphas is None:  # The penalty and the code are all that restrain it.
        request = replace(request, alpha=request.alpha or 0.0)
        examples = replace(examples, training=examples.used, held_out=examples.used[:0])
    principal = Principal.of(examples, examples.training, recipe.code, plan.seed)
    hidden = recipe.hidden
    code = recipe.code or min((principal.usual_code(noise), *(hidden or ())))
    if hidden is None:
        usual = 128 if len(examples.used) < _MANY_ROWS else 256
        hidden = () if linear else (max(usual, 2 * code + usual // 2),) * 2
    if linear and not hidden and plan.loss == "l2" and not (noise and np.ptp(noise.deviation)):
        plan = replace(plan, epochs=0)  # The start is the optimum.
    encoder, decoder = layout.dense_halves(Z.shape[1], hidden, code, recipe.activation)
    layers, limits, unit = encoder + decoder, _limits(X, recipe), _unit(scaling, recipe, plan)

    def start_at(alpha: float, principal: Principal = principal) -> Network:
        carried = principal.linear_map(code, alpha if linear else 0.0, noise, balanced=linear)
        values = carrying(carried, layers, np.random.default_rng(plan.seed))
        return Network(layers, len(encoder), *values, scaling, scaling, (shape, shape), limits)

    fit = train_searching(start_at, examples, request, plan, unit)
    beaten, compared = fit.gained, request.alpha is None and noise is None
    if not len(examples.held_out) or (beaten and not compared):
        return fit
    whole = start_at(fit.alpha / unit, Principal.of(examples, examples.used, code, plan.seed))
    if beaten:
        own, linear_loss = (mean_loss(net, examples, plan) for net in (fit.network, whole))
        beaten = own < linear_loss
    return fit if beaten else fit.back_to(whole)


def fit_convolutional(
    X: Host,
    weights: Host | None,
    recipe: Recipe,
    request: Settings,
    plan: Plan,
    compress: bool,
    fold: Fold | None = None,
) -> NetworkFit:
    """Unless it is to `compress`, it keeps the picture's size throughout, and starts as a copy."""
    shape, rng = X.shape[1:], np.random.default_rng(plan.seed)
    scaling, Z, noise = _scaled(X.reshape(len(X), *layout.as_picture(shape)), weights, recipe)
    area = Z.shape[1] * Z.shape[2]
    if not compress and (area > 2 * _PIECE_PIXELS or len(Z) * area <= 50 * _PIECE_PIXELS):
        Z = pieces(Z, _PIECE_PIXELS)
        each = len(Z) // len(X)
        weights = weights if weights is None else weights.repeat(each)
        fold = fold and Fold((each * fold.test[:, None] + np.arange(each)).ravel())
    examples = Examples(Z, Z, *split([Z], weights, plan.seed, fold), noise)
    code = recipe.code
    if compress and code is None:
        code = Principal.of(examples, examples.training, None, plan.seed).usual_code(noise)
    hidden = recipe.hidden or (_HALVING_CHANNELS if compress else _REFERENCE_CHANNELS)
    encoder, decoder = layout.convolutional_halves(Z.shape[1:], hidden, code, recipe.activation)
    layers = encoder + decoder
    copy = LinearMap.identity(Z.shape[-1], float(max(Z.max(), -Z.min())))
    values = random_weights(layers, rng) if compress else carrying(copy, layers, rng)
    shapes = (shape if compress else Z.shape[1:],) * 2
    start = Network(layers, len(encoder), *values, scaling, scaling, shapes, _limits(X, recipe))
    fit = train_searching(lambda _: start, examples, request, plan, _unit(scaling, recipe, plan))
    return fit if compress else replace(fit, network=fit.network.resized(shape))
