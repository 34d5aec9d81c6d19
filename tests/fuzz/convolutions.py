"""Random convolutions of every kind, alone or a few in a row, with what follows them and with gradients.

They are judged as those of products.py are. The cost model would leave sizes this small to the library, or always take
the same way. So a program mostly takes a way at random.
"""

import contextlib
import math
import random
from unittest import mock

import torch

import refcompiler
from refcompiler.schedule.costs import Estimator
from tests.fuzz.generator import AGREES, UPSTREAM
from tests.fuzz.products import ProductProgram, compare, observe
from tests.small_matrices import counted_as_wide


class ConvolutionProgram(ProductProgram):
    """The image's last side is "M", which a later call makes longer."""

    def __init__(self, seed):
        self.seed, self.random = seed, random.Random(seed)
        self.lines, self.inputs, self.outputs = [], {}, ["y"]
        self.dtype = self.pick(*[torch.float32] * 5, *[torch.bfloat16] * 2, torch.float16, torch.float64)
        self.trains, self.dynamic, self.is_wide = self.chance(0.6), self.chance(0.15), self.chance(0.3)
        self.emulate, self.is_rigged = self.dtype == torch.float16 and self.chance(0.6), self.chance(0.9)
        self.rank, self.channels = self.pick(1, 2, 2, 2, 3), self.pick(1, 2, 3, 4, 6, 8, 12, 16, 17, 24, 40)
        sides = (1, 2, 5, 7, 8, 9, 13, 16, 21, 34, 67)[: 4 if self.emulate else 14 - 3 * self.rank]
        self.sides = [self.pick(*sides) for _ in range(self.rank)]
        self.sizes, self.has_ones = {"M": self.sides[-1]}, 1 in (self.channels, *self.sides)
        image = self.new("x", (self.pick(1, 2, 3, 4), self.channels, *self.sides[:-1], "M"))
        if self.chance(0.3):
            self.inputs[image] = self.inputs[image]._replace(order=[0, *range(2, self.rank + 2), 1], padding=0)
        self.add(f"y = {image}{self.pick('', '', '.tanh()', ' * 2')}")
        for _ in range(1 if self.emulate else self.pick(1, 1, 1, 2, 3)):
            self.convolution()
            self.add(*self.pick([], ["y = y.tanh()"], ["y = y * y.sigmoid()"]))
            self.outputs += [f"kept{len(self.lines)}"] * self.chance(0.1)
            self.add(f"kept{len(self.lines)} = y")
        self.add(*self.ending())
        body = "".join(f"    {line}\n" for line in self.lines)
        self.source = f"def program({', '.join(self.inputs)}):\n{body}    return [{', '.join(self.outputs)}]\n"
        # PyTorch's kernels disagree on whether an infinite weight meets the zeros around the image. So only a pixel is.
        self.extreme, self.pixel = None, self.pick(math.nan, math.inf) if self.chance(0.15) else None

    def arguments(self, call):
        image, *others = super().arguments(call)
        if self.pixel is not None and not self.trains:
            image[tuple(map(random.Random(self.seed).randrange, image.shape))] = self.pixel
        return [image, *others]

    def convolution(self):
        divisors = [k for k in range(1, self.channels + 1) if self.channels % k == 0]
        groups, is_transposed = self.pick(1, 1, 1, self.channels, self.pick(*divisors)), self.chance(0.35)
        made = self.pick(1, 1, 2, 3) if groups > 4 else self.pick(1, 2, 3, 5, 8, 11, 16, 19, 33)
        width, self.channels = self.channels // groups, made * groups
        size, stride, pad, dilation, extra, self.sides = zip(
            *(self.along(x, is_transposed) for x in self.sides), strict=True
        )
        shape = (width * groups, made) if is_transposed else (self.channels, width)
        filters = self.new("w", (*shape, *size), scale=(width * math.prod(size)) ** -0.5)
        self.has_ones |= 1 in (self.channels, *self.sides)
        bias = self.new("b", (self.channels,)) if self.chance(0.6) else None
        settings = f"{stride}, {pad}, {dilation}, {is_transposed}, {extra}, {groups}"
        self.add(f"y = torch.convolution(y, {filters}, {bias}, {settings})")

    def along(self, side, is_transposed):
        """The geometry along one dimension, and the side of the result."""
        while True:
            size, stride = self.pick(*(1, 1, 2, 3, 3, 3, 4, 5, 7)[: 10 - self.rank]), self.pick(1, 1, 1, 2, 2, 3, 4)
            pad, dilation = self.pick(0, 0, 1, size // 2, size // 2, 3), self.pick(1, 1, 1, 2, 3)
            reach, extra = dilation * (size - 1) + 1, self.random.randrange(stride) * is_transposed
            result = (
                (side - 1) * stride + reach + extra - 2 * pad
                if is_transposed
                else (side + 2 * pad - reach) // stride + 1
            )
            if 1 <= result <= max(2 * side, 12):
                return size, stride, pad, dilation, extra, result

    def ending(self):
        pixels = tuple(range(2, self.rank + 2))
        pool = f"F.{self.pick('max', 'avg')}_pool{self.rank}d" if self.dtype.itemsize > 2 else None
        return self.pick(
            [],
            [],
            [f"y = y.mean({pixels})"],
            [f"y = y.{self.pick('softmax', 'logsumexp', 'sum')}(1)"],
            [f"y = {pool}(y, 2)"] if pool and min(self.sides) > 1 else [],
            [f"y = (y - y.mean({(0, *pixels)}, keepdim=True)).sin()"],
        )

    @contextlib.contextmanager
    def scheduling(self):
        ways, draw = Estimator.ways, random.Random(self.seed)

        def any_way(estimator, part):
            found = ways(estimator, part)
            return [way._replace(seconds=0) for way in draw.sample(found, len(found))]

        with (
            mock.patch.object(Estimator, "ways", any_way if self.is_rigged else ways),
            counted_as_wide(chains=False) if self.is_wide else contextlib.nullcontext(),
        ):
            yield


def check(seed):
    program = ConvolutionProgram(seed)
    torch.compiler.reset()
    where = {"device": "cuda", "emulate": True, "mode": "max-autotune-no-cudagraphs"} if program.emulate else {}
    compiled = refcompiler.compile(program.function(), dynamic=program.dynamic, fullgraph=True, **where)
    for call in range(1 + program.dynamic):
        try:
            want, exact = (observe(program, program.function(exact), call, exact) for exact in (False, True))
        except RuntimeError as error:
            assert "grad_weight must be contiguous" in str(error)  # eager's own fault, with some layouts of filters
            return UPSTREAM
        try:
            with program.scheduling():
                got = observe(program, compiled, call)
            # With a size of 1 an image has both layouts, and PyTorch's trace may go on with the other one than eager.
            compare(program, (got[0], want[1] if program.has_ones else got[1]), want, exact)
        except Exception as error:
            raise AssertionError(f"seed {seed} fails in call {call} with {program}\n{error}") from error
    return AGREES
