"""Capture: Dynamo turns Python into FX graphs, and hands each to a Backend.

For example:

    def f(x): return x.relu() + 1      ->      %relu = x.relu(); %add = relu + 1
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.backends import registry
from refcompiler.capture.callables import original_of
from refcompiler.capture.encoder import zero_padded_positions
from refcompiler.capture.flex import mend_flex_attention
from refcompiler.capture.origins import failure, origin_of
from refcompiler.capture.regions import refuse_mistraced_autocast
from refcompiler.ir.errors import RefcompilerError
from refcompiler.ir.program import flat
from refcompiler.optimizers.step import Stepper, stock_optimizer
from refcompiler.options import Options

log = logging.getLogger("refcompiler")


class Backend:
    """Dynamo reuses what one backend compiled for any that equals it."""

    __name__ = "refcompiler"

    def __init__(self, options: Options, compile_graph: Callable[..., Any], observe: object = None) -> None:
        self.options, self._compile, self._observer = options, compile_graph, observe
        self._devices_seen: set[torch.device] = set()
        self._checked_device = options.device is None or options.absent
        if options.device not in (None, registry.HOST):
            # Dynamo enters this around each call. One graph cannot tell: the next may be the one that uses the device.
            self.backend_ctx_ctor = self._around_call

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Backend) and (self.options, self._observer) == (other.options, other._observer)

    def __hash__(self) -> int:
        return hash(self.options)

    @property
    def watches_calls(self) -> bool:
        """Until it has seen a graph, it needs Dynamo's own wrapper, which enters `_around_call`."""
        return not self._checked_device

    def __call__(self, captured: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        internals.note_graph(captured)
        internals.guard_choice_of_attention(captured)
        internals.guard_methods_used_as_functions()
        traced = [inputs, [node.meta.get("example_value") for node in captured.graph.nodes]]
        self._devices_seen.update(x.device for x in flat(traced) if isinstance(x, torch.Tensor))
        try:
            if not internals.tracing_is_autocast_aware():
                refuse_mistraced_autocast(
                    captured, {x.device.type for x in flat(inputs) if isinstance(x, torch.Tensor)}
                )
            zero_padded_positions(captured)
            mend_flex_attention(captured)
            compiled = self._compile(captured, inputs, self.options, self._observer)
        except RefcompilerError as error:
            raise internals.as_backend_failure(error, self) from error.__cause__
        internals.guard_global_hooks()
        internals.drop_guard_on_saved_tensor_hooks(captured)
        internals.lighten_guards(captured, inputs)
        if not hasattr(self, "backend_ctx_ctor"):
            self.warn_if_device_unused()
        return compiled

    @contextlib.contextmanager
    def _around_call(self) -> Iterator[None]:
        yield
        if not self._checked_device:
            self.warn_if_device_unused()

    def warn_if_device_unused(self) -> None:
        options, seen = self.options, self._devices_seen
        if self._checked_device or not seen:
            return
        self._checked_device = True
        name, index = (registry.HOST, None) if options.emulate else (options.device, options.device_index)
        if not any(where.type == name and index in (None, where.index or 0) for where in seen):
            log.warning(
                "this call was compiled for %s but never touches it: its tensors are on %s, and are never moved",
                name if index is None else f"{name}:{index}",
                ", ".join(sorted(map(str, seen))),
            )


def capture(fn: Any, backend: Callable[..., Any], dynamic: bool | None, fullgraph: bool) -> Any:
    original = original_of(fn)

    def trace(fn: Any) -> Any:
        settings: dict[str, Any] = {"dynamic": dynamic, "fullgraph": fullgraph, "explain": _untraceable_backward}
        return internals.optimize(backend, fn, **settings, step=stepper.step_of)

    stepper = Stepper(backend, backend.options, trace)  # type: ignore[attr-defined]
    return stepper.bound_to(optimizer) if (optimizer := stock_optimizer(original)) else trace(original)


def _untraceable_backward(node: fx.Node | None, error: Exception) -> Exception:
    cause = NotImplementedError("compiled autograd cannot take a saved tensor that is sparse") if node else error
    return failure("capture", origin_of(node) if node else None, cause)
