"""Finding the faults that last: `Monitor`, and `fit_monitor` to learn one from a log.

1. Dropouts and stuck runs are known by their repeated values, and set aside.
2. Every other cell is compared with the baseline, and each column's residuals are searched for
   shifts and drifts.
3. A fault in one column spoils the predictions of the others. So the likeliest are set aside, and
   the search is repeated. An offset that many columns share is unusual, and no fault.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from shrinkage._decomposition.robust_statistics import OUTLIER_Z, Marginals, column_quantiles
from shrinkage._faults.baseline import MAD, Baseline, fit_baseline, standardised
from shrinkage._faults.cycles import CALENDAR, empty_cycles, unnamed_periods
from shrinkage._faults.events import Event, merged, owners
from shrinkage._faults.noise import Noise
from shrinkage._faults.offsets import SHORTEST, Offset
from shrinkage._faults.runs import Repeats, Silences, silent_rows
from shrinkage._utils.arrays import evenly_spaced

# Rule of thumb: past this, a system of all the columns for each incomplete row is too slow.
MOST_COLUMNS = 1000
# Rules of thumb: the most rows and cells that are searched together, and the fewest rows.
_WINDOW_ROWS, _WINDOW_CELLS, _FEWEST_WINDOW_ROWS = 2**15, 2**20, 2**10
# Rule of thumb: the most rounds of a search.
_ROUNDS = 4
# Rules of thumb: each fit but the last is followed by a search with this threshold, whose faults
# the next fit leaves out. The first is lenient, as faults inflate the noise that hides them.
_REFIT_THRESHOLDS = (2.0, OUTLIER_Z)
# The next constants were chosen on simulated logs, and on other draws of the benchmark's faults.
# An offset with this statistic has the score 4.
_OFFSET_Z = 7.0
# An offset counts if it is this share of its column's standard deviation, or this many of a
# residual's, from independent residuals to fully correlated ones. It never counts below the last.
_LARGE_OFFSET, _CLEAR_OFFSETS, _LEAST_OFFSET = 0.7, (2.75, 4.0), 2.0
# An offset waits for the next round if one in another column could explain this share of it.
_LEAKED = 0.25
# Other columns this many standard deviations off are faulty too, if they are at most this share.
_ALSO_FAULTY, _MOST_FAULTY = 3.0, 1 / 3
# If most columns are this many standard deviations from their cycles, the period is unusual.
_ALL_MOVED = 2.5
# A column that may be resting is stuck if it is this many of its own standard deviations off.
_FAR_FROM_REST = 1.0
# The baseline is refitted without the events that score above this.
_CLEAR_SCORE = 5.0
# A stuck run is certain at this score, if its errors are this many times the usual ones, and those
# are under this share of the column's standard deviation.
_CERTAIN_SCORE, _CERTAIN_ERROR, _PREDICTABLE = 6.0, 3.0, 0.5
# Any event is certain if this share of its cells are wrong, of at most so many.
_CONDEMNED, _JUDGED_ROWS = 0.8, 50
# Rule of thumb: up to this many other rows go with each, to show how much of the log it covers.
_CONTEXT = 8


@dataclass(frozen=True)
class Monitor:
    """What is usual in a log. `usual_deviations` are the columns' from their cycles alone."""

    baseline: Baseline
    noise: Noise
    repeats: Repeats
    silences: Silences
    usual_deviations: NDArray

    @property
    def errors(self) -> NDArray:
        """The standard deviation of each column's residuals, as a share of its own."""
        return self.noise.scale * np.sqrt(self.baseline.model.noise)

    @property
    def reach(self) -> float:
        """Offsets that are no further apart in time are one event."""
        return SHORTEST * self.noise.step

    def events(
        self,
        blocks: Iterable[tuple[NDArray, NDArray]],
        threshold: float,
        wrong: Callable[[NDArray], NDArray] | None = None,
    ) -> list[Event]:
        """Those that score above the `threshold`, in consecutive blocks of times and rows.

        `wrong` marks the wrong cells of some rows. An event made of those is certain.
        """
        found: list[Event] = []
        for times, X, core in _windows(blocks, len(self.errors)):
            # A fault that is too weak to list must still not spoil the other columns' predictions.
            for event in _Search(self, times, X, min(threshold, OUTLIER_Z)).events():
                if (
                    event.score > threshold
                    and event.end >= core.min()
                    and event.start <= core.max()
                ):
                    found.append(_confirmed(event, times, X, wrong) if wrong else event)
        return merged(found, self.reach)

    def unusual(self, times: NDArray, X: NDArray) -> NDArray:
        """The rows in which most columns are far from their cycles, as on a holiday."""
        if not self.baseline.cycles:
            return np.zeros(len(X), bool)
        deviations = self.baseline.deviations(times, X) - self.baseline.model.mean
        far = np.abs(deviations) > OUTLIER_Z * self.usual_deviations
        return 2 * far.sum(axis=1) > np.maximum(np.count_nonzero(~np.isnan(X), axis=1), 2)


