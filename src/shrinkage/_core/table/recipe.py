"""What the table model's candidates are given and give back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from shrinkage._core.base.arrays import Array, Host
from shrinkage._core.base.certificate import Certificate
from shrinkage._core.data.folds import Fold, held_out_positions
from shrinkage._core.data.rows import Rows
from shrinkage._core.linear.predictors import Predictor
from shrinkage._core.linear.ridge import RidgeFit
from shrinkage._core.linear.selection import Path
from shrinkage._core.margin.tuning import MarginPath
from shrinkage._core.penalised.search import SizedPath
from shrinkage._core.table.cross_fit import Part, judged_shares


@dataclass(frozen=True)
class Task:
    """Standardised rows, and what is known about their features.

    Features with the same number in `ties` share a scale. Kernels ignore those not `local`.
    With `classes`, the targets are class indicators. Fits that suit a device run at `place`.
    """

    rows: Rows
    folds: Sequence[Fold] | None
    parts: Sequence[Part]
    ties: Host
    local: Host
    classes: bool
    seed: int
    announce: Callable[[str], None]
    place: Array = None

    @property
    def positions(self) -> Host:
        """The rows that held-out residuals belong to."""
        return held_out_positions(self.folds) if self.folds else np.arange(len(self.rows))

    @property
    def rounds(self) -> Sequence[Part]:
        """The parts or, where rows are too few to spare any, one that both tunes and judges."""
        judged, rows = np.ones(len(self.positions), bool), np.arange(len(self.rows))
        return self.parts or [Part(judged, rows, self.folds, self.folds)]

    @property
    def judged(self) -> Host:
        """Marks the held-out residuals that some round judges."""
        return np.any([part.judged for part in self.rounds], axis=0)


@dataclass(frozen=True)
class Candidate:
    """A fitted model and its held-out residuals, in the order of the task's folds.

    Residuals outside the task's parts are not to be used. `sketch` is a cheaper stand-in for the
    model, good enough to weigh the columns with. `notes` say why a fit fell short.
    `alpha` is the strength that was chosen on the `path`.
    """

    name: str
    predictor: Predictor
    residuals: Host
    certificate: Certificate | None = None
    path: Path | SizedPath | MarginPath | None = None
    sketch: Predictor | None = None
    notes: tuple[str, ...] = ()
    alpha: float | None = None


@dataclass(frozen=True)
class Scoreboard:
    """The candidates' residuals (c × m × t) and a constant's, on the m judged rows of `count`.

    `counts` are those rows' weights, and `folds` number the folds that held several out together.
    Each of the `shares` is blended with the others' weights.
    """

    candidates: Sequence[Candidate]
    residuals: Host
    constant: Host
    truth: Host
    counts: Host
    shares: Sequence[Host]
    count: int
    folds: Host | None = None

    @classmethod
    def of(cls, task: Task, candidates: Sequence[Candidate], constant: Candidate) -> "Scoreboard":
        rows, judged = task.rows, task.judged
        held, each = rows[task.positions[judged]], [c.residuals[judged] for c in candidates]
        counts = held.all_weights * (rows.repeats / rows.total_weight)
        shares = judged_shares(task.parts)
        baseline = constant.residuals[judged]
        sizes = [len(fold.test) for fold in task.folds or ()]
        folds = np.repeat(np.arange(len(sizes)), sizes)[judged] if sizes else None
        return cls(candidates, np.array(each), baseline, held.Y, counts, shares, len(rows), folds)


def residuals_of(fit: RidgeFit) -> Host:
    assert fit.choice.held_out is not None
    return fit.choice.held_out.residuals


def of_ridge(name: str, member: Predictor, residuals: Host, fit: RidgeFit) -> Candidate:
    choice = fit.choice
    return Candidate(
        name, member, residuals, fit.certificate, choice.path, alpha=float(choice.alpha[0])
    )


def judged(task: Task, residuals: Host, of_part: Callable[[Part], Host]) -> Host:
    """`of_part` tunes outside a part and gives the residuals of its folds, or else of all rows."""
    residuals = residuals.copy()
    for part in task.parts:
        residuals[part.judged] = of_part(part) if part.inside else of_part(part)[part.judged]
    return residuals
