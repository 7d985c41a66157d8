"""Figures of what regularisation does: to the error, the coefficients and the spectrum."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray
from sklearn.base import clone

from shrinkage._data.dataset import Dataset
from shrinkage._decomposition.low_rank import LowRankRegression, PrincipalComponentRegression
from shrinkage._linear.factorisation import Factorisation, factorise
from shrinkage._linear.group_lasso import GroupLasso
from shrinkage._linear.ridge import Ridge, RidgeClassifier
from shrinkage._linear.ridge_solver import shrunk_weights
from shrinkage._tabular.model import TableModel
from shrinkage._tabular.prediction import ensemble_of
from shrinkage._utils.arrays import arrays_to_numpy, evenly_spaced
from shrinkage._utils.errors import InputError
from shrinkage.plot._canvas import (
    BLUE,
    COLOURS,
    ORANGE,
    PALE,
    Sample,
    axes,
    fitted_attribute,
    legend,
    position_of,
    wrapped_estimator,
)

_RIDGES = Ridge, RidgeClassifier
WITH_PATHS = (*_RIDGES, GroupLasso, LowRankRegression)
WITH_FACTORS = (*_RIDGES, PrincipalComponentRegression)
# Chosen for legibility: the paths that are named, the others drawn, and the components drawn.
_NAMED_PATHS, _MOST_PATHS, _MOST_COMPONENTS = 6, 80, 60
# Rules of thumb, smoothness against time: the alphas on ridge's path, and on one that needs refits.
_ALPHAS, _REFITS = 60, 16


def _chosen_alpha(model: Any) -> Any:
    if isinstance(model, TableModel) and (alpha := ensemble_of(model).alpha) is not None:
        return alpha
    return getattr(wrapped_estimator(model), "alpha_", None)


def linear_part(model: Any) -> Any:
    """The model or, for a table model, an estimator like its linear member. None without one."""
    if not isinstance(model, TableModel):
        return model
    if (ensemble := ensemble_of(model)).targets.response or ensemble.monotone:
        return None  # Plain ridge would have other coefficients.
    name = getattr(model, "model", "ridge")
    if name == "group-lasso":
        return GroupLasso(feature_groups=ensemble.encoder.scale_groups())
    kinds = {
        "ridge": Ridge,
        "low-rank": LowRankRegression,
        "principal-component": PrincipalComponentRegression,
    }
    return kinds[name]() if name in kinds else None


def searched_path(model: Any) -> Any:
    if isinstance(model, TableModel):
        return ensemble_of(model).path
    return arrays_to_numpy(getattr(model, "path_", None))


def path(model: Any, ax: Axes | None = None) -> Axes:
    """Draw the held-out loss against alpha, the regularisation strength, and mark the choice.

    Parameters
    ----------
    model : estimator
        Any model with a `path_`, or a table model, whose linear member is drawn.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    searched, ax = (
        searched_path(model) or fitted_attribute(model, "path_", "a model that chose its alpha"),
        axes(ax),
    )
    order = np.argsort(searched.alphas, kind="stable")
    alphas, loss = searched.alphas[order], searched.loss[order].reshape(len(order), -1)
    if (chosen := _chosen_alpha(model)) is None:
        chosen = searched.alphas[min(model.n_components_, len(order) - 1)]
    marks = np.broadcast_to(np.abs(alphas[:, None] - chosen).argmin(axis=0), loss.shape[1])
    ax.plot(alphas, loss, color=BLUE)
    kept = ax.plot(alphas[marks], loss[marks, np.arange(loss.shape[1])], "o", color=ORANGE)
    _alpha_axis(alphas, ax)
    if 0 < 100 * loss.min() < loss.max():
        ax.set_yscale("log")
    ax.set(ylabel="Loss on held-out rows")
    legend(kept, ["Chosen"], ax)
    return ax


def _alpha_axis(alphas: NDArray, ax: Axes) -> None:
    if alphas.min() > 0:
        ax.set_xscale("log")
    else:
        ax.set_xscale("symlog", linthresh=min(alphas[alphas > 0], default=1))
    ax.locator_params(axis="x", numticks=6)
    ax.tick_params(axis="x", which="minor", bottom=False)
    ax.set_xlabel("Regularisation strength (alpha)")


def _linear(model: Any, kinds: tuple[type, ...]) -> Any:
    fitted_attribute(model, "certificate_", "a fitted linear model")
    if not isinstance(linear := linear_part(model), kinds):
        names = ", ".join(kind.__name__ for kind in kinds)
        raise InputError(
            f"This figure needs a table model with a linear member, or one of: {names}."
        )
    return linear


def _factorised(linear: Any, sample: Sample, Y: NDArray) -> Factorisation:
    return factorise(Dataset(sample.matrix, Y, sample.weights, linear.fit_intercept), linear.scale)


