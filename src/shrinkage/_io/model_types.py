"""The only classes that a model file may hold.

A class is stored under its bare name, so it may move between modules. Renaming one, or changing
its fields, needs a new format version and a migration.
"""

from importlib import import_module

_MODULES = {
    "_cells.spelling": ["Spelling"],
    "_core.calibration": ["Link"],
    "_core.certificate": ["Certificate"],
    "_core.cleaning": ["Cleaner"],
    "_core.clipping": ["Clipping"],
    "_core.completion_path": ["CompletionPath"],
    "_core.conditional": ["Covariance"],
    "_core.convex_network_program": ["TwoLayers"],
    "_core.embeddings": ["Standardiser"],
    "_core.factorisation": ["Directions"],
    "_core.factors": ["Factors"],
    "_core.imputation": ["Filler", "Units"],
    "_core.intervals": ["Intervals"],
    "_core.kernel_ridge": ["KernelPosterior", "KernelProblem"],
    "_core.kernels": ["Anchors", "Expansion", "Kernel"],
    "_core.large_kernel": ["Corrected", "LocalPosterior"],
    "_core.legendre": ["LegendreBasis"],
    "_core.log_target": ["LogScale", "OnLogScale"],
    "_core.margin_search": ["MarginPath"],
    "_core.members": [
        "Blend",
        "Fence",
        "Indicators",
        "LinearMember",
        "Mapped",
        "PolynomialMember",
        "Selection",
    ],
    "_core.metric": ["Metric"],
    "_core.neighbourhoods": ["Patches"],
    "_core.noise_screen": ["Screen"],
    "_core.novelty": ["Novelty"],
    "_core.online": ["Stream"],
    "_core.partition": ["Partition"],
    "_core.ridge": ["LinearPosterior"],
    "_core.rows": ["DenseCentred", "Rows", "SparseCentred"],
    "_core.rules": ["LearningCurve"],
    "_core.scene": ["Scene"],
    "_core.search": ["SizedPath"],
    "_core.selection": ["Path"],
    "_core.spectra": ["Channels", "View"],
    "_core.spectrum": ["Spectrum"],
    "_core.subspace": ["Subspace"],
    "_core.summaries": ["Totals", "Triangle"],
    "_core.tails": ["Margins"],
    "_estimators.autoencoder": ["Autoencoder", "ConvAutoencoder"],
    "_estimators.background": ["BackgroundModel"],
    "_estimators.cell_scoring": ["Scoring"],
    "_estimators.component_regression": ["PrincipalComponentRegression"],
    "_estimators.convex_network": ["ConvexNetworkRegressor"],
    "_estimators.denoiser": ["Denoiser"],
    "_estimators.encoder": ["Encoder", "Input"],
    "_estimators.features": ["Categories", "ManyCategories", "Quantity", "Words"],
    "_estimators.imputer": ["LowRankImputer"],
    "_estimators.intake": ["Intake", "Measure"],
    "_estimators.kernel_ridge": ["KernelRidge", "KernelRidgeClassifier"],
    "_estimators.linear_autoencoder": ["LinearAutoencoder"],
    "_estimators.margin": ["MarginClassifier"],
    "_estimators.network": ["NetworkClassifier", "NetworkRegressor"],
    "_estimators.pca": ["PCA"],
    "_estimators.penalised": ["GroupLasso", "LowRankRegression"],
    "_estimators.polynomial": ["PolynomialRegression"],
    "_estimators.record": ["Member", "Record"],
    "_estimators.ridge": ["Ridge", "RidgeClassifier"],
    "_estimators.robust_pca": ["RobustPCA"],
    "_estimators.rules": ["LMS", "Minover", "Perceptron"],
    "_estimators.single_model": ["SingleModelClassifier", "SingleModelRegressor"],
    "_estimators.table_classifier": ["TableClassifier"],
    "_estimators.table_regressor": ["TableRegressor"],
    "_networks.denoising": ["Denoising"],
    "_networks.examples": ["TrainingCurve"],
    "_networks.layout": ["Layer"],
    "_networks.network": ["Network", "Scaling"],
    "_networks.patch_filter": ["PatchFilter"],
    "_networks.strength": ["DecayPath"],
}
_HOMES = {name: f"shrinkage.{module}" for module, names in _MODULES.items() for name in names}
STORED_NAMES = tuple(_HOMES)


def is_storable(kind: type) -> bool:
    return _HOMES.get(kind.__qualname__) == kind.__module__


def stored_class(name: str) -> type:
    return getattr(import_module(_HOMES[name]), name)
