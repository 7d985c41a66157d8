"""The schema of format 2: every kind of model and part that a file can hold, by family.

A list of fields is a string of names. `name=attribute` is a field that the file calls `name` and
the class calls `attribute`, so a class can be renamed or reshaped without changing any file.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module

import numpy as np

from shrinkage._persistence.document import Fields
from shrinkage._tabular.features import digest


@cache
def named(fields: str) -> dict[str, str]:
    """From each field's name in the file to its name in memory."""
    return {field.partition("=")[0]: field.rpartition("=")[2] for field in fields.split()}


@dataclass(frozen=True)
class Schema:
    """`kind` names it in a file, and `home` is its class, as a path within the package."""

    kind: str
    home: str

    @property
    def cls(self) -> type:
        module, _, name = self.home.rpartition(".")
        return getattr(import_module(f"shrinkage.{module}"), name)


@dataclass(frozen=True)
class PartSchema(Schema):
    """A dataclass or named tuple. A file has every one of its `fields`.

    `unsaved` fields are never written. They are read from a migrated file that has them, and are
    otherwise left at their default, or None. `before_saving` may change the fields' values, which
    it finds under the file's names.
    """

    fields: str
    unsaved: str = ""
    before_saving: Callable[[Fields], None] | None = None


@dataclass(frozen=True)
class ModelSchema(Schema):
    """An estimator. A file has those of its `attributes` and `state` that the fit has set.

    `unsaved` and `before_saving` are as for a part, but what is not saved is absent after loading.
    """

    parameters: str
    attributes: str
    state: str
    unsaved: str = ""
    before_saving: Callable[[Fields], None] | None = None


def _without_wide_rows(fitted: Fields) -> None:
    """With no more rows than columns, a factorisation is the rows in another form."""
    if (summary := fitted.get("qr_factor")) and summary.stats.is_wide:
        fitted["qr_factor"] = None
    if "uncertainty" in fitted:
        fitted["uncertainty"] = fitted["uncertainty"].without_rows()


# Parts that several families of models share, and the input schema of the commands.
_COMMON: list[Schema] = [
    PartSchema(
        "duality_certificate",
        "_base.certificate.Certificate",
        "objective lower_bound gap iterations converged problem",
    ),
    PartSchema(
        "alpha_path", "_base.path.RegularisationPath", "alphas loss norm size degrees_of_freedom"
    ),
    PartSchema("standardisation", "_base.predictors.Standardiser", "center scale"),
    PartSchema(
        "column_statistics",
        "_data.dataset.ColumnStats",
        "n_rows=count n_repeated_rows=repeats total_weight=weight x_mean y_mean "
        "x_sum_of_squares=x_squares y_sum_of_squares=y_squares centred=intercept "
        "epsilon=precision",
    ),
    PartSchema(
        "qr_factor",
        "_data.dataset.QRFactor",
        "statistics=stats r=root rotated_targets=rotated residual_sum_of_squares=outside",
    ),
    PartSchema(
        "prediction_intervals", "_base.calibration.Intervals", "coverages quantiles knots scales"
    ),
    PartSchema("probability_calibration", "_base.calibration.Calibration", "slope power offset"),
    PartSchema(
        "input_schema",
        "_measurements.columns.InputSchema",
        "command columns image_shape imputation pixel_type missing_values=missing_codes "
        "flagging_rules=rules filler",
    ),
    PartSchema("missing_by_column", "_tabular.encoder.MissingValues", "columns=names codes"),
    PartSchema(
        "missing_value_codes",
        "_tabular.missing_codes.MissingCodes",
        "codes usual_range valid_range",
    ),
    PartSchema(
        "numeric_column",
        "_measurements.columns.NumericColumn",
        "name format=format decimals signed",
    ),
    PartSchema(
        "column_format",
        "_parsing.formats.ColumnFormat",
        "type=kind decimal_mark=decimal date_order=dates unit na_is_category=keeps_na "
        "scale fractions time_zone=zone case_sensitive=cased missing_values=missing",
    ),
]


