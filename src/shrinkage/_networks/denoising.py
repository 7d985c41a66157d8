"""A blend of linear filters and autoencoders that removes noise."""

from dataclasses import dataclass

import numpy as np

from shrinkage._core.base.arrays import Host, row_blocks
from shrinkage._core.pictures.clipping import Limits
from shrinkage._core.pictures.noise_screen import Screen
from shrinkage._networks.network import Network, Scaling
from shrinkage._networks.patch_filter import PatchFilter
from shrinkage._progress import announcer

Member = Network | PatchFilter

# In units of the data's own deviation: float32 cannot resolve a part of any less.
FAINTEST = 1e-4
_BEYOND_NOISE = 6.0


@dataclass(frozen=True)
class Denoised:
    """`strangeness` is the change over the usual one. `spared` cells were too far off for noise."""

    pictures: Host
    strangeness: float
    spared: int


@dataclass(frozen=True)
class Denoising:
    """What the `weights` leave of 1 is the input's own share.

    `deviation` and `limits` are in scaled units. `usual_change` is how far it moves the rows it
    was made for, in units of their noise.
    """

    screen: Screen
    scaling: Scaling
    deviation: Host
    limits: Limits | None
    names: tuple[str, ...] = ()
    members: tuple[Member, ...] = ()
    weights: tuple[float, ...] = ()
    usual_change: float = 0.0

    @property
    def is_local(self) -> bool:
        return all(member.is_local for member in self.members)

    @property
    def noise(self) -> Host:
        """In the data's units, for every channel."""
        return np.sqrt((self.deviation * self.scaling.spread) ** 2 @ self.screen.mixing**2)

    def predict(self, pictures: Host) -> Denoised:
        if not self.members:
            return Denoised(pictures.copy(), 1.0, 0)
        result, announce = np.empty_like(pictures), announcer()
        squares, cells, spared = 0.0, 0, 0
        for block in row_blocks(len(pictures), pictures[0].size, fewest=1):
            announce(f"Removing the noise: {block.start / len(pictures):.0%}")
            self.screen.require_copies(pictures[block])
            passed, spikes = self.screen.passed(pictures[block])
            Z = self.scaling.apply(passed)
            change = self.scaled(Z) - Z
            sizes = np.abs(change) / np.maximum(self.deviation, FAINTEST)
            change[spikes := spikes | (sizes > _BEYOND_NOISE)] = 0
            result[block] = pictures[block] + (change * self.scaling.spread) @ self.screen.mixing
            squares, cells = squares + float(np.sum(sizes**2)), cells + Z.size
            spared += int(spikes.sum())
        strangeness = (squares / cells) ** 0.5 / self.usual_change if self.usual_change else 1.0
        return Denoised(result, strangeness, spared)

    def scaled(self, Z: Host) -> Host:
        result = Z.copy()
        for member, weight in zip(self.members, self.weights, strict=True):
            result += weight * (apply_member(member, Z) - Z)
        return result.clip(*self.limits) if self.limits else result


def apply_member(member: Member, Z: Host) -> Host:
    if isinstance(member, Network) and member.is_local:
        member = member.resized(Z.shape[1:])
    return member.predict(Z)
