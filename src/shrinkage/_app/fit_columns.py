"""What each column is to `shrinkage fit`: an input, a target, the groups or the time."""

from dataclasses import dataclass, replace

import pandas as pd

from shrinkage._app.orientation import (
    SAMPLES_IN_COLUMNS,
    TARGETS_ELSEWHERE,
    crosswise_advice,
    orientation_notes,
)
from shrinkage._app.roles import Roles, expand
from shrinkage._app.source import Source
from shrinkage._cells.headers import Headers, listed
from shrinkage._errors import InputError
from shrinkage._io.table_labels import Labels
from shrinkage._io.table_reader import Table


@dataclass(frozen=True)
class Columns:
    """The `table` has gained those columns of any labels that a flag names.

    They are never inputs, so that a new file needs no labels.
    """

    table: Table
    inputs: list[str]
    targets: list[str]
    group: str | None
    time: str | None

    @classmethod
    def of(cls, source: Source, table: Table, roles: Roles) -> "Columns":
        labels, own = source.labels_of(table, *roles.targets[:1]), list(table.frame.columns)
        headers = Headers([*labels.only(table), *own] if labels else own)
        with source.blamed(table):
            group = None if roles.group is None else headers.find(roles.group, "--group")
            time = None if roles.time is None else headers.find(roles.time, "--time")
            if labels and labels.replicates and group is None:
                group = labels.key
            others = [
                name for name in (labels.names if labels else ()) if name not in (group, time)
            ]
            targets = _targets(roles, headers, others, table, labels)
            for flag, name in (("--group", group), ("--time", time)):
                if name in targets:
                    raise InputError(f"Column {name!r} cannot be both the --target and the {flag}.")
            taken = {*targets, *roles.ignored, labels and labels.key}
            if labels and group in labels.names:
                taken.add(group)
            if (inputs := [name for name in own if name not in taken]) in ([], [group]):
                raise InputError("No column is left to learn from, besides the target.")
        if labels:
            used = [name for name in labels.names if name in (*targets, group, time)]
            table = _joined(table, labels, labels.table(source.hints, used), used)
        return cls(table, inputs, targets, group, time)


def _targets(
    roles: Roles, headers: Headers, offered: list[str], table: Table, labels: Labels | None
) -> list[str]:
    """With no --target, the one column that the labels have `offered`."""
    if not roles.targets and len(offered) == 1:
        return offered
    if labels:
        advice = f"{labels.path} has {listed(labels.names)}."
    else:
        advice = TARGETS_ELSEWHERE + f" {SAMPLES_IN_COLUMNS}" * len(orientation_notes(table))
    if not roles.targets:
        raise InputError(f"Name the column to predict with --target. {advice}")
    try:
        return expand(roles.targets, headers.names, "--target")
    except InputError as error:
        raise InputError(f"{error} {crosswise_advice(table, roles.targets) or advice}") from None


def _joined(table: Table, labels: Labels, read: Table, used: list[str]) -> Table:
    notes = [*labels.notes, *read.notes]
    if shared := [name for name in used if name in table.frame]:
        notes.append(
            f"Both files have {listed(shared)}. The values are those of {labels.path.name}."
        )
    if unused := [name for name in labels.only(table) if name not in used]:
        notes.append(f"Not used from {labels.path.name}: {listed(unused)}.")
    gained = read.frame[used].set_axis(table.frame.index)
    frame = pd.concat([table.frame.drop(columns=shared), gained], axis=1)
    spellings = table.spellings | {name: read.spellings[name] for name in used}
    return replace(table, frame=frame, spellings=spellings).noting(notes)
