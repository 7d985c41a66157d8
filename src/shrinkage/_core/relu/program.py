"""The convex program of a ReLU network on one set of rows, over every pattern or over a sample."""

from dataclasses import dataclass

import numpy as np

from shrinkage._core.base.arrays import EPS, Host, row_squares
from shrinkage._core.base.linalg import signs, svd
from shrinkage._core.penalised.lengths import minimise
from shrinkage._core.relu.cones import ConeProblem, Design
from shrinkage._core.relu.descent import descend, pulling, random_gates
from shrinkage._core.relu.patterns import distinct


@dataclass(frozen=True)
class Sample:
    """How many patterns to take, and how many of them each target's descent supplies."""

    size: int
    descended: int
    seed: int


@dataclass(frozen=True)
class TwoLayers:
    """x ↦ relu(x hidden + hidden_bias) output + output_bias, with layers d × h and h × t."""

    hidden: Host
    hidden_bias: Host
    output: Host
    output_bias: Host

    def predict(self, X: Host) -> Host:
        return np.maximum(X @ self.hidden + self.hidden_bias, 0) @ self.output + self.output_bias


@dataclass(frozen=True)
class Solved:
    """`dual` (n × t, weighted) is feasible for `patterns`. `misfit` is ‖f(X) − Y‖², weighted."""

    network: TwoLayers
    dual: Host
    patterns: Host
    misfit: float
    norm: float
    size: int
    iterations: int
    start: list


class Program:
    """One network for each column of Y, side by side, on the same patterns."""

    def __init__(
        self, X: Host, Y: Host, weights: Host, intercept: bool, patterns: Host | Sample
    ) -> None:
        self.X, self.Y, self.weights, self.patterns = X, Y, weights, patterns
        # On its principal axes Z has no more columns than rows, and large offsets share one axis.
        Z = np.column_stack([X, np.ones(len(X))])
        _, values, axes = svd(Z)
        axes = axes.T[values > 8 * EPS * values[0]]
        # Gates are drawn along these axes, so rounding must not choose their directions.
        self.axes = axes * signs(axes)[:, None]
        self.design = Design(Z @ self.axes.T, np.sqrt(weights), intercept)
        self.targets = self.design.centred((Y - intercept * Y[0]).T * self.design.roots)
        self.listed = [] if isinstance(patterns, Sample) else self._problems(patterns)

    def strongest(self) -> float:
        """The least α at which the network vanishes. With sampled patterns, an estimate."""
        problems = self.listed
        if isinstance(self.patterns, Sample):
            rng, Z = np.random.default_rng(self.patterns.seed), self.design.Z
            gates = np.vstack([pulling(self.design, target, 16, rng) for target in self.targets])
            problems = self._problems(distinct(gates @ Z.T > 0))
        return max(problem.strongest() for problem in problems)

    def solve(self, alpha: float, start: list | None, tol: float, max_iter: int) -> Solved:
        if isinstance(self.patterns, Sample):
            descents = self._descents(self.patterns, alpha, start)
            problems, lengths = self._sampled(self.patterns, descents)
        else:
            problems = self.listed
            lengths = start or [np.zeros(problem.count) for problem in problems]
        layers, duals, norms, steps = [], [], [], []
        for problem, first in zip(problems, lengths, strict=True):
            point, standing, step = minimise(problem, alpha, first, tol, max_iter)
            layers.append(_joined(point.units, problem.signs(point.active)))
            duals.append(standing.dual)
            norms.append(standing.norms)
            steps.append(step)
        network = self._network(layers)
        misfit = float(self.weights @ row_squares(network.predict(self.X) - self.Y))
        norm, size = float(np.sum(network.output**2)), len(network.output)
        start = norms if self.listed else layers
        return Solved(
            network, np.array(duals).T, problems[0].patterns, misfit, norm, size, max(steps), start
        )

    def _problems(self, patterns: Host) -> list[ConeProblem]:
        return [ConeProblem(self.design, patterns, target) for target in self.targets]

    def _descents(self, sample: Sample, alpha: float, start: list | None) -> list:
        """Each target's units and their amounts."""
        rng, count = np.random.default_rng(sample.seed), sample.descended
        descents = []
        for k, target in enumerate(self.targets):
            units, amounts = np.zeros((count, len(self.axes))), np.zeros(count)
            if start is not None:
                found, sides = (part[:count] for part in start[k])
                norms = np.sqrt(row_squares(found))
                units[: len(found)], amounts[: len(found)] = found / norms[:, None], sides * norms
            descents.append(descend(self.design, target, alpha, units, amounts, rng))
        return descents

    def _sampled(self, sample: Sample, descents: list) -> tuple[list[ConeProblem], list[Host]]:
        """The descents' patterns, made up to the sample's size at random, and their lengths."""
        rng, Z = np.random.default_rng(sample.seed), self.design.Z
        own = [units[amounts != 0] @ Z.T > 0 for units, amounts in descents]
        patterns = distinct(np.vstack(own))
        for _ in range(10):
            if len(patterns) < sample.size:
                drawn = random_gates(self.design, sample.size, rng) @ Z.T > 0
                patterns = distinct(np.vstack([patterns, drawn]))
        patterns = patterns[: sample.size]
        places = {pattern.tobytes(): place for place, pattern in enumerate(patterns)}
        lengths = np.zeros((len(descents), 2, len(patterns)))
        for k, (_, amounts) in enumerate(descents):
            for pattern, amount in zip(own[k], amounts[amounts != 0], strict=True):
                if (place := places.get(pattern.tobytes())) is not None:
                    lengths[k, int(amount < 0), place] += abs(amount)
        return self._problems(patterns), list(lengths.reshape(len(descents), -1))

    def _network(self, layers: list[tuple[Host, Host]]) -> TwoLayers:
        """Each u becomes a unit u/√‖u‖ with an output ±√‖u‖, which makes weight decay α‖u‖."""
        units = np.vstack([units for units, _ in layers])
        owners = np.repeat(np.arange(len(layers)), [len(sides) for _, sides in layers])
        roots = row_squares(units) ** 0.25
        first, output = (units @ self.axes).T / roots, np.zeros((len(units), len(layers)))
        output[np.arange(len(units)), owners] = roots * np.concatenate([s for _, s in layers])
        bias = np.zeros(len(layers))
        if self.design.intercept:
            left = self.Y - TwoLayers(first[:-1], first[-1], output, bias).predict(self.X)
            bias = left[0] + np.average(left - left[0], axis=0, weights=self.weights)
        return TwoLayers(first[:-1], first[-1], output, bias)


def _joined(units: Host, sides: Host) -> tuple[Host, Host]:
    """Longest first. Cones that share a face can split one unit between them: it is rejoined."""
    norms = np.sqrt(row_squares(units))
    order = np.argsort(-norms)[: np.count_nonzero(norms > 1e-14 * norms.sum())]
    units, sides, directions = units[order], sides[order], units[order] / norms[order, None]
    result = np.zeros_like(units)
    for k, direction in enumerate(directions):
        same = (np.abs(directions - direction) <= 1e-9 * np.abs(direction)).all(axis=1)
        result[np.argmax(same & (sides == sides[k]))] += units[k]
    kept = result.any(axis=1)
    return result[kept], sides[kept]
