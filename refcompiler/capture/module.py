"""What `compile` returns for a module: a second object for the same module, whose calls are compiled.

The original must stay eager, so there are two objects. All else makes them one module:

    state       they have one `__dict__`, so parameters, submodules, hooks and attributes cannot differ
    class       its type derives from the original's, and `__class__` is the original's own
    identity    they are equal and hash alike, so a table that is keyed by one finds the other
    methods     they run on the original
"""

from __future__ import annotations

import copy
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn

from refcompiler import torch_internals as internals
from refcompiler.capture.callables import Compiler

# These two ask "is it compiled?" by testing for the class that `torch.compile` returns, and Lightning compiles a
# module's steps only if it is. Ours cannot really derive from that class: PyTorch's distributed checkpoints would
# expect "_orig_mod" in its keys, and Fabric would replace it by a call to `torch.compile`.
_ASK_FOR_PYTORCHS_WRAPPER = (
    "accelerate.utils.other",
    "lightning.pytorch.utilities.compile",
    "pytorch_lightning.utilities.compile",
)

# All that a compiled module does not share with its original. Libraries look for the first by that name.
_OWN_SLOTS = ("_orig_mod", "_compiler", "_own_attributes", "_wrapper", "_compiled_forward")
_own_slot = object.__getattribute__  # for each call, which our own `__getattribute__` would slow by a microsecond


def compiled_module(original: nn.Module, compiler: Compiler) -> Any:
    module: Any = object.__new__(_class_for(type(original)))
    module._orig_mod, module._compiler = original, compiler
    module._own_attributes, module._wrapper, module._compiled_forward = {}, None, None
    if vars(original):  # it is still empty if it is being copied or unpickled, and refers to its compiled self
        _wrapper_of(module)
    return module


