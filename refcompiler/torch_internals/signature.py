"""What decides AOTAutograd's trace of a captured graph, and what its wrappers would do around the compiled code."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch._dynamo
import torch._functorch.config
from torch._dynamo import compiled_autograd
from torch._guards import TracingContext

_PLAIN_OUTPUTS = ("non_alias", "unsafe_view_alias")


class Signature(NamedTuple):
    """All that there is to know about a call that needs nothing of AOTAutograd's wrappers."""

    mutated: tuple[int, ...]  # the inputs that the compiled code writes to
    differentiable: tuple[bool, ...]  # for each output


def plain_signature(count: int) -> Signature | None:
    """For the graph being compiled, which has `count` inputs. None if it has aliases, effects or more to unwrap."""
    meta: Any = getattr(TracingContext.try_get(), "fw_metadata", None)
    if meta is None or len(meta.input_info) != count or meta.num_intermediate_bases or meta.tokens:
        return None
    if meta.grad_enabled_mutation is not None or meta.is_rng_op_functionalized or meta.num_mutated_inp_runtime_indices:
        return None
    if getattr(meta, "num_tensors_saved_with_no_vc_check", 0) or getattr(
        meta, "indices_of_inputs_that_requires_grad_with_mutations_in_bw", ()
    ):
        return None
    if any(i.mutations_hidden_from_autograd and i.mutates_data for i in meta.input_info):
        return None
    if any(
        i.mutates_metadata
        or i.mutates_storage_metadata
        or (i.mutates_data and i.requires_grad and not i.mutations_under_no_grad_or_inference_mode)
        for i in meta.input_info
    ):
        return None
    if any(
        o.output_type.name not in _PLAIN_OUTPUTS or not issubclass(o.raw_type, torch.Tensor) for o in meta.output_info
    ):
        return None
    if any(type(entry).__name__ != "PlainTensorMeta" for entry in meta.subclass_fw_graph_out_meta):
        return None
    mutated = (k for k, i in enumerate(meta.input_info) if i.mutates_data)
    return Signature(tuple(mutated), tuple(o.requires_grad for o in meta.output_info))


def tracing_state() -> list[object] | None:
    """The global settings that can change a trace. None while something is active that we cannot describe."""
    c = torch._C
    hooked = c._autograd._top_saved_tensors_default_hooks(True) is not None
    wrapped = c._len_torch_function_stack() or c._functorch.peek_interpreter_stack() is not None
    deferred = torch._dynamo.config.compiled_autograd or compiled_autograd.in_compiled_autograd_region
    split_by_ddp = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None
    if hooked or wrapped or deferred or split_by_ddp or torch.autograd.forward_ad._current_level >= 0:
        return None
    devices = c._autocast_supported_devices()
    attention = [getattr(c, name)() for name in dir(c) if name.startswith("_get_") and "sdp" in name]
    return [
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        torch.is_autocast_cache_enabled(),
        [(name, torch.get_autocast_dtype(name)) for name in devices if torch.is_autocast_enabled(name)],
        [attention, torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled, torch.get_num_threads() > 1],
        sorted(torch._functorch.config.get_config_copy().items()),
    ]
