"""Draws a program from a seed: one layer and two to five ops after it, as the text of a Python file."""

import math
import random
from typing import NamedTuple

from benchmarks.unseen.layers import LAYERS, Layer
from benchmarks.unseen.ops import OPS, Chain

# A step then takes from about a millisecond to a tenth of a second on a few cores.
_MULTIPLICATIONS = range(2 * 10**7, 2 * 10**9)
_MOST_ELEMENTS = 1 << 23  # of any one tensor

_FILE = '''"""The program that the benchmark draws from seed {seed}."""

import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
{members}
    def forward(self, {parameters}):
{lines}        return x


def get_init_inputs():
    return []


def get_inputs():
    return [{inputs}]
'''


class Drawn(NamedTuple):
    name: str  # it starts with the seed and the kind, as in 0007_conv2d_relu_maxpool
    text: str


def draw_program(seed: int) -> Drawn:
    draw = random.Random(f"program {seed}")
    # The kind comes first, so that those whose sizes seldom fit are no rarer for it.
    (kind,) = draw.choices(list(LAYERS), [weight for weight, _ in LAYERS.values()])
    while not _fits(layer := LAYERS[kind][1](draw)):
        pass
    chain, names, count = Chain(layer.result, layer.spatial), [], draw.randint(2, 5)
    while len(names) < count:
        (add_op,) = draw.choices(list(OPS), list(OPS.values()))
        if name := add_op(draw, chain):
            names.append(name)

    # Some layers stand first in a network, and in training the others pass a gradient on.
    settings = ", requires_grad=True" if layer.module is None or draw.random() < 0.5 else ""
    is_channels_last = layer.spatial == 2 and draw.random() < 0.15
    layout = ".to(memory_format=torch.channels_last)" * is_channels_last
    members = ({"layer": layer.module} if layer.module else {}) | chain.members
    text = _FILE.format(
        seed=seed,
        members="".join(f"        self.{name} = {value}\n" for name, value in members.items()),
        parameters=", ".join("xy"[: len(layer.inputs)]),
        lines="".join(f"        {line}\n" for line in (f"x = {layer.call}", *chain.lines)),
        inputs=", ".join(f"torch.randn({shape}{settings}){layout}" for shape in layer.inputs),
    )
    return Drawn("_".join([f"{seed:04}", kind, *names]), text)


def _fits(layer: Layer) -> bool:
    sizes = [math.prod(shape) for shape in (*layer.inputs, layer.result)]
    return layer.multiplications in _MULTIPLICATIONS and all(0 < size <= _MOST_ELEMENTS for size in sizes)