class CompiledModule:
    """The first base of each compiled module's type. The second is the original's class."""

    __slots__ = ()

    _orig_mod: Any
    _compiler: Compiler
    _own_attributes: dict[str, Any]  # a `forward` that was assigned to this object, and the like
    _wrapper: Any  # PyTorch's wrapper, which compiles the original's call with its hooks
    _compiled_forward: Any  # the original's `forward`, and that compiled

    def __init_subclass__(cls) -> None:
        """Comes before the original's, which might register the new type or ask it for arguments."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """`type(module)(...)` and class methods make a new module, which nobody has asked to compile."""
        return cls.__bases__[1](*args, **kwargs)

    def __del__(self) -> None:
        """Whatever the original's class releases is the original's to release."""

    # Calls

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_traced = torch.compiler.is_dynamo_compiling()
        if self._own_attributes if is_traced else _own_slot(self, "_own_attributes"):
            # Someone has hooked this very object, or wrapped its `forward`, and expects to be handed it in turn.
            # So it is called as any module is, and only `forward` is compiled.
            return type(self._orig_mod).__call__(self, *args, **kwargs)
        if is_traced:  # inside a compiled caller, whose graph it joins
            return self._orig_mod(*args, **kwargs)
        wrapper = _own_slot(self, "_wrapper")
        return internals.bare_call(_wrapper_of(self) if wrapper is None else wrapper)(*args, **kwargs)

    @property
    def forward(self) -> Any:
        if "forward" in self._own_attributes:
            return self._own_attributes["forward"]
        eager = self._orig_mod.forward
        if torch.compiler.is_dynamo_compiling():
            return eager
        if self._compiled_forward is None or self._compiled_forward[0] != eager:  # the original's may be replaced
            _compile_forward(self, eager)
        return self._compiled_forward[1]

    @property
    def dynamo_ctx(self) -> Callable[[Any], Any]:
        """Compiles something else with the same keywords. PyTorch's wrapper has it too, and Lightning uses it."""
        return self._compiler.again

    # Attributes

    def __getattribute__(self, name: str) -> Any:
        """State is read through the original, though `__dict__` has it too. Dynamo notes a write by the object that it
        went to, and would not see that it changes the other one."""
        if name == "__class__":
            return type(self) if torch.compiler.is_dynamo_compiling() else _class_shown_to(sys._getframe(1), self)
        if name in _OWN_SLOTS or name in _OWN_MEMBERS or name in type(self).__dict__:
            return super().__getattribute__(name)
        return self.__getattr__(name)

    def __getattr__(self, name: str) -> Any:
        if name in _OWN_SLOTS:
            raise AttributeError(f"a compiled module has no {name!r} yet")
        if name in self._own_attributes:
            return self._own_attributes[name]
        if name in internals.SAVING_METHODS:
            return getattr(_wrapper_of(self), name)
        return getattr(self._orig_mod, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OWN_SLOTS:
            object.__setattr__(self, name, value)
            if name == "_orig_mod":
                object.__setattr__(self, "__dict__", vars(value))
        elif name == "forward" or name in self._own_attributes or _is_forward_of(self, value):
            # Libraries wrap `forward` by assigning to it, and keep the old one under another name. Both call compiled
            # code, so neither belongs on the original.
            self._own_attributes[name] = value
        else:
            setattr(self._orig_mod, name, value)

    def __delattr__(self, name: str) -> None:
        if name in self._own_attributes:
            del self._own_attributes[name]
        else:
            delattr(self._orig_mod, name)

    # Identity

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Any]]:
        """It lists itself, since that is the object which its parent holds."""
        for name, module in self._orig_mod.named_modules(*args, **kwargs):
            yield name, self if module is self._orig_mod else module

    def modules(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        for module in self._orig_mod.modules(*args, **kwargs):
            yield self if module is self._orig_mod else module

    def __eq__(self, other: object) -> bool:
        return self._orig_mod == (other._orig_mod if isinstance(other, CompiledModule) else other)

    def __hash__(self) -> int:
        return hash(self._orig_mod)

    def __repr__(self) -> str:
        return f"refcompiler.compile({self._orig_mod!r})"

    # Copies: each is a copy of the original, made in its class's own way, and compiled with the same keywords.

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return self.dynamo_ctx, (self._orig_mod,), self._own_attributes or None

    def __setstate__(self, own_attributes: dict[str, Any]) -> None:
        self._own_attributes = dict(own_attributes)

    def __copy__(self) -> Any:
        duplicate = self.dynamo_ctx(copy.copy(self._orig_mod))
        duplicate.__setstate__(self._own_attributes)
        return duplicate

    __deepcopy__ = None  # hides the original's, so that `copy.deepcopy` goes by `__reduce_ex__`


_OWN_MEMBERS = frozenset([*vars(CompiledModule), *internals.STEPS_OF_A_MODULES_CALL])

# Compiled code reads attributes too, and Dynamo would take each such call for a function to compile. It still traces
# through these from a caller.
for _name in ("__getattribute__", "__getattr__", "__setattr__", "__delattr__", "__eq__", "__hash__"):
    internals.never_compile(vars(CompiledModule)[_name])
internals.never_compile(vars(CompiledModule)["forward"].fget)


def _class_shown_to(caller: FrameType, module: CompiledModule) -> type:
    """It follows the original's, which sharding, parametrizations and lazy modules all replace."""
    asker = caller.f_globals.get("__name__", "")
    if asker in _ASK_FOR_PYTORCHS_WRAPPER:
        return internals.OptimizedModule
    # Dynamo looks attributes up in this class, where Python itself goes by the type.
    return type(module) if internals.is_part_of_dynamo(asker) else type(module._orig_mod)


@internals.not_traced
def _wrapper_of(module: CompiledModule) -> Any:
    if module._wrapper is None:
        module._wrapper = module._compiler.capture(module._orig_mod)
    return module._wrapper


@internals.not_traced
def _compile_forward(module: CompiledModule, eager: Callable[..., Any]) -> None:
    module._compiled_forward = eager, module.dynamo_ctx(eager)


def _is_forward_of(module: CompiledModule, value: object) -> bool:
    compiled = module._compiled_forward and module._compiled_forward[1]
    return callable(value) and value is module._own_attributes.get("forward", compiled)


# Each lives as long as a module of its type does, and keeps alive the class whose id is its key.
_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


def _class_for(base: type) -> type:
    if (known := _classes.get(id(base))) is not None:
        return known
    members: dict[str, Any] = {"__slots__": _OWN_SLOTS}
    members |= {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    for name in dir(base):
        is_ours = name.startswith("__") or name in _OWN_MEMBERS
        if not is_ours and inspect.isfunction(method := inspect.getattr_static(base, name, None)):
            members[name] = _run_on_original(name, method)
    metaclass: Any = type(base)
    made = _classes[id(base)] = metaclass(base.__name__, (CompiledModule, base), members)
    return made


def _run_on_original(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    adds_call_hook = name.startswith("register_") and name.endswith("_hook") and "state_dict" not in name

    @functools.wraps(method)
    def run(self: CompiledModule, *args: Any, **kwargs: Any) -> Any:
        result = getattr(self._orig_mod, name)(*args, **kwargs)
        if adds_call_hook:  # see `__call__`
            self._own_attributes["_is_hooked"] = True
        return self if result is self._orig_mod else result  # `.eval()` and `.to()` must not shed the compiler

    return run
