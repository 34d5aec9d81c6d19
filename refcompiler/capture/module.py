"""What `compile` returns for a module: a stand-in that compiles calls, and passes all else on to the original.

It holds no state and is not the original's parent, so the names of parameters, in it and in any module that contains
it, are those that they would be without it.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from refcompiler import torch_internals as internals

# These know a compiled module only as an instance of the wrapper that `torch.compile` returns. To all other code ours
# must not be one: PyTorch's distributed checkpoints would expect "_orig_mod" in its keys, Fabric would replace it by a
# call to `torch.compile`, and Dynamo guards on the class that it saw.
_EXPECT_PYTORCHS_WRAPPER = ("accelerate.", "lightning.pytorch.", "pytorch_lightning.", "transformers.trainer")


class CompiledModule(nn.Module):
    _orig_mod: Any  # under the name that libraries look for in what torch.compile returns

    def __init__(self, original: nn.Module, compiled: nn.Module, compile_again: Callable[..., Any]) -> None:
        call = internals.bare_call(compiled)
        if inspect.isfunction(call):
            call.__wrapped__ = original.forward  # type: ignore[attr-defined]  # where `inspect.signature` looks
        # Lightning compiles a module's steps by calling `dynamo_ctx` on each.
        vars(self).update(_orig_mod=original, forward=call, dynamo_ctx=compile_again, _wrapper=compiled)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` asks, when the type itself does not match."""
        if str(sys._getframe(1).f_globals.get("__name__")).startswith(_EXPECT_PYTORCHS_WRAPPER):
            return _as_pytorchs_wrapper(self._orig_mod.__class__)
        return type(self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)  # hooks are the original's, and run inside

    def __getattr__(self, name: str) -> Any:
        if _is_own(name):
            raise AttributeError(f"a compiled module has no attribute {name!r}")
        if name in internals.SAVING_METHODS:
            return functools.partial(_saving, self, name)
        return getattr(self._orig_mod, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if _is_own(name):
            object.__setattr__(self, name, value)
        else:
            setattr(self._orig_mod, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._orig_mod, name)

    def __dir__(self) -> list[str]:
        return dir(self._orig_mod)

    def __bool__(self) -> bool:
        return bool(self._orig_mod)

    def __len__(self) -> int:
        return len(self._orig_mod)

    def __getitem__(self, key: Any) -> Any:
        return self._orig_mod[key]

    def __repr__(self) -> str:
        return f"refcompiler.compile({self._orig_mod!r})"

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[nn.Module]]:
        """A deep copy or an unpickled one is a copy of the original, compiled with the same keywords."""
        return self.dynamo_ctx, (self._orig_mod,)


@functools.cache
def _as_pytorchs_wrapper(original: Any) -> type:
    """A class with no instances. transformers finds a model's labels by its class's name and `forward`."""
    bases = CompiledModule, internals.OptimizedModule
    return type(f"Compiled{original.__name__}", bases, {"forward": original.forward})


def _saving(module: CompiledModule, name: str, *args: Any, **kwargs: Any) -> Any:
    """PyTorch's wrapper compiles ahead of time, saves and loads by replacing its own `forward`."""
    result = getattr(module._wrapper, name)(*args, **kwargs)
    module.forward = internals.bare_call(module._wrapper)
    return result


def _is_own(name: str) -> bool:
    # Libraries wrap `forward` by assigning to it, and accelerate keeps the old one, to put it back on whichever module
    # holds it. Set on the original, either call would call itself.
    return name in ("forward", "_original_forward", "_orig_mod") or (name.startswith("__") and name.endswith("__"))


def _passed_on(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def passed_on(self: CompiledModule, *args: Any, **kwargs: Any) -> Any:
        result = getattr(self._orig_mod, name)(*args, **kwargs)
        return self if result is self._orig_mod else result  # `.eval()` and `.to()` must not shed the compiler

    return passed_on


# Inherited methods never reach `__getattr__`, and the original's class may have overridden any of them.
for _name, _method in vars(nn.Module).items():
    if inspect.isfunction(_method) and not _is_own(_name):
        setattr(CompiledModule, _name, _passed_on(_name, _method))
