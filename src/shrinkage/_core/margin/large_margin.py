"""A kernel margin fit without the n × n matrix: landmarks, then neighbourhoods."""

from dataclasses import dataclass, replace

import numpy as np

from shrinkage._core.base.arrays import Host
from shrinkage._core.base.certificate import Certificate, summed, worst
from shrinkage._core.base.resources import spare_numbers
from shrinkage._core.data.folds import Fold, few_folds, restrict
from shrinkage._core.data.rows import Rows
from shrinkage._core.kernel.kernels import Expansion
from shrinkage._core.kernel.large_kernel import Corrected, Plan
from shrinkage._core.kernel.neighbourhoods import Patches
from shrinkage._core.kernel.partition import partition
from shrinkage._core.kernel.problem import KernelProblem
from shrinkage._core.margin import embeddings
from shrinkage._core.margin.fit import MarginFit, MarginRequest, fit_margin
from shrinkage._core.margin.solver import MOST_STEPS, Contest, decisions, solve_all, stacked
from shrinkage._core.margin.spaces import Gram
from shrinkage._core.margin.tuning import ENOUGH_HELD_OUT, held_out_loss
from shrinkage._progress import announcer

TOLERANCE = 1e-4
_MOST_EXACT_ROWS = 20_000
_TUNING_ROWS = 4000
# The landmarks' features are held for every row, so more rows get fewer.
_MOST_LANDMARKS, _FEWEST_LANDMARKS, _MOST_FEATURES = 1000, 100, 2**28


def suits_exact(count: int) -> bool:
    return count <= _MOST_EXACT_ROWS and 1.5 * count**2 < spare_numbers()


def plan_for(count: int, columns: int, solver: str) -> Plan:
    landmarks = int(np.clip(_MOST_FEATURES // count, _FEWEST_LANDMARKS, _MOST_LANDMARKS))
    return replace(Plan.for_shape(count, columns, solver), landmarks=landmarks)


def fit_large_margin(rows: Rows, request: MarginRequest, plan: Plan) -> MarginFit:
    """One fold calibrates the model and judges the neighbourhoods; other rows tune it."""
    assert request.kernel is not None
    rng, fold = np.random.default_rng(request.seed), few_folds(request.folds(rows))[-1]
    if not request.strength.folds:
        fold = Fold(np.sort(rng.permutation(fold.test)[: 2 * ENOUGH_HELD_OUT]))
    alpha, path, selected = request.strength.alpha, None, None
    if alpha is None or request.counts:
        others = fold.training_rows(len(rows))
        sample = np.sort(rng.permutation(others if len(others) > 1 else len(rows))[:_TUNING_ROWS])
        folds = restrict(request.strength.folds or [], sample, len(rows))
        strength = replace(request.strength, folds=few_folds(folds))
        tuned = fit_margin(rows[sample], replace(request, strength=strength))
        alpha, path, selected, kernel = tuned.alpha, tuned.path, tuned.selected, tuned.kernel
        rows = rows if selected is None else replace(rows, X=rows.X[:, selected])
    else:
        kernel = request.kernel(rows)
    assert kernel is not None

    announcer()("Fitting the landmarks")
    problem = KernelProblem.of(rows, kernel)
    embedding = embeddings.landmarks(problem, plan.landmarks, rng)
    contest = Contest.of(embedding.space, request.loss, rows)
    alpha = contest.strengths(alpha)
    limits = (request.schedule.tolerance, request.schedule.most_steps or MOST_STEPS)
    trial = solve_all([contest.trained_on(fold)], alpha)
    solutions = solve_all([contest], alpha, trial, *limits)[0]
    unseen, fitted = (decisions([s.point for s in each]) for each in (trial[0], solutions))
    machine = embedding.machine(*stacked([solution.point for solution in solutions]))
    name = f"{embedding.space.size:,} landmarks"
    certificate = replace(summed([solution.certificate for solution in solutions]), problem=name)
    held, training = unseen[fold.test], contest.trained_on(fold).weights
    del embedding, contest

    if plan.solver == "neighbourhoods" or (plan.solver == "auto" and kernel.radial):
        announcer()("Fitting the neighbourhoods")
        local = _Local(problem, request, alpha, limits, training, unseen, fitted)
        fits = [local.fit(plan.neighbourhood, rng) for _ in range(plan.partitions)]
        patches, corrections, proofs = zip(*fits, strict=True)
        gains, judged = np.mean(corrections, axis=0)[fold.test], rows[fold.test]
        share = min(
            np.linspace(0, 1, 11).tolist(),
            key=lambda s: held_out_loss(
                request.loss, judged.Y * (held + s * gains), judged.all_weights
            ),
        )
        if share or plan.solver != "auto":
            assert isinstance(machine.predictor, Expansion)
            predictor = Corrected(machine.predictor, patches, share)
            machine, held = replace(machine, predictor=predictor), held + share * gains
            certificate = replace(
                worst([certificate, *proofs]), problem=f"{name}, then {predictor.pieces}"
            )
    assert machine.dual is not None
    support = np.flatnonzero(machine.dual.any(axis=1))
    return MarginFit(
        machine, alpha, support, certificate, (fold.test, held), kernel, path, selected
    )


@dataclass(frozen=True)
class _Local:
    """Exact fits on top of the landmarks' decisions.

    Those are `fitted` to all the rows, or `unseen`, from the `training` weights alone.
    """

    problem: KernelProblem
    request: MarginRequest
    alpha: Host
    limits: tuple[float, int]
    training: Host
    unseen: Host
    fitted: Host

    def fit(self, size: int, rng: np.random.Generator) -> tuple[Patches, Host, Certificate]:
        """Also gives each held-out row's correction by its own cell."""
        rows, anchors = self.problem.rows, self.problem.anchors
        tree, cores = partition(anchors.points, size, rng)
        weights, corrections = rows.all_weights, np.zeros_like(rows.Y)

        def fit_cell(cell: int) -> tuple[Host, Certificate]:
            members, own = tree.members[cell], slice(cores[cell])
            space, signs = Gram(anchors[members].square()), rows.Y[members]
            whole = Contest(
                space, self.request.loss, signs, weights[members], False, self.fitted[members]
            )
            solutions = solve_all([whole], self.alpha, None, *self.limits)
            if self.training[members].any() and not self.training[members[own]].all():
                part = replace(whole, weights=self.training[members], offsets=self.unseen[members])
                trial = solve_all([part], self.alpha, solutions)[0]
                corrections[members[own]] = decisions([s.point for s in trial])[own]
            proof = summed([solution.certificate for solution in solutions[0]])
            return stacked([solution.point for solution in solutions[0]])[0], proof

        duals, proofs = zip(*anchors.kernel.map(fit_cell, range(len(cores))), strict=True)
        return Patches(anchors, tree, np.stack(duals)), corrections, worst(proofs)
