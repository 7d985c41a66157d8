"""Ridge by its definition."""

import numpy as np


def by_definition(X, Y, alpha, weights=None, intercept=True):
    """Least squares on the rows stacked over √α I. Returns coefficients and intercept."""
    weights = np.ones(len(X)) if weights is None else weights
    x_mean, y_mean = (np.average(A, axis=0, weights=weights) * intercept for A in (X, Y))
    roots = np.sqrt(weights)[:, None]
    design = np.vstack([roots * (X - x_mean), np.sqrt(alpha) * np.eye(X.shape[1])])
    padded = np.vstack([roots * (Y - y_mean), np.zeros((X.shape[1], Y.shape[1]))])
    coef = np.linalg.lstsq(design, padded, rcond=1e-11)[0]
    return coef, y_mean - x_mean @ coef


def refit_residuals(X, Y, alpha, splits, weights=None, intercept=True):
    parts = []
    for train, test in splits:
        share = None if weights is None else weights[train]
        coef, offset = by_definition(X[train], Y[train], alpha, share, intercept)
        parts.append(Y[test] - X[test] @ coef - offset)
    return np.vstack(parts)
