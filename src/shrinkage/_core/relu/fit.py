"""A two-layer ReLU network from its convex program: the patterns, the search and the proof."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from threadpoolctl import threadpool_limits

from shrinkage._core.base.arrays import Host, as_float64, row_squares
from shrinkage._core.base.certificate import Certificate, certify
from shrinkage._core.base.resources import require_memory
from shrinkage._core.data.folds import Fold, held_out_positions
from shrinkage._core.data.rows import Rows
from shrinkage._core.data.summaries import centred
from shrinkage._core.penalised.search import Follower, Settings, SizedPath, search_path, strengths
from shrinkage._core.relu.patterns import distinct, every_pattern, most_patterns, whitened
from shrinkage._core.relu.program import Program, Sample, Solved, TwoLayers
from shrinkage._errors import InputError

# Every pattern is listed if there can be no more than this many, with this many cells in all.
_MOST_LISTED = 10_000
_MOST_CELLS = 1_000_000
# Newton's steps cost the cube of units × columns, so wider tables get fewer units.
_USUAL_WEIGHTS, _MOST_WEIGHTS = 400, 1600
_FEWEST_UNITS, _USUAL_UNITS = 6, 40
_MOST_RANK = 250


@dataclass(frozen=True)
class ConvexFit:
    """`network` is in the data's units. dual: V (n × t), for unweighted rows.

    `patterns` has a column for each distinct row, in sorted order.
    """

    network: TwoLayers
    alpha: float
    patterns: Host
    dual: Host
    certificate: Certificate
    path: SizedPath | None


def fit_network(
    rows: Rows, settings: Settings, folds: Sequence[Fold], scale: bool, size: int | None, seed: int
) -> ConvexFit:
    """`size` is the number of patterns to sample, or None to choose."""
    # The matrices are small, and NumPy's and SciPy's threads would only contend.
    with threadpool_limits(1, "blas"):
        merged, places = _merged(rows if scale else replace(rows, X=as_float64(rows.X)))
        totals = centred(replace(merged, intercept=True))[0]
        mean, multipliers = totals.x_mean, totals.multipliers(True)
        Z = _whitened_rows((merged.X - mean) * multipliers)
        patterns = _patterns(Z, rows.Y.shape[1], size, seed, len(folds) + 1)
        if not scale:
            mean, multipliers = np.zeros_like(mean), np.ones_like(mean)
        rows, X = replace(rows, X=(rows.X - mean) * multipliers), (merged.X - mean) * multipliers
        program = Program(X, merged.Y, merged.all_weights, rows.intercept, patterns)
        if len(program.axes) < Z.shape[1]:
            raise InputError(
                "The columns' scales or offsets are so far apart that rounding hides some of them "
                "from a network on X as it is. Use scale=True."
            )
        follower = _follow(program, settings)
        alpha, path = settings.alpha, None
        if alpha is None and not folds:  # A single row: nothing can be held out.
            given = strengths(follower.top) if settings.alphas is None else settings.alphas
            alpha = float(given.max())
        elif alpha is None:
            alpha, path = _search(rows, places, folds, follower)
            follower = _follow(program, settings)
        solved = follower.at(alpha)
    dual, certificate = _prove(rows, places, program, alpha, solved, settings.tol)
    hidden = multipliers[:, None] * solved.network.hidden
    bias = solved.network.hidden_bias - mean @ hidden
    network = replace(solved.network, hidden=hidden, hidden_bias=bias)
    return ConvexFit(network, alpha, solved.patterns, dual, certificate, path)


def _follow(program: Program, settings: Settings) -> Follower:
    """In strides like the search's, so that the final descent is as thorough as the folds' were."""
    return Follower(program, settings, loose=1e-2, stride=2.4)


def _merged(rows: Rows) -> tuple[Rows, Host]:
    """One row for each distinct input, with its mean target, and where each row went."""
    X, first, places = np.unique(rows.X, axis=0, return_index=True, return_inverse=True)
    weights, sums = np.bincount(places, rows.all_weights), np.zeros((len(X), rows.Y.shape[1]))
    np.add.at(sums, places, rows.all_weights[:, None] * (rows.Y - rows.Y[first][places]))
    return Rows(X, rows.Y[first] + sums / weights[:, None], weights, rows.intercept), places


def _whitened_rows(X: Host) -> Host:
    """Of the standardised X and its column of ones."""
    if min(len(X), X.any(axis=0).sum()) > _MOST_RANK:
        raise InputError(
            f"A convex network takes up to {_MOST_RANK} columns, unless it has no more rows than "
            f"that, and X is {len(X):,} × {X.shape[1]:,}. Reduce the columns with PCA first."
        )
    return whitened(np.column_stack([X, np.ones(len(X))]))


def _patterns(Z: Host, targets: int, size: int | None, seed: int, fits: int) -> Host | Sample:
    """Every pattern if there are few enough, or else how to sample them."""
    (count, rank), most = Z.shape, most_patterns(*Z.shape)
    job, remedy = f"A convex network on {count:,} rows", "Use fewer rows or a smaller n_patterns."
    if size is None:
        listing = most <= min(_MOST_LISTED, _MOST_CELLS // count)
    else:  # Rows that are not in general position have fewer patterns than Cover's count.
        fewest = max(2 * count, 2**rank)
        listing = most <= size or (fewest <= size and most * count <= 20 * _MOST_CELLS)
    if listing:
        require_memory(
            2 * fits * targets * min(most, size or most) * (count + 8 * rank), job, remedy
        )
        if len(listed := every_pattern(Z)) <= (size or most):
            return listed
    if size is None:
        size = targets * int(np.clip(_USUAL_WEIGHTS // rank, _FEWEST_UNITS, _USUAL_UNITS))
    units = min(-(-size // targets), max(_MOST_WEIGHTS // rank, _FEWEST_UNITS))
    weights = units * rank
    held = (3 * targets * size + 4 * (weights + fits * rank)) * count + 8 * weights**2
    require_memory(held, job, remedy)
    return Sample(size, units, seed)


def _search(
    rows: Rows, places: Host, folds: Sequence[Fold], follower: Follower
) -> tuple[float, SizedPath]:
    """Each fold samples its own patterns, so that none is fitted to the rows that judge it."""
    whole, trials = follower.problem, []
    for fold in folds:
        train = fold.training_rows(len(rows))
        part, patterns = _merged(replace(rows, X=places[:, None])[train])[0], whole.patterns
        kept = part.X[:, 0]
        if not isinstance(patterns, Sample):
            patterns = distinct(patterns[:, kept])
        program = Program(whole.X[kept], part.Y, part.all_weights, rows.intercept, patterns)
        trials.append((_follow(program, follower.settings), rows[fold.test]))
    misfits = []

    def losses(alpha: float) -> Host:
        left = [test.Y - fit.at(alpha, search=True).network.predict(test.X) for fit, test in trials]
        return row_squares(np.vstack(left)) / rows.Y.shape[1]

    def enough(loss: list[float], solved: Solved) -> bool:
        misfits.append(solved.misfit / (rows.total_weight * rows.Y.shape[1]))
        best = int(np.argmax(np.array(loss) <= 1.01 * min(loss)))
        # A level stretch may come before finer detail, unless the network is fitting the noise.
        patience = 2 if misfits[-1] < 0.8 * misfits[best] and loss[-1] > min(loss) else 5
        stalled = solved.size > 0 and len(loss) - 1 - best >= patience
        return stalled or misfits[-1] <= 1e-3 * min(loss)

    weights = rows.all_weights[held_out_positions(folds)]
    alphas = strengths(follower.top, 6)[::3]
    return search_path(follower, alphas, losses, weights, enough, by_norm=True)


def _prove(
    rows: Rows, places: Host, program: Program, alpha: float, solved: Solved, tol: float
) -> tuple[Host, Certificate]:
    """The network's own objective, and the dual point shared out among repeated rows."""
    weights, Y = rows.all_weights, rows.centred_targets()
    misfit = weights @ row_squares(solved.network.predict(rows.X) - rows.Y)
    shared = solved.dual / program.design.roots[:, None]
    dual = rows.root_weights[:, None] * (shared[places] + (rows.Y - program.Y[places]))
    if (bound := np.vdot(dual, Y - dual / 2)) < 0:
        dual *= 0.0
    objective, baseline = misfit / 2 + alpha * solved.norm, np.vdot(Y, Y) / 2
    certificate = certify(objective, bound, baseline, tol, solved.iterations)
    limits = []
    if isinstance(program.patterns, Sample):
        limits.append(f"{len(solved.patterns):,} sampled patterns: the bound covers those only")
    if rows.Y.shape[1] > 1:
        limits.append("a network for each target, with no shared units")
    certificate = replace(certificate, problem="; ".join(limits) or certificate.problem)
    return rows.root_weights[:, None] * dual, certificate
