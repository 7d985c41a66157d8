"""From `alpha`, `alphas` and `rank` to the penalty that a solver is asked for."""

from dataclasses import replace
from typing import Any

import numpy as np

from shrinkage._core.base.arrays import Host
from shrinkage._core.penalised.search import Settings
from shrinkage._errors import InputError
from shrinkage._estimators import settings


def grid(alpha: Any, alphas: Any, zero: bool = True) -> Host | None:
    """The strengths to search, if any are given. `zero` allows 0 among them."""
    if alphas is None:
        return None
    if not settings.is_auto(alpha):
        raise InputError("alpha fixes the strength and alphas searches for it: give one.")
    return settings.numbers("alphas", alphas, zero)


def strengths(alpha: Any, alphas: Any, targets: int) -> tuple[Host | None, Host | None]:
    """The fixed strength of each target, or else the `grid`."""
    if settings.is_auto(alpha):
        return None, grid(alpha, alphas)
    return settings.one_or_each("alpha", alpha, targets, "target", zero=True), grid(alpha, alphas)


def strength(alpha: Any, alphas: Any) -> Settings:
    """One for all the targets."""
    given = grid(alpha, alphas)
    if settings.is_auto(alpha):
        return Settings(alphas=given)
    if np.ndim(alpha) > 0:
        raise InputError("This penalty ties the targets together, so alpha must be one number.")
    return Settings(settings.number("alpha", alpha, zero=True))


def iterative_strength(alpha: Any, alphas: Any, tol: Any, max_iter: Any) -> Settings:
    return replace(
        strength(alpha, alphas),
        tol=settings.number("tol", tol),
        max_iter=settings.whole_number("max_iter", max_iter),
    )


def rank_cap(rank: Any) -> int | None:
    return None if rank is None else settings.whole_number("rank", rank)
