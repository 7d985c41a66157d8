"""A `Network` as torch modules, for training or for inference, and the device that runs them."""

import re
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from shrinkage._base.predictors import Standardiser
from shrinkage._neural.architecture import Layer, Network, Shape, image_shape
from shrinkage._utils.errors import InputError

_ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU}


def choose_device(name: Any) -> str:
    if isinstance(name, str) and name == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if not re.fullmatch(r"cpu|cuda(:\d+)?", str(name)):
        raise InputError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', not {name!r}.")
    if not _is_present(str(name)):
        raise InputError(
            f"The device {name} was asked for, but PyTorch finds {torch.cuda.device_count()} GPUs "
            "here. Use device='cpu', or install a build of PyTorch for CUDA."
        )
    return str(name)


def _is_present(name: str) -> bool:
    return name == "cpu" or (torch.device(name).index or 0) < torch.cuda.device_count()


@contextmanager
def reproducible() -> Iterator[None]:
    """By default a GPU's convolutions round to ten bits, and differ from run to run."""
    grad_enabled = torch.is_grad_enabled()
    # `cudnn.flags` raises once a user has set a precision.
    cudnn: Any = torch.backends.cudnn
    before = cudnn.deterministic, cudnn.benchmark, cudnn.conv.fp32_precision
    try:
        cudnn.deterministic, cudnn.benchmark, cudnn.conv.fp32_precision = True, False, "ieee"
        with torch.inference_mode(False), torch.set_grad_enabled(grad_enabled):
            yield
    except torch.OutOfMemoryError:
        raise InputError("The GPU's memory ran out. Use smaller layers or device='cpu'.") from None
    finally:
        cudnn.deterministic, cudnn.benchmark, cudnn.conv.fp32_precision = before


def for_training(network: Network, device: str) -> nn.Module:
    """From scaled rows to scaled rows."""
    encoder, decoder = _encoder_decoder(network, np.float32)
    if network.limits:
        decoder.append(Clamp(*network.outputs.limits(network.limits), torch.float32))
    return nn.Sequential(*encoder, *decoder).to(device)


def with_parameters(network: Network, parameters: Sequence[Tensor]) -> Network:
    """The network with the weights and biases of its module from `for_training`."""
    arrays = [value.detach().cpu().numpy() for value in parameters]
    weights = [
        np.ascontiguousarray(weight.swapaxes(0, 1) if layer.kind == "transposed" else weight)
        for layer, weight in zip(network.layers, arrays[::2], strict=True)
    ]
    return replace(network, weights=tuple(weights), biases=tuple(arrays[1::2]))


def for_inference(network: Network, dtype: Any) -> nn.Module:
    """From the data's units to the data's units, in two parts: `encoder` and `decoder`."""
    encoder, decoder = _encoder_decoder(network, dtype)
    precision, first = getattr(torch, np.dtype(dtype).name), network.layers[0]
    shape = first.input_shape if first.kind == "dense" else image_shape(network.shapes[0])
    encoder.insert(0, Standardise(network.inputs, shape, precision))
    decoder.append(Restore(network.outputs, network.shapes[1], precision))
    if network.limits:
        decoder.append(Clamp(*network.limits, precision))
    if network.is_local:
        encoder.append(nn.Flatten())
        decoder.insert(0, nn.Unflatten(1, network.code_shape))
    parts = OrderedDict(encoder=nn.Sequential(*encoder), decoder=nn.Sequential(*decoder))
    return nn.Sequential(parts).eval()


@reproducible()
def run(network: Network, X: NDArray, part: str | None, blocks: Sequence[slice]) -> NDArray:
    """Apply the module's `part`, or all of it. A model trained on a GPU also runs without one."""
    device = network.device if _is_present(network.device) else "cpu"
    module = for_inference(network, X.dtype).to(device)
    module = module.get_submodule(part) if part else module
    with torch.no_grad():
        outputs = [module(torch.from_numpy(X[block].copy()).to(device)).cpu() for block in blocks]
    return torch.cat(outputs).numpy()


def _encoder_decoder(network: Network, dtype: Any) -> tuple[list[nn.Module], list[nn.Module]]:
    """The modules of each half, without the scaling."""
    parts = zip(network.layers, network.weights, network.biases, strict=True)
    by_layer = [_layer_modules(*part, dtype) for part in parts]
    encoder = [module for modules in by_layer[: network.encoder_depth] for module in modules]
    decoder = [module for modules in by_layer[network.encoder_depth :] for module in modules]
    if network.layers[0].kind != "dense":
        encoder, decoder = [MoveChannels(3, 1), *encoder], [*decoder, MoveChannels(1, 3)]
    return encoder, decoder