_LINEAR_FIT = "coef_ intercept_ path_ certificate_"
_LINEAR_STATE = "one_target=_flat predictor=_model"
_RIDGE = "uncertainty=_posterior qr_factor=_summary"
_INTERVALS = "prediction_intervals=_intervals non_negative=_non_negative"
_BY_ROW = "loo_residuals_"
_LOSS, _LOSS_FIT = "loss tweedie_power huber_threshold", "tweedie_power_ huber_threshold_"

# Ridge, polynomials and the other penalised linear models.
_LINEAR: list[Schema] = [
    ModelSchema(
        "Ridge",
        "_linear.ridge.Ridge",
        parameters="alpha alphas criterion cv per_target fit_intercept scale max_norm "
        f"degrees_of_freedom solver {_LOSS}",
        attributes=f"{_LINEAR_FIT} alpha_ solver_ {_LOSS_FIT}",
        state=f"{_LINEAR_STATE} {_RIDGE} {_INTERVALS} response=_response",
        unsaved=_BY_ROW,
        before_saving=_without_wide_rows,
    ),
    ModelSchema(
        "RidgeClassifier",
        "_linear.ridge.RidgeClassifier",
        parameters="alpha alphas criterion cv per_target fit_intercept scale max_norm "
        "degrees_of_freedom solver class_weight",
        attributes=f"{_LINEAR_FIT} alpha_ solver_ classes_",
        state=f"{_LINEAR_STATE} {_RIDGE} calibration=_calibration",
        unsaved=_BY_ROW,
        before_saving=_without_wide_rows,
    ),
    ModelSchema(
        "PolynomialRegression",
        "_linear.ridge.PolynomialRegression",
        parameters="degree alpha alphas cv scale",
        attributes=f"{_LINEAR_FIT} alpha_ degree_ powers_",
        state=f"{_LINEAR_STATE} uncertainty=_posterior {_INTERVALS}",
        unsaved=_BY_ROW,
        before_saving=_without_wide_rows,
    ),
    ModelSchema(
        "PrincipalComponentRegression",
        "_decomposition.low_rank.PrincipalComponentRegression",
        parameters="n_components cv fit_intercept scale random_state",
        attributes=f"{_LINEAR_FIT} n_components_",
        state=_LINEAR_STATE,
    ),
    ModelSchema(
        "LowRankRegression",
        "_decomposition.low_rank.LowRankRegression",
        parameters="alpha alphas rank cv fit_intercept scale tol max_iter random_state",
        attributes=f"{_LINEAR_FIT} alpha_ rank_ encoder_ decoder_ n_iter_",
        state=_LINEAR_STATE,
        unsaved="dual_",
    ),
    ModelSchema(
        "GroupLasso",
        "_linear.group_lasso.GroupLasso",
        parameters="alpha alphas feature_groups cv fit_intercept scale tol max_iter random_state",
        attributes=f"{_LINEAR_FIT} alpha_ selected_ n_iter_",
        state=_LINEAR_STATE,
        unsaved="dual_",
    ),
    PartSchema(
        "glm_response",
        "_linear.glm_estimator.Response",
        "loss has_exposure exposure_column prediction_intervals=intervals",
    ),
    PartSchema(
        "pearson_residual_quantiles",
        "_linear.glm_intervals.PearsonIntervals",
        "variance_power=power tails knots lower upper zero_rate whole_numbers=whole",
    ),
    PartSchema("linear_function", "_base.predictors.LinearFunction", "coef intercept"),
    PartSchema("polynomial_function", "_linear.polynomial.PolynomialFunction", "basis linear"),
    PartSchema("legendre_terms", "_linear.polynomial.LegendreBasis", "low high powers varies"),
    PartSchema(
        "coefficient_covariance",
        "_linear.ridge_solver.LinearPosterior",
        "statistics=stats column_scales=multipliers eigenvectors=directions eigenvalues=spectrum "
        "alpha",
    ),
    PartSchema(
        "isotropic_covariance",
        "_linear.ridge_solver.IsotropicPosterior",
        "mean column_scales=multipliers noise_variance=noise growth residual_freedom=residual_dof",
    ),
    PartSchema("eigenvectors", "_linear.factorisation.Directions", "coefficients=mix basis=rows"),
    PartSchema(
        "eigenvalues",
        "_linear.factorisation.Spectrum",
        "values projected_targets=projected residual_sum_of_squares=outside dimension "
        "smallest_alpha=floor",
    ),
    PartSchema("dense_matrix", "_data.dataset.DenseCentred", "matrix"),
    PartSchema(
        "centred_sparse_matrix", "_data.dataset.SparseCentred", "matrix root_weights=root mean"
    ),
]


