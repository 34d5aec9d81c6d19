"""The gradients of a captured graph as a function of its inputs, which can itself be captured and differentiated.

For example:

    def f(x): return x.sin()      ->      def gradients(x, g): return torch.autograd.grad(f(x), x, g, create_graph=True)

It starts from the captured graph because an ATen graph has forgotten custom backwards, hooks and `no_grad`.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.capture.regions import inline_regions
from refcompiler.ir.program import flat


class Derivative:
    """`compile_function(fn, dynamic)` compiles a function as a whole. `key` is the captured graph's in the cache."""

    def __init__(
        self,
        captured: Callable[[], fx.GraphModule],
        ambient: Mapping[str, Any],
        convention: internals.Convention,
        compile_function: Callable[[Callable[..., Any], bool], Callable[..., Any]],
        key: str | None,
    ) -> None:
        self._captured, self._ambient, self._convention = captured, ambient, convention
        self._compile, self._key = compile_function, key
        self._compiled: dict[object, Callable[..., Any]] = {}
        self._failures: dict[object, Exception] = {}

    def __call__(self, wanted: tuple[int, ...], known: tuple[str, ...], *args: Any, compiled: bool) -> Sequence[Any]:
        if not compiled:
            return self._gradients(wanted, known)(*args)
        if (variant := (wanted, known)) not in self._failures:
            try:
                if variant not in self._compiled:
                    self._compiled[variant] = self._compile_gradients(wanted, known)
                return self._compiled[variant](*args)
            except (internals.TracingError, internals.Underivable) as error:
                self._failures[variant] = error.with_traceback(None)
        raise internals.Underivable from self._failures[variant]

    def _compile_gradients(self, wanted: tuple[int, ...], known: tuple[str, ...]) -> Callable[..., Any]:
        gradients: Any = torch.compiler.allow_in_graph(self._gradients(wanted, known))
        gradients.refcompiler_key = self._key and (self._key, wanted, known)

        def derivative(*args: Any) -> Any:
            return gradients(*args)

        # Dynamo keeps what it has compiled with a function's code, so each derivative gets a copy.
        own = types.FunctionType(derivative.__code__.replace(), globals(), closure=derivative.__closure__)
        traced = flat([node.meta.get("example_value", 0) for node in self._captured().graph.nodes])
        return self._compile(own, not all(map(internals.is_static, traced)))

    def _gradients(self, wanted: tuple[int, ...], known: tuple[str, ...]) -> Callable[..., Sequence[Any]]:
        graph, convention, ambient = internals.copy_of_graph(self._captured()), self._convention, self._ambient
        inline_regions(graph)
        if torch.is_grad_enabled():
            internals.record_custom_backwards(graph)
        count = convention.input_count
        written = convention.written(count)

        def gradients(*args: Any) -> Sequence[Any]:
            records = torch.is_grad_enabled()
            values, given_tangents = dict(zip(known, args[count:], strict=False)), args[count + len(known) :]
            with internals.outside_vmap(), torch.enable_grad():
                # One input may have been computed from another, and that path is not ours to follow.
                inputs = [x.view_as(x) if k in wanted else x for k, x in enumerate(args[:count])]
                scratch = [x.clone() if k in written else x for k, x in enumerate(inputs)]
                with internals.in_ambient_state(ambient):
                    results = convention.results_of(scratch, internals.run_node_by_node(graph, scratch, values))
            pairs = zip((results[k] for k in convention.with_tangents), given_tangents, strict=True)
            live = [(x, tangent) for x, tangent in pairs if x.requires_grad]
            outputs, tangents = [x for x, _ in live], [tangent for _, tangent in live]
            sources = [inputs[k] for k in wanted]
            return torch.autograd.grad(outputs, sources, tangents, create_graph=records, allow_unused=True)

        return gradients
