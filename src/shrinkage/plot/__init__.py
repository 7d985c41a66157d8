"""The reports' figures.

Each function draws on the Matplotlib axes `ax`, or else on a new figure, and returns the axes.
`X` and `y` are the rows that the model was fitted to. Of a large table, a sample is drawn.
"""

from shrinkage.plot._accuracy import calibration, confusion, held_out
from shrinkage.plot._cleaning import flagged_cells, repairs
from shrinkage.plot._columns import effect, importances
from shrinkage.plot._learning import history
from shrinkage.plot._pictures import before_and_after, foreground_share, layers
from shrinkage.plot._ranking import feature_heat_map, top_features
from shrinkage.plot._reducers import codes, components, spectrum
from shrinkage.plot._strength import coefficient_paths, path, shrinking_factors

__all__ = [
    "before_and_after",
    "calibration",
    "codes",
    "coefficient_paths",
    "components",
    "confusion",
    "effect",
    "feature_heat_map",
    "flagged_cells",
    "foreground_share",
    "held_out",
    "history",
    "importances",
    "layers",
    "path",
    "repairs",
    "shrinking_factors",
    "spectrum",
    "top_features",
]