_KERNEL_FIT = "dual_coef_ intercept_ alpha_ bandwidth_ solver_ n_landmarks_ path_ certificate_"
_KERNEL_STATE = "one_target=_flat predictor=_model uncertainty=_posterior"

# Kernel ridge, and the parts of every kernel machine.
_KERNEL: list[Schema] = [
    ModelSchema(
        "KernelRidge",
        "_kernel.kernel_ridge.KernelRidge",
        parameters="alpha alphas kernel bandwidth degree coef0 solver n_landmarks cv per_target "
        f"fit_intercept random_state {_LOSS}",
        attributes=f"{_KERNEL_FIT} loo_residuals_ {_LOSS_FIT}",
        state=f"{_KERNEL_STATE} {_INTERVALS} response=_response",
    ),
    ModelSchema(
        "KernelRidgeClassifier",
        "_kernel.kernel_ridge.KernelRidgeClassifier",
        parameters="alpha alphas kernel bandwidth degree coef0 solver n_landmarks cv per_target "
        "fit_intercept random_state class_weight",
        attributes=f"{_KERNEL_FIT} classes_ loo_residuals_",
        state=f"{_KERNEL_STATE} calibration=_calibration",
    ),
    PartSchema(
        "kernel_function", "_kernel.kernels.Kernel", "function bandwidth degree coef0 origin"
    ),
    PartSchema("support_vectors", "_kernel.kernels.Anchors", "kernel points"),
    PartSchema(
        "kernel_expansion",
        "_kernel.kernels.Expansion",
        "support=anchors dual_coef=dual intercept",
    ),
    PartSchema(
        "landmarks_with_local_models",
        "_kernel.large.LandmarksWithLocalModels",
        "landmarks=trend local_models=patches step=share",
    ),
    PartSchema(
        "local_models",
        "_kernel.neighbourhoods.LocalModels",
        "support=anchors tree dual_coef=duals",
    ),
    PartSchema(
        "projection_tree",
        "_kernel.neighbourhoods.SplitTree",
        "normals thresholds children neighbours=members",
    ),
    PartSchema(
        "gaussian_process",
        "_kernel.exact.KernelPosterior",
        "training=problem alpha prior_variance=prior noise_variance=noise",
    ),
    PartSchema(
        "local_gaussian_process",
        "_kernel.large.LocalPosterior",
        "training=problem tree alpha fraction=share",
    ),
    PartSchema("kernel_dataset", "_kernel.exact.KernelProblem", "dataset=rows support=anchors"),
    PartSchema("dataset", "_data.dataset.Dataset", "X Y weights centred=intercept"),
]


_MARGIN_FIT = "coef_ dual_coef_ intercept_ bandwidth_ history_ n_iter_ max_iter_ certificate_"
_RULE = "one_target=_flat predictor=_model online_state=_online"


def _without_rows_if_linear(fitted: Fields) -> None:
    if "coef_" in fitted:
        fitted.pop("dual_coef_", None)
        fitted.pop("support_", None)


