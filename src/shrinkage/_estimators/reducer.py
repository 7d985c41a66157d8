"""What the maps from rows to short codes share."""

from typing import Any

from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from shrinkage._core.base.arrays import Host
from shrinkage._errors import InputError
from shrinkage._estimators.placement import Placed, checked_codes


class Reducer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Placed):
    _n_features_out: int

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "rank_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _read(self, X: Any, reset: bool) -> Any:
        return self._validated(X, reset, accept_sparse="csr")

    def _read_codes(self, codes: Any) -> Host:
        check_is_fitted(self)
        codes = checked_codes(codes, self._place)
        if codes.shape[1] != self._n_features_out:
            raise InputError(
                f"inverse_transform takes the {self._n_features_out} columns that transform "
                f"gives, not {codes.shape[1]}."
            )
        return codes
