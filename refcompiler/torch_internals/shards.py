"""Sharded tensors: PyTorch's DTensor, of which each rank holds a part. Every function here takes plain tensors too."""

from __future__ import annotations

import sys
from typing import Any

import torch

__all__ = ["as_shard", "gathered", "is_sharded", "local_part", "local_parts", "sharded_like", "sharding_of"]


def _package() -> Any:
    """To import it would take a second, and until someone has, there is no such tensor."""
    return sys.modules.get("torch.distributed.tensor")


def is_sharded(x: object) -> bool:
    return isinstance(x, getattr(_package(), "DTensor", ()))


def local_part(x: Any) -> torch.Tensor:
    """If a collective is still bringing it, this waits."""
    if not is_sharded(x):
        return x
    local = x._local_tensor
    return local.trigger_wait() if type(local).__name__ == "AsyncCollectiveTensor" else local


def sharding_of(x: Any) -> Any:
    """Its mesh, its placements and its whole shape, as one value that can be hashed. None for a plain tensor."""
    return x._spec if is_sharded(x) else None


def local_parts(tensors: list[Any]) -> tuple[list[torch.Tensor], list[Any] | None]:
    """Each one's `local_part`, and each one's `sharding_of` unless all are plain."""
    if getattr(_package(), "DTensor", None) not in set(map(type, tensors)):
        return tensors, None
    return list(map(local_part, tensors)), list(map(sharding_of, tensors))


def as_shard(local: torch.Tensor, sharding: Any) -> torch.Tensor:
    """The inverse of `local_part`."""
    return local if sharding is None else _package().DTensor(local, sharding, requires_grad=False)


def sharded_like(x: Any, other: Any) -> torch.Tensor:
    if not is_sharded(x) or x.placements == other.placements:
        return x
    return x.redistribute(placements=other.placements)


def gathered(x: Any) -> torch.Tensor:
    """The same tensor, of which every rank holds all."""
    return x.redistribute(placements=[_package().Replicate()] * x.device_mesh.ndim) if is_sharded(x) else x
