"""`shrinkage clean` on rows that follow a clock, whole and in parts, and `predict` after it."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import shrinkage
from shrinkage._cli import clean_table, parts
from shrinkage._io import parts as table_parts
from shrinkage._io import sample
from shrinkage._io.tables import load_table
from shrinkage._measurements.clock import find_clock
from shrinkage._report import cleaning

from ..fixtures.logs import hourly, readings

COUNT = 600
EVENTS = [
    ["a", "stuck", 102, 131, True],
    ["b", "shift", 302, 341, False],
    ["", "dropout", 452, 452, False],
]


def genuine(count=COUNT):
    frame = pd.DataFrame(readings(times := hourly(count)), columns=list("abcdef"))
    frame.insert(0, "when", pd.to_datetime(times, unit="s"))
    return frame


@pytest.fixture
def log(cli, monkeypatch, request):
    if "rendering" not in request.fixturenames:  # Figures would take most of the time.
        monkeypatch.setattr(cleaning, "_MOST_FIGURES", 0)
    frame = genuine()
    frame.loc[100:129, "a"] = frame.loc[100, "a"]
    frame.loc[300:339, "b"] += 4.5
    frame.loc[450, "a":] = 0
    frame.loc[200, "c"] += 30
    frame.loc[210, "d"] = np.nan
    frame.round(dict.fromkeys("abcdef", 2)).to_csv("log.csv", index=False)
    return frame


def read(path):
    return pd.read_csv(path, keep_default_na=False)


def listed(folder):
    events = read(f"{folder}/events.csv")
    return events[["column", "kind", "first_row", "last_row", "replaced"]].to_numpy().tolist()


def test_events_are_listed_and_only_the_certain_one_is_replaced(cli, log, rendering):
    said = cli("clean log.csv --out run").stdout
    assert listed("run") == EVENTS
    assert "A shift in b from 2024-01-13 12:00:00 to 2024-01-15 03:00:00, off by 4." in said
    flags, cleaned = read("run/flags.csv"), pd.read_csv("run/cleaned.csv")
    counts = {("stuck", True): 30, ("shift", False): 40, ("dropout", False): 6, ("spike", True): 1}
    assert flags.value_counts(["kind", "replaced"]).to_dict() == counts
    differs = (cleaned.loc[:, "a":] - log.loc[:, "a":].fillna(0)).abs().stack() > 0.005
    stuck = {(row, "a") for row in range(100, 130)}
    assert set(differs.index[differs]) == stuck | {(200, "c"), (210, "d")}
    assert np.std(cleaned["a"][100:130] - genuine()["a"][100:130]) < 1.5
    assert "Faults that last" in Path("run/report.html").read_text()
    assert cli("predict run/model.npz log.csv").stdout == Path("run/cleaned.csv").read_text()

    ax = shrinkage.plot.timeline(pd.read_csv("run/events.csv"), Figure().subplots())
    lanes = [tick.get_text() for tick in ax.get_yticklabels()]
    shift = ax.collections[1].get_paths()[0].get_extents()
    assert (shift.width, lanes[round(shift.intervaly.mean())]) == (pytest.approx(39 / 24), "b")

    cli("clean log.csv --out run --ignore when")
    assert not Path("run/events.csv").exists()
    assert set(read("run/flags.csv")["kind"]) == {"spike"}


def test_the_user_decides_and_a_saved_cleaner_remembers(cli, log):
    facts = json.loads(cli("clean log.csv --out run --flag-only --threshold 14 --json").stdout)
    flags = read("run/flags.csv")
    assert Path("run/cleaned.csv").read_text() == Path("log.csv").read_text()
    assert not flags["replaced"].any()
    assert flags["score"].min() > 14
    assert [200 + 2, "c"] in flags[["row", "column"]].to_numpy().tolist()
    assert "stuck" not in set(flags["kind"])  # Its 29 repeats score about 12.
    assert (facts["flagged_cells"], facts["bad_cells"], facts["gaps_filled"]) == (len(flags), 0, 0)
    assert cli("predict run/model.npz log.csv").stdout == Path("log.csv").read_text()


def test_a_saved_cleaner_carries_on_from_the_end_of_its_log(cli, log):
    frame = genuine(COUNT + 40)
    frame.loc[COUNT - 3 : COUNT + 2, "a"] = 103.0
    frame.loc[COUNT - 140 : COUNT + 3, "b"] += 10
    frame[:COUNT].to_csv("log.csv", index=False)
    frame[COUNT:].to_csv("next.csv", index=False)
    frame[COUNT:].drop(columns="when").to_csv("untimed.csv", index=False)
    cli("clean log.csv --out run")
    events = json.loads(cli("predict run/model.npz next.csv --json").stdout)["events"]
    found = [(event["kind"], event["start"], event["cells"]) for event in events]
    starts = frame["when"].astype(str)
    assert found == [("shift", starts[COUNT - 140], 4), ("stuck", starts[COUNT - 3], 3)]
    assert "the clock, 'when', is missing" in cli("predict run/model.npz untimed.csv").stderr


@pytest.mark.parametrize("clock", [[], ["--ignore", "when"]])
def test_a_saved_cleaner_flags_a_later_shift_and_replaces_only_a_spike(cli, log, clock):
    frame = genuine(COUNT + 200).round(dict.fromkeys("abcdef", 2))
    frame.loc[COUNT + 150 :, "b"] += 3 * frame["b"].std()
    frame.loc[COUNT + 20, "c"] += 60
    frame[:COUNT].to_csv("log.csv", index=False)
    frame[COUNT:].to_csv("next.csv", index=False)
    cli(" ".join(["clean log.csv --out run", *clock]))
    cli("predict run/model.npz next.csv --flags flags.csv")
    flags = read("flags.csv")
    assert (flags["column"] == "b").sum() >= 50
    assert flags.loc[flags["replaced"], ["row", "column"]].to_numpy().tolist() == [[22, "c"]]


def test_a_log_in_parts_gives_the_events_of_the_whole(cli, log, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(parts, "STREAMED_BYTES", 100)
        patch.setattr(table_parts, "PART_BYTES", 2**15)
        patch.setattr(sample, "MAX_ROWS", 400)
        patch.setattr(clean_table, "_MOST_ROWS", 480)
        cli("clean log.csv --out run")
    assert listed("run") == EVENTS
    cli("predict run/model.npz log.csv --out whole.csv --flags flags.csv")
    assert Path("whole.csv").read_bytes() == Path("run/cleaned.csv").read_bytes()
    assert Path("flags.csv").read_bytes() == Path("run/flags.csv").read_bytes()
    assert read("run/rows.csv")["row"].tolist() == list(range(2, COUNT + 2))


def test_a_named_clock_may_be_shuffled(cli, log):
    log["when"] = np.arange(COUNT) / 2
    log.sample(frac=1, random_state=0).to_csv("log.csv", index=False)
    cli("clean log.csv --out run --time when")
    spans = read("run/events.csv")[["start", "end"]].to_numpy().tolist()
    assert spans == [[50, 64.5], [150, 169.5], [225, 225]]


DATES = pd.Series(pd.date_range("2024-03-30", periods=60, freq="h", tz="UTC"))


@pytest.mark.parametrize(
    ("columns", "step"),
    [
        ({"day": DATES.dt.date, "at": DATES.dt.time}, 3600),
        ({"at": DATES.dt.tz_convert("Europe/Paris")[::-1].to_numpy()}, -3600),
        ({"unixTime": (1000 * hourly(60)).astype(int)}, 3600),
        ({"t (s)": np.arange(60) / 4}, 0.25),
        ({"id": np.arange(60), "wavelength": 400 + np.arange(60)}, None),
        ({"day": DATES.dt.date}, None),
        ({"born": DATES.sample(frac=1, random_state=0).to_numpy()}, None),
    ],
)
def test_which_columns_are_a_clock(tmp_path, rng, columns, step):
    pd.DataFrame(columns).assign(x=rng.random(60)).to_csv(tmp_path / "table.csv", index=False)
    clock = find_clock(table := load_table(tmp_path / "table.csv"), (), None)
    assert (clock and set(np.diff(clock.times(table.frame)))) == (step and {step})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--time wen", "Nearest names"),
        ("--time site", "holds text"),
        ("--time shift", "its times repeat"),
        ("--threshold 0", "above 0"),
        ("--threshold nan", "above 0"),
    ],
)
def test_mistakes_get_one_message(cli, flags, message):
    genuine(60).assign(site="north", shift=np.arange(60) // 8).to_csv("log.csv", index=False)
    assert message in cli(f"clean log.csv {flags}", status=2).stderr
