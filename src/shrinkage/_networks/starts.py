"""Starting weights: random ones, with a linear map carried exactly through the layers."""

import math
from dataclasses import dataclass

import numpy as np

from shrinkage._core.base.arrays import Host
from shrinkage._networks.layout import Layer, Layers

Weights = tuple[tuple[Host, ...], tuple[Host, ...]]


@dataclass(frozen=True)
class LinearMap:
    """x ↦ (x encoder + shift) decoder + intercept. No code is expected to be beyond `extent`."""

    encoder: Host
    shift: Host
    decoder: Host
    intercept: Host
    extent: Host

    @classmethod
    def identity(cls, size: int, extent: float) -> "LinearMap":
        unit, zeros = np.eye(size), np.zeros(size)
        return cls(unit, zeros, unit, zeros, np.full(size, extent))


def random_weights(layers: Layers, rng: np.random.Generator) -> Weights:
    """Each output's weights have a squared length near 1."""
    weights = []
    for layer in layers:
        shape = layer.weight_shape
        inputs = math.prod(shape[1:]) / (layer.stride**2 if layer.kind == "transposed" else 1)
        weights.append(rng.standard_normal(shape, np.float32) / math.sqrt(inputs))
    return tuple(weights), tuple(np.zeros(len(weight), np.float32) for weight in weights)


def carrying(linear: LinearMap, layers: Layers, rng: np.random.Generator) -> Weights:
    """Weights with which the network is the linear map. A convolution carries it at each pixel.

    The units left over are random, and reach the output with weight 0 until they are trained.
    """
    weights, biases = random_weights(layers, rng)
    count = min(len(linear.shift), *(layer.weight_shape[0] for layer in layers[:-1] or layers))
    # The codes are read @ h + offset, for the outputs h of the layer before.
    read, offset = linear.encoder.T[:count], linear.shift[:count]
    for position, (layer, weight, bias) in enumerate(zip(layers, weights, biases, strict=True)):
        write, lift = linear.decoder[:count].T, linear.intercept
        if position < len(layers) - 1:
            write, lift = _passage(layer, linear.extent[:count])
        used = len(write)
        weight[:used] = 0
        taps = weight.reshape(*weight.shape[:2], -1)
        taps[:used, : read.shape[1], taps.shape[2] // 2] = write @ read
        bias[:used] = write @ offset + lift
        read, offset = write.T, -write.T @ lift
    return weights, biases


def _passage(layer: Layer, extent: Host) -> tuple[Host, Host]:
    """Weights and biases of units from which the codes z can be read back after the activation."""
    unit = np.eye(len(extent))
    if layer.activation == "linear":
        return unit, np.zeros(len(unit))
    if layer.weight_shape[0] >= 2 * len(unit):  # z = g(z) − g(−z), for ReLU and for GELU.
        return np.vstack([unit, -unit]), np.zeros(2 * len(unit))
    return unit, 2 * extent + 4 * (layer.activation == "gelu")  # Where g is the identity.