# The margin classifier and the learning rules.
_MARGIN: list[Schema] = [
    ModelSchema(
        "MarginClassifier",
        "_margin.classifier.MarginClassifier",
        parameters="loss alpha alphas kernel bandwidth degree coef0 solver n_landmarks cv "
        "fit_intercept scale class_weight max_features learning_rate tol max_iter "
        "random_state",
        attributes=f"{_MARGIN_FIT} classes_ support_ alpha_ path_ selected_ solver_ tol_ "
        "learning_rate_ n_landmarks_",
        state="one_target=_flat predictor=_model calibration=_calibration",
        before_saving=_without_rows_if_linear,
    ),
    ModelSchema(
        "Perceptron",
        "_margin.rules.Perceptron",
        parameters="kernel bandwidth degree coef0 form fit_intercept scale class_weight shuffle "
        "max_iter random_state",
        attributes=f"{_MARGIN_FIT} form_ classes_ support_ margin_",
        state=_RULE,
        before_saving=_without_rows_if_linear,
    ),
    ModelSchema(
        "Minover",
        "_margin.rules.Minover",
        parameters="kernel bandwidth degree coef0 form fit_intercept scale tol max_iter "
        "random_state",
        attributes=f"{_MARGIN_FIT} form_ classes_ support_ margin_",
        state=_RULE,
        before_saving=_without_rows_if_linear,
    ),
    ModelSchema(
        "LMS",
        "_margin.rules.LMS",
        parameters="alpha kernel bandwidth degree coef0 form fit_intercept scale learning_rate "
        "shuffle tol max_iter random_state",
        attributes=f"{_MARGIN_FIT} form_ learning_rate_",
        state=_RULE,
        before_saving=_without_rows_if_linear,
    ),
    PartSchema("update_history", "_margin.updates.LearningCurve", "updates loss"),
    PartSchema(
        "online_state",
        "_margin.updates.OnlineState",
        "features n_rows largest_squared_norm=max_squared_norm",
    ),
]


# PCA, the linear autoencoder and imputation.
_DECOMPOSITION: list[Schema] = [
    ModelSchema(
        "PCA",
        "_decomposition.pca.PCA",
        parameters="n_components whiten scale random_state",
        attributes="components_ explained_variance_ explained_variance_ratio_ singular_values_ "
        "mean_ scale_ noise_variance_ n_components_ n_samples_ rank_",
        state="principal_axes=_subspace qr_factor=_summary largest_weight=_max_weight "
        "n_outputs=_n_features_out",
        before_saving=_without_wide_rows,
    ),
    ModelSchema(
        "LinearAutoencoder",
        "_decomposition.low_rank.LinearAutoencoder",
        parameters="alpha alphas rank cv fit_intercept scale random_state",
        attributes="mean_ encoder_ decoder_ intercept_ rank_ alpha_ path_ certificate_",
        state="center=_mean input_weights=_encoder output_weights=_decoder "
        "n_outputs=_n_features_out",
        unsaved="dual_",
    ),
    ModelSchema(
        "LowRankImputer",
        "_decomposition.imputer.LowRankImputer",
        parameters="alpha alphas refine use_order scale tol max_iter random_state",
        attributes="center_ scale_ rank_ alpha_ n_iter_ notes_ path_ certificate_",
        state="imputation=_model dtype=_dtype",
        unsaved="observed=_cells",
    ),
    PartSchema(
        "principal_axes",
        "_decomposition.subspace.Subspace",
        "statistics=stats column_scales=units components sums_of_squares=values "
        "residual_sum_of_squares=residual_squares",
    ),
    PartSchema(
        "imputation_model",
        "_decomposition.filling.ImputationModel",
        "standardisation=standardiser distribution=model mixtures mixture_weights=shares "
        "variance_factors temporal",
    ),
    PartSchema("gaussian_mixture", "_decomposition.mixture.Mixture", "components log_weights"),
    PartSchema(
        "filling_in_time",
        "_decomposition.temporal.TemporalModel",
        "errors values coef variance_terms variance_factors",
    ),
    PartSchema(
        "autocovariance",
        "_decomposition.kriging.Kriging",
        "means shared_autocorrelation=shared weights seasonal_lags=seasons",
    ),
    PartSchema(
        "gaussian", "_decomposition.gaussian.CovarianceModel", "mean loadings shrinkage precision"
    ),
    PartSchema(
        "factor_model", "_decomposition.gaussian.FactorModel", "mean loadings noise_variance=noise"
    ),
]


def _score_now(fitted: Fields) -> None:
    """With `noise=0` the cleaner is fitted on first use, from rows that a file does not hold."""
    scoring = fitted["outlier_detection"]
    fitted["outlier_detection"] = getattr(scoring, "done", scoring)


