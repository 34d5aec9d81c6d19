"""AOTAutograd: tracing a captured graph to ATen ops, and cutting it into a forward and a backward graph."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
import torch._functorch.config
from torch import fx
from torch._decomp import get_decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.utils import counters
from torch._functorch import partitioners
from torch._functorch._aot_autograd import collect_metadata_analysis
from torch._functorch._aot_autograd.graph_compile import _apply_tensorify_python_scalars
from torch._functorch._aot_autograd.schemas import MemoryFormatMeta
from torch._functorch.aot_autograd import aot_export_joint_with_descriptors
from torch._guards import TracingContext, detect_fake_mode
from torch._higher_order_ops.effects import _EffectType, _get_effect, _register_effectful_op
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.fx import traceback as fx_traceback
from torch.utils._python_dispatch import _disable_current_modes

from refcompiler.torch_internals.convention import Convention
from refcompiler.torch_internals.loops import LOOP
from refcompiler.torch_internals.miniature import is_row_major, layout_of

stock_decompositions = get_decompositions

TRAINING_BATCH_NORMS = (
    torch.ops.aten._native_batch_norm_legit_functional.default,
    torch.ops.aten._batch_norm_with_update_functional.default,
)

_SELDOM = (100_003, 20, 100)  # the garbage collector's thresholds
_FAKE_DISPATCH = FakeTensorMode.dispatch.__code__
_SETTINGS = {
    "cse": False,  # PyTorch's pass imports Inductor, and we have our own
    "backward_pass_autocast": "off",  # autocast applies to the forward alone, as in eager
    "functionalize_rng_ops": False,  # draws stay with PyTorch's generator
    "graphsafe_rng_functionalization": False,  # a checkpoint replays its draws in one way on every device
    "recompute_views": True,  # a saved view costs each call an object, and a recomputed one is only an index
}


class _WithDraws(set[Any]):
    """The ops that stay though their results are unused. A draw moves the generator, and a loop may hold one."""

    def __contains__(self, op: Any) -> bool:
        draws = isinstance(op, torch._ops.OpOverload) and torch.Tag.nondeterministic_seeded in op.tags
        return (draws and "attention" not in op.name()) or op is LOOP or super().__contains__(op)


@contextlib.contextmanager
def _ordinary_tangents() -> Iterator[None]:
    """A gradient is traced like its output. But those that arrive are never negated or conjugated lazily, and the
    strides of `unfold` would give several elements one address."""
    guess, coerce = MemoryFormatMeta.from_tensor, collect_metadata_analysis.coerce_tangent_and_suggest_memory_format

    def from_tensor(x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if is_row_major(x) or not layout_of(x).overlaps:
            return guess(x, *args, **kwargs)
        with torch._functorch.config.patch(guess_tangent_strides_as_outputs=False):
            return guess(x, *args, **kwargs)

    def resolved(x: Any) -> Any:
        is_lazy = isinstance(x, torch.Tensor) and (x.is_conj() or x.is_neg())
        return coerce(x.detach().resolve_conj().resolve_neg() if is_lazy else x)

    with (
        mock.patch.object(MemoryFormatMeta, "from_tensor", staticmethod(from_tensor)),
        mock.patch.object(collect_metadata_analysis, "coerce_tangent_and_suggest_memory_format", resolved),
    ):
        yield


@contextlib.contextmanager
def _keeping_linalg_checks() -> Iterator[None]:
    """PyTorch 2.11 takes the op that raises for a singular matrix for dead code, since it has no result."""
    check = torch.ops.aten._linalg_check_errors.default
    with contextlib.ExitStack() as stack:
        if _get_effect(check) is None:
            stack.callback(_register_effectful_op(check, _EffectType.ORDERED).destroy)
        yield


def _compiling() -> contextlib.AbstractContextManager[object]:
    """Makes `torch.compiler.is_compiling()` true. Or a compiled function in another thread thinks that FX traces it."""
    if session := getattr(torch.compiler, "_compile_session_context", None):
        return session()
    return mock.patch.object(torch.compiler, "_is_compiling_flag", True)  # PyTorch 2.11 has only the flag


def trace_to_aten(
    module: torch.nn.Module, inputs: Sequence[Any], decompositions: Mapping[Any, Callable[..., Any]]
) -> tuple[fx.GraphModule, Convention]:
    """The first half of AOTAutograd. Its graph has the backward too, if there is one."""
    grad_enabled = torch.is_grad_enabled()
    effects = mock.patch.object(fx.node, "_side_effectful_functions", _WithDraws(fx.node._side_effectful_functions))
    with (
        torch._functorch.config.patch(_SETTINGS),
        _compiling(),
        effects,
        _ordinary_tangents(),
        _keeping_linalg_checks(),
        contextlib.ExitStack() as stack,
    ):
        traced = aot_export_joint_with_descriptors(
            stack, module, tuple(inputs), decompositions=dict(decompositions), keep_inference_input_mutations=True
        )
        _apply_tensorify_python_scalars(traced.graph_module)
    state, captured = traced._aot_state, traced._aot_graph_capture
    metadata, subclasses = state.fw_metadata, captured.maybe_subclass_meta
    # Where DDP has split a graph, these tell it to ask each part for the layout of its outputs.
    counters["aot_autograd"]["total"] += 1
    if context := TracingContext.try_get():
        context.fw_metadata = metadata
    convention = Convention.of(metadata, captured.wrappers, subclasses, state.needs_autograd, grad_enabled)
    return traced.graph_module, convention


@contextlib.contextmanager
def collecting_seldom() -> Iterator[None]:
    """Most of what a compile makes lives on, and walking all of it again and again would take a tenth of the time."""
    if is_outermost := (usual := gc.get_threshold())[0] not in (0, _SELDOM[0]):
        gc.set_threshold(*_SELDOM)
    try:
        yield
    finally:
        if is_outermost:
            gc.set_threshold(*usual)


@contextlib.contextmanager
def compiling_alone() -> Iterator[None]:
    """Our stages run on real tensors, and under Dynamo's lock, which interning needs. A backward starts outside it."""
    with (
        compile_lock,
        collecting_seldom(),
        unset_fake_temporarily(),
        _disable_current_modes(),
        torch.no_grad(),
        torch._C._DisableAutocast(),
    ):
        yield


