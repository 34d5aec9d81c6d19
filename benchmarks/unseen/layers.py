"""Draws the layer that a program starts with: a convolution of any kind, or a matrix product."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

Shape = tuple[int, ...]

_SHARE_OF_ODD_SIZES = 0.25
_BATCHES = (1, 2, 4, 8, 16, 32, 64, 128)
_CHANNELS = (8, 16, 16, 32, 32, 64, 64, 96, 128, 256)
_FEATURES = (128, 256, 384, 512, 768, 1024, 2048, 4096)
# By the number of spatial dimensions
_SIDES = {1: (128, 256, 512, 1024, 4096, 16384), 2: (7, 14, 28, 32, 56, 64, 112, 128, 224), 3: (8, 16, 24, 32, 64)}
_FILTER_SIDES = {1: (1, 3, 3, 5, 7, 9, 15), 2: (1, 3, 3, 3, 3, 5, 7), 3: (1, 3, 3, 3, 5)}


@dataclass(frozen=True)
class Layer:
    """`call` is an expression of the inputs, which are named x and y, and of `self.layer` if there is a `module`."""

    module: str | None
    call: str
    inputs: tuple[Shape, ...]
    result: Shape
    multiplications: int
    spatial: int = 0  # how many of the result's last dimensions are positions; with none, its channels come last


def _size(draw: random.Random, everyday: Sequence[int]) -> int:
    """One of the everyday sizes, or now and then any size near it."""
    size = draw.choice(everyday)
    if draw.random() < _SHARE_OF_ODD_SIZES:
        return draw.randint(max(2 * size // 3, 1), 3 * size // 2)
    return size


def _for_each_side(draw: random.Random, rank: int, one: Callable[[], int]) -> Shape:
    """Mostly the same along every dimension."""
    return tuple(one() for _ in range(rank)) if draw.random() < _SHARE_OF_ODD_SIZES else (one(),) * rank


def _argument(sides: Shape) -> int | Shape:
    return sides[0] if len(set(sides)) == 1 else sides


def _channels(draw: random.Random, depthwise: bool) -> tuple[int, int, int]:
    """Those of the input and of the result, and the number of groups."""
    inputs, outputs = _size(draw, _CHANNELS), _size(draw, _CHANNELS)
    if depthwise:
        return inputs, inputs * draw.choice((1, 1, 1, 2, 3)), inputs
    if draw.random() < 0.2:
        return draw.choice((1, 3, 3, 4)), outputs, 1  # the first layer of a network
    groups = draw.choice((1, 1, 1, 1, 1, 2, 4, 8))
    return groups * math.ceil(inputs / groups), groups * math.ceil(outputs / groups), groups


def _convolution(draw: random.Random, rank: int, transposed: bool = False, depthwise: bool = False) -> Layer:
    batch, (inputs, outputs, groups) = _size(draw, _BATCHES), _channels(draw, depthwise)
    image = _for_each_side(draw, rank, lambda: _size(draw, _SIDES[rank]))
    filter_sides = (2, 3, 3, 4, 5) if transposed else (3, 3, 3, 5, 7, 9) if depthwise else _FILTER_SIDES[rank]
    taps = _for_each_side(draw, rank, lambda: draw.choice(filter_sides))
    stride = draw.choice((1, 2, 2, 2, 3) if transposed else (1, 1, 1, 1, 2, 2, 3))
    dilation = draw.choice((1,) * 8 + (2, 3))
    reaches = [dilation * (side - 1) + 1 for side in taps]
    is_padded = draw.random() < 0.65
    padding = tuple((reach - 1) // 2 * is_padded for reach in reaches)
    extra = draw.randrange(stride) if transposed else 0
    sides = zip(image, reaches, padding, strict=True)
    if transposed:
        result = tuple((side - 1) * stride - 2 * pad + reach + extra for side, reach, pad in sides)
    else:
        result = tuple(max((side + 2 * pad - reach) // stride + 1, 0) for side, reach, pad in sides)

    settings = {"stride": stride, "padding": _argument(padding), "output_padding": extra, "dilation": dilation}
    settings |= {"groups": groups, "bias": draw.random() < 0.7}
    defaults = {"stride": 1, "padding": 0, "output_padding": 0, "dilation": 1, "groups": 1, "bias": True}
    keywords = "".join(f", {name}={value}" for name, value in settings.items() if value != defaults[name])
    module = f"nn.Conv{'Transpose' * transposed}{rank}d({inputs}, {outputs}, {_argument(taps)}{keywords})"
    pixels = math.prod(image if transposed else result)
    multiplications = batch * pixels * math.prod(taps) * inputs * outputs // groups
    return Layer(module, "self.layer(x)", ((batch, inputs, *image),), (batch, outputs, *result), multiplications, rank)


def _linear(draw: random.Random) -> Layer:
    inputs, outputs = _size(draw, _FEATURES), _size(draw, _FEATURES)
    if draw.random() < 0.5:
        rows: Shape = (_size(draw, (8, 32, 128, 256, 512, 1024, 4096)),)
    else:
        rows = (_size(draw, (1, 2, 4, 8, 16)), _size(draw, (32, 64, 128, 197, 256, 512)))
    module = f"nn.Linear({inputs}, {outputs}{'' if draw.random() < 0.8 else ', bias=False'})"
    return Layer(module, "self.layer(x)", ((*rows, inputs),), (*rows, outputs), math.prod(rows) * inputs * outputs)


def _batched_product(draw: random.Random) -> Layer:
    batch = _size(draw, (2, 4, 8, 16, 32, 64))
    rows, columns, depth = (_size(draw, (32, 64, 128, 256, 512, 1024)) for _ in range(3))
    right, operand = ((batch, depth, columns), "y") if draw.random() < 0.5 else ((batch, columns, depth), "y.mT")
    call = f"x @ {operand} / {depth**0.5:.3g}"  # so that the result is about as large as the operands
    return Layer(None, call, ((batch, rows, depth), right), (batch, rows, columns), batch * rows * columns * depth)


# Each kind of layer, with how often it is drawn. No name has an underscore, since one ends it in a program's name.
LAYERS: dict[str, tuple[int, Callable[[random.Random], Layer]]] = {
    "conv1d": (2, partial(_convolution, rank=1)),
    "conv2d": (5, partial(_convolution, rank=2)),
    "conv3d": (2, partial(_convolution, rank=3)),
    "depthwise1d": (1, partial(_convolution, rank=1, depthwise=True)),
    "depthwise2d": (2, partial(_convolution, rank=2, depthwise=True)),
    "transposed1d": (1, partial(_convolution, rank=1, transposed=True)),
    "transposed2d": (2, partial(_convolution, rank=2, transposed=True)),
    "transposed3d": (2, partial(_convolution, rank=3, transposed=True)),
    "linear": (6, _linear),
    "bmm": (1, _batched_product),
}