# Robust PCA and its cleaner.
_ROBUST: list[Schema] = [
    ModelSchema(
        "RobustPCA",
        "_decomposition.robust_pca.RobustPCA",
        parameters="noise sparsity center scale tol max_iter random_state",
        attributes="components_ rank_ center_ scale_ noise_ n_iter_ certificate_",
        state="outlier_detection=_scoring is_centered=_centred missing_value_notes=_missing_notes "
        "n_outputs=_n_features_out",
        unsaved="low_rank_ sparse_ dual_",
        before_saving=_score_now,
    ),
    PartSchema(
        "outlier_detection",
        "_decomposition.robust_pca.Scoring",
        "detector=cleaner origin notes",
        unsaved="cell_scores outliers cleaned",
    ),
    PartSchema(
        "outlier_detector",
        "_decomposition.cleaning.Cleaner",
        "marginals cell_model cell_thresholds=thresholds row_model row_threshold replacement",
    ),
    PartSchema(
        "replacement_thresholds",
        "_decomposition.cleaning.Replacement",
        "for_large_errors for_any_error column_ranges=ranges",
    ),
    PartSchema(
        "marginal_statistics",
        "_decomposition.robust_statistics.Marginals",
        "median standard_deviation=std resolution=step",
    ),
    PartSchema("flagging_rules", "_measurements.log.CleaningRules", "threshold flag_only log"),
    PartSchema(
        "log_state",
        "_measurements.log.Log",
        "clock monitor last_times=tail_times last_rows=tail open_events",
    ),
    PartSchema(
        "time_columns", "_measurements.clock.Clock", "columns=formats seconds_per_unit=seconds"
    ),
    PartSchema(
        "fault_monitor",
        "_faults.monitor.Monitor",
        "baseline noise repeats silences usual_deviations",
    ),
    PartSchema("log_baseline", "_faults.baseline.Baseline", "marginals cycles model"),
    PartSchema("seasonal_profile", "_faults.cycles.Cycle", "period origin profile"),
    PartSchema("residual_noise", "_faults.noise.Noise", "step centre scale correlation spreads"),
    PartSchema("repeated_values", "_faults.runs.Repeats", "surprise resting limits habits"),
    PartSchema("usual_times", "_faults.habits.Habits", "cycles anywhere"),
    PartSchema("usual_silences", "_faults.runs.Silences", "habits zero_surprise"),
    PartSchema(
        "fault_event", "_faults.events.Event", "type=kind column start end size score certain"
    ),
]


_NEURAL_FIT = "hidden_ alpha_ epochs_ learning_rate_ batch_size_ device_ history_ path_"

# Neural networks.
_NEURAL: list[Schema] = [
    ModelSchema(
        "NetworkRegressor",
        "_neural.networks.NetworkRegressor",
        parameters="hidden activation loss alpha alphas epochs learning_rate batch_size cv device "
        "random_state",
        attributes=_NEURAL_FIT,
        state="one_target=_flat predictor=_model",
    ),
    ModelSchema(
        "NetworkClassifier",
        "_neural.networks.NetworkClassifier",
        parameters="hidden activation loss input_noise alpha alphas epochs learning_rate "
        "batch_size cv class_weight device random_state",
        attributes=f"{_NEURAL_FIT} classes_ input_noise_",
        state="one_target=_flat predictor=_model calibration=_calibration",
    ),
    ModelSchema(
        "Autoencoder",
        "_neural.autoencoders.Autoencoder",
        parameters="code hidden activation loss input_noise alpha alphas epochs learning_rate "
        "batch_size scale device random_state",
        attributes=f"{_NEURAL_FIT} code_",
        state="predictor=_model n_outputs=_n_features_out",
    ),
    ModelSchema(
        "ConvAutoencoder",
        "_neural.autoencoders.ConvAutoencoder",
        parameters="code hidden activation loss input_noise alpha alphas epochs learning_rate "
        "batch_size scale device random_state",
        attributes=f"{_NEURAL_FIT} code_",
        state="predictor=_model n_outputs=_n_features_out",
    ),
    ModelSchema(
        "ConvexNetworkRegressor",
        "_neural.networks.ConvexNetworkRegressor",
        parameters="alpha alphas n_patterns cv fit_intercept scale tol max_iter random_state",
        attributes="weights_ alpha_ scale_ n_patterns_ n_iter_ path_ certificate_",
        state="one_target=_flat predictor=_model",
        unsaved="dual_",
    ),
    PartSchema(
        "neural_network",
        "_neural.architecture.Network",
        "layers encoder_depth weights biases input_scaling=inputs output_scaling=outputs "
        "shapes output_range=limits device",
    ),
    PartSchema(
        "network_layer",
        "_neural.architecture.Layer",
        "type=kind input_shape output_shape activation kernel_size stride",
    ),
    PartSchema(
        "training_history",
        "_neural.training.TrainingCurve",
        "epochs loss validation_loss=validation best learning_rate=rate batch_size=batch "
        "interrupted",
    ),
    PartSchema(
        "relu_network",
        "_neural.convex_program.ReluNetwork",
        "hidden hidden_bias output output_bias",
    ),
]


