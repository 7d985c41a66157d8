"""How long to train and how fast: warm up, hold the rate while it pays, then cool down."""

import math
from dataclasses import dataclass

from shrinkage._networks.examples import Examples, Plan
from shrinkage._networks.network import Network

_FEWEST_STEPS, _AMPLE_STEPS, _AMPLE_EPOCHS = 300, 3000, 100
_COOLING_SHARE = 0.4
_PATIENCE = 10
# In operations: the interpreter's cost for a layer in one step, and the update of one weight.
_OVERHEAD, _UPDATE = 1e7, 100
_LARGEST_BATCH = 256


@dataclass
class Schedule:
    """Steps of `batch` rows, each of `work` operations, with a check after every `interval`.

    The rate falls to 0 between the steps `cooling` and `last`, which a plateau brings forward.
    """

    batch: int
    per_epoch: int
    work: float
    rate: float
    interval: int
    warming: int
    cooling: int
    last: int
    least: float = math.inf
    improved: int = 0

    @classmethod
    def of(cls, network: Network, examples: Examples, plan: Plan) -> "Schedule":
        count, layers = len(examples.training), network.layers
        products = sum(layer.products for layer in layers)
        weights = sum(math.prod(layer.weight_shape) for layer in layers)
        batch = min(max(count // 30, 64), _LARGEST_BATCH, max(int(3e8 / products), 4))
        batch = min(plan.batch or batch, count)
        per_epoch = -(-count // batch)
        work = 6 * products * batch + _UPDATE * weights + _OVERHEAD * len(layers)
        last = min(max(_AMPLE_EPOCHS * per_epoch, _AMPLE_STEPS), int(plan.work / work))
        last = max(last, _FEWEST_STEPS) if plan.epochs is None else plan.epochs * per_epoch
        # Checks come often, but cost no more than about a tenth of the training.
        interval = max(min(per_epoch, last // 50), 3 * len(examples.held_out) // batch, 10)
        if per_epoch <= 2 * interval:
            interval = per_epoch * max(min(round(interval / per_epoch), last // per_epoch // 20), 1)
        widest = max(layer.weight_shape[0] for layer in layers[:-1] or layers)
        # Noise in the inputs is noise in the gradients, which asks for shorter steps.
        rate = plan.rate or min((0.025 if examples.noise else 0.05) / widest**0.5, 1e-2)
        warming, cooling = max(min(last // 20, 200), 1), int((1 - _COOLING_SHARE) * last)
        return cls(batch, per_epoch, work, rate, interval, warming, cooling, last)

    @property
    def epochs(self) -> float:
        return self.last / self.per_epoch

    def checks_at(self, step: int) -> bool:
        return step % self.interval == 0 or step == self.last

    def rate_at(self, step: int) -> float:
        left = (self.last + 1 - step) / (self.last + 1 - self.cooling)
        return self.rate * min(step / self.warming, left, 1.0)

    def observe(self, step: int, objective: float) -> None:
        """Take in a check. The start is not one: a good start may be left before it is beaten."""
        if objective < self.least or step <= self.warming:
            self.least, self.improved = objective, step
        if step < self.cooling and step - self.improved >= max(_PATIENCE * self.interval, step / 3):
            self.cooling, self.last = step, int(step / (1 - _COOLING_SHARE))
