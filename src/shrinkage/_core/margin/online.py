"""A learning rule that carries on from batch to batch, whatever their sizes."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shrinkage._core.base.arrays import TINY
from shrinkage._core.data.rows import Rows
from shrinkage._core.kernel.kernels import Anchors, Expansion, Kernel
from shrinkage._core.kernel.problem import KernelProblem
from shrinkage._core.linear.predictors import LinearMember
from shrinkage._core.margin import embeddings
from shrinkage._core.margin.embeddings import Machine, Standardiser
from shrinkage._core.margin.losses import Loss
from shrinkage._core.margin.rules import Learner
from shrinkage._errors import InputError

# An automatic rate stays high for about this many rows, and then falls as 1/√rows.
_EAGER_ROWS = 100


def automatic_rate(rows: Any, longest: Any) -> Any:
    return 1 / np.maximum(2 * longest * np.sqrt(1 + rows / _EAGER_ROWS), TINY**0.5)


@dataclass(frozen=True)
class Stream:
    """The features, how many rows have been seen, and the greatest wᵢ(‖Φᵢ‖² + 1) among them."""

    features: Standardiser | Kernel
    rows: int = 0
    longest: float = 0.0

    def learn(
        self, earlier: Machine | None, batch: Rows, loss: Loss, rate: float | None, alpha: float
    ) -> tuple["Stream", Machine, int]:
        """One pass in order, its decay sharing α among the rows so far. Also counts the updates."""
        if isinstance(self.features, Kernel):
            problem = KernelProblem.of(batch, self.features)
            embedding = embeddings.kernel(problem)
        else:
            # A column that was constant at first may yet vary.
            multipliers = np.where(self.features.multipliers > 0, self.features.multipliers, 1.0)
            units = replace(self.features, multipliers=multipliers)
            embedding = embeddings.linear(batch, units, "primal")
        space, weights, order = embedding.space, batch.all_weights, np.arange(len(batch))
        lengths = weights * (space.diagonal + batch.intercept)
        longest = np.maximum.accumulate(lengths).clip(self.longest)
        counts = self.rows + 1 + order
        rates = rate or automatic_rate(counts, longest)
        decays = 2 * alpha * rates / (counts + 2 * alpha * rates)

        learners = [Learner(space, loss, targets, batch.intercept) for targets in batch.Y.T]
        model = earlier.predictor if earlier else None
        if earlier and model:
            if isinstance(model, LinearMember):
                states = np.vstack([model.coef / multipliers[:, None], model.predict(units.origin)])
            else:
                states = np.vstack([model.predict(batch.X) - earlier.intercept, earlier.intercept])
            for learner, state in zip(learners, states.T, strict=True):
                learner.state[:] = state
        left = np.array([learner.learn(order, rates * weights, decays) for learner in learners])
        if not all(np.abs(learner.state).max() < 1e150 for learner in learners):
            raise InputError('The rule diverged. Use a smaller learning_rate, or "auto".')
        coef = np.column_stack([each.coef if each.dual else each.state[:-1] for each in learners])
        machine = embedding.machine(coef, np.array([learner.state[-1] for learner in learners]))
        if isinstance(model, Expansion):
            assert earlier is not None
            points = np.vstack([model.anchors.points, problem.anchors.points])
            anchors = Anchors(model.anchors.kernel, points)
            dual = np.vstack([left * model.dual, coef])
            whole = embeddings.expansion(anchors, dual, machine.intercept)
            machine = Machine(whole, machine.intercept, np.vstack([left * earlier.dual, coef]))
        stream = Stream(self.features, int(counts[-1]), float(longest[-1]))
        return stream, machine, sum(learner.updates for learner in learners)
