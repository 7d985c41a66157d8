"""A network as plain arrays, which a model file can hold: its layers and their weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shrinkage._base.predictors import Standardiser
from shrinkage._data.dataset import column_stats, unlabelled
from shrinkage._neural import require_torch
from shrinkage._neural.patches import Limits, Size, by_tiles
from shrinkage._utils.arrays import spans

Shape = tuple[int, ...]
Layers = tuple["Layer", ...]

ACTIVATIONS = ("relu", "gelu", "linear")
# The most outputs of one layer to hold at once: 16 MiB of float64, a rule of thumb.
_MOST_OUTPUTS = 2**21
# On a processor, a layer of few channels and many pixels runs at a tenth of the usual speed. So a
# compressing network takes blocks of this many pixels a side as its channels.
_FIRST_STRIDE = 4


@dataclass(frozen=True)
class Layer:
    """`kind` is "dense", "convolution", "transposed", "downsampling" or "upsampling".

    A shape is a number of units, or channels × height × width. A downsampling layer makes each
    `block` of pixels into channels, and then convolves. An upsampling one convolves, and then makes
    channels into blocks, which is a sub-pixel convolution.
    """

    kind: str
    input_shape: Shape
    output_shape: Shape
    activation: str
    kernel_size: Shape = ()
    stride: int = 1

    @property
    def block(self) -> Size:
        """The pixels that the layer takes, or gives, at each position."""
        if self.kind == "dense":
            height, width = max(self.input_shape[1:], self.output_shape[1:]) or (1, 1)
        elif self.kind in ("downsampling", "upsampling"):
            height, width = (self.stride if size > 1 else 1 for size in self.kernel_size)
        else:
            height = width = 1
        return height, width

    @property
    def weight_shape(self) -> Shape:
        """Outputs × inputs, and then the kernel's size."""
        if self.kind == "dense":
            return math.prod(self.output_shape), math.prod(self.input_shape)
        outputs, inputs, area = self.output_shape[0], self.input_shape[0], math.prod(self.block)
        if self.kind == "upsampling":
            return outputs * area, inputs, *self.kernel_size
        return outputs, inputs * area, *self.kernel_size

    @property
    def multiplications(self) -> int:
        """In the forward pass of one row."""
        pixels = min(math.prod(self.input_shape[1:]), math.prod(self.output_shape[1:]))
        return math.prod(self.weight_shape) * (1 if self.kind == "dense" else pixels)


