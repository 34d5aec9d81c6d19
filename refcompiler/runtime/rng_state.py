"""A snapshot of the random number generators, for running something again from the same start."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from refcompiler.ir.program import flat


class RngState:
    """The state, as it is now, of some generators and, unless `only` those, of the CPU's and any accelerator's."""

    def __init__(self, generators: Sequence[torch.Generator] = (), only: bool = False) -> None:
        self._about, self._states = (generators, only), [(each.set_state, each.get_state()) for each in generators]
        if not only:
            accelerator = torch.accelerator.current_accelerator(check_available=True)
            module: Any = accelerator and torch.get_device_module(accelerator)
            self._states.append((torch.set_rng_state, torch.get_rng_state()))  # type: ignore[arg-type]
            if getattr(module, "is_initialized", bool)() and hasattr(module, "get_rng_state_all"):
                self._states.append((module.set_rng_state_all, module.get_rng_state_all()))

    def is_at(self, other: RngState) -> bool:
        own, others = (flat([state for _, state in each._states]) for each in (self, other))
        return all(map(torch.equal, own, others))

    def rewind(self) -> None:
        for restore, state in self._states:
            restore(state)

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        """Draws the same numbers once more, and leaves the generators as it found them."""
        now = RngState(*self._about)
        self.rewind()
        try:
            yield
        finally:
            now.rewind()
