"""Fitting each kind of network, from a linear model as its initial weights.

`fit_predictor` starts from ridge regression, and `fit_dense_autoencoder` from PCA. Each reverts to
that model unless training beats it. `fit_conv_autoencoder` starts from PCA or the identity.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from shrinkage._base.path import PathOptions
from shrinkage._base.predictors import LinearFunction, Standardiser
from shrinkage._data.dataset import Dataset, unlabelled
from shrinkage._data.folds import Fold, HeldOut
from shrinkage._decomposition.pca_solver import RankChoice, fit_pca
from shrinkage._linear.ridge_solver import fit_ridge
from shrinkage._linear.selection import AlphaSearch
from shrinkage._neural.architecture import (
    Layers,
    Network,
    compressing_channels,
    compressing_encoder_decoder,
    dense_encoder_decoder,
    dense_layers,
    image_shape,
    local_encoder_decoder,
    network_scaling,
)
from shrinkage._neural.initialisation import LinearMap, linear_weights
from shrinkage._neural.patches import Limits, blocks, crops
from shrinkage._neural.training import (
    Examples,
    NetworkFit,
    Noise,
    TrainingPlan,
    search_alpha,
    split_examples,
)
from shrinkage._utils.arrays import evenly_spaced

# Rules of thumb, of capacity against time: layers have this width, or twice it from so many rows.
_WIDTH, _MANY_ROWS_TO_PREDICT, _MANY_ROWS_TO_ENCODE = 128, 5000, 2000
# A rule of thumb: this many columns with one range are pixels, and not so by chance.
_FEWEST_PIXELS = 16
# A rule of thumb: the rows for a classifier's start, beyond which ridge costs more than an epoch.
_MOST_TO_START = 10_000
# A rule of thumb: a gain over ridge counts from this many standard errors.
_STANDARD_ERRORS = 1.5

# Rules of thumb for an automatic code: the variance that it keeps, and its greatest lengths.
_VARIANCE_KEPT, _LONGEST_CODE, _LONGEST_DENOISING_CODE = 0.99, 32, 128
# A rule of thumb: an axis with this signal-to-noise ratio helps a network, if hardly a linear map.
_LEAST_SIGNAL_TO_NOISE = 0.25
# The channels of the reference denoiser in docs/networks.md.
DENOISING_CHANNELS = 128, 32
# Rules of thumb: so many blocks of pixels settle their PCA, if they come from enough images.
_MOST_BLOCKS, _FEWEST_IMAGES = 2**16, 200
# Rules of thumb: images of over two crops, or too few to make 50, are cut into 32 × 32 crops.
_CROP_PIXELS, _FEWEST_CROPS = 1024, 50
# Rules of thumb: a limit holds this share and count of the values, in this share of the columns.
_SATURATED_SHARE, _FEWEST_SATURATED, _SATURATED_COLUMNS = 0.005, 20, 0.25


def fit_predictor(
    rows: Dataset,
    hidden: tuple[int, ...] | None,
    activation: str,
    search: PathOptions,
    plan: TrainingPlan,
    fold: Fold | None,
    classes: bool,
) -> tuple[NetworkFit, HeldOut]:
    """A dense network that predicts Y, and its residuals on the validation rows.

    The columns are standardised, and so are the targets unless they are the ±1 of `classes`.
    """
    width, n_targets = rows.X.shape[1], rows.Y.shape[1]
    if hidden is None:  # Wide enough to compute the ridge fit, with units to spare.
        usual = _WIDTH if rows.repeats < _MANY_ROWS_TO_PREDICT else 2 * _WIDTH
        hidden = (max(usual, 2 * n_targets + _WIDTH // 2),) * 2
    inputs = network_scaling(rows.X, rows.weights, not _share_a_range(rows.X), math.inf)
    outputs = Standardiser.identity(n_targets)
    if not classes:
        outputs = network_scaling(rows.Y, rows.weights, per_column=True, if_constant=math.inf)
    Z, Y = inputs.apply(rows.X, np.float32), outputs.apply(rows.Y, np.float32)
    outputs = replace(outputs, scale=np.nan_to_num(outputs.scale, posinf=0))
    examples = split_examples(Z, Y, rows.weights, plan.seed, fold)
    layers = dense_layers([width, *hidden, n_targets], activation)

    def ridge_on(positions: NDArray) -> Network:
        subset = Dataset(Z[positions], Y[positions].astype(float), examples.weights[positions])
        fit = fit_ridge(subset, AlphaSearch())
        bound = np.abs(LinearFunction(fit.coef, fit.intercept).predict(subset.X)).max(axis=0)
        linear = LinearMap(fit.coef, fit.intercept, np.eye(n_targets), np.zeros(n_targets), bound)
        weights = linear_weights([linear], layers, np.random.default_rng(plan.seed))
        return Network(layers, len(layers), *weights, inputs, outputs, ((width,), (n_targets,)))

    # A classifier soon leaves its start behind, so a sample will do. A regressor has to beat it.
    count = len(examples.training)
    initial = ridge_on(
        examples.training[evenly_spaced(count, _MOST_TO_START if classes else count)]
    )
    fit = search_alpha(lambda _: initial, examples, search, plan)
    monitored, improved = examples.monitored, fit.improved(search)
    before, after = (
        rows.Y[monitored] - network.predict(rows.X[monitored].astype(float))
        for network in (initial, fit.network)
    )
    if improved and search.alpha is None and not classes and len(examples.validation):
        power, std = _degree(plan.loss), np.where(outputs.scale > 0, outputs.scale, 1)
        gains = np.sum(np.abs(before / std) ** power - np.abs(after / std) ** power, axis=1)
        improved = _is_significant(gains, examples.weights[monitored])
    if improved:
        return fit, HeldOut(monitored, after)
    return fit.reverted_to(ridge_on(examples.all_rows)), HeldOut(monitored, before)


def _degree(loss: str) -> int:
    return 2 if loss == "l2" else 1


def _share_a_range(X: NDArray) -> bool:
    """As pixels do. Standardising each would blow up those that are rarely lit."""
    ranges = np.ptp(X, axis=0)
    return len(ranges) >= _FEWEST_PIXELS and bool(np.median(ranges) >= 0.99 * ranges.max())


def _is_significant(gains: NDArray, weights: NDArray) -> bool:
    """The best of many checks on a few rows gains a little by luck alone. Repeats count once."""
    gains, inverse = np.unique(gains.astype(np.float32), return_inverse=True)
    shares = np.bincount(inverse, weights) / weights.sum()
    mean = shares @ gains
    return bool(mean > _STANDARD_ERRORS * np.linalg.norm(shares * (gains - mean)))


@dataclass(frozen=True)
class AutoencoderOptions:
    """None leaves `hidden` or `code` to the data. `noise` is in the data's units.

    `scale` standardises each column or channel. Otherwise they share a scale, which leaves the
    objective and the weights as they are in the data's units.
    """

    hidden: tuple[int, ...] | None = None
    code: int | None = None
    activation: str = "relu"
    scale: bool = False
    noise: Noise | None = None


def fit_dense_autoencoder(
    X: NDArray,
    weights: NDArray | None,
    options: AutoencoderOptions,
    search: PathOptions,
    plan: TrainingPlan,
    fold: Fold | None = None,
) -> NetworkFit:
    """Minimise ½‖f(X + N) − X‖² or ‖f(X + N) − X‖₁, plus (α/2) Σ‖W‖²."""
    from shrinkage._neural.trainer import mean_loss

    shape, linear = X.shape[1:], options.activation == "linear"
    scaling, Z, noise, loss_scale = _scaled(X.reshape(len(X), -1), weights, options, plan.loss)
    examples = split_examples(Z, Z, weights, plan.seed, fold, noise)
    if linear and search.alphas is None:  # Only the penalty and the code regularise it.
        search = replace(search, alpha=search.alpha or 0.0)
        examples = replace(examples, training=examples.all_rows, validation=np.zeros(0, int))

    def pca_on(positions: NDArray, code: int | None) -> ShrunkPca:
        return ShrunkPca.of(Z[positions], examples.weights[positions], code, noise, plan.seed)

    pca, hidden = pca_on(examples.training, options.code), options.hidden
    code = options.code or min((pca.auto_code(), *(hidden or ())))
    if hidden is None:
        usual = _WIDTH if len(examples.all_rows) < _MANY_ROWS_TO_ENCODE else 2 * _WIDTH
        hidden = () if linear else (max(usual, 2 * code + usual // 2),) * 2
    if linear and not hidden and plan.loss == "l2" and not (noise and np.ptp(noise.std)):
        plan = replace(plan, epochs=0)  # The initial weights are the optimum.
    encoder, decoder = dense_encoder_decoder(Z.shape[1], hidden, code, options.activation)
    layers, limits = encoder + decoder, None if linear else saturation(X)

    def initial_at(alpha: float, pca: ShrunkPca = pca) -> Network:
        linear_map = pca.linear_map(code, alpha if linear else 0.0, balanced=linear)
        values = linear_weights([linear_map], layers, np.random.default_rng(plan.seed))
        return Network(layers, len(encoder), *values, scaling, scaling, (shape, shape), limits)

    fit = search_alpha(initial_at, examples, search, plan, loss_scale)
    # With a searched alpha and no noise, it must also beat the PCA of all the rows on those rows.
    improved, must_beat_pca = fit.improved(search), search.alpha is None and noise is None
    if not len(examples.validation) or (improved and not must_beat_pca):
        return fit
    baseline = initial_at(fit.alpha / loss_scale, pca_on(examples.all_rows, code))
    if improved and mean_loss(fit.network, examples, plan) < mean_loss(baseline, examples, plan):
        return fit
    return fit.reverted_to(baseline)


def fit_conv_autoencoder(
    X: NDArray,
    weights: NDArray | None,
    options: AutoencoderOptions,
    search: PathOptions,
    plan: TrainingPlan,
    fold: Fold | None = None,
    compress: bool = False,
) -> NetworkFit:
    """To `compress`, it starts from PCA. Otherwise it starts as the identity."""
    shape, rng = X.shape[1:], np.random.default_rng(plan.seed)
    images = X.reshape(len(X), *image_shape(shape))
    scaling, Z, noise, loss_scale = _scaled(images, weights, options, plan.loss)
    area = Z.shape[1] * Z.shape[2]
    if not compress and (area > 2 * _CROP_PIXELS or len(Z) * area <= _FEWEST_CROPS * _CROP_PIXELS):
        Z = crops(Z, _CROP_PIXELS)
        per_image = len(Z) // len(X)
        weights = weights if weights is None else weights.repeat(per_image)
        fold = fold and Fold((per_image * fold.test[:, None] + np.arange(per_image)).ravel())
    examples, activation = split_examples(Z, Z, weights, plan.seed, fold, noise), options.activation
    if compress:
        if (code := options.code) is None:
            rows = examples.training
            code = ShrunkPca.of(Z[rows], examples.weights[rows], None, noise, plan.seed).auto_code()
        hidden = options.hidden or (compressing_channels(Z.shape[1:], code),) * 2
        encoder, decoder = compressing_encoder_decoder(Z.shape[1:], hidden, code, activation)
        stack = _stacked_pca(examples, encoder, plan.seed)
    else:
        hidden = options.hidden or DENOISING_CHANNELS
        encoder, decoder = local_encoder_decoder(Z.shape[1:], hidden, activation)
        stack = [LinearMap.identity(Z.shape[-1], float(max(Z.max(), -Z.min())))]
    layers, limits = encoder + decoder, None if activation == "linear" else saturation(X)
    values = linear_weights(stack, layers, rng)
    shapes = (shape if compress else Z.shape[1:],) * 2
    initial = Network(layers, len(encoder), *values, scaling, scaling, shapes, limits)
    fit = search_alpha(lambda _: initial, examples, search, plan, loss_scale)
    return fit if compress else replace(fit, network=fit.network.resized(shape))


def _stacked_pca(examples: Examples, encoder: Layers, seed: int) -> list[LinearMap]:
    """For each layer, the PCA of the blocks that it takes from the layer before."""
    images, weights = examples.inputs[examples.training], examples.weights[examples.training]
    stack: list[LinearMap] = []
    for layer in encoder:
        if stack:
            images = images @ stack[-1].encoder.astype(np.float32)
            images += stack[-1].shift.astype(np.float32)
        images, units = blocks(images, layer.block), layer.output_shape[0]
        per_image, width = images[0, ..., 0].size, images.shape[3]
        most = max(_MOST_BLOCKS // per_image, _FEWEST_IMAGES)
        some = evenly_spaced(len(images), most) if most < len(images) else slice(None)
        # An activation passes a number on in a pair of units.
        count = units if layer.activation == "linear" else max(units // 2, 1)
        rows = images[some].reshape(-1, width), weights[some].repeat(per_image)
        stack.append(ShrunkPca.of(*rows, count, None, seed).linear_map(count, 0.0, balanced=False))
    return stack


def _scaled(
    X: NDArray, weights: NDArray | None, options: AutoencoderOptions, loss: str
) -> tuple[Standardiser, NDArray, Noise | None, float]:
    """The scaling, the scaled rows and noise, and the ratio of the user's loss to theirs."""
    noise = options.noise
    scaling = network_scaling(X, weights, options.scale, float(np.max(noise.std)) if noise else 1.0)
    if noise:
        limits = noise.limits and scaling.limits(noise.limits)
        noise = replace(noise, std=noise.std / scaling.scale, limits=limits)
    loss_scale = 1.0 if options.scale else float(scaling.scale[0]) ** _degree(loss)
    return scaling, scaling.apply(X, np.float32), noise, loss_scale


