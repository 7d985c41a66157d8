"""A network's initial weights: random ones, or those with which it computes a linear map."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shrinkage._neural.architecture import Layer, Layers

WeightsAndBiases = tuple[tuple[NDArray, ...], tuple[NDArray, ...]]

# GELU(z) = z Φ(z), and Φ(4) is within 4e-5 of 1.
_GELU_LINEAR_FROM = 4


def random_weights(layers: Layers, rng: np.random.Generator) -> WeightsAndBiases:
    """Normal weights of variance 1/fan-in, and zero biases."""
    shapes = [layer.weight_shape for layer in layers]
    weights = [rng.standard_normal(s, np.float32) / math.sqrt(math.prod(s[1:])) for s in shapes]
    return tuple(weights), tuple(np.zeros(len(weight), np.float32) for weight in weights)


@dataclass(frozen=True)
class LinearMap:
    """x ↦ (x encoder + shift) decoder + intercept. No code is expected to exceed `bound`."""

    encoder: NDArray
    shift: NDArray
    decoder: NDArray
    intercept: NDArray
    bound: NDArray

    @classmethod
    def identity(cls, size: int, bound: float) -> "LinearMap":
        identity, zeros = np.eye(size), np.zeros(size)
        return cls(identity, zeros, identity, zeros, np.full(size, bound))

    def truncated(self, count: int) -> "LinearMap":
        encoder, shift, bound = self.encoder[:, :count], self.shift[:count], self.bound[:count]
        return LinearMap(encoder, shift, self.decoder[:count], self.intercept, bound)


def linear_weights(
    stack: Sequence[LinearMap], layers: Layers, rng: np.random.Generator
) -> WeightsAndBiases:
    """Weights with which the network computes linear maps, each of the codes of the one before.

    The first layers encode, the last ones decode, and any between them pass the codes on. A
    convolution does so at each position. The units left over are random, and reach the output with
    weight 0 until they are trained.
    """
    weights, biases = random_weights(layers, rng)
    middle = layers[len(stack) - 1 : -len(stack)] or layers
    stack = [*stack[:-1], stack[-1].truncated(min(layer.output_shape[0] for layer in middle))]
    steps = _affine_steps(stack, len(layers))
    # The codes z are read @ h + offset, for the channels h of the layer before.
    # This layer's channels are write @ z + lift.
    read, offset = None, np.zeros(0)
    for layer, weight, bias, (matrix, shift, bound) in zip(
        layers, weights, biases, steps, strict=True
    ):
        if read is not None:
            shift = shift + matrix @ offset.repeat(matrix.shape[1] // len(read))
            matrix = _mix_channels(read.T, matrix.T).T
        if bound is not None:
            write, lift = _identity_units(layer, bound)
            shift = _mix_channels(write, shift) + lift.repeat(len(shift) // len(bound))
            matrix = _mix_channels(write, matrix)
            read, offset = write.T, -write.T @ lift
        weight[: len(matrix)], bias[: len(matrix)] = 0, shift
        taps = weight.reshape(*weight.shape[:2], -1)
        taps[: len(matrix), : matrix.shape[1], taps.shape[2] // 2] = matrix
    return weights, biases


def _affine_steps(
    stack: Sequence[LinearMap], depth: int
) -> list[tuple[NDArray, NDArray, NDArray | None]]:
    """For each layer, the map z ↦ matrix z + shift, and the bound of the codes that it gives."""
    inner = stack[-1]
    if depth == 1:
        shift = inner.shift @ inner.decoder + inner.intercept
        return [((inner.encoder @ inner.decoder).T, shift, None)]
    identity = np.eye(len(inner.shift)), np.zeros(len(inner.shift)), inner.bound
    bounds = [None, *(linear.bound for linear in stack[:-1])]
    encoders = [(linear.encoder.T, linear.shift, linear.bound) for linear in stack]
    decoders = [(each.decoder.T, each.intercept, b) for each, b in zip(stack, bounds, strict=True)]
    return [*encoders, *[identity] * (depth - 2 * len(stack)), *decoders[::-1]]


def _mix_channels(mixing: NDArray, rows: NDArray) -> NDArray:
    """(mixing ⊗ I) rows, where the rows are those of each pixel of one channel after another."""
    return (mixing @ rows.reshape(mixing.shape[1], -1)).reshape(-1, *rows.shape[1:])


def _identity_units(layer: Layer, bound: NDArray) -> tuple[NDArray, NDArray]:
    """Weights and biases of units from which the codes z can be read after the activation g."""
    identity = np.eye(len(bound))
    if layer.activation == "linear":
        return identity, np.zeros(len(bound))
    if layer.output_shape[0] >= 2 * len(bound):  # z = g(z) − g(−z), for ReLU and for GELU.
        return np.vstack([identity, -identity]), np.zeros(2 * len(bound))
    # Too few units for pairs: shift z to where g is the identity.
    return identity, 2 * bound + _GELU_LINEAR_FROM * (layer.activation == "gelu")
