"""The layers of a network, as plain numbers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

Shape = tuple[int, ...]
Layers = tuple["Layer", ...]

ACTIVATIONS = ("relu", "gelu", "linear")


@dataclass(frozen=True)
class Layer:
    """`kind` is "dense", "convolution" or "transposed".

    `source` and `target` are a count of units, or channels × height × width.
    """

    kind: str
    source: Shape
    target: Shape
    activation: str
    kernel: Shape = ()
    stride: int = 1

    @property
    def weight_shape(self) -> Shape:
        """Outputs, inputs and taps."""
        if self.kind == "dense":
            return math.prod(self.target), math.prod(self.source)
        return self.target[0], self.source[0], *self.kernel

    @property
    def products(self) -> int:
        """The multiplications for one row."""
        places = min(math.prod(self.source[1:]), math.prod(self.target[1:]))
        return math.prod(self.weight_shape) * (1 if self.kind == "dense" else places)


def dense(sizes: Sequence[int], activation: str) -> Layers:
    """From the first size to the last, which is not activated."""
    return tuple(
        Layer("dense", (source,), (target,), activation if k < len(sizes) - 2 else "linear")
        for k, (source, target) in enumerate(pairwise(sizes))
    )


def dense_halves(
    size: int, hidden: Sequence[int], code: int, activation: str
) -> tuple[Layers, Layers]:
    """An encoder and its mirror. The code is activated only if nothing else would be."""
    if not hidden:
        return (Layer("dense", (size,), (code,), activation),), dense([code, size], activation)
    return dense([size, *hidden, code], activation), dense([code, *hidden[::-1], size], activation)


def as_picture(shape: Shape) -> Shape:
    """Height × width × channels. A signal is one pixel high."""
    return (1, *shape, 1) if len(shape) == 1 else (*shape, 1)[:3]


def convolutional_halves(
    shape: Shape, hidden: Sequence[int], code: int | None, activation: str
) -> tuple[Layers, Layers]:
    """With a `code`, each layer halves the picture, and a dense one ends the encoder."""
    height, width, channels = as_picture(shape)
    kernel = (1, 9) if height == 1 else (9, 1) if width == 1 else (3, 3)
    stride, maps = 1 if code is None else 2, [(channels, height, width)]
    for count in hidden:
        maps.append((count, -(-maps[-1][1] // stride), -(-maps[-1][2] // stride)))
    encoder = [Layer("convolution", *pair, activation, kernel, stride) for pair in pairwise(maps)]
    # The decoder has each of the encoder's channel counts again, the innermost first.
    rising = [maps[-1], *((own[0], *larger[1:]) for larger, own in list(pairwise(maps))[::-1])]
    decoder = [Layer("transposed", *pair, activation, kernel, stride) for pair in pairwise(rising)]
    decoder.append(Layer("convolution", rising[-1], maps[0], "linear", kernel))
    if code is not None:
        encoder.append(Layer("dense", maps[-1], (code,), "linear"))
        decoder.insert(0, Layer("dense", (code,), maps[-1], activation))
    return tuple(encoder), tuple(decoder)


def reach(layers: Layers, axis: int) -> int:
    """How far along an axis of the picture an output can see, if every stride is 1."""
    return sum(layer.kernel[axis] // 2 for layer in layers)
