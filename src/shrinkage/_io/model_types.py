"""The only classes that a model file may hold.

A class is stored under its bare name, so it may move between modules. Renaming one, or changing
its fields, needs a new format version and a migration.
"""

from importlib import import_module

_MODULES = {
    "_cells.spelling": ["Spelling"],
    "_core.linear.calibration": ["Link"],
    "_core.base.certificate": ["Certificate"],
    "_core.robust.cleaning": ["Cleaner"],
    "_core.pictures.clipping": ["Clipping"],
    "_core.gaps.completion_path": ["CompletionPath"],
    "_core.gaps.conditional": ["Covariance"],
    "_core.relu.program": ["TwoLayers"],
    "_core.margin.embeddings": ["Standardiser"],
    "_core.linear.factorisation": ["Directions"],
    "_core.gaps.factors": ["Factors"],
    "_core.gaps.imputation": ["Filler", "Units"],
    "_core.linear.intervals": ["Intervals"],
    "_core.kernel.posterior": ["KernelPosterior"],
    "_core.kernel.problem": ["KernelProblem"],
    "_core.kernel.kernels": ["Anchors", "Expansion", "Kernel"],
    "_core.kernel.large_kernel": ["Corrected", "LocalPosterior"],
    "_core.linear.legendre": ["LegendreBasis"],
    "_core.table.log_target": ["LogScale", "OnLogScale"],
    "_core.margin.tuning": ["MarginPath"],
    "_core.linear.predictors": [
        "Blend",
        "Fence",
        "Indicators",
        "LinearMember",
        "Mapped",
        "PolynomialMember",
        "Selection",
    ],
    "_core.table.metric": ["Metric"],
    "_core.kernel.neighbourhoods": ["Patches"],
    "_core.pictures.noise_screen": ["Screen"],
    "_core.table.novelty": ["Novelty"],
    "_core.margin.online": ["Stream"],
    "_core.kernel.partition": ["Partition"],
    "_core.linear.ridge": ["LinearPosterior"],
    "_core.data.rows": ["DenseCentred", "Rows", "SparseCentred"],
    "_core.margin.rules": ["LearningCurve"],
    "_core.pictures.scene": ["Scene"],
    "_core.penalised.search": ["SizedPath"],
    "_core.linear.selection": ["Path"],
    "_core.table.curves": ["Channels", "View"],
    "_core.linear.spectrum": ["Spectrum"],
    "_core.pca.subspace": ["Subspace"],
    "_core.data.summaries": ["Totals", "Triangle"],
    "_core.robust.tails": ["Margins"],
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
