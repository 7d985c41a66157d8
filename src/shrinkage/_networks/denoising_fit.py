"""Choosing a denoiser: the noise's level, the members and their weights."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from shrinkage._core.base.arrays import Host, row_blocks
from shrinkage._core.data.folds import Fold
from shrinkage._core.penalised.search import Settings
from shrinkage._core.pictures import noise_level, patches
from shrinkage._core.pictures.clipping import Clipping, Limits
from shrinkage._core.pictures.noise_screen import Screen
from shrinkage._networks.autoencoding import Recipe, fit_convolutional, fit_dense
from shrinkage._networks.denoising import FAINTEST, Denoising, Member, apply_member
from shrinkage._networks.examples import Noise, Plan, TrainingCurve
from shrinkage._networks.judging import MOST_TO_JUDGE, misses, weigh
from shrinkage._networks.network import Scaling
from shrinkage._networks.patch_filter import PatchFilter, best_filter
from shrinkage._progress import announcer

FEWEST_EXAMPLES = 20
_SMALLEST_PIECE, _LARGEST_PIECE = 256, 1024
_MOST_TO_MEASURE, _MOST_TO_LEARN = 2**21, 2**26
_FEWEST_FOR_DENSE, _WIDEST_FOR_DENSE = 200, 4096
_LEAST_WEIGHT = 0.01
_LOCAL, _WHOLE = "linear filter", "principal components"


@dataclass(frozen=True)
class DenoisingFit:
    """`gain` is in decibels, on clean rows that were held out and given such noise."""

    denoising: Denoising
    curves: dict[str, TrainingCurve]
    gain: float | None


def examples_of(pictures: Host) -> Host:
    """The pictures if there are enough and they are small, or else pieces of them."""
    if len(pictures) >= FEWEST_EXAMPLES and pictures[0].size <= MOST_TO_JUDGE // 4:
        return pictures
    area = pictures[..., 0].size // (2 * FEWEST_EXAMPLES)
    return patches.pieces(pictures, min(max(area, _SMALLEST_PIECE), _LARGEST_PIECE))


def fit_denoiser(
    noisy: Host, clean: Host | None, known: float | None, limits: Limits | None, plan: Plan
) -> DenoisingFit:
    """Of n × height × width × channels. Pixels have `limits`, and the noise may be `known`."""
    announcer()("Measuring the noise")
    screen = Screen.of(patches.at_most(noisy, MOST_TO_JUDGE))
    noisy = screen.passed(_some(noisy))[0]
    clean = clean if clean is None else screen.passed(_some(clean))[0]
    scaling = Scaling.of(noisy.reshape(-1, 1) if limits else noisy, None, each=True)
    ends = limits and scaling.limits(limits)
    limits = ends and (ends[0].item(), ends[1].item())
    Z = scaling.apply(noisy if clean is None else clean)
    if known is None:
        deviation = noise_level.deviations(scaling.apply(patches.at_most(noisy, _MOST_TO_MEASURE)))
    else:
        deviation = np.resize(known / scaling.spread, Z.shape[3])
    if deviation.max() <= FAINTEST:
        return DenoisingFit(Denoising(screen, scaling, deviation, limits), {}, None)
    deviation = np.maximum(deviation, FAINTEST)
    if clean is not None and known is None:
        deviation = noise_level.matching(patches.at_most(Z, _MOST_TO_MEASURE), deviation, limits)

    announcer()("Fitting the linear filters")
    if clean is None and limits and np.isin(Z, np.array(limits, Z.dtype)).any():
        local, Z, deviation = _unclipped(Z, Clipping(limits, deviation), known is not None)
    else:
        local = best_filter(Z, Noise(deviation, clean is None))
    noise = Noise(deviation, clean is None, ends)
    members, curves, judges = _members(Z, local, noise, plan, Z.shape[1:] == noisy.shape[1:])
    errors = misses([partial(apply_member, member) for member in members.values()], judges, noise)
    weights = weigh(errors)
    weights[weights < _LEAST_WEIGHT] = 0
    weights /= weights.sum()
    used = {name: float(share) for name, share in zip(members, weights[:-1], strict=True) if share}
    if _WHOLE in used:
        members[_WHOLE] = PatchFilter.of(Z, None, noise)
    parts = tuple(used), tuple(members[name] for name in used), tuple(used.values())
    denoising, gain = Denoising(screen, scaling, deviation, limits, *parts), None
    if clean is not None:
        before, after = np.sum(errors[-1] ** 2), np.sum((weights @ errors) ** 2)
        gain = 10 * math.log10(before / max(after, FAINTEST**2 * before))
    seen = noise_level.with_noise(judges, deviation * (clean is not None), limits, seed=1)
    change = np.mean(((denoising.scaled(seen) - seen) / deviation) ** 2) ** 0.5
    return DenoisingFit(replace(denoising, usual_change=float(change)), curves, gain)


def _some(pictures: Host) -> Host:
    return patches.spread_over(pictures, _MOST_TO_LEARN, fewest=2)


def _unclipped(Z: Host, given: Clipping, known: bool) -> tuple[PatchFilter | None, Host, Host]:
    """A filter for clipped pictures, the pictures as they might have been, and their noise.

    Learning from noisy rows alone needs Gaussian noise. The deviation `given` is that before
    clipping if it is `known`, and otherwise what was left.
    """
    some, clipping, left = patches.at_most(Z, MOST_TO_JUDGE // 4), given, given.deviation
    if (rough := best_filter(some, Noise(left, True))) is None:
        return None, Z, left
    means = rough.predict(some)
    if known:
        left = given.deviation * given.share_left(means)
    for _ in range(0 if known else 5):
        clipping = replace(clipping, deviation=left / clipping.share_left(means))
    local = replace(PatchFilter.of(Z, rough.size, Noise(left, True)), clipping=clipping)
    rng = np.random.default_rng(0)
    for block in row_blocks(len(Z), Z[0].size, fewest=1):
        Z[block] = clipping.completed(Z[block], local.predict(Z[block]), rng)
    return local, Z, clipping.deviation


def _members(
    Z: Host, local: PatchFilter | None, noise: Noise, plan: Plan, same_size: bool
) -> tuple[dict[str, Member], dict[str, TrainingCurve], Host]:
    """Also gives the rows to judge them on, which no network has learnt from.

    A member can take whole pictures only if those to come are of the `same_size`.
    """
    members: dict[str, Member] = {_LOCAL: local} if local else {}
    rows, curves = examples_of(Z), dict[str, TrainingCurve]()
    if len(rows) < FEWEST_EXAMPLES:
        return members or {_WHOLE: PatchFilter.of(Z, None, noise)}, curves, Z
    count = max(min(len(rows) // 7, MOST_TO_JUDGE // rows[0].size), 1)
    fold = Fold(np.sort(np.random.default_rng(plan.seed).permutation(len(rows))[:count]))
    width, whole, jobs = rows[0].size, same_size and rows is Z, {}
    if whole:
        members[_WHOLE] = PatchFilter.of(Z[fold.training_rows(len(Z))], None, noise)
    if whole and len(Z) >= _FEWEST_FOR_DENSE and width <= _WIDEST_FOR_DENSE:
        recipe = Recipe(noise=replace(noise, deviation=np.resize(noise.deviation, width)))
        jobs["dense autoencoder"] = partial(fit_dense, rows, None, recipe, Settings(), plan, fold)
    if local and local.shares.sum() < 0.9 * len(local.mean):  # Else neighbours tell nothing.
        channels = 2 * rows.shape[3] + 16
        recipe = Recipe((max(128, channels), max(32, channels)), noise=noise)
        settings = recipe, Settings(), plan, False, fold
        jobs["convolutional autoencoder"] = partial(fit_convolutional, rows, None, *settings)
    for name, job in jobs.items():
        fit = job()
        curves[name] = fit.curve
        if fit.curve.best > 0:
            members[name] = fit.network
        if fit.curve.interrupted:
            break
    return members, curves, rows[fold.test]
