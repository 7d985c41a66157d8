"""Taking the tasks that load a piece's chunks into the task that visits it.

Left in the graph, X and y are made on different workers, and Dask then moves rows to join them.
"""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

# A longer recipe is real work, which the cluster should share out.
_MOST_TASKS = 50


@dataclass(frozen=True)
class Recipe:
    """`tasks` make the entries at the places in `made`. The other entries are arguments, and so,
    before them, are the values of the keys `given`."""

    tasks: dict[Hashable, Any]
    made: dict[int, Hashable]
    given: list[Hashable]

    def __call__(self, *arguments: Any) -> tuple[Any, ...]:
        from dask.core import get

        cache = dict(zip(self.given, arguments, strict=False))
        entries = arguments[len(self.given) :]
        made = get(self.tasks, list(self.made.values()), cache) if self.made else ()
        return tuple((dict(enumerate(entries)) | dict(zip(self.made, made, strict=True))).values())


def with_recipes(pieces: Sequence[Sequence[Any]]) -> list[tuple[Any, ...]]:
    """Each piece's recipe, followed by the arguments from which it gives the entries."""
    from dask._task_spec import convert_legacy_graph
    from dask.delayed import Delayed

    keys = [
        {j: entry.key for j, entry in enumerate(piece) if isinstance(entry, Delayed)}
        for piece in pieces
    ]
    # An annotation, such as the worker that has a file, must stay with its task.
    graphs = [pieces[0][j].dask for j in keys[0]]
    annotated = any(layer.annotations for graph in graphs for layer in graph.layers.values())
    graph = {} if annotated else {key: task for graph in graphs for key, task in graph.items()}
    tasks = convert_legacy_graph(graph)
    lineages = [{j: _lineage(tasks, key) for j, key in own.items()} for own in keys]
    users = Counter(key for each in lineages for key in set().union(*each.values()))

    def runs_here(key: Hashable) -> bool:
        return users[key] == 1 and _is_plain(tasks.get(key))

    def is_root(key: Hashable) -> bool:
        return key in graph and not (key in tasks and tasks[key].dependencies)

    results = []
    for piece, own, lineage in zip(pieces, keys, lineages, strict=True):
        made = {
            j: key
            for j, key in own.items()
            if runs_here(key)
            and lineage[j]
            and all(runs_here(step) or is_root(step) for step in lineage[j])
        }
        steps = dict.fromkeys(step for j in made for step in lineage[j])
        given = [step for step in steps if not runs_here(step)]
        recipe = Recipe({step: tasks[step] for step in steps if runs_here(step)}, made, given)
        entries = [None if j in made else entry for j, entry in enumerate(piece)]
        results.append((recipe, *(Delayed(key, {key: graph[key]}) for key in given), *entries))
    return results


def _is_plain(task: Any) -> bool:
    """Data stays where it is, and a subclass, such as a shuffle's barrier, needs the scheduler."""
    from dask._task_spec import Alias, Task

    return type(task) in (Task, Alias)


def _lineage(tasks: Mapping[Hashable, Any], key: Hashable) -> list[Hashable]:
    """The key and its ancestors, or nothing if they are too many."""
    found = [key]
    for step in found:
        needs = tasks[step].dependencies if step in tasks else ()
        if len(found) + len(needs) > _MOST_TASKS:
            return []
        found += [need for need in needs if need not in found]
    return found
