"""PCA, the linear autoencoder and imputation."""

from shrinkage._persistence.families.common import without_wide_rows
from shrinkage._persistence.schema import ModelSchema, PartSchema, Schema

SCHEMAS: list[Schema] = [
    ModelSchema(
        "PCA",
        "_estimators.pca.PCA",
        parameters="n_components whiten scale random_state",
        attributes="components_ explained_variance_ explained_variance_ratio_ singular_values_ "
        "mean_ scale_ noise_variance_ n_components_ n_samples_ rank_",
        state="principal_axes=_subspace qr_factor=_summary largest_weight=_heaviest "
        "n_outputs=_n_features_out",
        before_saving=without_wide_rows,
    ),
    ModelSchema(
        "LinearAutoencoder",
        "_estimators.linear_autoencoder.LinearAutoencoder",
        parameters="alpha alphas rank cv fit_intercept scale random_state",
        attributes="mean_ encoder_ decoder_ intercept_ rank_ alpha_ path_ certificate_",
        state="center=_mean input_weights=_encoder output_weights=_decoder "
        "n_outputs=_n_features_out",
        unsaved="dual_",
    ),
    ModelSchema(
        "LowRankImputer",
        "_estimators.imputer.LowRankImputer",
        parameters="alpha alphas refine scale tol max_iter random_state",
        attributes="center_ scale_ rank_ alpha_ n_iter_ notes_ path_ certificate_",
        state="imputation=_filler dtype=_dtype",
        unsaved="observed=_cells",
    ),
    PartSchema(
        "principal_axes",
        "_core.pca.subspace.Subspace",
        "statistics=totals column_scales=units components sums_of_squares=values "
        "residual_sum_of_squares=left",
    ),
    PartSchema(
        "imputation_model",
        "_core.gaps.imputation.Filler",
        "standardisation=units distribution=model",
    ),
    PartSchema("center_and_scale", "_core.gaps.imputation.Units", "center scale"),
    PartSchema(
        "gaussian", "_core.gaps.conditional.Covariance", "mean loadings shrinkage precision"
    ),
    PartSchema("factor_model", "_core.gaps.factors.Factors", "mean loadings noise_variance=noise"),
    PartSchema("imputation_path", "_core.gaps.completion_path.CompletionPath", "alphas loss norm"),
]
