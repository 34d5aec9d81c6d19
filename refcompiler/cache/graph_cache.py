"""Keeps whole compiled graphs on disk, so that a warm process skips our stages and, where it is safe, tracing too.

An ATen graph spells out all that it does, so nearly any can be a key. A captured graph can be one only if it calls
nothing but PyTorch's own functions on plain tensors of fixed sizes. A key is None where neither holds.

No name or source text can vouch for what a user's extension does, so it always runs, and what it produces is keyed:
the ATen graph after decompositions and passes, and the kernels' source after lowerings and a fusion policy.
"""

from __future__ import annotations

import hashlib
import logging
import operator
import os
import pickle
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import sympy
import torch
from torch import fx

from refcompiler import backends, cache, ir
from refcompiler import torch_internals as internals
from refcompiler.backends import store
from refcompiler.ir.program import flat
from refcompiler.options import Options

log = logging.getLogger("refcompiler")

_LARGEST_CONSTANT = 4096
_TRUSTED_MODULES = {"_operator", "math", "torch", "torch.functional", "torch.nn.functional", "torch.amp.autocast_mode"}
_TRUSTED_MODULES |= {f"torch._C{part}" for part in ("", "._nn", "._linalg", "._special", "._fft")}


class _NoKey(Exception):
    pass


def _release() -> str:
    """Our own source is part of every key, so that an edited checkout never meets a stale entry."""
    versions = torch.__version__, torch.version.git_version, sympy.__version__, sys.version_info[:2]
    digest = hashlib.sha256(repr([versions, os.cpu_count()]).encode())
    for root in (Path(__file__).parents[1], Path(ir.__path__[0]), Path(backends.__path__[0])):
        for path in sorted(path for path in root.rglob("*") if path.suffix in (".py", ".h")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


# Read at import: after an upgrade, the files on disk are no longer the code that a running process has.
_RELEASE = _release()


def _describe(x: Any, devices: set[torch.device]) -> object:
    if isinstance(x, torch.SymInt):
        if internals.depends_on_data(x):
            raise _NoKey
        expr = internals.sympy_of(x)
        return [
            str(expr),
            internals.is_guarded_to_one(x),
            *sorted((s.name, internals.lower_bound(s, x), internals.traced_value(s, x)) for s in expr.free_symbols),
        ]
    if not isinstance(x, torch.Tensor):
        return x
    if x.layout != torch.strided or x.is_nested or x.is_quantized:
        raise _NoKey
    devices.add(x.device)
    layout = [_describe(size, devices) for size in (*x.shape, *x.stride(), x.storage_offset())]
    return x.dtype, x.device, layout, x.is_conj(), x.is_neg()


def _key(parts: Iterator[object], devices: set[torch.device], options: Options) -> str | None:
    try:
        text = repr([_RELEASE, options, *parts])
    except _NoKey:
        return None
    targets = [target for where in sorted(devices, key=str) if (target := options.target(where))]
    if any(target.unavailable() or not type(target).__module__.startswith("refcompiler.") for target in targets):
        return None
    text += repr([target.fingerprint() for target in targets])
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def key_of_aten(aten: fx.GraphModule, options: Options, *context: object) -> str | None:
    devices: set[torch.device] = set()

    def parts() -> Iterator[object]:
        if options.extensions.lowerings or options.extensions.fusion_policy:
            raise _NoKey
        yield context
        for node in aten.graph.nodes:
            yield (
                node.name,
                str(node.target),
                node.args,
                node.kwargs,
                node.meta.get("user_name"),
                internals.user_kernel_source(node),
            )
            yield node.meta.get("stack_trace"), [_describe(x, devices) for x in flat(node.meta.get("val"))]
            if node.op == "get_attr":
                constant = operator.attrgetter(node.target)(aten)
                if type(constant) is not torch.Tensor or not constant.is_cpu or constant.numel() > _LARGEST_CONSTANT:
                    raise _NoKey
                yield _describe(constant, devices), constant.tolist()

    return _key(parts(), devices, options)


def _is_pytorchs_own(node: fx.Node) -> bool:
    """Whether what a node does is fixed by its name. A custom op or an allowed function can change under its name."""
    target: Any = node.target
    if node.op == "call_method":
        return hasattr(torch.Tensor, target) and not target.startswith("register")
    if node.op != "call_function":
        return node.op in ("placeholder", "output")
    if internals.is_operator(target) or hasattr(target, "overloads"):
        return str(target).startswith("aten.")
    is_builtin = type(target).__name__ == "builtin_function_or_method"
    module = getattr(target, "__module__", None) if is_builtin else getattr(target, "__globals__", {}).get("__name__")
    return target is getattr or module in _TRUSTED_MODULES or internals.is_builtin_dispatcher(target)


def has_plain_inputs(inputs: Sequence[Any]) -> bool:
    return all(type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout == torch.strided for x in inputs)


def key_of_captured(captured: fx.GraphModule, inputs: Sequence[Any], options: Options) -> str | None:
    devices: set[torch.device] = set()

    def parts() -> Iterator[object]:
        state = internals.tracing_state()
        if state is None or not has_plain_inputs(inputs) or options.extensions.as_options():
            raise _NoKey
        yield state, captured.code
        storages: dict[int, int] = {}
        for x in inputs:
            shared_with = storages.setdefault(internals.storage_id(x), len(storages))
            yield _describe(x, devices), shared_with, x.requires_grad, x.is_leaf, internals.stays_in_place(x)
        for node in captured.graph.nodes:
            traced = list(flat(node.meta.get("example_value")))
            if not _is_pytorchs_own(node) or not all(map(internals.is_static, traced)):
                raise _NoKey
            yield (
                node.meta.get("stack_trace"),
                node.meta.get("custom"),
                [_describe(x, devices) for x in traced if torch.is_tensor(x)],
            )

    return _key(parts(), devices, options)


def load(key: str | None) -> Any:
    contents = store.read(cache.directory(), f"{key}.graph") if key else None
    try:
        return None if contents is None else pickle.loads(contents)
    except Exception as error:  # it may name a class that this process cannot import
        log.warning("a graph in the compile cache cannot be read here, and will be rebuilt: %r", error)
        return None


def save(key: str | None, entry: object) -> None:
    if key is None:
        return
    try:
        contents = pickle.dumps(entry)
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
        log.debug("a graph holds something that cannot be stored, so it is not cached: %s", error)
        return
    store.add(cache.directory(), f"{key}.graph", contents)
