"""The names of graphs in the cache. Each is a digest of all that decides what is made of its graph.

An ATen graph spells out all that it does, so nearly any can be a key. A captured graph can be one only if it calls
nothing but PyTorch's own functions. A key is None where neither holds.

No name or source text can vouch for what a user's extension does, so it always runs, and what it produces is keyed:
the ATen graph after decompositions and passes, and the kernels' source after the others.
"""

from __future__ import annotations

import functools
import hashlib
import operator
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import sympy
import torch
from torch import fx

from refcompiler import backends, ir
from refcompiler import torch_internals as internals
from refcompiler.ir.program import flat
from refcompiler.options import Options

_LARGEST_CONSTANT = 4096
_LITERALS = (int, float, str, type(None))
# Higher-order ops that are all in their bodies. Others look functions or kernels up in tables.
_SELF_CONTAINED = (
    "associative_scan autograd_function_apply cond flex_attention invoke_subgraph map_impl refcompiler_loop scan "
    "tag_activation_checkpoint while_loop wrap"
)


class _NoKey(Exception):
    pass


def _release() -> str:
    """Our own source is part of every key, so that an edited checkout never meets a stale entry."""
    versions = torch.__version__, torch.version.git_version, sympy.__version__, sys.version_info[:2]
    digest = hashlib.sha256(repr(versions).encode())
    for root in (Path(__file__).parents[1], Path(ir.__path__[0]), Path(backends.__path__[0])):
        for path in sorted(path for path in root.rglob("*") if path.suffix in (".py", ".h")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


# Read at import: after an upgrade, the files on disk are no longer the code that a running process has.
RELEASE = _release()


def _digest(parts: Iterator[object], traced: Any, options: Options) -> str | None:
    try:
        text = repr([RELEASE, torch.get_num_threads(), options, *parts])
    except _NoKey:
        return None
    devices = {x.device for x in flat(traced) if isinstance(x, torch.Tensor)}
    targets = [target for where in sorted(devices, key=str) if (target := options.target(where))]
    if any(target.unavailable() or not type(target).__module__.startswith("refcompiler.") for target in targets):
        return None
    text += repr([(target.fingerprint(), target.allows_tf32()) for target in targets])
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _layout(x: torch.Tensor, size: Any) -> object:
    if not internals.is_strided(x):
        raise _NoKey
    flags = x.is_conj(), x.is_neg(), internals.is_zero_tensor(x)
    return x.dtype, x.device, [size(n) for n in (*x.shape, *x.stride(), x.storage_offset())], flags


def _constant(x: Any) -> object:
    if type(x) is not torch.Tensor or not x.is_cpu or x.numel() > _LARGEST_CONSTANT:
        raise _NoKey
    with internals.compiling_alone():
        return _layout(x, int), x.tolist()


def of_aten(aten: fx.GraphModule, options: Options, *context: object) -> str | None:
    sizes: dict[sympy.Expr, object] = {}

    def describe(x: Any) -> object:
        if not isinstance(x, torch.SymInt):
            return _layout(x, describe) if isinstance(x, torch.Tensor) else x
        if (expr := internals.sympy_of(x)) not in sizes:
            if internals.depends_on_data(x):
                raise _NoKey
            symbols = ((s.name, internals.lower_bound(s, x), internals.traced_value(s, x)) for s in expr.free_symbols)
            sizes[expr] = str(expr), internals.is_guarded_to_one(x), sorted(symbols)
        return sizes[expr]

    def parts() -> Iterator[object]:
        if options.extensions.as_options().keys() - {"decompositions", "passes"}:
            raise _NoKey
        yield context, internals.settings()
        for node in aten.graph.nodes:
            yield node.name, str(node.target), node.args, node.kwargs, node.meta.get("user_name")
            yield internals.user_kernel_source(node)
            yield node.meta.get("stack_trace"), [describe(x) for x in flat(node.meta.get("val"))]
            if node.op == "get_attr":
                yield _constant(operator.attrgetter(node.target)(aten))

    return _digest(parts(), [node.meta.get("val") for node in aten.graph.nodes], options)


def of_captured(captured: fx.GraphModule, inputs: Sequence[Any], options: Options) -> str | None:
    storages: dict[int, int] = {}
    name_of = functools.cache(str)

    def size(n: Any) -> object:
        return n if isinstance(n, int) else name_of(internals.sympy_of(n))

    def describe(x: Any, traced: Any) -> Iterator[object]:
        if not isinstance(x, torch.Tensor):
            if not isinstance(x, torch.SymInt):
                raise _NoKey
            yield size(x)
            return
        if internals.is_sharded(x):  # its trace holds this rank's offsets and the groups' names, which it does not show
            raise _NoKey
        yield (
            x.requires_grad,
            x.is_leaf,
            x.is_inference(),
            isinstance(x, torch.nn.Parameter),
            internals.stays_in_place(x),
            options.freeze and internals.stays_in_place(x) and internals.can_be_marked(x),
        )
        if hasattr(x, "__tensor_flatten__") and type(traced) is type(x):
            names, context = x.__tensor_flatten__()
            yield _subclass(type(x)), context, x.dtype, [size(n) for n in (*traced.shape, *traced.stride())]
            yield [[name, *describe(getattr(x, name), getattr(traced, name))] for name in names]
            return
        yield _layout(x if internals.is_static(traced) or not internals.is_strided(x) else traced, size)
        yield internals.is_zero_tensor(x), storages.setdefault(internals.storage_id(x), len(storages))
        if (base := internals.base_of(traced)) is not None:  # inputs that alias are traced as views of it
            yield _layout(base, size), base.requires_grad

    def parts() -> Iterator[object]:
        state = internals.tracing_state()
        if state is None or options.extensions.as_options():
            raise _NoKey
        yield state, internals.known_of_sizes()
        for x, node in zip(inputs, captured.graph.find_nodes(op="placeholder"), strict=True):
            yield internals.source_of_input(node), *describe(x, node.meta.get("example_value"))
        yield from _code(captured)

    return _digest(parts(), [node.meta.get("example_value") for node in captured.graph.nodes], options)


def _code(module: fx.GraphModule) -> Iterator[object]:
    for node in module.graph.nodes:
        yield node.name, node.args, node.kwargs, node.meta.get("stack_trace"), node.meta.get("custom")
        if node.op != "get_attr":
            yield _function(node)
        elif isinstance(found := operator.attrgetter(str(node.target))(module), fx.GraphModule):
            if internals.has_checkpoint_policy(found):
                raise _NoKey
            yield list(_code(found))
        else:
            yield _constant(found)


def _function(node: fx.Node) -> object:
    """Only PyTorch's own are fixed by their names. A custom op or an allowed function can change under its name."""
    target: Any = node.target
    if node.op in ("placeholder", "output"):
        return node.op
    if node.op == "call_method" and hasattr(torch.Tensor, target) and not target.startswith("register"):
        return target
    if internals.is_operator(target) or hasattr(target, "overloads"):
        if str(target).startswith(("aten.", "prims.")) or str(target) in _SELF_CONTAINED.split():
            return str(target)
    elif name := getattr(target, "refcompiler_key", None) or internals.name_if_pytorchs(target):
        return name
    raise _NoKey


def _subclass(kind: type) -> object:
    """Tracing runs the code of a tensor subclass. So its package's files are in the key, and its plain settings."""
    parts = []
    for each in kind.__mro__:
        module = sys.modules.get(each.__module__)
        if (top := each.__module__.partition(".")[0]) in ("torch", "builtins"):
            continue
        if "<locals>" in each.__qualname__ or not getattr(sys.modules.get(top), "__file__", None):
            raise _NoKey
        values = [(name, x) for scope in (module, each) for name, x in vars(scope).items() if isinstance(x, _LITERALS)]
        parts.append((_files_of(top), [(name, x) for name, x in values if not name.startswith("__")]))
    return kind.__module__, kind.__qualname__, parts


@functools.cache
def _files_of(package: str) -> str:
    main = Path(str(sys.modules[package].__file__))
    paths = sorted(main.parent.rglob("*.py")) if main.name == "__init__.py" else [main]
    try:
        return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
    except OSError:
        raise _NoKey from None
