"""`shrinkage reduce` on a table that is read in parts."""

from dataclasses import replace
from functools import partial
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
from sklearn.utils.validation import validate_data

from shrinkage._app.codes import Reconstruction, codes_of, kept_share, tally
from shrinkage._app.kept import Kept
from shrinkage._app.measurements import as_fitted, as_floats, codes_kept_by, readings
from shrinkage._app.parts import Result, Surveyed, write_parts
from shrinkage._core.base.arrays import Host
from shrinkage._core.data.cluster import OnCluster
from shrinkage._core.data.missing_codes import MissingCodes
from shrinkage._core.data.rows import unlabelled
from shrinkage._core.data.scattered import Piece, Scattered
from shrinkage._estimators.imputer import LowRankImputer
from shrinkage._estimators.pca import PCA
from shrinkage._estimators.robust_pca import RobustPCA
from shrinkage._io.csv_output import Style
from shrinkage._io.table_reader import Table


def fit_all_rows(
    model: Any,
    data: Surveyed,
    sample: pd.DataFrame,
    imputer: LowRankImputer | None,
    missing: MissingCodes,
) -> list[str]:
    """As far as the model can take them in parts. `sample` is ready to be fitted."""
    names, count = list(sample.columns), data.survey.count
    matrices = (
        data.parts.tables(data.reader(names)).map(partial(_matrix, names)).map(missing.blanked)
    )
    if isinstance(model, PCA):
        validate_data(model, sample, skip_check_array=True)
        pieces = matrices.map(partial(_piece, imputer, sample.median().to_numpy()))
        model._fit_rows(Scattered(pieces, count, len(names), True, count, count), 1.0, float)
    elif isinstance(model, RobustPCA) and isinstance(matrices, OnCluster):
        rows = replace(matrices, counts=data.survey.counts)
        model.fit(rows.stacked(np.asarray, (len(names),), float))
        validate_data(model, sample, skip_check_array=True)
    else:
        model.fit(sample)
        return [f"The model learned from a sample of {len(sample):,} of the {count:,} rows."]
    return []


def _matrix(names: list[str], table: Table) -> Host:
    return np.ascontiguousarray(as_floats(table.frame[names], names).to_numpy())


def _piece(imputer: LowRankImputer | None, medians: Host, X: Host) -> Piece:
    """There is no imputer only if gaps are so rare that the sample has none."""
    if (gaps := np.isnan(X)).any():
        filled = imputer.transform(as_fitted(imputer, X)) if imputer else medians
        X = np.where(gaps, filled, X)
    return Piece(unlabelled(X, None))


def write_codes(
    model: Any, data: Surveyed, kept: Kept, sample: Reconstruction, stream: BinaryIO
) -> tuple[Reconstruction, int, list[str]]:
    """Returns the sample's reconstruction with the whole table's figures, its gaps, and notes."""
    names = list(model.feature_names_in_)
    origin = np.nanmedian(sample.rows, axis=0)
    tables, job = (
        data.parts.tables(data.reader(names, kept.names)),
        partial(_codes, model, kept, origin),
    )
    sums, remarks = write_parts(tables, job, [(Style(), stream)])
    count, share = data.survey.count, kept_share(sums["tally"], model.scale)
    gaps = int(count * len(names) - sums["tally"][0].sum())
    return replace(sample, count=count, share=share), gaps, data.notes(remarks)


def _codes(model: Any, kept: Kept, origin: Host, table: Table) -> Result:
    names = list(model.feature_names_in_)
    inputs, notes = readings(as_floats(table.frame[names], names), codes_kept_by(model))
    codes = codes_of(model, X := np.ascontiguousarray(inputs.to_numpy()))
    sums = {"tally": tally(model, X, codes.to_numpy(), origin)}
    return Result([kept.before(codes, table)], sums, notes)
