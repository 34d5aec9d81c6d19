"""The public functions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.capture import Backend, capture
from refcompiler.ir.errors import RefcompilerError, UsageError
from refcompiler.options import parse
from refcompiler.pipeline import CompiledGraph
from refcompiler.report import Report


def _require_callable(fn: object) -> None:
    if not callable(fn):
        raise UsageError(f"Expected a function or a module to compile, and got {fn!r}.")


def compile(
    fn_or_module: Callable[..., Any] | None = None,
    *,
    device: str | torch.device | None = None,
    emulate: bool = False,
    dynamic: bool | None = None,
    fullgraph: bool = False,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    """Compiles a function or a module, at its first call. With no first argument, it returns a decorator.

    device: "cpu", "cuda" or "xpu", or None to follow the tensors. Tensors are never moved.
    emulate: run CPU tensors through the device's Triton kernels in Triton's interpreter, to check them.
    dynamic, fullgraph: as in `torch.compile`.
    mode: "default", "reduce-overhead", "max-autotune" or "max-autotune-no-cudagraphs".
    options: "numerics" is "eager" (the default) or "fast"; "freeze" precomputes what depends on weights alone.
    """
    parsed = parse(device, emulate, mode, options)

    def decorate(fn: Callable[..., Any]) -> Any:
        _require_callable(fn)
        return capture(fn, Backend(parsed), dynamic, fullgraph)

    return decorate if fn_or_module is None else decorate(fn_or_module)


def explain(
    fn_or_module: Callable[..., Any],
    *,
    device: str | torch.device | None = None,
    emulate: bool = False,
    dynamic: bool | None = None,
    fullgraph: bool = False,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Report]:
    """Returns a function that compiles and runs `fn_or_module` once, and reports what the compiler made of it."""
    parsed = parse(device, emulate, mode, options)
    _require_callable(fn_or_module)

    @functools.wraps(fn_or_module, updated=())
    def run(*args: Any, **kwargs: Any) -> Report:
        graphs: list[CompiledGraph] = []
        frames = set()

        def observe(graph: CompiledGraph) -> None:
            graphs.append(graph)
            frames.add(internals.code_being_compiled())

        try:
            with internals.compiling_everything_now():
                result = capture(fn_or_module, Backend(parsed, observe), dynamic, fullgraph)(*args, **kwargs)
        finally:
            # Left in Dynamo's cache, these compiles would count against the function's recompile limit.
            for code in frames - {None}:
                internals.forget_compiles(code)
        return Report(graphs, result)

    return run


def dynamo_backend(
    captured: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(backend="refcompiler")` calls."""
    try:
        backend = Backend(parse(mode=mode, options=options))
    except RefcompilerError as error:
        raise internals.as_backend_failure(error, dynamo_backend) from None
    compiled = backend(captured, inputs)
    backend.warn_if_device_unused()
    return compiled