# Video backgrounds and denoisers.
_IMAGING: list[Schema] = [
    ModelSchema(
        "video_background",
        "_imaging.background.BackgroundModel",
        parameters="tol device",
        attributes="background_=scene_ rank_ frame_shape_ frame_dtype_ n_frames_ "
        "n_segments_=n_pieces_ camera_moved_ certificate_",
        state="",
    ),
    ModelSchema(
        "noise_filter",
        "_imaging.denoiser.Denoiser",
        parameters="layout noise effort device",
        attributes="noise_ gain_ filter_weights_=members_ histories_=curves_ notes_",
        state="predictor=_model image_shape=_shape",
    ),
    PartSchema(
        "background_images",
        "_imaging.background_solver.Scene",
        "images=pictures typical_difference=typical threshold n_frames=frames",
    ),
    PartSchema(
        "filter_ensemble",
        "_imaging.denoising.DenoisingEnsemble",
        "spike_filter=prefilter scaling noise_level=std value_range=limits names "
        "filters=members weights usual_change",
    ),
    PartSchema(
        "spike_filter",
        "_imaging.noise.Prefilter",
        "threshold independent_channels=independent mixing offset tolerance",
    ),
    PartSchema(
        "patch_pca",
        "_imaging.denoising.PatchFilter",
        "size is_local noise_level=std mean components=axes gains saturation=clipping",
    ),
    PartSchema("saturation", "_imaging.noise.ClippedNoise", "value_range=limits noise_level=std"),
]


# An argument's value, as in model='margin', is matched so that it can stay: it is not the user's.
_QUOTED = re.compile(
    r"""(?P<argument>\b(?:dates|decimal|model)='[a-z.,]{1,6}')|"""
    r"""(?<!\w)(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|(?<=\(row )[^\d)][^)]*"""
)


def _without_cells(fitted: Fields) -> None:
    """Notes quote cells and the labels of rows. Only the names of columns stay."""
    names = set(map(repr, [*fitted["ensemble"].columns, *fitted["ensemble"].targets.names]))
    if "notes_" in fitted:
        fitted["notes_"] = [
            _QUOTED.sub(
                lambda found: found[0] if found["argument"] or found[0] in names else "…", note
            )
            for note in fitted["notes_"]
        ]


def _digested(name: str, fields: Fields) -> None:
    """A file holds only digests of categories and words."""
    if not fields["hashed"]:
        cased = fields["one_hot"].cased if "one_hot" in fields else fields.get("case_sensitive")
        fields[name] = tuple(digest(own, bool(cased)) for own in fields[name])
        fields["hashed"] = True


def _narrowed(names: tuple[str, ...], dtype: str, fields: Fields) -> None:
    """Arrays are stored in fewer bytes where that changes no value."""
    for name in names:
        with np.errstate(over="ignore"):
            narrow = fields[name].astype(dtype)
        if np.array_equal(narrow, fields[name]):
            fields[name] = narrow


