"""Random programs whose sizes and layouts reach each way of tiling a Triton kernel. They are emulated.

The other generators keep their tensors small, where one block holds everything.
"""

import math
import random

import torch

from tests.harness import Target

_SIZES = [2, 3, 4, 7, 8, 12, 20, 33, 48, 64, 96, 130, 197, 256, 300, 640, 768, 1001, 1280, 2304, 5120, 9001, 17000]
_MOST_ELEMENTS = 1 << 21


def _laid_out(draw, shape, dtype):
    """Small whole numbers, so that most sums are exact in any order."""
    order = draw.sample(range(len(shape)), len(shape)) if draw.random() < 0.35 else list(range(len(shape)))
    step = draw.choice([1, 1, 1, 2])
    stored = [shape[dim] for dim in order]
    x = torch.randint(-2, 3, (*stored[:-1], stored[-1] * step)).to(dtype)[..., ::step]
    return x.permute([order.index(dim) for dim in range(len(shape))])


def program(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    while math.prod(shape := draw.choices(_SIZES, k=draw.randint(2, 4))) > _MOST_ELEMENTS:
        pass
    dtype, dim = draw.choice([torch.float32, torch.float32, torch.bfloat16]), draw.randrange(len(shape))
    dims = sorted(draw.sample(range(len(shape)), draw.randint(1, len(shape) - 1)))
    x, y = _laid_out(draw, shape, dtype), _laid_out(draw, [draw.choice([1, n, n]) for n in shape], dtype)
    at = torch.randint(shape[dim], (shape[dim],))
    functions = [
        lambda x, y, at: (x * y).contiguous(),
        lambda x, y, at: torch.cat([x.roll(1, dim), x + y], dim),
        lambda x, y, at: x.index_select(dim, at) + y,
        lambda x, y, at: x.float().index_add(dim, at, (x * y).float()),
        lambda x, y, at: x.float().index_reduce(dim, at, (x + y).float(), "amax", include_self=False),
        lambda x, y, at: ((x * y).float().sum(dims), x.max(dim)),
        lambda x, y, at: x.index_select(dim, at).float().sum(dims),
        lambda x, y, at: (x + y).float().softmax(dim),
        lambda x, y, at: (x.float() - x.float().mean(dims, keepdim=True), (x + y).float().var(dims)),
        lambda x, y, at: (x * x.amax(-1, keepdim=True), (x * y).float().flatten(0, -2).sum(0)),
        lambda x, y, at: (x + y).float().cumsum(dim),
    ]
    return draw.choice(functions), (x, y, at), draw.random() < 0.2


def check(seed):
    fn, arguments, dynamic = program(seed)
    torch.compiler.reset()
    try:
        Target("xpu" if seed % 4 == 3 else "cuda", True).check(fn, *arguments, tolerance=1e-5, dynamic=dynamic)
    except Exception as error:
        raise AssertionError(f"tilings, seed {seed}: {error}") from error
    return "agreed"