@dataclass(frozen=True)
class Network:
    """The first `encoder_depth` layers are the encoder, and the rest are the decoder.

    `inputs` and `outputs` convert from and to the data's units, and `shapes` are those of one row
    in and one row out. Outputs are clipped to any `limits`. It runs on `device` if that is present.
    """

    layers: Layers
    encoder_depth: int
    weights: tuple[NDArray, ...]
    biases: tuple[NDArray, ...]
    inputs: Standardiser
    outputs: Standardiser
    shapes: tuple[Shape, Shape]
    limits: Limits | None = None
    device: str = "cpu"

    @property
    def is_local(self) -> bool:
        """Whether it is fully convolutional, and so takes images of any size."""
        return all(layer.kind != "dense" for layer in self.layers)

    @property
    def code_shape(self) -> Shape:
        return self.layers[self.encoder_depth - 1].output_shape

    @cached_property
    def module(self) -> Any:
        require_torch()
        from shrinkage._neural import modules

        return modules.for_inference(self, np.float32)

    def resized(self, shape: Shape) -> "Network":
        """This fully convolutional network, for rows of another shape."""
        size = image_shape(shape)[:2]
        layers = tuple(
            replace(
                layer,
                input_shape=(layer.input_shape[0], *size),
                output_shape=(layer.output_shape[0], *size),
            )
            for layer in self.layers
        )
        return replace(self, layers=layers, shapes=(shape, shape))

    def predict(self, X: NDArray) -> NDArray:
        """Large images go through a fully convolutional network a tile at a time."""
        if not self.is_local or self._widest <= _MOST_OUTPUTS:
            return self.run(X)
        images = X.reshape(len(X), *image_shape(self.shapes[0]))
        area = _MOST_OUTPUTS * images[0, ..., 0].size // self._widest
        # Half the receptive field, as every stride is 1.
        down, across = (sum(layer.kernel_size[k] // 2 for layer in self.layers) for k in (0, 1))
        result = by_tiles(
            lambda tile: self.resized(tile.shape[1:]).run(tile), images, area, (down, across)
        )
        return result.reshape(X.shape)

    def run(self, X: NDArray, part: str | None = None) -> NDArray:
        """The output of the "encoder", the "decoder" or both, in the precision of X."""
        require_torch()
        from shrinkage._neural import modules

        return modules.run(self, X, part, spans(len(X), _MOST_OUTPUTS // self._widest))

    @property
    def _widest(self) -> int:
        shapes = [self.layers[0].input_shape, *(layer.output_shape for layer in self.layers)]
        return max(map(math.prod, shapes))


def image_shape(shape: Shape) -> Shape:
    """Height × width × channels. A signal is one pixel high."""
    return (1, *shape, 1) if len(shape) == 1 else (*shape, 1)[:3]


def network_scaling(
    X: NDArray, weights: NDArray | None, per_column: bool, if_constant: float = 1.0
) -> Standardiser:
    """Along the last axis of X, with a scale for each column or one for them all.

    A constant column has the scale `if_constant`.
    """
    weights = weights if weights is None else weights.repeat(X[0, ..., 0].size)
    stats = column_stats(unlabelled(X.reshape(-1, X.shape[-1]), weights))
    variances = stats.multipliers(False) * stats.x_squares / stats.weight
    scale = np.sqrt(variances if per_column else np.full_like(variances, variances.mean()))
    return Standardiser(stats.x_mean, np.where(scale > 0, scale, if_constant))


def dense_layers(sizes: Sequence[int], activation: str) -> Layers:
    """From the first size to the last, which has no activation."""
    return tuple(
        Layer("dense", (inputs,), (outputs,), activation if k < len(sizes) - 2 else "linear")
        for k, (inputs, outputs) in enumerate(pairwise(sizes))
    )


def dense_encoder_decoder(
    size: int, hidden: Sequence[int], code: int, activation: str
) -> tuple[Layers, Layers]:
    """An encoder and its mirror. The code has an activation only if there is no hidden layer."""
    decoder = dense_layers([code, *hidden[::-1], size], activation)
    if not hidden:
        return (Layer("dense", (size,), (code,), activation),), decoder
    return dense_layers([size, *hidden, code], activation), decoder


def local_encoder_decoder(
    shape: Shape, hidden: Sequence[int], activation: str
) -> tuple[Layers, Layers]:
    """Convolutions that keep the image's size."""
    height, width, channels = image_shape(shape)
    kernel = _kernel_size(height, width)
    maps = [(count, height, width) for count in (channels, *hidden)]
    encoder = [Layer("convolution", *pair, activation, kernel) for pair in pairwise(maps)]
    # The decoder has each of the encoder's channel counts again, the innermost first.
    rising = [maps[-1], *maps[:0:-1]]
    decoder = [Layer("transposed", *pair, activation, kernel) for pair in pairwise(rising)]
    decoder.append(Layer("convolution", rising[-1], maps[0], "linear", kernel))
    return tuple(encoder), tuple(decoder)


def compressing_encoder_decoder(
    shape: Shape, hidden: Sequence[int], code: int, activation: str
) -> tuple[Layers, Layers]:
    """Convolutions, a dense layer that gives the code, and their mirror.

    The first layer divides each side by 4, the second keeps the size, and any others halve it.
    """
    height, width, channels = image_shape(shape)
    kernel, outer = _kernel_size(height, width), (channels, height, width)
    encoder, decoder = [], []
    for position, count in enumerate(hidden):
        stride = {0: _FIRST_STRIDE, 1: 1}.get(position, 2)
        inner = count, -(-outer[1] // stride), -(-outer[2] // stride)
        last = activation if position else "linear"
        encoder.append(Layer("downsampling", outer, inner, activation, kernel, stride))
        decoder.append(Layer("upsampling", inner, outer, last, kernel, stride))
        outer = inner
    encoder.append(Layer("dense", outer, (code,), "linear"))
    decoder.append(Layer("dense", (code,), outer, activation))
    return tuple(encoder), tuple(decoder[::-1])


def compressing_channels(shape: Shape, code: int) -> int:
    """A pair for each pixel of a grey block, and more if the code needs them to get through."""
    height, width, channels = image_shape(shape)
    positions = -(-height // _FIRST_STRIDE) * -(-width // _FIRST_STRIDE)
    needed = min(max(channels, -(-2 * code // positions)), code)
    return 2 * max(_FIRST_STRIDE**2, min(needed, _FIRST_STRIDE**2 * channels))


def _kernel_size(height: int, width: int) -> Shape:
    return (1, 9) if height == 1 else (9, 1) if width == 1 else (3, 3)
