"""How a network is trained: the validation split, the schedule, and the search for alpha.

`search_alpha` is the entry point. The loop itself needs torch, and is in `trainer`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from shrinkage._base.path import PathOptions, RegularisationPath
from shrinkage._data.folds import Fold
from shrinkage._neural.architecture import Network
from shrinkage._utils.arrays import TINY, row_blocks

# For scaled rows, the best alpha is about the noise's variance over a weight's, whatever n is.
DEFAULT_ALPHA = 0.1
# Rules of thumb, as each trial is a whole training run: up to three decades, while each gains 1%.
_ALPHA_FACTOR, _MOST_ALPHA_STEPS, _LOSS_RATIO_TO_CONTINUE = 10.0, 3, 0.99

# Rules of thumb: fewer rows cannot spare any for validation, and more would slow each check.
_FEWEST_TO_SPLIT, _MOST_VALIDATION_ROWS = 10, 2000
# Rules of thumb: rows are discrete cases if this few differ, or if inputs recur with new targets.
_FEWEST_DISTINCT_ROWS, _DISTINCT_INPUT_SHARE = 30, 0.9
# Whole-number weights become repeats up to this total, a rule of thumb that bounds an epoch's cost.
_MOST_REPEATED_ROWS = 100_000

# Rules of thumb: the least training whatever it costs, and amounts beyond which little is gained.
_FEWEST_STEPS, _AMPLE_STEPS, _AMPLE_EPOCHS = 300, 3000, 100
# Rules of thumb: the share of steps in which the rate decays, and the checks that make a plateau.
_DECAY_SHARE, _PATIENCE = 0.4, 10
# Rough costs in floating-point operations: the interpreter's for a layer, Adam's for a weight.
_FLOPS_PER_LAYER, _FLOPS_PER_WEIGHT = 1e7, 100
# Rules of thumb: larger batches use the processor better, and smaller ones allow more steps.
_USUAL_BATCH, _LARGEST_BATCH, _MULTIPLICATIONS_PER_BATCH = 64, 256, 3e8
# Rules of thumb: the learning rate is the first over √width, and at most the second.
_RATE_AT_UNIT_WIDTH, _HIGHEST_RATE = 0.05, 1e-2
# A rule of thumb: a training loss below this share of the validation loss is overfitting.
_OVERFITTING_RATIO = 0.8
# Rules of thumb: input noise can reach the columns' own size in three checks.
_FIRST_NOISE, _MOST_NOISE_GROWTH = 0.3, 1.5
# Noise puts off the plateau, for ever smaller gains. Rules of thumb: training then takes these
# epochs, or this many times as long as the network took to overfit.
_AMPLE_NOISY_EPOCHS, _TIMES_TO_OVERFIT = 20, 3


@dataclass(frozen=True)
class TrainingPlan:
    """None leaves an option to the schedule, which then spends about `flops` operations.

    `input_noise` is a standard deviation, which None adapts to the overfitting. It regularises, so
    validation rows do not get it, as they do the `Noise` of a denoiser.
    """

    loss: str = "l2"
    epochs: int | None = None
    learning_rate: float | None = None
    batch_size: int | None = None
    seed: int = 0
    device: str = "cpu"
    flops: float = 5e12  # A minute or two on two cores.
    input_noise: float | None = 0.0


@dataclass(frozen=True)
class Noise:
    """Gaussian noise N, drawn afresh for each input, which is then clipped to any `limits`.

    If it is `self_supervised`, the rows y hold such noise already and no clean ones exist. The
    input y + aN and the target y − N/a then have independent errors, so the loss is that against
    the clean row, plus a constant (Recorrupted-to-Recorrupted: Pang et al., 2021).
    """

    std: NDArray
    self_supervised: bool = False
    limits: tuple[NDArray, NDArray] | None = None


@dataclass(frozen=True)
class Examples:
    """Scaled float32 rows, and the positions of the training and the validation rows among them."""

    inputs: NDArray
    targets: NDArray
    weights: NDArray
    training: NDArray
    validation: NDArray
    noise: Noise | None = None

    @property
    def all_rows(self) -> NDArray:
        return np.r_[self.training, self.validation]

    @property
    def monitored(self) -> NDArray:
        """The rows whose loss decides when to stop, and which weights to keep."""
        return self.validation if len(self.validation) else self.training


def split_examples(
    inputs: NDArray,
    targets: NDArray,
    weights: NDArray | None,
    seed: int,
    fold: Fold | None,
    noise: Noise | None = None,
) -> Examples:
    """The validation rows are those of the `fold`, or else a random sample.

    The result does not depend on the rows' order, and whole-number weights become repeats, so that
    they act just as repeated rows do.
    """
    count, rng = len(inputs), np.random.default_rng(seed)
    keys = input_keys = _row_keys(inputs, rng)
    if targets is not inputs:
        keys = input_keys + _row_keys(targets, rng)
    order = np.argsort(keys, kind="stable")
    weights = np.ones(count) if weights is None else weights
    if weights.sum() <= _MOST_REPEATED_ROWS and (weights == weights.round()).all():
        order, weights = order.repeat(weights[order].astype(int)), np.ones(count)
    if fold is None:
        order = rng.permutation(order)
        is_validation = _sample_validation(keys[order], len(np.unique(input_keys)), rng)
        is_training = ~is_validation
    else:
        is_training = np.isin(order, fold.training_rows(count))
        is_validation = np.isin(order, fold.test)
    return Examples(inputs, targets, weights, order[is_training], order[is_validation], noise)


def _row_keys(rows: NDArray, rng: np.random.Generator) -> NDArray:
    """A random projection of each row, which is the same for equal rows wherever they stand."""
    rows = rows.reshape(len(rows), -1)
    direction = rng.standard_normal(rows.shape[1])
    blocks = row_blocks(*rows.shape, fewest=1)
    return np.concatenate([(rows[block] * direction).sum(axis=1) for block in blocks])


def _sample_validation(keys: NDArray, distinct_inputs: int, rng: np.random.Generator) -> NDArray:
    """A mask of a tenth of the rows or, of a small dataset, a fifth."""
    _, groups, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    # Duplicates stay together, unless they are the real repeats of a few discrete cases.
    if len(sizes) < _FEWEST_DISTINCT_ROWS or distinct_inputs < _DISTINCT_INPUT_SHARE * len(sizes):
        groups, sizes = np.arange(len(keys)), np.ones(len(keys), int)
    total = len(sizes)
    wanted = max(total // 10, min(total // 5, 200)) if total >= _FEWEST_TO_SPLIT else 0
    small = np.flatnonzero(sizes <= max(len(keys) / 10, 1))
    return np.isin(groups, rng.permutation(small)[: min(wanted, _MOST_VALIDATION_ROWS)])


@dataclass
class RateSchedule:
    """The learning rate warms up, holds while the objective falls, and then decays to 0.

    Times are in steps, each of which costs `flops`. A plateau brings the decay forward. Each layer
    has its share of the rate in `shares`.
    """

    batch_size: int
    per_epoch: int
    flops: float
    peak_rate: float
    shares: tuple[float, ...]
    check_interval: int
    warmup: int
    decay_start: int
    last: int
    best_objective: float = math.inf
    best_step: int = 0

    @classmethod
    def of(cls, network: Network, examples: Examples, plan: TrainingPlan) -> "RateSchedule":
        count, layers = len(examples.training), network.layers
        products = sum(layer.multiplications for layer in layers)
        weights = sum(math.prod(layer.weight_shape) for layer in layers)
        affordable = max(int(_MULTIPLICATIONS_PER_BATCH / products), 4)
        batch = min(max(count // 30, _USUAL_BATCH), _LARGEST_BATCH, affordable)
        batch = min(plan.batch_size or batch, count)
        per_epoch = -(-count // batch)
        # Each multiplication has an addition, and the backward pass costs two forward ones.
        flops = 6 * products * batch + _FLOPS_PER_WEIGHT * weights + _FLOPS_PER_LAYER * len(layers)
        last = min(max(_AMPLE_EPOCHS * per_epoch, _AMPLE_STEPS), int(plan.flops / flops))
        last = max(last, _FEWEST_STEPS) if plan.epochs is None else plan.epochs * per_epoch
        # Checks come often, but cost no more than about a tenth of the training.
        interval = max(min(per_epoch, last // 50), 3 * len(examples.validation) // batch, 10)
        if per_epoch <= 2 * interval:
            interval = per_epoch * max(min(round(interval / per_epoch), last // per_epoch // 20), 1)
        widest = max(layer.output_shape[0] for layer in layers[:-1] or layers)
        # A dense layer over feature maps is wider than their channels, by their area.
        areas = [math.prod(layer.block) if layer.kind == "dense" else 1 for layer in layers]
        shares = tuple(area**-0.5 for area in areas)
        # Noise in the inputs is noise in the gradients, which asks for shorter steps.
        slowing = 2 if examples.noise else 1 + (plan.input_noise or 0)
        rate = _RATE_AT_UNIT_WIDTH / slowing / widest**0.5
        rate = plan.learning_rate or min(rate, _HIGHEST_RATE)
        warmup, decay_start = max(min(last // 20, 200), 1), int((1 - _DECAY_SHARE) * last)
        return cls(batch, per_epoch, flops, rate, shares, interval, warmup, decay_start, last)

    def checks_at(self, step: int) -> bool:
        return step % self.check_interval == 0 or step == self.last

    def rate_at(self, step: int) -> float:
        remaining = (self.last + 1 - step) / (self.last + 1 - self.decay_start)
        return self.peak_rate * min(step / self.warmup, remaining, 1.0)

    def observe(self, step: int, objective: float) -> None:
        """Record a check. Step 0 is not one: training may leave a good start before it beats it."""
        if objective < self.best_objective or step <= self.warmup:
            self.best_objective, self.best_step = objective, step
        patience = max(_PATIENCE * self.check_interval, step / 3)
        if step < self.decay_start and step - self.best_step >= patience:
            self.decay_start, self.last = step, int(step / (1 - _DECAY_SHARE))

    def shorten_for_noise(self, step: int) -> None:
        """Record that the network began to overfit, and to get input noise, at this step."""
        ample = max(_AMPLE_NOISY_EPOCHS * self.per_epoch, _AMPLE_STEPS, _TIMES_TO_OVERFIT * step)
        if ample < self.last:
            self.decay_start, self.last = int((1 - _DECAY_SHARE) * ample), ample


def adapted_noise(std: float, training_loss: float, validation_loss: float) -> float:
    """Once the network overfits, input noise makes the training rows as hard as held-out ones."""
    if std == 0:
        return _FIRST_NOISE if training_loss < _OVERFITTING_RATIO * validation_loss else 0.0
    return std * min((validation_loss / max(training_loss, TINY)) ** 0.5, _MOST_NOISE_GROWTH)


@dataclass(frozen=True)
class TrainingCurve:
    """The objective per row at each check, on the training rows and on the validation rows.

    `epochs` counts the passes made by then, from 0 for the initial weights. The weights kept are
    those at position `best`. `validation` is over all the rows if none were held out. `rate` is the
    highest learning rate, and `batch` the batch size.
    """

    epochs: NDArray
    loss: NDArray
    validation: NDArray
    best: int
    rate: float
    batch: int
    interrupted: bool = False

    def __len__(self) -> int:
        return len(self.loss)


@dataclass(frozen=True)
class NetworkFit:
    """The losses are means over the monitored rows, without the penalty. It took `flops`.

    `input_noise` is that with which the weights were last trained.
    """

    network: Network
    curve: TrainingCurve
    alpha: float
    loss: float
    initial_loss: float
    flops: float
    input_noise: float
    path: RegularisationPath | None = None

    def improved(self, search: PathOptions) -> bool:
        """Whether training lowered the loss or, with a fixed alpha, the objective."""
        return self.loss < self.initial_loss if search.alpha is None else self.curve.best > 0

    def reverted_to(self, initial: Network) -> "NetworkFit":
        network = replace(initial, device=self.network.device)
        return replace(self, network=network, curve=replace(self.curve, best=0), input_noise=0.0)


def search_alpha(
    initial_at: Callable[[float], Network],
    examples: Examples,
    search: PathOptions,
    plan: TrainingPlan,
    loss_scale: float = 1.0,
) -> NetworkFit:
    """Train at each alpha, and keep the network of least validation loss.

    With no alphas given, it steps up or down from the usual one while that helps and `plan.flops`
    last. `initial_at` takes the alpha for the scaled rows, which is the caller's over `loss_scale`.

    Only the first of those trials may adapt its input noise. Noise blurs a sharp boundary, and the
    others then win without it.
    """
    from shrinkage._neural.trainer import train

    fits: dict[float, NetworkFit] = {}

    def loss_at(alpha: float, input_noise: float | None = plan.input_noise or 0.0) -> float:
        if alpha not in fits:
            scaled, trial = alpha / loss_scale, replace(plan, input_noise=input_noise)
            fits[alpha] = train(initial_at(scaled), examples, scaled, trial)
        return fits[alpha].loss

    def interrupted() -> bool:
        return any(fit.curve.interrupted for fit in fits.values())

    def step_helps(alpha: float, factor: float) -> bool:
        flops = [fit.flops for fit in fits.values()]
        has_time = sum(flops) + max(flops) <= plan.flops / 2 and not interrupted()
        return has_time and loss_at(alpha * factor) < _LOSS_RATIO_TO_CONTINUE * loss_at(alpha)

    if search.alpha is not None:
        loss_at(search.alpha)
    elif search.alphas is not None:
        for alpha in search.alphas.tolist():
            if not interrupted():
                loss_at(alpha)
    else:
        loss_at(alpha := DEFAULT_ALPHA * loss_scale, plan.input_noise)
        for factor in (_ALPHA_FACTOR, 1 / _ALPHA_FACTOR) if len(examples.validation) else ():
            for _ in range(_MOST_ALPHA_STEPS):
                if not step_helps(alpha, factor):
                    break
                alpha *= factor
            if alpha != DEFAULT_ALPHA * loss_scale:
                break
    alpha, path = min(fits, key=loss_at), None
    if len(fits) > 1:
        alphas = sorted(fits, reverse=True)
        losses = [fits[a].loss for a in alphas]
        norms = [sum(np.sum(w**2) for w in fits[a].network.weights) ** 0.5 for a in alphas]
        path = RegularisationPath(np.array(alphas), np.array(losses), np.array(norms))
    curve = replace(fits[alpha].curve, interrupted=interrupted())
    return replace(fits[alpha], curve=curve, alpha=alpha, path=path)
