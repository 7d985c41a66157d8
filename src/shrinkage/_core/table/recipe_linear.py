"""The table model's candidates that one ridge fit gives."""

from dataclasses import replace
from functools import partial

import numpy as np

from shrinkage._core.base.arrays import Host
from shrinkage._core.base.devices import done_on
from shrinkage._core.linear.polynomial import fit_polynomial
from shrinkage._core.linear.predictors import LinearMember, PolynomialMember
from shrinkage._core.linear.ridge import fit_ridge
from shrinkage._core.linear.selection import Request
from shrinkage._core.table.cross_fit import Part
from shrinkage._core.table.recipe import Candidate, Task, judged, of_ridge, residuals_of


def constant(task: Task) -> Candidate:
    rows = task.rows
    fit = fit_ridge(replace(rows, X=np.zeros((len(rows), 1))), Request(folds=task.folds))
    coef = np.zeros((rows.X.shape[1], rows.Y.shape[1]))
    return Candidate("constant", LinearMember(coef, fit.intercept), residuals_of(fit))


def linear(task: Task) -> Candidate:
    task.announce("Fitting ridge regression")
    fitted = partial(done_on, task.place, fit_ridge, task.rows)
    fit = fitted(Request(folds=task.folds))

    def of_part(part: Part) -> Host:
        if not part.outside:  # One strength cannot overfit the leave-one-out error of many rows.
            return residuals_of(fit)
        alpha = fitted(Request(folds=part.outside)).choice.alpha
        return residuals_of(fitted(Request(alpha, folds=part.inside)))

    member = LinearMember(fit.coef, fit.intercept)
    return of_ridge("ridge", member, judged(task, residuals_of(fit), of_part), fit)


def polynomial(task: Task) -> Candidate:
    task.announce("Fitting polynomials")
    basis, fit = fit_polynomial(task.rows, Request(folds=task.folds), None)

    def of_part(part: Part) -> Host:
        if not part.outside:
            return residuals_of(fit)
        terms, tuned = fit_polynomial(task.rows, Request(folds=part.outside), None)
        request = Request(tuned.choice.alpha, folds=part.inside)
        return residuals_of(fit_polynomial(task.rows, request, int(terms.powers.max()))[1])

    member = PolynomialMember(basis, LinearMember(fit.coef, fit.intercept))
    name = f"polynomial of degree {basis.powers.max()}"
    return of_ridge(name, member, judged(task, residuals_of(fit), of_part), fit)
