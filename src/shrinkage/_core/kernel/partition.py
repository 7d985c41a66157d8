"""Overlapping neighbourhoods of rows, from a tree of splitting planes."""

from dataclasses import dataclass

import numpy as np

from shrinkage._core.base.arrays import Host

# A cell is this share of its neighbourhood. The rest is a margin, so that no row sits at an edge.
_CORE_SHARE = 0.4
_SAMPLE_ROWS = 400
_CLUSTER_STEPS = 4


@dataclass(frozen=True)
class Partition:
    """At node k, a point goes to children[k, 1] if point · normals[k] > thresholds[k].

    A negative child ~c is cell c. Row c of `members` lists that cell's neighbourhood.
    """

    normals: Host
    thresholds: Host
    children: Host
    members: Host

    def route(self, points: Host) -> list[tuple[int, Host]]:
        """Each cell that holds any of the points, with their positions."""
        found, pending = [], [(0 if len(self.children) else ~0, np.arange(len(points)))]
        while pending:
            node, positions = pending.pop()
            if node < 0:
                found.append((~node, positions))
                continue
            beyond = points[positions] @ self.normals[node] > self.thresholds[node]
            sides = zip(self.children[node], (positions[~beyond], positions[beyond]), strict=True)
            pending += [(int(child), side) for child, side in sides if len(side)]
        return found


def _dividing_direction(sample: Host) -> tuple[Host, float]:
    """The unit vector between two cluster centres, and the share of points nearer the first."""
    sample = sample - sample.mean(axis=0)
    direction = sample[0]
    for _ in range(3):  # Towards the longest axis, from which two means converge quickly.
        direction = (sample @ direction) @ sample
        direction /= np.abs(direction).max() or 1.0
    beyond = sample @ direction > 0
    for _ in range(_CLUSTER_STEPS):
        count, total = np.count_nonzero(beyond), beyond @ sample
        if count in (0, len(sample)):
            break
        first, second = total / (count - len(sample)), total / count
        direction = second - first
        beyond = sample @ direction > (first + second) @ direction / 2
    return direction / (np.linalg.norm(direction) or 1.0), 1 - float(beyond.mean())


def partition(points: Host, size: int, rng: np.random.Generator) -> tuple[Partition, Host]:
    """Neighbourhoods of `size` rows, and how many of each one's first members make its cell."""
    size = min(size, len(points))
    core = len(points) if size == len(points) else max(1, int(_CORE_SHARE * size))
    normals: list[Host] = []
    thresholds: list[float] = []
    children: list[list[int]] = []
    members: list[Host] = []
    cores: list[int] = []

    def grow(rows: Host, own: int, outside: Host) -> int:
        """The first `own` rows belong here; the others lie √outside beyond the node's planes."""
        cells = -(-own // core)
        wanted = (size if cells == 1 else 2 * own + size) - own
        if len(rows) - own > wanted:
            kept = np.r_[:own, own + np.argpartition(outside[own:], wanted)[:wanted]]
            rows, outside = rows[kept], outside[kept]
        if cells == 1:
            members.append(rows)
            cores.append(own)
            return ~(len(members) - 1)
        normal, share = _dividing_direction(points[rng.choice(rows[:own], min(own, _SAMPLE_ROWS))])
        heights = points.take(rows, axis=0) @ normal
        count = own * max(1, round(cells * min(max(share, 0.25), 0.75) - 0.01)) // cells
        order = np.argpartition(heights[:own], [count - 1, count])
        low, high = heights[order[count - 1 : count + 1]]
        # Nudged, so that rounding cannot send equal points different ways.
        threshold = (low + high) / 2 + 1e-10 * np.abs(heights).max()
        node = len(children)
        normals.append(normal)
        thresholds.append(threshold)
        children.append([])
        for sign, mine, other in (
            (1, order[:count], order[count:]),
            (-1, order[count:], order[:count]),
        ):
            beyond = outside + np.maximum(sign * (heights - threshold), 0) ** 2
            moved = np.r_[mine, other, own : len(rows)]
            children[node].append(grow(rows[moved], len(mine), beyond[moved]))
        return node

    grow(rng.permutation(len(points)), len(points), np.zeros(len(points)))
    planes = np.reshape(normals, (-1, points.shape[1])), np.array(thresholds)
    tree = Partition(*planes, np.array(children, int).reshape(-1, 2), np.array(members, np.int32))
    return tree, np.array(cores)
