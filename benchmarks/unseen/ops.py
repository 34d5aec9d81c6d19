"""Draws the ops that follow a program's layer: activations, norms, pools, softmax, reductions and scaling.

Some chains have a constant result, as the sum of a softmax has, and then no check could tell a wrong kernel from a
right one. So the chain keeps note of what its values are like, and draws no op that would erase them.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field

from benchmarks.unseen.layers import Shape

_FEWEST_REDUCED = 4  # a norm or a softmax over fewer elements has next to no gradient

_ACTIVATIONS = {
    "relu": "F.relu(x)",
    "leakyrelu": "F.leaky_relu(x, 0.1)",
    "gelu": "F.gelu(x)",
    "tanhgelu": 'F.gelu(x, approximate="tanh")',
    "silu": "F.silu(x)",
    "swish": "x * torch.sigmoid(x)",
    "mish": "F.mish(x)",
    "elu": "F.elu(x)",
    "hardswish": "F.hardswish(x)",
    "softplus": "F.softplus(x)",
    "sigmoid": "torch.sigmoid(x)",
    "tanh": "torch.tanh(x)",
    "clamp": "torch.clamp(x, -1.0, 6.0)",
}


@dataclass
class Chain:
    """A program as far as it has been drawn. Its last value is called x."""

    shape: Shape
    spatial: int  # as for a Layer
    members: dict[str, str] = field(default_factory=dict)  # what `__init__` assigns
    lines: list[str] = field(default_factory=list)
    has_fixed_sums: bool = False  # since a norm or a softmax, so that a mean might be the same for any input
    is_large: bool = False  # since a sum, so that an activation would be flat
    is_narrow: bool = False  # since a softmax or a minimum, whose values are alike, and may all be negative

    @property
    def channel_axis(self) -> int:
        return 1 if self.spatial else -1

    @property
    def channels(self) -> int:
        return self.shape[self.channel_axis]

    @property
    def sides(self) -> Shape:
        return self.shape[len(self.shape) - self.spatial :]

    def member(self, kind: str, value: str) -> str:
        name = f"{kind}{len(self.lines) + 1}"
        self.members[name] = value
        return f"self.{name}"

    def then(self, expression: str) -> None:
        self.lines.append(f"x = {expression}")


# Each of these adds an op to the chain and returns its name, or adds nothing and returns None if none fits there.


def _activation(draw: random.Random, chain: Chain) -> str | None:
    name = draw.choice([*_ACTIVATIONS, "relu", "relu", "gelu"])
    if chain.is_large or chain.is_narrow or any(_ACTIVATIONS[name] in line for line in chain.lines):
        return None
    chain.then(_ACTIVATIONS[name])
    return name


def _norm(draw: random.Random, chain: Chain) -> str | None:
    channels, pixels, width = chain.channels, math.prod(chain.sides), chain.shape[-1]
    groups = draw.choice([count for count in (1, 2, 3, 4, 8, 16, 32) if channels % count == 0])
    has_channels_second = chain.spatial or len(chain.shape) == 2
    # Each with the number of elements that it normalizes together, which is 0 where it cannot be used.
    norms = {
        "batchnorm": (
            f"nn.BatchNorm{chain.spatial or 1}d({channels})",
            chain.shape[0] * pixels if has_channels_second else 0,
        ),
        "groupnorm": (f"nn.GroupNorm({groups}, {channels})", channels // groups * pixels if has_channels_second else 0),
        "instancenorm": (f"nn.InstanceNorm{chain.spatial}d({channels})", pixels),
        "layernorm": (f"nn.LayerNorm({width})", width),
        "rmsnorm": (f"nn.RMSNorm({width})", 0 if chain.spatial else width),
    }
    name = draw.choice([*norms, "batchnorm", "groupnorm"])
    module, count = norms[name]
    if count < _FEWEST_REDUCED or chain.has_fixed_sums or chain.is_narrow:
        return None
    chain.then(f"{chain.member('norm', module)}(x)")
    chain.has_fixed_sums, chain.is_large = True, False
    return name


def _pool(draw: random.Random, chain: Chain) -> str | None:
    name = draw.choice(("maxpool", "maxpool", "avgpool", "globalpool"))
    window, stride, padding = draw.choice(((2, 2, 0), (2, 2, 0), (3, 2, 1), (3, 3, 0), (4, 4, 0)))
    if not chain.spatial or min(chain.sides) < window or (name == "globalpool" and chain.has_fixed_sums):
        return None
    if name == "globalpool":
        sides = (1,) * chain.spatial
        chain.then(f"F.adaptive_avg_pool{chain.spatial}d(x, 1)")
    else:
        sides = tuple((side + 2 * padding - window) // stride + 1 for side in chain.sides)
        settings = f", stride={stride}, padding={padding}" if padding else ""
        chain.then(f"F.{name[:3]}_pool{chain.spatial}d(x, {window}{settings})")
    chain.shape = (*chain.shape[:2], *sides)
    return name


def _softmax(draw: random.Random, chain: Chain) -> str | None:
    axis = draw.choice((chain.channel_axis, chain.channel_axis, -1))
    if chain.shape[axis] < _FEWEST_REDUCED or chain.is_large or chain.is_narrow:
        return None
    name = draw.choice(("softmax", "softmax", "log_softmax"))
    chain.then(f"F.{name}(x, dim={axis})")
    chain.has_fixed_sums = chain.is_narrow = True
    return name.replace("_", "")


def _reduction(draw: random.Random, chain: Chain) -> str | None:
    rank = len(chain.shape)
    positions = tuple(range(2, rank)) if chain.spatial else (1,)
    axes = draw.choice(((chain.channel_axis % rank,), positions))
    name = draw.choice(("sum", "mean", "amax", "amin", "logsumexp"))
    if math.prod(chain.shape[axis] for axis in axes) < _FEWEST_REDUCED:
        return None
    if chain.has_fixed_sums and name in ("sum", "mean", "logsumexp"):
        return None
    if name == "amin" and chain.lines:  # after a ReLU, say, the least of many values is always the same
        return None
    chain.then(f"torch.{name}(x, dim={axes[0] if len(axes) == 1 else axes}, keepdim=True)")
    chain.shape = tuple(1 if axis in axes else size for axis, size in enumerate(chain.shape))
    chain.is_large |= name in ("sum", "logsumexp")
    chain.is_narrow |= name == "amin"
    return name


def _scaling(draw: random.Random, chain: Chain) -> str | None:
    number, for_each_channel = draw.choice((0.25, 0.5, 1.5, 2.0)), (chain.channels, *(1,) * chain.spatial)
    name = draw.choice(("mul", "div", "add", "scale", "bias"))
    if name == "scale":
        chain.then(f"x * {chain.member('scale', f'nn.Parameter(torch.rand({for_each_channel}) + 0.5)')}")
    elif name == "bias":
        chain.then(f"x + {chain.member('bias', f'nn.Parameter(torch.rand({for_each_channel}))')}")
    else:
        sign = {"mul": "*", "div": "/", "add": "+"}[name]
        chain.then(f"x {sign} {number}")
    return name


# Each kind of op, with how often it is drawn.
OPS: dict[Callable[[random.Random, Chain], str | None], int] = {
    _activation: 6,
    _norm: 3,
    _pool: 3,
    _softmax: 1,
    _reduction: 2,
    _scaling: 3,
}
