"""How the inputs and outputs of an ATen graph relate to those of the captured graph that it was traced from."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch
from torch._functorch._aot_autograd import runtime_wrappers as aot
from torch._functorch._aot_autograd import subclass_utils
from torch._functorch._aot_autograd.schemas import TensorAlias

from refcompiler.torch_internals.runtime import Boxed, bump_versions

__all__ = ["Convention"]

_CONFIG: Any = SimpleNamespace(keep_inference_input_mutations=True, aot_id=0)
_OWN_GRADIENT = ("non_alias", "unsafe_view_alias", "custom_function_view")


def _boxed(run: Callable[..., Any]) -> Any:
    marked: Any = functools.partial(run)
    marked._boxed_call = True
    return marked


def _can_replay(output: Any) -> bool:
    """Whether the views that led to an output may be kept and taken again. If not, it is made from its strides.

    Two of them are no views to autograd, and PyTorch reads freed memory when it pickles those.
    """
    if output.output_type.name == "alias_of_intermediate_base_is_user_output" and not output.requires_grad:
        return False  # it is a detached twin of another output, which has been through those views already
    views = output.view_meta_sequence.sequence if output.view_meta_sequence else ()
    return not any(type(view).__name__ in ("_unsafe_view_ViewMeta", "resize__ViewMeta") for view in views)


def _without_real_base(view: torch.Tensor, base: torch.Tensor) -> torch.Tensor:
    """The same view of a complex base, no longer known to autograd as a view of the real parts that we compute in.

    An output is taken of its base again by the views that autograd has recorded, or else by its strides. Strides say
    nothing of a lazy conjugate or negative, so those stay recorded.
    """
    if not base.is_complex() or view._base is None or view._base.is_complex():
        return view
    if view.is_neg():  # the imaginary parts of a conjugate
        strides = [stride // 2 for stride in view.stride()]
        return base.as_strided(view.shape, strides, view.storage_offset() // 2).detach().conj().imag
    return view.conj().detach().conj() if view.is_conj() else view.detach()


def _marking_symbolic_sizes(run: Boxed, outputs: Sequence[Any]) -> Boxed:
    """Notes on each result which of its sizes are symbolic, so that the graph after a break starts with them so."""
    mark = getattr(aot, "mark_dynamo_propagated_dynamic_indices", None) or vars(aot)["maybe_mark_dynamic_helper"]
    symbolic = [(k, info.dynamic_dims) for k, info in enumerate(outputs) if info.dynamic_dims is not None]

    def call(args: list[Any]) -> Sequence[Any]:
        results = run(args)
        for k, dims in symbolic:
            mark(results[k], dims)
        return results

    return call


@dataclass(frozen=True)
class Convention:
    """AOTAutograd's own records, which pickle. Saved functions hold these fields.

    From the outside in, a call merges inputs that alias, passes through autograd, and unwraps tensor subclasses. At the
    level of autograd, the results are the updated inputs that autograd must see, the outputs, and the bases of views.
    Each layer is left out where it has nothing to do, as all are for most graphs.
    """

    metadata: Any
    mergers: Sequence[Any]
    subclasses: Any
    trains: bool
    grad_enabled: bool  # at the start of a call
    first_saved: int  # how many outputs of a joint graph are the forward's

    @classmethod
    def of(cls, metadata: Any, mergers: Sequence[Any], subclasses: Any, trains: bool, grad_enabled: bool) -> Convention:
        inner = subclasses.fw_metadata if subclasses else metadata
        updated = subclass_utils.compute_inner_mutated_inp_indices_from_subclass_meta(metadata, inner) if trains else ()
        first_saved = len(metadata.tokens) + len(updated) + inner.num_outputs + inner.num_intermediate_bases
        aot.make_runtime_safe(metadata, subclasses)  # drops the fake tensors
        is_merged = any(merger.needs_post_compile for merger in mergers)  # views start at an input, and not at its base
        for each in metadata, inner:
            each.output_info = [
                info if _can_replay(info) and not is_merged else replace(info, view_meta_sequence=None)
                for info in each.output_info
            ]
        return cls(metadata, mergers, subclasses, trains, grad_enabled, first_saved)

    @property
    def merges_inputs(self) -> bool:
        return any(merger.needs_post_compile for merger in self.mergers)

    def written(self, count: int) -> frozenset[int]:
        """Which of a call's `count` inputs may change."""
        infos = enumerate(self.metadata.input_info)
        changed = (k for k, info in infos if info.mutates_data or info.mutates_metadata)
        return frozenset(range(count) if self.merges_inputs else changed)

    def views_updated_input(self, output: int) -> bool:
        """Whether an output is a view of an input whose elements change, and whose shape and strides do not."""
        info = self.metadata.output_info[output]
        viewed = info.output_type.name == "alias_of_input" and self.metadata.input_info[info.base_idx]
        return viewed and viewed.mutates_data and not viewed.mutates_metadata

    @property
    def tokens(self) -> int:
        """How many inputs and outputs of the forward come first, and only order its effects."""
        return len(self.metadata.tokens)

    @property
    def input_count(self) -> int:
        return len(self.metadata.input_info)

    @property
    def result_count(self) -> int:
        return self.metadata.num_forward_returns

    @property
    def with_tangents(self) -> list[int]:
        """The results whose gradients the backward takes."""
        meta = self.metadata
        updated = (meta.input_info[k] for k in meta.mutated_inp_runtime_indices)
        has = [info.mutates_data and info.requires_grad for info in updated]
        has += [
            info.output_type.name in _OWN_GRADIENT
            and issubclass(info.raw_type, torch.Tensor)
            and getattr(info, "requires_grad_for_backward", info.requires_grad)
            for info in meta.output_info
        ]
        return [k for k, yes in enumerate(has + [True] * meta.num_intermediate_bases) if yes]

    @property
    def intermediates(self) -> list[int]:
        """The inputs that have a history of their own."""
        return [k for k, info in enumerate(self.metadata.input_info) if info.requires_grad and not info.is_leaf]

    def results_of(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        """The results that an eager call of the captured graph amounts to."""
        kinds = (info.output_type.name for info in self.metadata.output_info)
        views = (x for x, kind in zip(outputs, kinds, strict=True) if kind == "alias_of_intermediate_save_as_output")
        return [*(inputs[k] for k in self.metadata.mutated_inp_runtime_indices), *outputs, *(x._base for x in views)]

    def around_call(self, run: Boxed) -> Boxed:
        """Updates inputs, and makes outputs that are views anew from their bases, where autograd can see it."""
        meta = self.metadata
        has_work = meta.num_mutated_inp_runtime_indices or meta.num_outputs_aliased
        has_work = has_work or (meta.dynamic_outputs and meta.num_intermediate_bases)
        must_record = self.trains and not self.grad_enabled
        must_not = not self.trains and self.grad_enabled and any(info.requires_grad for info in meta.input_info)
        if has_work or must_record or must_not or self.merges_inputs or meta.grad_enabled_mutation is not None:
            run = aot.RuntimeWrapper([], self.trains, False).post_compile(_boxed(run), _CONFIG, runtime_metadata=meta)
            return aot.post_compile(list(self.mergers), run, _CONFIG, runtime_metadata=meta)[0]
        if meta.dynamic_outputs:
            run = _marking_symbolic_sizes(run, meta.output_info)
        if not (updated := meta.mutated_graph_handled_indices_seen_by_autograd):
            return run

        def call(args: list[Any]) -> Sequence[Any]:
            bump_versions([args[k] for k in updated])
            return run(args)

        return call

    def marker(self) -> Callable[[Any, list[Any]], None] | None:
        """A function that tells autograd what each of a list of results is, and may replace some. None if it knows."""
        meta, first = self.metadata, self.metadata.num_mutated_inp_runtime_indices
        updated = [meta.input_info[k] for k in meta.mutated_inp_runtime_indices]
        hidden = [k for k, info in enumerate(updated) if info.mutates_metadata and not info.mutates_data]
        hidden += [first + k for k in meta.aliased_out_indices]
        reshaped = [first + k for k in meta.unsafe_view_out_indices]
        constant = [k for k, info in enumerate([*updated, *meta.output_info]) if not info.requires_grad]
        others = [k for k in range(self.result_count) if k not in constant]

        bases = {}  # for each view of an intermediate, the result that it is a view of
        for k, info in enumerate(meta.output_info):
            if info.output_type.name.startswith("alias_of_intermediate"):
                is_output = info.output_type.name.endswith("base_is_user_output")
                bases[first + k] = first + info.base_idx + (0 if is_output else meta.num_outputs)

        def mark(ctx: Any, results: list[Any]) -> None:
            for k, base in bases.items():
                results[k] = _without_real_base(results[k], results[base])
            for k in hidden:
                results[k] = TensorAlias(results[k])
            for k in reshaped:
                if results[k]._is_view():
                    results[k] = torch.ops.aten._unsafe_view(results[k], results[k].shape)
            if constant:
                # `y.detach()` is the same value of the graph as `y`, and a view of `y` would inherit its history.
                differentiable = {id(results[k]) for k in others}
                for k in constant:
                    if isinstance(x := results[k], torch.Tensor) and (id(x) in differentiable or x._is_view()):
                        results[k] = results[k].detach()
                ctx.mark_non_differentiable(*[results[k] for k in constant if isinstance(results[k], torch.Tensor)])
                ctx._materialize_non_diff_grads = False

        return mark if hidden or reshaped or constant else None

    def around_forward(self, run: Boxed, saved: int | None) -> Boxed:
        """Passes tokens, and the parts of subclasses. The last `saved` outputs stay as they are."""
        meta = self.metadata
        if not (self.tokens or self.subclasses or getattr(meta, "act_input_indices", None)):
            return run
        run = aot.EffectTokensWrapper().post_compile(_boxed(run), _CONFIG, runtime_metadata=meta)
        wrapper = aot.AOTDispatchSubclassWrapper(False, None, self.subclasses, saved)
        return wrapper.post_compile(run, _CONFIG, runtime_metadata=meta)

    def around_backward(self, run: Boxed, saved: int) -> Boxed:
        """The same for a backward, which takes `saved` values and then gradients."""
        meta, subclasses, tokens = self.metadata, self.subclasses, self.metadata.num_backward_tokens
        if not (tokens or subclasses):
            return run

        def call(args: list[Any]) -> Sequence[Any]:
            if subclasses:
                parts = map(aot.AOTDispatchAutograd.process_runtime_tangent, args[saved:], meta.subclass_tangent_meta)
                args[saved:] = [part for _, flat in parts for part in flat]
            args += [None] * tokens
            gradients = run(args)[: -tokens or None]
            if not subclasses:
                return gradients
            return subclass_utils.wrap_tensor_subclasses(
                gradients, subclass_metas=subclasses.grad_input_metas, included_subclass_symints=True, is_runtime=True
            )

        return call
