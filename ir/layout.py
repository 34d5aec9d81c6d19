"""Where a tensor's elements lie in memory, in plain numbers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy
import torch

from refcompiler.ir import index as ix


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, x: torch.Tensor) -> Self:
        return cls(tuple(x.shape), x.stride(), x.dtype)

    @classmethod
    def at(cls, sizes: Mapping[Any, int], shape: ix.Shape, strides: ix.Shape, dtype: torch.dtype) -> Self:
        """With those sizes for the symbols."""
        return cls(tuple(ix.estimate(x, sizes) for x in shape), tuple(ix.estimate(x, sizes) for x in strides), dtype)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> int:
        """How many elements lie between the first and the last, with any gaps."""
        return self.numel and 1 + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))

    @property
    def nbytes(self) -> int:
        return self.extent * self.dtype.itemsize

    @property
    def overlaps(self) -> bool:
        """Whether two elements lie at one address."""
        dims = sorted((stride, size) for size, stride in zip(self.shape, self.strides, strict=True) if size != 1)
        reach = itertools.accumulate((stride * (size - 1) for stride, size in dims), initial=0)
        if 0 in self.shape or all(stride > last for (stride, _), last in zip(dims, reach, strict=False)):
            return False
        offsets = (numpy.arange(size) * stride for stride, size in dims)
        return self.numel > self.extent or self.numel > len(numpy.unique(sum(numpy.ix_(*offsets))))

    @property
    def order(self) -> list[int]:
        """The dimensions from slowest to fastest."""
        return sorted(range(len(self.shape)), key=lambda dim: (-self.strides[dim], self.shape[dim] == 1))
