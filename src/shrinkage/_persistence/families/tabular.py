"""The table models, and those of `fit --model`."""

from shrinkage._persistence.schema import ModelSchema, PartSchema, Schema

_FIT = "members_ feature_importances_ notes_ certificate_"
_STATE = (
    "column_names=_names target_names=_target_names ensemble=_blend training_range=_novelty "
    "alpha_path=_path chosen_alpha=_alpha validation=_record"
)
_REGRESSOR = (
    f"{_STATE} one_target=_flat prediction_intervals=_intervals "
    "target_centers=_target_means target_scales=_target_scales"
)
_CLASSIFIER = f"{_STATE} calibration=_link"

SCHEMAS: list[Schema] = [
    ModelSchema(
        "TableRegressor",
        "_estimators.table_regressor.TableRegressor",
        parameters="effort cv device random_state",
        attributes=_FIT,
        state=_REGRESSOR,
        input_schema="_encoder",
    ),
    ModelSchema(
        "TableClassifier",
        "_estimators.table_classifier.TableClassifier",
        parameters="effort cv device random_state",
        attributes=f"{_FIT} classes_",
        state=_CLASSIFIER,
        input_schema="_encoder",
    ),
    ModelSchema(
        "named_regressor",
        "_estimators.single_model.SingleModelRegressor",
        parameters="model effort options cv device random_state",
        attributes=_FIT,
        state=f"{_REGRESSOR} estimator=_machine",
        input_schema="_encoder",
    ),
    ModelSchema(
        "named_classifier",
        "_estimators.single_model.SingleModelClassifier",
        parameters="model effort options cv device random_state",
        attributes=f"{_FIT} classes_",
        state=f"{_CLASSIFIER} estimator=_machine",
        input_schema="_encoder",
    ),
    PartSchema(
        "table_schema", "_estimators.encoder.Encoder", "columns=inputs centers=centres scales"
    ),
    PartSchema("table_column", "_estimators.encoder.Input", "name format=spelling encoding"),
    PartSchema(
        "numeric_encoding",
        "_estimators.features.Quantity",
        "fill_value=fill missing_indicator=marks_gaps cycles",
    ),
    PartSchema("one_hot_encoding", "_estimators.features.Categories", "levels complete"),
    PartSchema(
        "target_encoding",
        "_estimators.features.ManyCategories",
        "one_hot=commonest levels=keys values=effects",
    ),
    PartSchema("bag_of_words", "_estimators.features.Words", "vocabulary=words"),
    PartSchema("ensemble", "_core.linear.predictors.Blend", "base_learners=members weights"),
    PartSchema("base_learner_score", "_estimators.record.Member", "name weight loss"),
    PartSchema("pipeline", "_core.linear.predictors.Mapped", "transform=mapping predictor=inner"),
    PartSchema("clipping_range", "_core.linear.predictors.Fence", "low high"),
    PartSchema("column_subset", "_core.linear.predictors.Selection", "columns"),
    PartSchema("decision_to_class", "_core.linear.predictors.Indicators", "predictor=inner"),
    PartSchema("learned_distance", "_core.table.metric.Metric", "starts knots values mixing"),
    PartSchema(
        "spectral_preprocessing",
        "_core.table.curves.View",
        "columns=channels normalised derivative width projection",
    ),
    PartSchema(
        "spectral_columns", "_core.table.curves.Channels", "positions centers=centres scales"
    ),
    PartSchema(
        "transformed_target", "_core.table.log_target.OnLogScale", "transform=scale predictor=inner"
    ),
    PartSchema(
        "log_transform",
        "_core.table.log_target.LogScale",
        "sign origin highest smearing_factor=factor",
    ),
    PartSchema(
        "nearest_neighbour_range",
        "_core.table.novelty.Novelty",
        "low high used=local points=reference radius=reach",
    ),
    PartSchema(
        "validation_results",
        "_estimators.record.Record",
        "method n_rows=rows truth predicted baseline=constant weights worst_labels",
    ),
]
