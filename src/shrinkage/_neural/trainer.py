"""The one training loop, `train`: Adam on Σ loss + (α/2) Σ‖W‖², with early stopping."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import product

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim.adam import adam

from shrinkage._base.losses import LOSSES
from shrinkage._neural import modules
from shrinkage._neural.architecture import Network
from shrinkage._neural.objectives import CALIBRATED, ROW_LOSSES, mistakes
from shrinkage._neural.training import (
    Examples,
    NetworkFit,
    RateSchedule,
    TrainingCurve,
    TrainingPlan,
    adapted_noise,
)
from shrinkage._utils.arrays import spans
from shrinkage._utils.errors import InputError
from shrinkage._utils.progress import progress_callback

# Inputs, targets and row weights.
Batch = tuple[Tensor, Tensor, Tensor]

# torch's defaults, except β₂: its 0.999 averages over 1,000 steps, which is more than many runs.
_ADAM = {"beta1": 0.9, "beta2": 0.99, "eps": 1e-8, "amsgrad": False, "maximize": False}
# A rule of thumb: a loss this many times the initial one, or that of no model, will not come back.
_DIVERGENCE_RATIO = 1e4
# Smaller weights are zeroed now and then: their products near float32's slow denormals, at 1e-38.
_NEGLIGIBLE, _FLUSH_INTERVAL = 1e-15, 200
# A classifier is calibrated later, so its loss is the least over a rough grid of temperatures, 1-8.
_INVERSE_TEMPERATURES = tuple(2 ** (-k / 2) for k in range(7))
# The a of `Noise`, a rule of thumb: more makes the inputs noisier, and less the targets.
_RECORRUPTION = 0.5
# Far more than there are epochs, so that a row hardly ever gets the same input noise twice.
_SPARE_NORMALS = 2**18


@modules.reproducible()
@torch.enable_grad()
def train(initial: Network, examples: Examples, alpha: float, plan: TrainingPlan) -> NetworkFit:
    """Keeps the weights of least validation objective. Ctrl-C ends it, and the curve says so."""
    run, announce = _Run(initial, examples, alpha, plan), progress_callback()
    schedule, penalty, monitored = run.schedule, run.penalty(), examples.monitored
    initial_loss = run.mean_loss(monitored)
    training_loss = run.mean_loss(examples.training[: len(monitored)])
    checks = [(0.0, training_loss + penalty, initial_loss + penalty)]
    best, best_loss, best_parameters = 0, initial_loss, run.snapshot()
    ceiling, interrupted = _DIVERGENCE_RATIO * max(training_loss, examples.targets[0].size), False
    # It compares the training loss with the validation loss, which for a rule is another measure.
    adapts_noise = plan.input_noise is None and len(examples.validation) > 0 and not run.is_rule
    best_noise = run.input_noise
    step, losses, batches = 0, [], run.training_batches()
    try:
        while step < schedule.last:
            step += 1
            slowing = 1 + run.input_noise if adapts_noise else 1
            losses.append(run.step(next(batches), schedule.rate_at(step) / slowing))
            if step % _FLUSH_INTERVAL == 0:
                run.flush_denormals()
            if not schedule.checks_at(step):
                continue
            training_loss, penalty, losses = float(torch.stack(losses).mean()), run.penalty(), []
            loss, epoch = run.mean_loss(monitored), step / schedule.per_epoch
            if not (training_loss < ceiling and math.isfinite(loss + penalty)):
                raise InputError(
                    f"Training diverged in epoch {math.ceil(epoch)}, at a learning rate of "
                    f"{schedule.peak_rate:.2g}. Give a smaller learning_rate."
                )
            checks.append((epoch, training_loss + penalty, loss + penalty))
            if loss + penalty < checks[best][2]:
                best, best_loss, best_parameters = len(checks) - 1, loss, run.snapshot()
                best_noise = run.input_noise
            schedule.observe(step, loss + penalty)
            if adapts_noise and step < schedule.decay_start:
                noise = adapted_noise(run.input_noise, training_loss, loss)
                if noise and not run.input_noise and plan.epochs is None:
                    schedule.shorten_for_noise(step)
                run.input_noise = noise
            most_epochs = schedule.last / schedule.per_epoch
            announce(f"Training: epoch {epoch:.3g} of at most {most_epochs:.3g}")
    except KeyboardInterrupt:
        interrupted = True
    epochs, training, validation = np.array(checks).T.copy()
    network = replace(modules.with_parameters(initial, best_parameters), device=plan.device)
    curve = TrainingCurve(
        epochs, training, validation, best, schedule.peak_rate, schedule.batch_size, interrupted
    )
    flops = step * schedule.flops
    return NetworkFit(network, curve, alpha, best_loss, initial_loss, flops, best_noise)


@modules.reproducible()
def mean_loss(network: Network, examples: Examples, plan: TrainingPlan) -> float:
    """Over the training and the validation rows together."""
    return _Run(network, examples, 0.0, plan).mean_loss(examples.all_rows)


class _Run:
    """A network in training, with Adam's state. Of the examples, only a batch is on the device."""

    def __init__(
        self, initial: Network, examples: Examples, alpha: float, plan: TrainingPlan
    ) -> None:
        self.examples, self.plan = examples, plan
        self.schedule = RateSchedule.of(initial, examples, plan)
        self.module = modules.for_training(initial, plan.device)
        # Each layer's weights, and then its biases.
        self.parameters = list(self.module.parameters())
        self.moments = [[torch.zeros_like(value) for value in self.parameters] for _ in range(2)]
        self.step_counts = [torch.zeros((), device=plan.device) for _ in self.parameters]
        used = examples.weights[examples.all_rows]
        self.row_weights, self.decay = examples.weights / used.mean(), alpha / float(used.sum())
        # The positions of the parameters with each share of the rate and decay. Biases have none.
        self.groups: dict[tuple[float, float], list[int]] = {}
        for position, key in enumerate(product(self.schedule.shares, (self.decay, 0.0))):
            self.groups.setdefault(key, []).append(position)
        self.input_noise = plan.input_noise or 0.0
        self.is_rule = plan.loss in LOSSES and LOSSES[plan.loss].is_rule_only
        if noise := examples.noise:
            self.noise_std = self._to_device(noise.std)
            self.limits = [self._to_device(limit) for limit in noise.limits or ()]

    def training_batches(self) -> Iterator[Batch]:
        """Epoch after epoch, each in a new order."""
        shuffler, rng = np.random.default_rng(self.plan.seed), self._noise_generator(0)
        while True:
            order = shuffler.permutation(self.examples.training)
            for part in spans(len(order), self.schedule.batch_size):
                inputs, *rest = self._batch(order[part], rng)
                if self.input_noise:
                    start = int(shuffler.integers(len(self.normals) - inputs.numel()))
                    drawn = self.normals[start : start + inputs.numel()].view_as(inputs)
                    inputs.add_(drawn, alpha=self.input_noise)
                yield inputs, *rest

    @cached_property
    def normals(self) -> Tensor:
        """Input noise is a random stretch of these, which costs far less than fresh draws."""
        count = self.schedule.batch_size * self.examples.inputs[0].size + _SPARE_NORMALS
        return torch.randn(count, generator=self._noise_generator(0), device=self.plan.device)

    def step(self, batch: Batch, rate: float) -> Tensor:
        inputs, targets, weights = batch
        loss = ROW_LOSSES[self.plan.loss](self.module(inputs), targets) @ weights / len(weights)
        gradients = torch.autograd.grad(loss, self.parameters)
        # The function, since the optimiser class takes seconds to import.
        state = self.parameters, gradients, *self.moments, self.step_counts
        with torch.no_grad():
            for (share, decay), positions in self.groups.items():
                values, gradient, *moments, counts = (
                    [each[k] for k in positions] for each in state
                )
                options = _ADAM | {"lr": share * rate, "weight_decay": decay, "fused": True}
                adam(values, gradient, *moments, [], counts, **options)
        return loss.detach()

    @torch.no_grad()
    def flush_denormals(self) -> None:
        for tensor in (*self.moments[0], *self.moments[1]):
            tensor.masked_fill_(tensor.abs() < _NEGLIGIBLE**2, 0)
        for tensor in self.parameters:
            tensor.masked_fill_(tensor.abs() < _NEGLIGIBLE, 0)

    @torch.no_grad()
    def penalty(self) -> float:
        return self.decay / 2 * sum(float(weight.square().sum()) for weight in self.parameters[::2])

    @torch.no_grad()
    def mean_loss(self, positions: NDArray) -> float:
        """With the same noise every time."""
        # The perceptron's loss is least for a network of zeros, so its mistakes count instead.
        loss = mistakes if self.is_rule else ROW_LOSSES[self.plan.loss]
        scales = _INVERSE_TEMPERATURES if self.plan.loss in CALIBRATED else (1.0,)
        totals, weight, rng = np.zeros(len(scales)), 0.0, self._noise_generator(1)
        for part in spans(len(positions), 4 * self.schedule.batch_size):
            inputs, targets, weights = self._batch(positions[part], rng)
            outputs, weights = self.module(inputs), weights.double()
            totals += [float(loss(scale * outputs, targets).double() @ weights) for scale in scales]
            weight += float(weights.sum())
        return float(totals.min()) / weight

    def snapshot(self) -> list[Tensor]:
        return [value.detach().clone() for value in self.parameters]

    def _batch(self, positions: NDArray, rng: torch.Generator) -> Batch:
        examples = self.examples
        inputs = targets = self._to_device(examples.inputs[positions])
        if examples.targets is not examples.inputs:
            targets = self._to_device(examples.targets[positions])
        if noise := examples.noise:
            drawn = torch.empty_like(inputs).normal_(generator=rng).mul_(self.noise_std)
            if noise.self_supervised:
                inputs, targets = inputs + _RECORRUPTION * drawn, targets - drawn / _RECORRUPTION
            else:
                inputs = drawn.add_(inputs)
            if self.limits:
                inputs.clamp_(*self.limits)
        return inputs, targets, self._to_device(self.row_weights[positions])

    def _noise_generator(self, stream: int) -> torch.Generator:
        return torch.Generator(self.plan.device).manual_seed(2 * self.plan.seed + stream)

    def _to_device(self, values: NDArray) -> Tensor:
        return torch.as_tensor(values, dtype=torch.float32, device=self.plan.device)
