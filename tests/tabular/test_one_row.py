"""One row takes a quicker path, which must give the general one's answers, notes and errors."""

import datetime
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from shrinkage._parsing.columns import parse_column
from shrinkage._parsing.formats import ColumnFormat
from shrinkage._persistence.document import Document
from shrinkage._persistence.translation import from_document, to_document
from shrinkage._tabular.encoder import Encoder, MissingValues
from shrinkage._tabular.features import TargetEncoder
from shrinkage._tabular.prediction import ensemble_of, frame_for
from shrinkage._tabular.single_model import SingleModelRegressor
from shrinkage._utils.errors import DataWarning, InputError

NUMBERS = [0, -0.0, 1, 7, 0.25, -3.5, 45, -999, 1e30, 2**53, 10**20, np.inf, np.float32(0.1)]
TEXTS = ["a", " A ", "b.", "NA", "EU", "n/a", "", "yes", "TRUE", "01", "7", "aA", "t3", "T29", "5%"]
DATES = ["2021-03-04", "2021-03-04 05:06", "2021-03-04T05:06:07", "2021-02-30", "04/03/2021"]
DATES += ["2021-03-04 23:59:60", pd.Timestamp("2021-03-04 05:06:07.123456789"), pd.NaT]
DATES += [datetime.datetime(2021, 3, 4), pd.Timestamp("2021-03-04", tz="UTC")]
OTHERS = [None, np.nan, pd.NA, True, False, "x"]
COLUMNS = {
    "dose": (np.r_[np.sin(np.arange(56)) + 2, np.nan, -999, -999, -999], NUMBERS + TEXTS[-5:]),
    "percent": ([f"{k}%" for k in range(60)], NUMBERS[:7]),
    "group": (np.arange(60) % 9, NUMBERS),
    "letter": (["a", "b", None] * 20, TEXTS),
    "region": (["NA", "EU"] * 30, TEXTS[3:7]),
    "flag": ([True, False] * 30, [*TEXTS[7:10], 0, 1]),
    "genotype": (["aA", "Aa", "AA", "aa"] * 15, ["aA", "aa", "true"]),
    "many": ([f"t{k % 30}" for k in range(55)] + ["01", "1", "7", "u", None], [*TEXTS[7:], 1, 7.0]),
    "date": (pd.date_range("2020-01-01", periods=60, freq="317h"), [*DATES, 44000]),
}


def outcome(encode, frame):
    try:
        found = encode(frame)
    except InputError as error:
        return str(error)
    return found.matrix.tobytes(), found.notes, list(found.unseen)


@pytest.mark.parametrize("name", COLUMNS)
def test_any_cell_is_encoded_as_the_general_path_encodes_it(name, rng):
    values, cells = COLUMNS[name]
    targets = TargetEncoder.of(rng.standard_normal((60, 1)), None, None, None, None, 0)
    column = parse_column(name, pd.Series(values))
    encoder = Encoder.fit({name: column}, targets, identifiers=["group"])[0]
    if name == "dose":
        encoder = replace(encoder, missing=MissingValues.of({name: column.values}))
    document = Document("TableRegressor", {}, {}, {"ensemble": to_document(encoder)})
    loaded = from_document(document, None)._ensemble  # Its categories are hashed.
    quick = 0
    for k, cell in enumerate([*cells, *OTHERS]):
        typed = pd.DataFrame([{name: cell, "other": 1.5}])
        expected = outcome(encoder.encode_columns, typed)
        forms = [typed, typed.astype(object), typed[[name]].astype("category")]
        for frame, own in zip(forms[: 2 + k % 2], (encoder, loaded, encoder), strict=False):
            assert outcome(own.encode, frame) == expected, cell
        quick += not isinstance(expected, str) and encoder.encode_row(typed) is not None
    assert quick >= 4


def test_the_users_own_missing_codes_are_obeyed():
    encoder = Encoder.fit({"x": parse_column("x", pd.Series([1.5, 2.5, 4.0, None]))}, None)[0]
    coded = encoder.with_formats({"x": replace(ColumnFormat("number"), missing=("2.5",))})
    rows = (pd.DataFrame({"x": [x]}) for x in (2.5, np.nan))
    assert_array_equal(*(coded.encode(row).matrix for row in rows))


@pytest.mark.filterwarnings("ignore:Column 'dose'")
def test_a_dict_or_a_row_gets_the_answer_that_it_gets_among_other_rows(rng, monkeypatch):
    frame = pd.DataFrame({name: COLUMNS[name][0] for name in ("dose", "letter", "date")})
    model = SingleModelRegressor().fit(frame, np.arange(60) % 3 + rng.standard_normal(60))
    expected, row = model.predict(frame[:4]), {"dose": 1, "letter": "a", "date": "2021-03-04"}
    for unusual, note in ({"dose": -999}, "is a code for"), ({"letter": "z"}, "did not occur"):
        with pytest.warns(DataWarning, match=note):
            model.predict(row | unusual)
    with pytest.raises(InputError, match="no column 'date'"):
        model.predict({"dose": 1, "letter": "a"})
    with pytest.raises(InputError, match="share the name"):
        model.predict(frame.iloc[:1, [0, 0, 1, 2]])
    encoder = ensemble_of(model).encoder
    for cells in [row, row | {"dose": "1,5", "date": 44000}, row | {"letter": 2.0}]:
        typed = outcome(encoder.encode_columns, pd.DataFrame([cells]))
        assert outcome(encoder.encode, frame_for(model, cells)) == typed
    monkeypatch.delattr(Encoder, "encode_columns")
    for k, value in enumerate(expected):
        assert model.predict(frame[k : k + 1]) == pytest.approx([value])
        assert model.predict(frame.iloc[k].to_dict()) == pytest.approx([value])
