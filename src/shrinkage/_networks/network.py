"""A network as plain arrays, which a model file can hold and torch can run."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from shrinkage._core.base.arrays import Host, row_blocks, spans
from shrinkage._core.data.rows import unlabelled
from shrinkage._core.data.summaries import totals_of
from shrinkage._core.pictures.clipping import Limits
from shrinkage._core.pictures.patches import by_tiles
from shrinkage._networks import require_torch
from shrinkage._networks.layout import Layers, Shape, as_picture, reach

# The most activations of one layer to hold at once, when a network is applied.
_HELD = 2**21


@dataclass(frozen=True)
class Scaling:
    """A network sees (x − centre) / spread. Both are for the last axis of a row."""

    centre: Host
    spread: Host

    @classmethod
    def of(cls, X: Host, weights: Host | None, each: bool, constant: float = 1.0) -> "Scaling":
        """With a spread for `each` column, or one for them all. `constant` is that of no spread."""
        matrix = X.reshape(-1, X.shape[-1])
        rows = unlabelled(matrix, weights if weights is None else weights.repeat(X[0, ..., 0].size))
        totals = totals_of(rows)
        variances = totals.multipliers(False) * totals.x_squares / totals.weight
        spread = np.sqrt(variances if each else np.full_like(variances, variances.mean()))
        return cls(totals.x_mean, np.where(spread > 0, spread, constant))

    def limits(self, limits: Limits | tuple[Host, Host]) -> tuple[Host, Host]:
        return (limits[0] - self.centre) / self.spread, (limits[1] - self.centre) / self.spread

    def apply(self, X: Host) -> Host:
        """In float32, but only once the offset is gone."""
        result = np.empty(X.shape, np.float32)
        for block in row_blocks(len(X), X[0].size, fewest=1):
            result[block] = (X[block] - self.centre) / self.spread
        return result


@dataclass(frozen=True)
class Network:
    """The first `depth` layers are the encoder. `shapes` are of a row in and a row out.

    Outputs are held within `limits`, if any. `device` is where it runs, if that is present.
    """

    layers: Layers
    depth: int
    weights: tuple[Host, ...]
    biases: tuple[Host, ...]
    inputs: Scaling
    outputs: Scaling
    shapes: tuple[Shape, Shape]
    limits: Limits | None = None
    device: str = "cpu"

    @property
    def is_local(self) -> bool:
        """Whether it only has convolutions, and so takes pictures of any size."""
        return all(layer.kind != "dense" for layer in self.layers)

    @property
    def code_size(self) -> int:
        return math.prod(self.layers[self.depth - 1].target)

    @cached_property
    def module(self) -> Any:
        require_torch()
        from shrinkage._networks import modules

        return modules.whole(self, np.float32)

    def resized(self, shape: Shape) -> "Network":
        """A local network for rows of another shape."""
        size = as_picture(shape)[:2]
        layers = tuple(
            replace(layer, source=(layer.source[0], *size), target=(layer.target[0], *size))
            for layer in self.layers
        )
        return replace(self, layers=layers, shapes=(shape, shape))

    def encode(self, X: Host) -> Host:
        return self._run(X, "encoder")

    def decode(self, codes: Host) -> Host:
        return self._run(codes, "decoder")

    def predict(self, X: Host) -> Host:
        if not self.is_local or self._widest <= _HELD:
            return self._run(X, None)
        pictures = X.reshape(len(X), *as_picture(self.shapes[0]))
        area = _HELD * pictures[0, ..., 0].size // self._widest
        sight = reach(self.layers, 0), reach(self.layers, 1)
        done = by_tiles(
            lambda tile: self.resized(tile.shape[1:])._run(tile, None), pictures, area, sight
        )
        return done.reshape(X.shape)

    @property
    def _widest(self) -> int:
        return max(
            math.prod(size) for layer in self.layers for size in (layer.source, layer.target)
        )

    def _run(self, X: Host, part: str | None) -> Host:
        """In the precision of X."""
        require_torch()
        from shrinkage._networks import modules

        return modules.run(self, X, part, spans(len(X), _HELD // self._widest))
