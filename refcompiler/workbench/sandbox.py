"""Lets a function run many times from one state, and leaves the user's own state as it was.

A deep copy would miss the model that a lambda closes over. So we find the containers that the function can reach, put
a copy of each tensor in its place there, and afterwards put back what the containers held.
"""

from __future__ import annotations

import contextlib
import functools
import os
import random
import site
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from refcompiler import torch_internals as internals
from refcompiler.ir.errors import UsageError
from refcompiler.runtime.rng_state import RngState

_UNSET = object()
# The path may also hold another environment's packages.
_LIBRARIES = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages(), *torch.__path__]
_LIBRARIES += [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
_INSTALLED = tuple(path + os.sep for path in _LIBRARIES)


class _Holder:
    """A place that holds objects. `read` lists them, and `write` takes such a list."""

    def __init__(self, read: Callable[[], list[Any]], write: Callable[[list[Any]], object]) -> None:
        self.read, self.write, self.original = read, write, read()

    def put(self, contents: list[Any]) -> bool:
        """Whether it held anything else."""
        now = self.read()
        differs = len(now) != len(contents) or any(a is not b for a, b in zip(now, contents, strict=True))
        if differs:
            self.write(contents)
        return differs


def _whole(container: Any) -> _Holder:
    def write(contents: list[Any]) -> None:
        container.clear()
        if isinstance(container, dict):
            for key, value in zip(contents[::2], contents[1::2], strict=True):
                container[key] = value
        else:
            (container.update if isinstance(container, set) else container.extend)(contents)

    if isinstance(container, dict):
        return _Holder(lambda: [x for pair in container.items() for x in pair], write)
    return _Holder(lambda: list(container), write)


def _entry(namespace: dict[str, Any], name: str) -> _Holder:
    def write(contents: list[Any]) -> None:
        namespace.pop(name) if contents[0] is _UNSET else namespace.update({name: contents[0]})

    return _Holder(lambda: [namespace.get(name, _UNSET)], write)


def _slot(owner: Any, descriptor: Any) -> _Holder:
    def read() -> list[Any]:
        try:
            return [descriptor.__get__(owner)]
        except (AttributeError, ValueError):  # an empty slot or cell
            return [_UNSET]

    return _Holder(read, lambda x: descriptor.__delete__(owner) if x[0] is _UNSET else descriptor.__set__(owner, x[0]))


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*inner)


def is_users(file: str | None) -> bool:
    return file is not None and not file.startswith((*_INSTALLED, "<frozen"))


def _is_machinery(kind: type) -> bool:
    """Loggers, locks, operators and the like, which hold no state of the model's and may be in use elsewhere."""
    module = kind.__module__ or ""
    is_standard = module.partition(".")[0] in sys.stdlib_module_names and module not in ("types", "argparse")
    return (is_standard or module.startswith("torch._")) and not issubclass(kind, nn.Module)


def _function_holders(function: types.FunctionType) -> Iterator[_Holder]:
    yield from (_slot(cell, vars(types.CellType)["cell_contents"]) for cell in function.__closure__ or ())
    if is_users(function.__code__.co_filename):
        yield from (_slot(function, vars(types.FunctionType)[name]) for name in ("__defaults__", "__kwdefaults__"))
        names, namespaces = _names_in(function.__code__), [function.__globals__]
        modules = (x for name in names if isinstance(x := function.__globals__.get(name), types.ModuleType))
        namespaces += [vars(module) for module in modules if is_users(vars(module).get("__file__"))]
        yield from (_entry(namespace, name) for namespace in namespaces for name in names if name in namespace)


def _parts(x: Any) -> tuple[list[_Holder], list[Any]]:
    """The places in an object that can change, and the objects that it leads to for good."""
    kind = type(x)
    if kind is types.FunctionType:
        return list(_function_holders(x)), []
    if kind is types.MethodType:
        return [], [x.__self__, x.__func__]
    if kind is functools.partial:
        arguments = _Holder(lambda: [x.args], lambda held: x.__setstate__((x.func, held[0], x.keywords, vars(x))))
        return [arguments], [x.func, x.keywords]
    if issubclass(kind, type):
        is_own = is_users(getattr(sys.modules.get(x.__module__), "__file__", "")) and not _is_machinery(x)
        methods = [member for member in vars(x).values() if type(member) is types.FunctionType]
        return [], [*methods, *x.__bases__] if is_own else []
    if issubclass(kind, Tensor):
        return [], [x.grad] if x.is_leaf else []
    if issubclass(kind, tuple):
        return [], list(x)
    holders = [_whole(x)] if issubclass(kind, dict | list | set | deque) else []
    if _is_machinery(kind):
        return holders, []
    slotted = (base for base in kind.__mro__ if "__slots__" in vars(base))
    holders += [_slot(x, d) for base in slotted for d in vars(base).values() if type(d) is types.MemberDescriptorType]
    return holders, [kind, *([vars(x)] if kind.__dictoffset__ else [])]