def _confirmed(
    event: Event, times: NDArray, X: NDArray, wrong: Callable[[NDArray], NDArray]
) -> Event:
    if event.certain or event.kind == "dropout":
        return event
    within = (times >= event.start) & (times <= event.end)
    rows = np.flatnonzero(within & ~np.isnan(X[:, event.column]))
    rows = rows[evenly_spaced(len(rows), _JUDGED_ROWS)]
    others = np.flatnonzero(~within)
    count = int(len(rows) * min(len(others) / within.sum(), _CONTEXT))
    condemned = wrong(X[np.append(rows, others[evenly_spaced(len(others), count)])])[
        : len(rows), event.column
    ]
    return replace(event, certain=bool(condemned.mean() >= _CONDEMNED))


def _windows(
    blocks: Iterable[tuple[NDArray, NDArray]], width: int
) -> Iterator[tuple[NDArray, NDArray, NDArray]]:
    """Sorted rows that overlap by a quarter, whatever the blocks, and their core of times."""
    size = int(np.clip(_WINDOW_CELLS // width, _FEWEST_WINDOW_ROWS, _WINDOW_ROWS))
    times, X, first, margin = np.empty(0), np.empty((0, width)), 0, size // 8
    for more_times, more in blocks:
        times, X = np.append(times, more_times), np.concatenate([X, more])
        while len(times) > size:
            order = np.argsort(times[:size], kind="stable")
            yield times[order], X[order], times[first : size - margin]
            times, X, first = times[size - 2 * margin :], X[size - 2 * margin :], margin
    if len(order := np.argsort(times, kind="stable")):
        yield times[order], X[order], times[first:]


class _Search:
    """The faults of one window. `trusted` cells are those that are in none so far."""

    def __init__(self, monitor: Monitor, times: NDArray, X: NDArray, threshold: float) -> None:
        self.monitor, self.times, self.X, self.threshold = monitor, times, X, threshold
        self.deviations = monitor.baseline.deviations(times, X)
        self.trusted = ~np.isnan(X) & ~silent_rows(X)[:, None]
        self.errors, self.stds = np.empty((2, *X.shape))
        leniency = np.sqrt(min(threshold / OUTLIER_Z, 1))
        clear = np.interp(monitor.noise.correlation, (0, 1), _CLEAR_OFFSETS)
        self.least = leniency * np.clip(_LARGE_OFFSET / monitor.errors, _LEAST_OFFSET, clear)
        self.floor = leniency * _LEAST_OFFSET

    def events(self) -> list[Event]:
        monitor = self.monitor
        found = list(monitor.silences.dropouts(self.times, self.X, monitor.repeats, self.threshold))
        runs = list(monitor.repeats.runs(np.where(self.trusted, self.X, np.nan), self.threshold))
        for column, rows, _ in runs:
            self.trusted[rows, column] = False
        # At rest, as at a floor or a ceiling, a column no longer follows the others.
        self.trusted &= ~monitor.repeats.at_rest(self.X)
        changed = np.ones(len(self.X), bool)
        for _ in range(_ROUNDS):
            self._predict(changed)
            before = self.trusted.copy()
            found += self._offsets(changed)
            if not (changed := (before != self.trusted).any(axis=1)).any():
                break
        return found + [event for run in runs if (event := self._stuck(*run))]

    def _predict(self, rows: NDArray) -> None:
        errors, stds = self.monitor.baseline.residuals(self.deviations[rows], self.trusted[rows])
        self.errors[rows] = errors - self.monitor.noise.centre * stds
        self.stds[rows] = stds * self.monitor.noise.scale

    def _event(self, kind: str, column: int, rows: NDArray, score: float, certain: bool) -> Event:
        shape = np.arange(1, len(rows) + 1) / len(rows) if kind == "drift" else np.ones(len(rows))
        size = self.errors[rows, column] @ shape / (shape @ shape)
        size *= self.monitor.baseline.marginals.std[column]
        start, end = map(float, self.times[rows[[0, -1]]])
        return Event(kind, column, start, end, float(size), score, certain)

    def _stuck(self, column: int, rows: NDArray, score: float) -> Event | None:
        errors, repeats = self.errors[rows, column], self.monitor.repeats
        value, usual = self.X[rows[0], column], self.monitor.errors[column]
        usually_rests = repeats.habits.usual(self.times[rows])[:, column].mean() >= 0.5
        if usually_rests and value in repeats.resting[:, column]:
            return None
        if may_rest := bool(repeats.may_rest(value, column)):
            # Past a floor or a ceiling, the expected value agrees with a reading that rests there.
            low, high = repeats.limits[:, column]
            errors = np.clip(errors, 0 if value >= high else None, 0 if value <= low else np.inf)
            if np.abs(errors).mean() < max(_FAR_FROM_REST, _LEAST_OFFSET * usual):
                return None
        marginals = self.monitor.baseline.marginals
        if np.abs(errors).max() <= marginals.min_errors[column]:  # Too slow for its resolution.
            return None
        moved = np.std(errors) > _CERTAIN_ERROR * np.mean(self.stds[rows, column])
        certain = moved and score > _CERTAIN_SCORE and usual < _PREDICTABLE and not may_rest
        return self._event("stuck", column, rows, score, bool(certain))

    def _candidates(self, searched: NDArray) -> Iterator[tuple[Offset, int, NDArray, float, float]]:
        """Each with its column, its rows, its score and its size in residuals."""
        noise = self.monitor.noise
        for j in range(self.X.shape[1]):
            u = np.where(self.trusted[:, j], self.errors[:, j] / self.stds[:, j], np.nan)
            if (found := noise.series(self.times, u, j)) is None:
                continue
            rows, series = found
            for offset in series.offsets(self.least[j], searched[rows]):
                length, values = offset.stop - offset.first, series.u[offset.first : offset.stop]
                score = OUTLIER_Z * offset.z / noise.spread(length, j) / _OFFSET_Z
                size = abs(float(np.median(values[length // 2 * offset.is_drift :])))
                if score > self.threshold and size > self.least[j]:
                    yield offset, j, rows[offset.first : offset.stop], score, size

    def _offsets(self, searched: NDArray) -> list[Event]:
        """One round, around the `searched` rows, the likeliest first."""
        precision, events = self.monitor.baseline.model.precision, []
        leaked, plausible = np.zeros(self.X.shape), self.monitor.baseline.marginals.min_errors
        candidates = sorted(self._candidates(searched), key=lambda candidate: -candidate[0].z)
        for offset, j, rows, score, size in candidates:
            error = abs(self.errors[rows, j].mean())
            # In a coarse column, a neighbouring value is plausible.
            if error <= plausible[j] or leaked[rows, j].mean() > _LEAKED * error:
                continue
            unrest = self._unrest(j, rows)
            if score / unrest <= self.threshold or size / unrest <= self.floor:
                continue
            leaked[rows] += error * np.abs(precision[j] / np.diag(precision))
            self.trusted[rows[0] : rows[-1] + 1, j] = False
            kind = "drift" if offset.is_drift else "shift"
            events.append(self._event(kind, j, rows, score / unrest, False))
        return events

    def _unrest(self, column: int, rows: NDArray) -> float:
        """How far off the other columns are in these rows, as a multiple of the usual. At least 1.

        It is infinite if the offset is a mere echo of theirs, or if too many of them are off too.
        """
        scale = self.monitor.noise.scale
        trusted = self.trusted[rows]
        counts = trusted.sum(axis=0)
        mean = np.sum(self.deviations[rows], 0, where=trusted) / np.maximum(counts, 1)
        known = 2 * counts > len(rows)
        known[column] = False
        moves = np.abs(mean - self.monitor.baseline.model.mean) / self.monitor.usual_deviations
        if known.any() and np.quantile(moves[known], 0.5, method="lower") > _ALL_MOVED:
            return np.inf
        for _ in range(1 + int(_MOST_FAULTY * known.sum())):
            errors, stds = self.monitor.baseline.residuals(mean[None], known[None])
            sizes = np.abs(errors / stds - self.monitor.noise.centre)[0] / scale
            if not known.any() or sizes[known].max() <= _ALSO_FAULTY:
                if abs(errors[0, column]) < abs(self.errors[rows, column].mean()) / 2:
                    return np.inf
                return max(float(np.sqrt(np.mean(sizes[known] ** 2))) if known.any() else 1.0, 1.0)
            known[np.argmax(sizes * known)] = False
        return np.inf


def fit_monitor(
    times: NDArray, X: NDArray, in_seconds: bool, sample: tuple[NDArray, NDArray] | None = None
) -> Monitor:
    """From rows in the order of their `times`, which are of an unknown unit unless `in_seconds`.

    Of a long log, they may be a few stretches. A `sample` of times and rows from all along it then
    completes the baseline.
    """
    steps, width = np.diff(times), X.shape[1]
    step = float(np.median(steps[steps > 0]))
    other_times, others = sample or (times[:0], X[:0])
    all_times, marginals = np.append(times, other_times), Marginals.of(np.concatenate([X, others]))
    periods: Sequence[float] = CALENDAR
    if not in_seconds:
        periods = unnamed_periods(times, standardised(X, marginals), step)
    empty = empty_cycles(all_times, periods, step)
    silences = Silences.of(all_times, np.concatenate([X, others]), empty)
    live, others = (np.where(silent_rows(rows)[:, None], np.nan, rows) for rows in (X, others))
    repeats = Repeats.of(times, X, empty)
    sound, others = (np.where(repeats.at_rest(rows), np.nan, rows) for rows in (live, others))
    for column, rows, _ in repeats.runs(live, OUTLIER_Z):
        sound[rows, column] = np.nan
    kept, calm, events = sound, sound, list[Event]()
    for threshold in (*_REFIT_THRESHOLDS, None):
        baseline = fit_baseline(all_times, np.concatenate([kept, others]), marginals, empty)
        deviations = baseline.deviations(times, calm)
        errors, stds = baseline.residuals(deviations, ~np.isnan(calm))
        resolution = marginals.step / marginals.std / np.sqrt(baseline.model.noise)
        noise = Noise.of(times, errors / stds, resolution, step)
        usual = column_quantiles(np.abs(deviations - baseline.model.mean), 0.5) / MAD
        usual = np.maximum(usual, noise.scale * np.sqrt(baseline.model.noise))
        monitor = Monitor(baseline, noise, repeats, silences, usual)
        if threshold is None:
            break
        earlier, events = events, monitor.events([(times, X)], threshold)
        if events == earlier:
            break
        # Without its doubtful cells the baseline would predict them worse, and so condemn them.
        clear = [event for event in events if event.score > _CLEAR_SCORE]
        kept, calm = (np.where(owners(e, times, width) < 0, sound, np.nan) for e in (clear, events))
    return monitor