def _model(kind: str, home: str, parameters: str = "", attributes: str = "") -> ModelSchema:
    return ModelSchema(
        kind,
        home,
        parameters=f"effort cv device random_state {parameters}",
        attributes=f"members_ feature_importances_ notes_ certificate_ {attributes}",
        state="ensemble=_ensemble",
        unsaved="held_out_predictions_",
        before_saving=_without_cells,
    )


# The table models, and those of `fit --model`.
_TABULAR: list[Schema] = [
    _model("TableRegressor", "_tabular.estimators.TableRegressor", "loss monotone"),
    _model(
        "TableClassifier",
        "_tabular.estimators.TableClassifier",
        "class_weight cost monotone",
        "classes_",
    ),
    _model("named_regressor", "_tabular.single_model.SingleModelRegressor", "model options"),
    _model(
        "named_classifier",
        "_tabular.single_model.SingleModelClassifier",
        "model options class_weight cost",
        "classes_",
    ),
    PartSchema(
        "table_schema",
        "_tabular.encoder.Encoder",
        "columns=inputs centers=centres scales missing_values=missing",
    ),
    PartSchema(
        "table_ensemble",
        "_tabular.ensemble.Ensemble",
        "columns targets encoder predictor=blend validation training_range "
        "background date_shares "
        "category_effects alpha_path=path alpha path_member estimator time_range "
        "error_growth duplicates branches weighted_by target_formats column_summaries=summaries "
        "monotone tuned=settings compaction",
    ),
    PartSchema("compaction_loss", "_tabular.compaction_loss.Compaction", "full_errors variance"),
    PartSchema(
        "reduced_set",
        "_kernel.reduced.Centres",
        "kernel points",
        before_saving=partial(_narrowed, ("points",), "float16"),
    ),
    PartSchema(
        "training_distributions",
        "_tabular.drift.ColumnSummaries",
        "columns=names n_rows=rows missing_shares=missing edges counts categories design_effects",
    ),
    PartSchema("category_distribution", "_tabular.drift.CategoryCounts", "categories counts"),
    PartSchema("ensemble_for_rows", "_tabular.ensemble.Branch", "rows column ensemble"),
    PartSchema(
        "numeric_targets",
        "_tabular.targets.NumericTargets",
        "names missing_values=codes one_target=flat centers=means scales non_negative "
        "prediction_intervals=intervals quantiles response exposure typical_exposure "
        "whole least",
    ),
    PartSchema(
        "row_quantiles",
        "_tabular.quantiles.ErrorQuantiles",
        "columns unit size quantile_trees=anchors floor levels values",
    ),
    PartSchema(
        "loss_on_target", "_tabular.response.TableResponse", "name parameter mean_over_std=ratio"
    ),
    PartSchema("tuned_ridge", "_tabular.task.RidgeSettings", "alpha scales"),
    PartSchema("tuned_glm", "_tabular.glm_learners.LinearGlmSettings", "alpha"),
    PartSchema("tuned_trees", "_tabular.tree_learners.TreeSettings", "options=parameters rounds"),
    PartSchema(
        "tuned_kernel", "_tabular.kernel_learners.KernelSettings", "kernel alpha exact_rows plan"
    ),
    PartSchema(
        "tuned_kernel_glm",
        "_tabular.glm_learners.KernelGlmSettings",
        "kernel alpha exact_rows landmarks",
    ),
    PartSchema(
        "solver_sizes", "_kernel.large.SolverPlan", "landmarks neighbourhood partitions solver"
    ),
    PartSchema(
        "class_targets",
        "_tabular.targets.ClassTargets",
        "names missing_values=codes classes calibration costs",
    ),
    PartSchema("time_range", "_tabular.dependence.TimeRange", "name format start end in_order"),
    PartSchema("duplicate_rows", "_tabular.dependence.DuplicateRows", "hashes targets weight"),
    PartSchema("time_trend", "_tabular.trend.Trend", "feature knots levels coef"),
    PartSchema("horizon_variance", "_tabular.trend.ErrorGrowth", "horizons variances"),
    PartSchema("table_column", "_tabular.encoder.Input", "name format encoding"),
    PartSchema(
        "numeric_encoding",
        "_tabular.features.NumericEncoding",
        "fill_value=fill missing_indicator cycles",
    ),
    PartSchema(
        "one_hot_encoding",
        "_tabular.features.OneHotEncoding",
        "levels complete hashed case_sensitive=cased",
        before_saving=partial(_digested, "levels"),
    ),
    PartSchema(
        "target_encoding",
        "_tabular.features.TargetEncoding",
        "one_hot levels=keys values hashed",
        before_saving=partial(_digested, "levels"),
    ),
    PartSchema(
        "bag_of_words",
        "_tabular.features.BagOfWords",
        "vocabulary=words hashed",
        before_saving=partial(_digested, "vocabulary"),
    ),
    PartSchema(
        "text_regression",
        "_tabular.ngrams.NGramEncoding",
        "words ngram_hashes=ngrams idf coef intercept certificate",
    ),
    PartSchema(
        "boosted_trees",
        "_trees.forest.Forest",
        "roots outputs features thresholds missing_right children leaf_values=values link",
        before_saving=partial(_narrowed, ("thresholds", "leaf_values"), "float32"),
    ),
    PartSchema(
        "features_and_pairs",
        "_tabular.tree_inputs.TreeInputs",
        "columns missing_indicators=indicators cutoffs centers=centres scales pairs divides",
    ),
    PartSchema("calibrated_scores", "_base.predictors.Calibrated", "calibration predictor=inner"),
    PartSchema("weighted_ensemble", "_base.predictors.Blend", "base_learners=members weights"),
    PartSchema(
        "clipped_ensemble", "_base.predictors.CautiousBlend", "base_learners=members weights limits"
    ),
    PartSchema("base_learner_score", "_tabular.metrics.Member", "name weight loss"),
    PartSchema("pipeline", "_base.predictors.FeaturePipeline", "transform=mapping predictor=inner"),
    PartSchema("clipping_range", "_base.predictors.ClippingRange", "low high"),
    PartSchema("column_subset", "_base.predictors.ColumnSubset", "columns"),
    PartSchema("decision_to_class", "_base.predictors.ClassScores", "predictor=inner"),
    PartSchema("learned_distance", "_kernel.metric.Metric", "starts knots values mixing"),
    PartSchema(
        "spectral_preprocessing",
        "_tabular.spectral_learners.Preprocessing",
        "columns=channels normalised derivative width projection",
    ),
    PartSchema(
        "spectral_columns",
        "_tabular.spectral_learners.Channels",
        "positions centers=centres scales",
    ),
    PartSchema(
        "transformed_target",
        "_tabular.kernel_learners.OnLogScale",
        "transform=scale predictor=inner",
    ),
    PartSchema(
        "log_transform",
        "_tabular.kernel_learners.LogScale",
        "sign origin highest smearing_factor=factor",
    ),
    PartSchema(
        "nearest_neighbour_range",
        "_tabular.diagnostics.NeighbourRange",
        "low high used points radius",
    ),
    PartSchema(
        "validation_results",
        "_tabular.metrics.ValidationResults",
        "method n_rows=rows metrics fingerprint",
        unsaved="held_out worst_labels",
    ),
    PartSchema(
        "validation_metrics",
        "_tabular.metrics.Metrics",
        "n_rows effective_rows skill errors counts bins nine_in_ten class_shares=shares curves",
    ),
    PartSchema(
        "counts_by_threshold",
        "_tabular.curves.ThresholdCurve",
        "label thresholds true_positives false_positives",
    ),
    PartSchema(
        "held_out_rows",
        "_tabular.metrics.Predictions",
        "truth predicted constant weights folds costs",
        unsaved="loss",
    ),
    PartSchema(
        "mahalanobis_range",
        "_tabular.diagnostics.MahalanobisRange",
        "low high used mean axes variances radius",
    ),
]


SCHEMAS = [
    *_COMMON,
    *_LINEAR,
    *_KERNEL,
    *_MARGIN,
    *_DECOMPOSITION,
    *_ROBUST,
    *_NEURAL,
    *_IMAGING,
    *_TABULAR,
]