def coefficient_paths(
    model: Any, X: Any, y: Any, ax: Axes | None = None, *, target: str | int | None = None
) -> Axes:
    """Draw each coefficient against alpha, mark the choice, and name the largest.

    All rows count equally. A table model's coefficients are those of standardised features.

    Parameters
    ----------
    model : estimator
        A fitted `Ridge`, `RidgeClassifier`, `GroupLasso`, `LowRankRegression` or table model.
    X : array or frame of shape (n_samples, n_features)
        The training rows.
    y : array of shape (n_samples,) or (n_samples, n_targets)
        Their targets.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.
    target : str or int, optional
        The name or position of a target or class. By default the first, or the second of two
        classes.

    Returns
    -------
    matplotlib.axes.Axes
    """
    linear, sample = _linear(model, WITH_PATHS), Sample.of(X, y, model)
    target = sample.default_output if target is None else target
    at, Y = position_of(target, sample.outputs, "target"), sample.Y
    if sample.classes is not None:
        Y = Y if isinstance(model, TableModel) else 2 * Y - 1
    elif isinstance(model, TableModel):
        Y = Y / ensemble_of(model).targets.scales
    chosen = float(np.resize(_chosen_alpha(model), Y.shape[1])[at])
    if isinstance(linear, _RIDGES):
        alphas, coef = _ridge_paths(_factorised(linear, sample, Y[:, [at]]), chosen)
    else:
        alphas, coef = _refitted_paths(linear, sample, Y, at, searched_path(model), chosen)
    ax, final = axes(ax), coef[np.abs(alphas - chosen).argmin()]
    order = np.lexsort((-np.abs(coef).max(axis=0), -np.abs(final)))
    named, rest = order[:_NAMED_PATHS], order[_NAMED_PATHS:]
    if len(rest):
        ax.plot(
            alphas, coef[:, rest[evenly_spaced(len(rest), _MOST_PATHS)]], color=PALE, linewidth=0.6
        )
    lines = [ax.plot(alphas, coef[:, j], color=c)[0] for j, c in zip(named, COLOURS, strict=False)]
    ax.axvline(max(chosen, alphas.min()), color="black", linewidth=1, linestyle="--")
    _alpha_axis(alphas, ax)
    if 0 < (reach := 3 * np.abs(final).max()) < np.abs(coef).max():
        ax.set_ylim(max(-reach, 1.05 * coef.min()), min(reach, 1.05 * coef.max()))
    ax.set(ylabel="Coefficient")
    legend(lines, [sample.names[j] for j in named], ax)
    return ax


def _ridge_paths(whole: Factorisation, chosen: float) -> tuple[NDArray, NDArray]:
    least, greatest = whole.spectrum.extent
    weakest = min(max(least / 30, chosen / 1e3), chosen / 10 or np.inf)
    alphas = np.geomspace(weakest, max(30 * greatest, 3 * chosen), _ALPHAS)
    alphas = np.unique(np.r_[alphas, chosen or weakest])
    return alphas, shrunk_weights(whole, alphas).T


def _refitted_paths(
    linear: Any, sample: Sample, Y: NDArray, at: int, searched: Any, chosen: float
) -> tuple[NDArray, NDArray]:
    tried = searched.alphas if searched else (chosen or 1.0) * np.geomspace(0.1, 100, _REFITS)
    alphas = np.unique(np.r_[tried[evenly_spaced(len(tried), _REFITS)], chosen])
    units = sample.matrix.std(axis=0) if linear.scale else 1.0
    fits = (
        clone(linear).set_params(alpha=alpha, alphas=None, cv=None, tol=1e-3) for alpha in alphas
    )
    return alphas, np.array(
        [f.fit(sample.matrix, Y, sample.weights).coef_[at] * units for f in fits]
    )


def shrinking_factors(model: Any, X: Any, ax: Axes | None = None) -> Axes:
    """Draw how much of each principal component ridge keeps, σ²/(σ² + α), beside PCA's 1 or 0.

    Both are drawn with the same degrees of freedom. All rows count equally.

    Parameters
    ----------
    model : estimator
        A fitted `Ridge`, `RidgeClassifier`, `PrincipalComponentRegression` or table model.
    X : array or frame of shape (n_samples, n_features)
        The training rows.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    linear, sample, ax = _linear(model, WITH_FACTORS), Sample.of(X, model=model), axes(ax)
    spectrum = _factorised(linear, sample, np.zeros((len(sample.matrix), 1))).spectrum
    values = np.sort(spectrum.values)[::-1]
    if isinstance(linear, _RIDGES):
        alpha = float(np.ravel(_chosen_alpha(model))[0])
        kept = round(float(np.sum(values / (values + alpha))))
    else:
        if isinstance(model, TableModel):
            kept = int(np.sum(searched_path(model).alphas > _chosen_alpha(model)))
        else:
            kept = model.n_components_
        kept = min(kept, len(values))
        alpha = spectrum.alpha_for_dof(kept) if kept else np.inf
    values = values[: max(_MOST_COMPONENTS, 3 * kept)]
    numbers = np.arange(1, len(values) + 1)
    cut = ax.stairs(100.0 * (numbers <= kept), np.r_[0, numbers] + 0.5, color=ORANGE, baseline=None)
    style = "o-" if len(values) <= _MOST_COMPONENTS / 2 else "-"
    shrunk = ax.plot(numbers, 100 * values / (values + alpha), style, color=BLUE, markersize=4)
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    ax.set(xlabel="Principal component", ylabel="Share kept (%)", ylim=(-3, 103))
    legend([*shrunk, cut], ["Ridge", f"PCA, keeping {kept:,}"], ax)
    return ax
