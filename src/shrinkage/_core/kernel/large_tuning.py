"""Choosing the strength of a large kernel fit from parts of its rows."""

from dataclasses import replace

import numpy as np

from shrinkage._core.base.arrays import Host, to_host
from shrinkage._core.data.folds import held_out_positions, restrict
from shrinkage._core.kernel.landmark_basis import LandmarkBasis
from shrinkage._core.kernel.partition import Partition
from shrinkage._core.kernel.problem import KernelProblem
from shrinkage._core.linear import leave_one_out
from shrinkage._core.linear.fold_scores import FoldScorer
from shrinkage._core.linear.ridge import fit_ridge
from shrinkage._core.linear.selection import Choice, Path, Request, best_positions

_TUNING_BLOCKS = 6
_TUNING_ROWS = 1200


def tune_on_sample(basis: LandmarkBasis, request: Request, count: int) -> Choice:
    within = restrict(request.folds, basis.sample, count) if request.folds else None
    sampled = replace(basis.sampled, X=basis.features)
    choice = fit_ridge(sampled, replace(request, folds=within or None)).choice
    return Choice(choice.alpha, choice.path)


def tune_on_blocks(
    problem: KernelProblem, request: Request, tree: Partition, rng: np.random.Generator
) -> Choice:
    """One strength for some neighbourhoods and a random block, which sees the broad shape.

    The strength is noise variance over prior variance, so it does not depend on how many rows
    there are. The path is that of these blocks.
    """
    rows, size = problem.rows, min(_TUNING_ROWS, tree.members.shape[1])
    cells = rng.permutation(len(tree.members))[: _TUNING_BLOCKS - 1]
    blocks = [*tree.members[cells, :size], rng.permutation(len(rows))[:size]]
    alphas = request.alphas
    if alphas is None:
        matrix = problem.anchors[blocks[-1]].square()
        variance = float(np.mean(to_host(matrix).diagonal())) * rows.total_weight / len(rows)
        alphas = (variance or 1.0) * np.logspace(-7, 4, 45)

    def scores(block: Host) -> tuple[Host, Host, Host]:
        local = problem[block]
        spectrum, basis = local.diagonalise()
        weights = to_host(local.rows.all_weights)
        if folds := request.folds and restrict(request.folds, block, len(rows)):
            scorer = FoldScorer(local.rows, spectrum, basis, local.refit, 10 * size**3, folds)
            loss, weights = scorer.path(alphas, False)[0], weights[held_out_positions(folds)]
        else:
            loss = leave_one_out.path(local.rows, spectrum, basis, alphas, False)[0]
        return (
            loss / weights.sum(),
            spectrum.degrees_of_freedom(alphas),
            spectrum.squared_norms(alphas),
        )

    each = zip(*problem.anchors.kernel.map(scores, blocks), strict=True)
    loss, freedom, norms = (np.mean(values, axis=0) for values in each)
    path = Path.of(alphas, loss, freedom, norms, request.per_target)
    return Choice(alphas[best_positions(loss, request.per_target)], path)
