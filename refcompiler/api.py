"""The public functions. Those of the workbench import it when they are called, so that `compile` starts sooner."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.capture.backend import Backend, capture
from refcompiler.capture.callables import CompiledCallable, Compiler, has_state, original_of
from refcompiler.capture.module import compiled_module
from refcompiler.ir.errors import RefcompilerError, UsageError
from refcompiler.options import parse
from refcompiler.saved import compile_captured

if TYPE_CHECKING:
    from refcompiler.workbench.compare.table import Comparison
    from refcompiler.workbench.explain.report import Report
    from refcompiler.workbench.minify.shrink import Minified
    from refcompiler.workbench.verify.call import Verification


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

    keywords: dict[str, Any] = {"device": device, "emulate": emulate, "dynamic": dynamic, "fullgraph": fullgraph}
    compiler = Compiler(
        capture=lambda fn: capture(fn, Backend(parsed, compile_captured), dynamic, fullgraph),
        again=functools.partial(compile, **keywords, mode=mode, options=dict(options or {})),
    )

    def decorate(fn: Callable[..., Any]) -> Any:
        _require_callable(fn)
        original = original_of(fn)
        if isinstance(original, torch.nn.Module):
            return compiled_module(original, compiler)
        return CompiledCallable(original, compiler) if has_state(original) else compiler.capture(original)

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
    measure: bool = False,
) -> Callable[..., Report]:
    """Returns a function that compiles and runs `fn_or_module` once, and reports what the compiler made of it.

    The device need not be there. Then CPU tensors stand in for its own, and its kernels are emitted but not run.

    measure: first run it many times on copies of all tensors, to time each kernel and library call.
    """
    from refcompiler.workbench.explain.call import explain_call

    parsed = parse(device, emulate, mode, options, may_be_absent=not measure)
    if measure and emulate:
        raise UsageError("measure=True needs the device itself: times under emulate=True would say nothing of it.")
    _require_callable(fn_or_module)

    @functools.wraps(fn_or_module, updated=())
    def run(*args: Any, **kwargs: Any) -> Report:
        return explain_call(fn_or_module, args, kwargs, parsed, dynamic, fullgraph, measure)

    return run


def verify(
    fn_or_module: Callable[..., Any],
    *,
    device: str | torch.device | None = None,
    emulate: bool = False,
    dynamic: bool | None = None,
    fullgraph: bool = False,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Verification]:
    """Returns a function that runs `fn_or_module` once, checks every stage on its inputs, and names a wrong one."""
    from refcompiler.workbench.verify.call import verify_call

    parsed = parse(device, emulate, mode, options)
    _require_callable(fn_or_module)

    @functools.wraps(fn_or_module, updated=())
    def run(*args: Any, **kwargs: Any) -> Verification:
        return verify_call(fn_or_module, args, kwargs, parsed, dynamic, fullgraph)

    return run


def minify(
    fn_or_module: Callable[..., Any],
    *args: Any,
    path: str | os.PathLike[str] = "repro.py",
    device: str | torch.device | None = None,
    emulate: bool = False,
    dynamic: bool | None = None,
    fullgraph: bool = False,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Minified:
    """Shrinks the crash or wrong result that `verify` finds, and writes to `path` a script that shows it."""
    from refcompiler.workbench.minify.shrink import shrink_to_script

    if not isinstance(path, str | os.PathLike) or os.path.isdir(path):
        raise UsageError(f"path must name the script to write, and is {path!r}.")
    keywords: dict[str, Any] = {"device": device, "emulate": emulate, "mode": mode, "options": dict(options or {})}
    found = verify(fn_or_module, dynamic=dynamic, fullgraph=fullgraph, **keywords)(*args)
    return shrink_to_script(found, keywords, Path(path))


def compare(
    fn_or_module: Callable[..., Any],
    *args: Any,
    device: str | torch.device | None = None,
    emulate: bool = False,
    dynamic: bool | None = None,
    fullgraph: bool = False,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Comparison:
    """Measures `fn_or_module(*args)` in eager mode, under Inductor and under us. It works on copies of all tensors."""
    from refcompiler.workbench.compare.contest import compare_call

    parsed = parse(device, emulate, mode, options)
    _require_callable(fn_or_module)
    return compare_call(fn_or_module, args, parsed, dynamic, fullgraph)


def __getattr__(name: str) -> Any:
    """PyTorch loads `dynamo_backend` when `torch.compile` is first given our name. Only that needs Dynamo patched."""
    if name != "dynamo_backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    internals.wrap_every_callback()
    return _dynamo_backend


def _dynamo_backend(
    captured: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(backend="refcompiler")` calls."""
    try:
        backend = Backend(parse(mode=mode, options=options), compile_captured)
    except RefcompilerError as error:
        raise internals.as_backend_failure(error, _dynamo_backend) from None
    compiled = backend(captured, inputs)
    backend.warn_if_device_unused()
    return compiled


# `torch._dynamo.optimize`, which PyTorch's benchmark scripts use, does not pass on the name that it was given.
vars(_dynamo_backend)["compiler_name"] = "refcompiler"
