"""A whole fit of a margin classifier: its columns, its alpha, the model, and held-out decisions.

`fit_margin` is the general case. The squared error can go through ridge, a loss that is only a rule
has nothing to tune, and `fit_large_margin` avoids the n × n kernel matrix.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from shrinkage._base.calibration import indicators
from shrinkage._base.certificate import Certificate, sum_certificates, worst
from shrinkage._base.losses import Loss
from shrinkage._base.path import RegularisationPath
from shrinkage._base.predictors import LinearFunction
from shrinkage._data import dataset
from shrinkage._data.dataset import Dataset
from shrinkage._data.folds import (
    Fold,
    held_out_positions,
    merge_folds,
    restrict_folds,
    stratified_folds,
)
from shrinkage._kernel.exact import KernelProblem, fit_kernel_ridge
from shrinkage._kernel.kernels import Expansion, Kernel
from shrinkage._kernel.large import LandmarksWithLocalModels, SolverPlan
from shrinkage._kernel.neighbourhoods import LocalModels, split_tree
from shrinkage._linear.ridge_solver import fit_ridge
from shrinkage._linear.selection import AlphaSearch
from shrinkage._margin import spaces, updates
from shrinkage._margin.problem import MarginSolution, OneVsRest, coefficients, decisions
from shrinkage._margin.rounded import rounded_embedding
from shrinkage._margin.solvers import MAX_ITER, solve_all
from shrinkage._margin.spaces import DualSpace, Embedding, MarginModel
from shrinkage._margin.tuning import (
    ENOUGH_VALIDATION_ROWS,
    FoldProblems,
    PathStep,
    choose_alpha,
    suits_leave_one_out,
    validation_loss,
)
from shrinkage._margin.updates import RuleOptions, RuleResult
from shrinkage._utils.progress import progress_callback
from shrinkage._utils.resources import available_floats

RULE_SOLVERS = ("gradient", "sgd")

# Rule of thumb: the kernel matrix of so many rows takes 3.2 GB.
_MAX_EXACT_ROWS = 20_000
# Rule of thumb: the exact matrix of so many rows is small (128 MB), and about as quick.
_MAX_UNROUNDED_ROWS = 4000
# Rule of thumb: a large fit chooses alpha on so many rows, few enough for a path of exact fits.
_TUNING_ROWS = 4000
# Rules of thumb. Every row's landmark features are held, in 2 GiB, so more rows get fewer.
_MIN_LANDMARKS, _MAX_LANDMARKS, _MAX_FEATURE_CELLS = 100, 1000, 2**28


@dataclass(frozen=True)
class MarginOptions:
    """`choose_kernel` gives the kernel for some rows. Without it the model is linear.

    `feature_counts` are the numbers of top-ranked columns to try. `kept` says which column of a
    precomputed kernel belongs to each row. `kernel_folds` validate the bandwidth.
    """

    loss: Loss
    search: AlphaSearch
    solver: str
    iteration: RuleOptions
    scale: bool = False
    choose_kernel: Callable[[Dataset, AlphaSearch], Kernel] | None = None
    feature_counts: Sequence[int] = ()
    kept: NDArray | None = None
    kernel_folds: Sequence[Fold] = ()

    @property
    def limits(self) -> tuple[float, int]:
        """The `tol` and `max_iter` of the exact solver."""
        if self.solver in RULE_SOLVERS:  # A rule is measured against a far better solution.
            return self.iteration.tol / 100, MAX_ITER
        return self.iteration.tol, self.iteration.max_iter or MAX_ITER

    def kernel_for(self, rows: Dataset, some: NDArray | None = None) -> Kernel:
        """Chosen on all the rows, or on `some`."""
        assert self.choose_kernel is not None
        folds = list(self.kernel_folds)
        if some is not None:
            rows, folds = rows[some], restrict_folds(folds, some, len(rows))
        return self.choose_kernel(rows, AlphaSearch(folds=folds or None))

    def embed(
        self, rows: Dataset, choose_on: NDArray | None = None
    ) -> tuple[Embedding, Kernel | None]:
        centre = rows.intercept and not self.loss.is_rule_only
        if self.choose_kernel is None:
            centre = centre and (self.solver in RULE_SOLVERS or spaces.needs_centring(rows.X))
            standardiser = spaces.fit_standardiser(rows, self.scale, centre)
            return spaces.linear_embedding(rows, standardiser), None
        kernel = self.kernel_for(rows, choose_on)
        is_flat_past_margin = self.loss.is_hinge_like and self.loss.is_monotone
        is_rule = self.solver in RULE_SOLVERS
        if (
            kernel.radial
            and is_flat_past_margin
            and not is_rule
            and len(rows) > _MAX_UNROUNDED_ROWS
        ):
            return rounded_embedding(kernel, rows.X), kernel
        problem = KernelProblem.of(rows, kernel, self.kept)
        return spaces.kernel_embedding(problem, centre and is_rule), kernel

    def folds(self, rows: Dataset) -> Sequence[Fold]:
        if self.search.folds:
            return self.search.folds
        assert self.iteration.seed is not None
        folds = stratified_folds(indicators(rows.Y).argmax(axis=1), self.iteration.seed)
        return folds[: -(-ENOUGH_VALIDATION_ROWS // len(folds[0].test))]


@dataclass(frozen=True)
class MarginFit:
    """The `model` takes the `selected` columns, if any were. `support` lists rows.

    `held_out` has the positions of some rows, and their out-of-fold decisions.
    """

    model: MarginModel
    alpha: NDArray
    support: NDArray
    certificate: Certificate | None
    held_out: tuple[NDArray, NDArray] | None
    kernel: Kernel | None = None
    path: RegularisationPath | None = None
    selected: NDArray | None = None
    rule_results: Sequence[RuleResult] = ()


def fit_margin(rows: Dataset, options: MarginOptions) -> MarginFit:
    selected, tuned, starts = None, None, None
    if options.feature_counts:
        progress_callback()("Choosing the columns")
        selected, tuned = _choose_columns(rows, options)
        rows = replace(rows, X=rows.X[:, selected])
    embedding, kernel = options.embed(rows)
    whole, alpha = OneVsRest.of(embedding.space, options.loss, rows), options.search.alpha
    leave_one_out = not options.search.folds and suits_leave_one_out(whole)
    validation = FoldProblems.of(whole, None if leave_one_out else options.folds(rows))
    if tuned is None and alpha is None:
        progress_callback()("Choosing alpha")
        tuned = choose_alpha(validation, options.search.alphas)
        starts = tuned.solutions[:1]
    alpha = whole.positive_alphas(tuned.alpha if tuned else np.asarray(alpha))

    progress_callback()(f"Fitting the {options.loss.name} loss")
    solutions = solve_all([whole], alpha, starts, *options.limits)[0]
    if tuned is None and not (options.loss.gives_log_odds and whole.n_columns == 1):
        tuned = validation.solve(alpha, [solutions] * len(validation.problems))  # To calibrate.
    rules, full_batch = [], options.solver == "gradient"
    if options.solver in RULE_SOLVERS:
        rules = updates.descend_all(whole, solutions, options.iteration, full_batch)
    results: Sequence[RuleResult | MarginSolution] = rules or solutions
    model = embedding.to_model(*coefficients(results))
    duals = model.dual_coef
    if duals is None:
        duals = np.column_stack([solution.duals for solution in solutions])
    support = np.flatnonzero(duals.any(axis=1))
    certificate = sum_certificates([result.certificate for result in results if result.certificate])
    held_out, path = ((tuned.positions, tuned.decisions), tuned.path) if tuned else (None, None)
    return MarginFit(model, alpha, support, certificate, held_out, kernel, path, selected, rules)


def _choose_columns(rows: Dataset, options: MarginOptions) -> tuple[NDArray, PathStep]:
    """Each fold ranks the columns afresh, so that its validation rows cannot leak into them."""
    folds, alpha = options.folds(rows), options.search.alpha
    trains = [fold.training_rows(len(rows)) for fold in folds]
    orders = [_ranked_columns(rows[train]) for train in trains]

    def validate(count: int) -> tuple[PathStep, int]:
        problems = []
        for fold, train, order in zip(folds, trains, orders, strict=True):
            space = options.embed(replace(rows, X=rows.X[:, order[:count]]), train)[0].space
            problems.append(OneVsRest.of(space, options.loss, rows).trained_on(fold))
        validation = FoldProblems(problems, rows.all_weights, folds)
        if alpha is None:
            return choose_alpha(validation, options.search.alphas), count
        return validation.solve(problems[0].positive_alphas(alpha)), count

    step, count = min(map(validate, options.feature_counts), key=lambda result: result[0].loss)
    return np.sort(_ranked_columns(rows)[:count]), step


def _ranked_columns(rows: Dataset) -> NDArray:
    return dataset.best_first(dataset.correlations(replace(rows, Y=indicators(rows.Y)), True))


def fit_by_ridge(rows: Dataset, options: MarginOptions) -> MarginFit:
    """For the squared error, ridge has the whole path, with exact held-out residuals."""
    kernel = options.choose_kernel and options.kernel_for(rows)
    if kernel is None:
        fit = fit_ridge(rows, options.search, options.scale)
        choice, certificate = fit.choice, fit.certificate
        model = MarginModel(LinearFunction(fit.coef, fit.intercept), fit.intercept)
    else:
        dual = fit_kernel_ridge(KernelProblem.of(rows, kernel, options.kept), options.search)
        choice, certificate = dual.choice, dual.certificate
        model = MarginModel(dual.expansion, dual.intercept, dual.dual)
    held, support = choice.held_out, np.arange(len(rows))
    held_out = (held.positions, rows.Y[held.positions] - held.residuals) if held else None
    return MarginFit(model, choice.alpha, support, certificate, held_out, kernel, choice.path)


def fit_rule_only(rows: Dataset, options: MarginOptions) -> MarginFit:
    """For a loss that is least at w = 0: there is no alpha to choose, and no certificate."""
    embedding, kernel = options.embed(rows)
    whole, folds = OneVsRest.of(embedding.space, options.loss, rows), options.folds(rows)
    alpha = np.zeros(whole.n_columns) if options.search.alpha is None else options.search.alpha
    max_squared_norm = float(np.max(whole.weights * whole.space.diagonal))
    rate = options.iteration.learning_rate or 1 / (max_squared_norm or 1.0)
    rule, full_batch = replace(options.iteration, learning_rate=rate), options.solver == "gradient"

    def learn(some: OneVsRest) -> list[RuleResult]:
        return some.map(lambda k: updates.perceptron(some.problem(k, alpha[k]), rule, full_batch))

    results = learn(whole)
    size, by_fold = np.abs(decisions(results)).mean(), []
    for fold in folds:  # The size of the decisions is arbitrary, so each fold's is matched.
        own = decisions(learn(whole.trained_on(fold)))
        by_fold.append(own[fold.test] * (size / (np.abs(own).mean() or 1.0)))
    model, support = embedding.to_model(*coefficients(results)), updates.used_rows(results)
    held_out = held_out_positions(folds), np.vstack(by_fold)
    return MarginFit(model, alpha, support, None, held_out, kernel, rule_results=results)


def affords_kernel_matrix(n_rows: int) -> bool:
    return n_rows <= _MAX_EXACT_ROWS and 1.5 * n_rows**2 < available_floats()


def large_margin_plan(rows: Dataset, solver: str, n_landmarks: int | None) -> SolverPlan:
    affordable = int(np.clip(_MAX_FEATURE_CELLS // len(rows), _MIN_LANDMARKS, _MAX_LANDMARKS))
    plan = SolverPlan.for_shape(len(rows), rows.X.shape[1], solver)
    return replace(plan, landmarks=n_landmarks or affordable)


def fit_large_margin(rows: Dataset, options: MarginOptions, plan: SolverPlan) -> MarginFit:
    """Landmarks, then exact fits in neighbourhoods on top of them.

    One fold calibrates the model and validates the neighbourhoods. Other rows choose alpha.
    """
    rng, fold = np.random.default_rng(options.iteration.seed), merge_folds(options.folds(rows))[-1]
    if not options.search.folds:
        fold = Fold(np.sort(rng.permutation(fold.test)[: 2 * ENOUGH_VALIDATION_ROWS]))
    alpha, path, selected = options.search.alpha, None, None
    if alpha is None or options.feature_counts:
        others = fold.training_rows(len(rows))
        sample = np.sort(rng.permutation(others if len(others) > 1 else len(rows))[:_TUNING_ROWS])
        folds = merge_folds(restrict_folds(options.search.folds or [], sample, len(rows)))
        search = replace(options.search, folds=folds)
        kernel_folds = restrict_folds(options.kernel_folds, sample, len(rows))
        tuned = fit_margin(rows[sample], replace(options, search=search, kernel_folds=kernel_folds))
        alpha, path, selected, kernel = tuned.alpha, tuned.path, tuned.selected, tuned.kernel
        rows = rows if selected is None else replace(rows, X=rows.X[:, selected])
    else:
        kernel = options.kernel_for(rows)
    assert kernel is not None

    progress_callback()("Fitting the landmarks")
    problem = KernelProblem.of(rows, kernel)
    embedding = spaces.landmark_embedding(problem, plan.landmarks, rng)
    whole = OneVsRest.of(embedding.space, options.loss, rows)
    alpha, part = whole.positive_alphas(alpha), whole.trained_on(fold)
    fold_solutions = solve_all([part], alpha)[0]
    solutions = solve_all([whole], alpha, [fold_solutions], *options.limits)[0]
    model = embedding.to_model(*coefficients(solutions))
    name = f"{embedding.space.size:,} landmarks"
    certificate = replace(
        sum_certificates([solution.certificate for solution in solutions]), problem=name
    )
    local = _LocalFits(
        problem, options, alpha, decisions(solutions), part.weights, decisions(fold_solutions)
    )
    held_out = local.fold_offsets[fold.test]
    del embedding, whole, part  # They hold the features.

    if plan.solver == "neighbourhoods" or (plan.solver == "auto" and kernel.radial):
        progress_callback()("Fitting the neighbourhoods")
        fits = [local.fit(plan.neighbourhood, rng) for _ in range(plan.partitions)]
        patches, corrections, certificates = zip(*fits, strict=True)
        correction, test = np.mean(corrections, axis=0)[fold.test], rows[fold.test]

        def loss_at(share: float) -> float:
            margins = test.Y * (held_out + share * correction)
            return validation_loss(options.loss, margins, test.all_weights)

        share = min(np.linspace(0, 1, 11).tolist(), key=loss_at)
        if share or plan.solver != "auto":
            assert isinstance(model.predictor, Expansion)
            predictor = LandmarksWithLocalModels(model.predictor, patches, share)
            model, held_out = replace(model, predictor=predictor), held_out + share * correction
            name = f"{name}, then {predictor.description}"
            certificate = replace(worst([certificate, *certificates]), problem=name)
    assert model.dual_coef is not None
    support = np.flatnonzero(model.dual_coef.any(axis=1))
    return MarginFit(
        model, alpha, support, certificate, (fold.test, held_out), kernel, path, selected
    )


@dataclass(frozen=True)
class _LocalFits:
    """Exact fits in neighbourhoods, with the landmarks' decisions as `offsets`.

    `fold_offsets` are the decisions after training on `fold_weights`, which leave out the fold.
    """

    problem: KernelProblem
    options: MarginOptions
    alpha: NDArray
    offsets: NDArray
    fold_weights: NDArray
    fold_offsets: NDArray

    def fit(self, size: int, rng: np.random.Generator) -> tuple[LocalModels, NDArray, Certificate]:
        """Also gives each validation row's out-of-fold correction by its own cell."""
        rows, anchors, loss = self.problem.rows, self.problem.anchors, self.options.loss
        tree, cores = split_tree(anchors.points, size, rng)
        weights, corrections = rows.all_weights, np.zeros_like(rows.Y)

        def fit_cell(cell: int) -> tuple[NDArray, Certificate]:
            members, core = tree.members[cell], slice(cores[cell])
            space, signs = DualSpace(anchors[members].square()), rows.Y[members]
            whole = OneVsRest(space, loss, signs, weights[members], False, self.offsets[members])
            solutions = solve_all([whole], self.alpha, None, *self.options.limits)[0]
            fold_weights = self.fold_weights[members]
            if fold_weights.any() and not fold_weights[core].all():
                part = replace(whole, weights=fold_weights, offsets=self.fold_offsets[members])
                fold_solutions = solve_all([part], self.alpha, [solutions])[0]
                corrections[members[core]] = decisions(fold_solutions)[core]
            return coefficients(solutions)[0], sum_certificates(
                [each.certificate for each in solutions]
            )

        coefs, certificates = zip(*anchors.kernel.map(fit_cell, range(len(cores))), strict=True)
        return LocalModels(anchors, tree, np.stack(coefs)), corrections, worst(certificates)