def saturation(X: NDArray) -> Limits | None:
    """The least and the greatest value, where data pile up on them, as pixels do on black."""

    def if_saturated(value: float, otherwise: float) -> float:
        counts = np.equal(X, value).sum(axis=0)
        many = counts.sum() >= max(_SATURATED_SHARE * X.size, _FEWEST_SATURATED)
        return value if many and (counts > 0).mean() >= _SATURATED_COLUMNS else otherwise

    low, high = float(X.min()), float(X.max())
    limits = if_saturated(low, -math.inf), if_saturated(high, math.inf)
    return limits if low < high and any(map(math.isfinite, limits)) else None


@dataclass(frozen=True)
class ShrunkPca:
    """The PCA of some rows, and the best linear autoencoder of them under `noise`.

    `axes` is k × d. `values` are the rows' sums of squares σ² along the axes, out of `total`.
    `rank` axes stand above the data's own noise floor.
    """

    mean: NDArray
    axes: NDArray
    values: NDArray
    total: float
    total_weight: float
    n_rows: int
    rank: int
    noise: Noise | None

    @classmethod
    def of(
        cls, Z: NDArray, weights: NDArray | None, most: int | None, noise: Noise | None, seed: int
    ) -> "ShrunkPca":
        Z, most = Z.reshape(len(Z), -1), most or (_LONGEST_DENOISING_CODE if noise else None)
        fit = fit_pca(unlabelled(Z, weights), RankChoice(most and min(most, *Z.shape)), seed=seed)
        axes, values, stats = fit.subspace.components, fit.subspace.values, fit.subspace.stats
        total = float(stats.x_squares.sum())
        return cls(stats.x_mean, axes, values, total, stats.weight, len(Z), fit.rank, noise)

    @property
    def noise_values(self) -> NDArray:
        """The σ² that the noise has along each axis."""
        variances = np.resize(self.noise.std**2 if self.noise else 0.0, len(self.mean))
        return self.total_weight * (self.axes**2 @ variances)

    def gains(self, alpha: float = 0.0) -> NDArray:
        """The factor by which each axis is shrunk: (σ² − α)₊/(σ² + the noise's).

        For noise that the rows already hold, it is the optimal rule of Gavish and Donoho (2017).
        """
        values = np.where(self.values > 0, self.values, np.nan)
        if not (self.noise and self.noise.self_supervised):
            return np.fmax((values - alpha) / (values + self.noise_values), 0)
        fewer, more = sorted((self.n_rows, len(self.mean)))
        ratios, aspect = self.noise_values * more / self.n_rows / values, fewer / more
        squares = (1 - (1 + aspect) * ratios) ** 2 - 4 * aspect * ratios**2
        return np.sqrt(np.fmax(squares, 0)) * (ratios * (1 + aspect**0.5) ** 2 < 1)

    def auto_code(self) -> int:
        if self.noise:
            ratio = _LEAST_SIGNAL_TO_NOISE + (1 if self.noise.self_supervised else 0)
            return max(int((self.values > ratio * self.noise_values).sum()), 1)
        enough = int((np.cumsum(self.values) < _VARIANCE_KEPT * self.total).sum()) + 1
        return max(min(self.rank, enough, _LONGEST_CODE), 1)

    def linear_map(self, code: int, alpha: float, balanced: bool) -> LinearMap:
        """`balanced` layers have the least penalty. Otherwise no code starts dead."""
        axes, gains = self.axes[:code], self.gains(alpha)[:code, None]
        encoder, decoder = (axes * gains**0.5,) * 2 if balanced else (axes, axes * gains)
        std = np.sqrt((self.values + self.noise_values)[:code] / self.total_weight)
        # None of n rows is over √n standard deviations out, and hardly any is over 10.
        bound = min(self.n_rows**0.5, 10) * std
        if balanced:
            padding = (0, code - len(axes))
            encoder, decoder = (np.pad(part, (padding, (0, 0))) for part in (encoder, decoder))
            bound = np.pad(bound, padding)
        return LinearMap(encoder.T, -encoder @ self.mean, decoder, self.mean, bound)
