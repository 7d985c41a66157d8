"""Choosing the weight decay, by training at a few strengths."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from shrinkage._core.base.arrays import Host
from shrinkage._core.penalised.search import Settings
from shrinkage._networks.examples import Examples, Plan, TrainingCurve
from shrinkage._networks.network import Network

if TYPE_CHECKING:
    from shrinkage._networks.trainer import Trained

# For scaled rows. The best strength is about the noise's variance over a weight's, whatever n is.
USUAL_DECAY, _STEP, _MOST_STEPS = 0.1, 10.0, 3
_WORTH_GOING_ON = 0.99


@dataclass(frozen=True)
class DecayPath:
    """At each strength, the mean loss of a held-out row and the length √Σ‖W‖²."""

    alphas: Host
    loss: Host
    norm: Host


@dataclass(frozen=True)
class NetworkFit:
    """`gained` says that it beat its start: in the loss if the strength was searched for."""

    network: Network
    curve: TrainingCurve
    alpha: float
    path: DecayPath | None
    gained: bool

    def back_to(self, start: Network) -> "NetworkFit":
        network = replace(start, device=self.network.device)
        return replace(self, network=network, curve=replace(self.curve, best=0))


def train_searching(
    start_at: Callable[[float], Network],
    examples: Examples,
    request: Settings,
    plan: Plan,
    unit: float = 1.0,
) -> NetworkFit:
    """`start_at` takes a strength for the scaled rows, which is the caller's over `unit`.

    With no strengths given, it walks from a usual one while that helps and `plan.work` lasts.
    """
    from shrinkage._networks.trainer import train

    runs: dict[float, Trained] = {}

    def loss_at(alpha: float) -> float:
        if alpha not in runs:
            runs[alpha] = train(start_at(alpha / unit), examples, alpha / unit, plan)
        return runs[alpha].loss

    def interrupted() -> bool:
        return any(run.curve.interrupted for run in runs.values())

    def has_time() -> bool:
        works = [run.work for run in runs.values()]
        return sum(works) + max(works) <= plan.work / 2 and not interrupted()

    if request.alpha is not None:
        loss_at(request.alpha)
    elif request.alphas is not None:
        for alpha in request.alphas.tolist():
            if not interrupted():
                loss_at(alpha)
    else:
        loss_at(alpha := USUAL_DECAY * unit)
        for factor in (_STEP, 1 / _STEP) if len(examples.held_out) else ():
            for _ in range(_MOST_STEPS):
                if not (has_time() and loss_at(alpha * factor) < _WORTH_GOING_ON * loss_at(alpha)):
                    break
                alpha *= factor
            if alpha != USUAL_DECAY * unit:
                break
    alpha, path = min(runs, key=loss_at), None
    if len(runs) > 1:
        alphas = sorted(runs, reverse=True)
        norms = [sum(np.sum(w**2) for w in runs[a].network.weights) ** 0.5 for a in alphas]
        path = DecayPath(np.array(alphas), np.array(list(map(loss_at, alphas))), np.array(norms))
    best = runs[alpha]
    gained = best.loss < best.start_loss if request.alpha is None else best.curve.best > 0
    curve = replace(best.curve, interrupted=interrupted())
    return NetworkFit(best.network, curve, alpha, path, gained)