def backward_is_wanted_now() -> bool:
    return torch._functorch.config.force_non_lazy_backward_lowering


def min_cut_partition(
    joint: fx.GraphModule, first_saved: int, convention: Convention, fusible: Collection[Any], views: Collection[Any]
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """PyTorch's cut knows only the ops that Inductor decomposes to, and would save all that our others touch."""
    known = partitioners.get_default_op_list()
    wider = dataclasses.replace(
        known,
        fusible_ops=known.fusible_ops | {*fusible, *views},
        view_ops=known.view_ops | set(views),
        recomputable_ops=known.recomputable_ops | set(views),
    )
    inputs = [node.meta.get("val") for node in joint.graph.find_nodes(op="placeholder")]
    with (
        mock.patch.object(partitioners, "get_default_op_list", lambda: wider),
        torch._functorch.config.patch(_SETTINGS),
        detect_fake_mode(inputs) or contextlib.nullcontext(),
        enable_python_dispatcher(),
    ):
        return partitioners.min_cut_rematerialization_partition(
            joint,
            inputs,
            num_fwd_outputs=first_saved,
            static_lifetime_input_indices=convention.metadata.static_input_indices,
        )


def input_number(node: fx.Node, whole: bool = True) -> int | None:
    """Which input of the captured graph an input of an ATen graph is, or without `whole` may be a part of."""
    description: Any = node.meta.get("desc")
    while not whole and type(description).__name__ == "SubclassGetAttrAOTInput":
        description = description.base
    return description.idx if type(description).__name__ == "PlainAOTInput" else None


def inputs_updated_afterwards(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """The inputs whose new values a graph returns, to be copied in where autograd can see it, with those values."""
    output: Any = graph.output_node()
    results = zip(output.meta.get("desc") or (), output.args[0], strict=False)
    new = {result.mutated_input: node for result, node in results if hasattr(result, "mutated_input")}
    return {x: new[x.meta["desc"]] for x in graph.find_nodes(op="placeholder") if x.meta.get("desc") in new}


def views_of_updated_inputs(graph: fx.Graph, convention: Convention) -> Iterator[tuple[int, fx.Node, fx.Node]]:
    """The place of each output that a call makes anew as a view of an updated input, that input, and its new value."""
    output: Any = graph.output_node()
    updates: list[Any] = [*inputs_updated_afterwards(graph).items()]
    updates += [node.args[:2] for node in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)]
    written = {new: old for old, new in updates if old.op == "placeholder"}
    for place, (description, node) in enumerate(zip(output.meta["desc"], output.args[0], strict=True)):
        if type(description).__name__ == "PlainAOTOutput" and convention.views_updated_input(description.idx):
            while node not in written and node.all_input_nodes:
                node = node.args[0]
            if node in written:
                yield place, written[node], node


def is_backward(node: fx.Node) -> bool:
    """Whether a node of a joint graph ran in the backward. Those of a custom backward have no tag."""
    return node.op != "output" and node.meta.get("partitioner_tag") not in ("is_forward", "must_be_in_forward")


def move_to_forward(node: fx.Node) -> None:
    """Lets the partitioner put a node in the forward, though it ran in the backward."""
    if node.op == "call_function" and is_backward(node):
        node.meta["partitioner_tag"] = "is_forward"


def is_checked_save(node: fx.Node) -> bool:
    """Whether eager would raise if it changed. An `autograd.Function` may keep a tensor as a plain attribute."""
    return isinstance(node.meta.get("val"), torch.Tensor) and not node.meta.get("saved_tensor_with_no_vc_check")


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


def failed_call(error: BaseException) -> tuple[Any, Any, Any] | None:
    """The op, args and kwargs of the outermost call on fake tensors that an error came out of."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code is _FAKE_DISPATCH)
    return next(((x.f_locals["func"], x.f_locals["args"], x.f_locals["kwargs"] or {}) for x in frames), None)
