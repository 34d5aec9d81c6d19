"""Picks the fastest of a kernel's configurations by timing them on its first real arguments, and remembers it."""

from __future__ import annotations

import json
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from refcompiler.backends import store
from refcompiler.backends.triton.spec import Config

_REPEATS = 15
_FILLER_BYTES = 128 << 20  # more than the last-level cache of an A100 or an H100


def recall(cache: Path | None, name: str, configs: Sequence[Config]) -> Config | None:
    config = json.loads(store.read(cache, name) or "null")
    return config if config in configs else None


def remember(cache: Path | None, name: str, config: Config) -> None:
    store.add(cache, name, json.dumps(config).encode())


def stand_in(tensor: torch.Tensor) -> tuple[torch.UntypedStorage, int]:
    """A copy of the memory behind a tensor, and the tensor's address in it. Trial runs write there."""
    storage = tensor.untyped_storage()
    copy = storage.clone()
    return copy, copy.data_ptr() + tensor.data_ptr() - storage.data_ptr()


def seconds(trial: Callable[[], object], runtime: Any, device: torch.device) -> float:
    """By the device's own clock. `runtime` is torch.cuda or torch.xpu."""
    # Clearing this before each run empties the cache, and keeps the device busy while the host queues the run.
    filler = torch.empty(_FILLER_BYTES, dtype=torch.uint8, device=device)
    with runtime.device(device.index):
        trial()
        events = [(runtime.Event(enable_timing=True), runtime.Event(enable_timing=True)) for _ in range(_REPEATS)]
        for start, end in events:
            filler.zero_()
            start.record()
            trial()
            end.record()
        runtime.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events) / 1000