def _layer_modules(layer: Layer, weight: NDArray, bias: NDArray, dtype: Any) -> list[nn.Module]:
    operation = _empty_operation(layer)
    values = torch.from_numpy(weight.astype(dtype))
    if layer.kind != "dense":
        values = values.transpose(0, 1) if layer.kind == "transposed" else values
        values = values.contiguous(memory_format=torch.channels_last)
    operation.weight = nn.Parameter(values)
    operation.bias = nn.Parameter(torch.from_numpy(bias.astype(dtype)))
    modules = [operation]
    if layer.activation != "linear":
        modules.append(_ACTIVATIONS[layer.activation]())
    if layer.kind == "downsampling" and layer.stride > 1:
        modules.insert(0, SpaceToDepth(layer.block))
    if layer.kind == "upsampling" and layer.stride > 1:
        modules.append(DepthToSpace(layer.block, layer.output_shape[1:]))
    if layer.kind == "dense" and len(layer.input_shape) > 1:
        modules.insert(0, nn.Flatten())
    if layer.kind == "dense" and len(layer.output_shape) > 1:
        modules.append(nn.Unflatten(1, layer.output_shape))
    return modules


def _empty_operation(layer: Layer) -> nn.Module:
    """On the meta device, where it draws no random numbers from the user's stream."""
    outputs, inputs = layer.weight_shape[:2]
    if layer.kind == "dense":
        return nn.Linear(inputs, outputs, device="meta")
    padding = [size // 2 for size in layer.kernel_size]
    # A layer with blocks changes the size outside its convolution.
    stride = layer.stride if layer.block == (1, 1) else 1
    arguments = inputs, outputs, layer.kernel_size, stride, padding
    if layer.kind != "transposed":
        return nn.Conv2d(*arguments, device="meta")
    output_padding = [(size - 1) % layer.stride for size in layer.output_shape[1:]]
    return nn.ConvTranspose2d(*arguments, output_padding, device="meta")


class Standardise(nn.Module):
    """From rows in the data's units. It works in float64, which large offsets need."""

    def __init__(self, scaling: Standardiser, shape: Shape, dtype: torch.dtype) -> None:
        super().__init__()
        self.shape, self.dtype = shape, dtype
        self.register_buffer("centre", torch.tensor(scaling.center))
        self.register_buffer("spread", torch.tensor(scaling.scale))

    def forward(self, rows: Tensor) -> Tensor:
        return ((rows.reshape(-1, *self.shape).double() - self.centre) / self.spread).to(self.dtype)


class Restore(Standardise):
    """Back to the data's units."""

    def forward(self, rows: Tensor) -> Tensor:
        restored = rows.double() * self.spread + self.centre
        return restored.to(rows.dtype).reshape(-1, *self.shape)


class Clamp(nn.Module):
    """With a straight-through gradient, so that an output stuck beyond a limit can come back."""

    def __init__(self, low: Any, high: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.register_buffer("low", torch.tensor(low, dtype=dtype))
        self.register_buffer("high", torch.tensor(high, dtype=dtype))

    def forward(self, rows: Tensor) -> Tensor:
        clipped = rows.detach().clamp(self.low, self.high)
        return clipped + (rows - rows.detach()) if rows.requires_grad else clipped


class MoveChannels(nn.Module):
    """Images have their channels last, and torch's convolutions want them first."""

    def __init__(self, source: int, destination: int) -> None:
        super().__init__()
        self.axes = source, destination

    def forward(self, rows: Tensor) -> Tensor:
        return rows.movedim(*self.axes)


class SpaceToDepth(nn.Module):
    """Each block of pixels becomes channels. Zeros fill the blocks at the edges."""

    def __init__(self, block: Shape) -> None:
        super().__init__()
        self.block = block

    def forward(self, images: Tensor) -> Tensor:
        (tall, wide), (height, width) = self.block, images.shape[2:]
        if height % tall or width % wide:
            images = nn.functional.pad(images, (0, -width % wide, 0, -height % tall))
        blocks = images.unflatten(3, (-1, wide)).unflatten(2, (-1, tall))
        # The channels are last in memory, where convolutions are fastest.
        return blocks.permute(0, 2, 4, 1, 3, 5).flatten(3).movedim(3, 1)


class DepthToSpace(nn.Module):
    """The inverse of `SpaceToDepth`, for images of this `size`."""

    def __init__(self, block: Shape, size: Shape) -> None:
        super().__init__()
        self.block, self.size = block, size

    def forward(self, maps: Tensor) -> Tensor:
        blocks = maps.movedim(1, 3).unflatten(3, (-1, *self.block))
        images = blocks.permute(0, 1, 4, 2, 5, 3).flatten(3, 4).flatten(1, 2)
        return images[:, : self.size[0], : self.size[1]].movedim(3, 1)
