"""Runs a whole plan by its regions, and cuts it anew when a library call in one turns out to wait for the device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from refcompiler.ir.plan import Plan
from refcompiler.runtime.graphs import regions
from refcompiler.runtime.graphs.tree import RegionRunner, Tree
from refcompiler.torch_internals import Boxed


class GraphedPlan:
    def __init__(self, plan: Plan, tree_at: Callable[[torch.device], Tree | None], link: Callable[..., Boxed]) -> None:
        self._plan, self._tree_at, self._link = plan, tree_at, link
        self._waiting: set[str] = set()
        self._cut()

    def _cut(self) -> None:
        self._known = len(self._waiting)
        self.split = regions.split(self._plan, lambda where: self._tree_at(where) is not None, self._waiting)
        self.runners = {
            region.op: RegionRunner(region, tree, self._link, self._waiting)
            for region in self.split.regions
            if (tree := self._tree_at(region.device))
        }
        self._run = self._link(self.split.plan, callees={**self.runners, regions.PACK: lambda *args: list(args)})

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        results = self._run(args)
        if len(self._waiting) != self._known:
            self._cut()
        return results