class _Twin:
    """A tensor's stand-in. Stand-ins share memory as their originals do."""

    def __init__(self, original: Tensor, copier: internals.Copier) -> None:
        self.original, self.first = original, copier(original)
        self.tensor = self.leaf = self.first.detach()
        if isinstance(original, nn.Parameter):
            self.tensor = self.leaf = nn.Parameter(self.first, original.requires_grad)
        elif original.is_leaf or not internals.is_plain(original) or 0 in original.stride():
            self.tensor.requires_grad_(original.requires_grad)
        else:  # It may be changed in place, which a leaf may not, and no gradient may go on into the user's graph.
            self.leaf = self.first.clone().requires_grad_()
            with torch.enable_grad():
                self.tensor.copy_(self.leaf)
        if internals.is_plain(original):
            vars(self.tensor).update(vars(original))  # such as the marks of `mark_dynamic`
        self.history, self.version = self.tensor.grad_fn, internals.version_of(self.tensor)

    def has_changed(self) -> bool:
        now, then = self.tensor.detach(), self.original.detach()
        if self.tensor.grad_fn is not self.history or internals.version_of(self.tensor) != self.version:
            return True
        # Batch norm changes its statistics with no new version, and so does any change through `.data`.
        return internals.is_plain(then) and not (
            now.shape == then.shape and ((now == then) | now.isnan() & then.isnan()).all()
        )

    def reset(self) -> None:
        if internals.is_plain(self.original):
            self.tensor.data, source = self.first, internals.memory_of(self.original)
            internals.memory_of(self.first)[: len(source)].copy_(source)  # it may have grown
        else:
            self.tensor.detach().copy_(self.original.detach())
        if self.tensor.grad_fn is not self.history:
            self.tensor.detach_()
            if self.leaf is not self.tensor:
                with torch.enable_grad():
                    self.tensor.copy_(self.leaf)
            self.history = self.tensor.grad_fn


class Sandbox:
    """All the state that can be reached from some objects, and that of the random number generators."""

    def __init__(self, *roots: Any) -> None:
        self.holders: list[_Holder] = []
        self.tensors: list[Tensor] = []
        generators: list[torch.Generator] = []
        seen, pending = dict[int, Any](), deque(roots)
        while pending:
            if id(x := pending.popleft()) not in seen:
                seen[id(x)] = x
                holders, others = _parts(x)
                self.holders += holders
                pending += [*others, *(held for holder in holders for held in holder.original)]
                if issubclass(type(x), nn.UninitializedParameter | nn.UninitializedBuffer):
                    raise UsageError("A lazy module changes for good at its first call. Call it once beforehand.")
                if issubclass(type(x), Tensor):
                    self.tensors.append(x)
                elif type(x) is torch.Generator:
                    generators.append(x)
        self.draws = functools.partial(RngState, generators)

    @contextlib.contextmanager
    def entered(self, wide: bool = False) -> Iterator[Trial]:
        """With `wide`, the stand-ins are in double precision."""
        draws, pythons, numpys = self.draws(), random.getstate(), np.random.get_state()

        def rewind() -> None:
            draws.rewind()
            random.setstate(pythons)
            np.random.set_state(numpys)

        try:
            yield Trial(self, wide, rewind)
        finally:
            for holder in self.holders:
                holder.put(holder.original)
            rewind()


class Trial:
    """A time during which stand-ins are in place."""

    def __init__(self, sandbox: Sandbox, wide: bool, rewind: Callable[[], None]) -> None:
        copier = internals.Copier(wide)
        self._twins = {id(x): _Twin(x, copier) for x in sandbox.tensors}
        self.twins = list(self._twins.values())
        self._contents = [(holder, list(map(self._swap, holder.original))) for holder in sandbox.holders]
        self._gradients = [(t.leaf, self._swap(t.original.grad) if t.original.is_leaf else None) for t in self.twins]
        self._rewind = rewind
        self.changing: list[_Twin] = []
        self.reset()

    def _swap(self, x: Any) -> Any:
        if id(x) in self._twins:
            return self._twins[id(x)].tensor
        if type(x) is tuple or (issubclass(type(x), tuple) and hasattr(x, "_make")):
            items = list(map(self._swap, x))
            if any(new is not old for new, old in zip(items, x, strict=True)):
                return getattr(x, "_make", tuple)(items)
        return x

    def notice_changes(self) -> None:
        """Finds the tensors that `reset` must restore."""
        self.changing = [twin for twin in self.twins if twin.has_changed()]

    def reset(self) -> bool:
        """Goes back to the first state. Returns whether anything but the random state had left it."""
        differed = bool(self.changing)
        for holder, contents in self._contents:
            differed |= holder.put(contents)
        for twin in self.changing:
            twin.reset()
        for tensor, gradient in self._gradients:
            if tensor.grad is not gradient:
                tensor.grad, differed = gradient, True
        self._rewind()
        return differed
