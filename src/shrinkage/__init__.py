"""Learning by regularisation, with nothing to tune."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shrinkage._app.reports.model_report import report
    from shrinkage._errors import DataWarning, InputError
    from shrinkage._estimators.autoencoder import Autoencoder, ConvAutoencoder
    from shrinkage._estimators.component_regression import PrincipalComponentRegression
    from shrinkage._estimators.convex_network import ConvexNetworkRegressor
    from shrinkage._estimators.imputer import LowRankImputer
    from shrinkage._estimators.kernel_ridge import KernelRidge, KernelRidgeClassifier
    from shrinkage._estimators.linear_autoencoder import LinearAutoencoder
    from shrinkage._estimators.margin import MarginClassifier
    from shrinkage._estimators.network import NetworkClassifier, NetworkRegressor
    from shrinkage._estimators.pca import PCA
    from shrinkage._estimators.penalised import GroupLasso, LowRankRegression
    from shrinkage._estimators.polynomial import PolynomialRegression
    from shrinkage._estimators.ranking import rank_features
    from shrinkage._estimators.ridge import Ridge, RidgeClassifier
    from shrinkage._estimators.robust_pca import RobustPCA
    from shrinkage._estimators.rules import LMS, Minover, Perceptron
    from shrinkage._estimators.table_classifier import TableClassifier
    from shrinkage._estimators.table_regressor import TableRegressor
    from shrinkage._io.tables import read_table
    from shrinkage._persistence.files import load, save

__version__ = "0.1.0"

__all__ = [
    "LMS",
    "PCA",
    "Autoencoder",
    "ConvAutoencoder",
    "ConvexNetworkRegressor",
    "DataWarning",
    "GroupLasso",
    "InputError",
    "KernelRidge",
    "KernelRidgeClassifier",
    "LinearAutoencoder",
    "LowRankImputer",
    "LowRankRegression",
    "MarginClassifier",
    "Minover",
    "NetworkClassifier",
    "NetworkRegressor",
    "Perceptron",
    "PolynomialRegression",
    "PrincipalComponentRegression",
    "Ridge",
    "RidgeClassifier",
    "RobustPCA",
    "TableClassifier",
    "TableRegressor",
    "load",
    "rank_features",
    "read_table",
    "report",
    "save",
]

# Each name is imported on first use, so that `shrinkage --help` does not wait for scikit-learn.
_HOMES = {
    "Autoencoder": "_estimators.autoencoder",
    "ConvAutoencoder": "_estimators.autoencoder",
    "ConvexNetworkRegressor": "_estimators.convex_network",
    "DataWarning": "_errors",
    "GroupLasso": "_estimators.penalised",
    "InputError": "_errors",
    "KernelRidge": "_estimators.kernel_ridge",
    "KernelRidgeClassifier": "_estimators.kernel_ridge",
    "LMS": "_estimators.rules",
    "LinearAutoencoder": "_estimators.linear_autoencoder",
    "LowRankImputer": "_estimators.imputer",
    "LowRankRegression": "_estimators.penalised",
    "MarginClassifier": "_estimators.margin",
    "Minover": "_estimators.rules",
    "NetworkClassifier": "_estimators.network",
    "NetworkRegressor": "_estimators.network",
    "PCA": "_estimators.pca",
    "Perceptron": "_estimators.rules",
    "PolynomialRegression": "_estimators.polynomial",
    "PrincipalComponentRegression": "_estimators.component_regression",
    "Ridge": "_estimators.ridge",
    "RidgeClassifier": "_estimators.ridge",
    "RobustPCA": "_estimators.robust_pca",
    "TableClassifier": "_estimators.table_classifier",
    "TableRegressor": "_estimators.table_regressor",
    "load": "_persistence.files",
    "rank_features": "_estimators.ranking",
    "read_table": "_io.tables",
    "report": "_app.reports.model_report",
    "save": "_persistence.files",
}


def __getattr__(name: str) -> Any:
    if name == "plot":
        return import_module("shrinkage.plot")
    if name not in _HOMES:
        raise AttributeError(f"module 'shrinkage' has no attribute {name!r}")
    return getattr(import_module(f"shrinkage.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "plot", "__version__"]
