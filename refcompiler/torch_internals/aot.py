"""AOTAutograd: tracing a captured graph to ATen ops, and cutting it into a forward and a backward graph."""

from __future__ import annotations

import dataclasses
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
import torch._functorch.config
from torch import fx
from torch._decomp import get_decompositions
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.utils import counters, flatten_graph_inputs
from torch._functorch import partitioners
from torch._functorch.aot_autograd import aot_module_simplified
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import traceback as fx_traceback
from torch.fx.experimental.symbolic_shapes import PropagateUnbackedSymInts
from torch.utils._python_dispatch import _disable_current_modes

from refcompiler.torch_internals.dynamo import not_traced
from refcompiler.torch_internals.runtime import Boxed

stock_decompositions = get_decompositions

_SETTINGS = {
    "cse": False,  # PyTorch's pass imports Inductor, and we have our own
    "backward_pass_autocast": "off",  # autocast applies to the forward alone, as in eager
    "graphsafe_rng_functionalization": False,  # a checkpoint replays its draws in one way on every device
    "donated_buffer": False,  # we never overwrite a saved tensor, so `retain_graph` stays allowed
}


def trace_to_aten(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    compile_graph: Callable[[fx.GraphModule, str], Boxed],
    partition: Callable[..., Any],
    decompositions: Mapping[Any, Callable[..., Any]],
) -> Callable[..., Any]:
    """Runs AOTAutograd. `compile_graph` gets each graph that results, and "inference", "forward" or "backward"."""

    def compiler(role: str) -> Any:
        def compile_boxed(graph: fx.GraphModule, _: Sequence[Any]) -> Boxed:
            with unset_fake_temporarily(), _disable_current_modes():
                run: Any = compile_graph(graph, role)
            # A backward runs outside the call that Dynamo has been told to leave alone.
            run = not_traced(run) if role == "backward" else run
            run._boxed_call = True
            return run

        return not_traced(_once(compile_boxed) if role == "backward" else compile_boxed)

    def trace(module: Any, inputs: Sequence[Any]) -> Callable[..., Any]:
        # Where DDP has split a graph, this count tells it to ask each part for the layout of its outputs.
        counters["aot_autograd"]["total"] += 1
        # PyTorch 2.11 leaves this unset, and a compiled function in another thread then thinks that FX is tracing it.
        compiling = mock.patch.object(torch.compiler, "_is_compiling_flag", True)
        with torch._functorch.config.patch(_SETTINGS), compiling:
            return aot_module_simplified(
                module,
                inputs,
                fw_compiler=compiler("forward"),
                bw_compiler=compiler("backward"),
                inference_compiler=compiler("inference"),
                partition_fn=partition,
                decompositions=dict(decompositions),
                keep_inference_input_mutations=True,
            )

    if any(isinstance(x, list | tuple | dict) for x in inputs):  # compiled autograd passes lists
        return flatten_graph_inputs(module, inputs, lambda wrapper, flat: trace(_node_by_node(wrapper), flat))
    return trace(module, inputs)


def _once(compile_backward: Callable[..., Boxed]) -> Callable[..., Boxed]:
    """A backward compiles in each thread that reaches it first, and outside Dynamo's lock, which interning needs."""
    compiled: list[Boxed] = []

    def compile_once(*args: Any) -> Boxed:
        with compile_lock:
            if not compiled:
                compiled.append(compile_backward(*args))
        return compiled[0]

    return compile_once


def _node_by_node(wrapper: Any) -> Any:
    """AOTAutograd would call a wrapped graph as plain Python, which loses the source of each node."""

    def forward(*flat: Any) -> Any:
        with fx_traceback.preserve_node_meta():
            return PropagateUnbackedSymInts(wrapper.gm).run(*wrapper.unflatten_fn(list(flat)))

    wrapper.forward = forward
    return wrapper


def min_cut_partition(
    joint: fx.GraphModule, inputs: Any, fusible: Collection[Any], views: Collection[Any], **counts: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """PyTorch's cut knows only the ops that Inductor decomposes to, and would save all that our others touch."""
    known = partitioners.get_default_op_list()
    wider = dataclasses.replace(
        known,
        fusible_ops=known.fusible_ops | {*fusible, *views},
        view_ops=known.view_ops | set(views),
        recomputable_ops=known.recomputable_ops | set(views),
    )
    with mock.patch.object(partitioners, "get_default_op_list", lambda: wider):
        return partitioners.min_cut_rematerialization_partition(joint, inputs, **counts)


def input_number(node: fx.Node) -> int | None:
    """Which input of the captured graph an input of an ATen graph is."""
    description = node.meta.get("desc")
    return description.idx if type(description).__name__ == "PlainAOTInput" else None  # type: ignore[union-attr]


def inputs_updated_afterwards(forward: fx.Graph) -> list[fx.Node]:
    """The inputs whose new values a forward graph returns, for AOTAutograd to copy in where autograd can see it."""
    updated = [getattr(result, "mutated_input", None) for result in forward.output_node().meta.get("desc") or ()]
    return [node for node in forward.find_nodes(op="placeholder") if node.meta.get("desc", node) in updated]


def mutated_inputs(count: int) -> set[int]:
    """Which of its `count` inputs the graph that was traced last may write to."""
    metadata = getattr(TracingContext.try_get(), "fw_metadata", None)
    if metadata is None:
        return set(range(count))
    written = {k for k, info in enumerate(metadata.input_info) if info.mutates_data}
    # Once inputs have been merged or unwrapped, the numbers are no longer the caller's.
    return written if not written or len(metadata.input_info) == count else set(range(count))


class TracingLog:
    """Follows AOTAutograd while it is entered, to say afterwards where tracing failed."""

    def __init__(self) -> None:
        self._last_derivative: tuple[str, str] | None = None
        self._set_stack_trace = fx_traceback.set_stack_trace
        self._patch = mock.patch.object(fx_traceback, "set_stack_trace", self._record)

    def __enter__(self) -> None:
        self._patch.start()

    def __exit__(self, *_: object) -> None:
        self._patch.stop()

    def _record(self, stack: list[str], *args: Any, **kwargs: Any) -> None:
        # AOTAutograd calls this before each autograd node runs, with the lines of its forward op.
        if (node := torch._C._current_autograd_node()) is not None:
            self._last_derivative = node.name(), "".join(stack)
        self._set_stack_trace(stack, *args, **kwargs)

    def failed_in(self, error: BaseException) -> fx.Node | tuple[str, str] | None:
        """A node of the captured graph, or an autograd node's name and stack trace."""
        for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
            if frame.f_code.co_name == "_engine_run_backward":
                return self._last_derivative
            if frame.f_code.co_name == "run_node" and isinstance(node := frame.f_locals.get("n"), fx.Node):
                return node
        return None
