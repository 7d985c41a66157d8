"""The table model's candidates for a table that holds a spectrum."""

from dataclasses import replace

import numpy as np

from shrinkage._core.base.arrays import Host
from shrinkage._core.base.certificate import worst
from shrinkage._core.base.linalg import svd
from shrinkage._core.linear.predictors import LinearMember, Mapped
from shrinkage._core.linear.ridge import fit_ridge
from shrinkage._core.linear.selection import Request
from shrinkage._core.table import recipe, recipe_linear
from shrinkage._core.table.band_relevance import band_scales
from shrinkage._core.table.curves import Channels, View
from shrinkage._core.table.recipe import Candidate, Task
from shrinkage._core.table.recipe_kernels import SMOOTH, Effort, kernels

_SAMPLE_ROWS = 2000
_BAND_ROWS = 400
_FEWEST_KERNEL_ROWS = 80
_MOST_COMPONENTS = 20
# Derivatives are smoothed over about this share of the channels.
_SMOOTHING = 0.01
# Whether each view is normalised, and its derivative; the first few also get a kernel machine.
_VIEWS = ((True, 1), (False, 2), (True, 0), (False, 1), (False, 0), (True, 2))


def views(task: Task, channels: Channels | None, effort: Effort) -> list[Candidate]:
    """Ridge on each view, and kernel machines on the principal components of some."""
    if channels is None:
        return []
    sample = task.rows.X[:: len(task.rows) // _SAMPLE_ROWS + 1]
    width, candidates = max(0.75, _SMOOTHING * len(channels.positions)), [_in_bands(task, channels)]
    for number, (normalised, derivative) in enumerate(_VIEWS):
        view = View(channels, normalised, derivative, width, np.ones(()))
        curves = view.curves(sample)
        _, values, axes = svd(curves - curves.mean(axis=0))
        values = values / len(sample) ** 0.5
        if not values[0] > 1e-9 * np.abs(curves).max():
            continue
        # The channels keep their relative sizes, and together weigh as they did standardised.
        view = replace(view, projection=np.array(curves.shape[1] ** 0.5 / np.linalg.norm(values)))
        candidates.append(_through(view, recipe_linear.linear(_viewed(task, view))))
        if number < len(effort.machines) and len(sample) >= _FEWEST_KERNEL_ROWS:
            kept = min(
                _MOST_COMPONENTS, len(sample) // 8 + 1, int(np.sum(values > 1e-6 * values[0]))
            )
            view = replace(view, projection=axes[:, :kept] / values[:kept])
            machines = kernels(_viewed(task, view), replace(effort, machines=(SMOOTH,)))
            candidates += [_through(view, candidate) for candidate in machines]
    return candidates


def _in_bands(task: Task, channels: Channels) -> Candidate:
    """The mean of ridge fits, each with the bands weighted on the rows outside one part."""
    parts, fits, members = task.rounds, [], []
    residuals = np.full((len(parts[0].judged), task.rows.Y.shape[1]), np.nan)
    for part in parts:
        sample = part.rows[:: len(part.rows) // _BAND_ROWS + 1]
        scales = band_scales(task.rows[sample], channels.positions)
        rows = replace(task.rows, X=task.rows.X * scales)
        request = Request(folds=part.inside)
        if part.outside:
            request = replace(
                request, alpha=fit_ridge(rows, Request(folds=part.outside)).choice.alpha
            )
        fits.append(fit := fit_ridge(rows, request))
        members.append((scales[:, None] * fit.coef, fit.intercept))
        own = recipe.residuals_of(fit)
        residuals[part.judged] = own if part.inside else own[part.judged]
    member = LinearMember(*(np.mean(values, axis=0) for values in zip(*members, strict=True)))
    return Candidate(
        "ridge on weighted bands", member, residuals, worst(fit.certificate for fit in fits)
    )


def _viewed(task: Task, view: View) -> Task:
    X = view.apply(task.rows.X)

    def others(values: Host) -> Host:
        return np.delete(values, view.channels.positions)

    added = X.shape[1] - len(others(task.ties))
    ties = np.unique(np.r_[np.arange(-added, 0), others(task.ties)], return_inverse=True)[1]
    local = np.r_[np.ones(added, bool), others(task.local)]
    return replace(task, rows=replace(task.rows, X=X), ties=ties, local=local)


def _through(view: View, candidate: Candidate) -> Candidate:
    return replace(
        candidate,
        name=f"{candidate.name} on {view.name}",
        predictor=Mapped(view, candidate.predictor),
        sketch=candidate.sketch and Mapped(view, candidate.sketch),
        path=None,
        alpha=None,
    )
