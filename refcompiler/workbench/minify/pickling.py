"""Carries functions and objects to another process: PyTorch's by their names, and a user's own whole."""

from __future__ import annotations

import contextlib
import io
import math
import operator
import sys
from collections.abc import Sequence
from typing import Any

import torch

from refcompiler import torch_internals as internals
from refcompiler.ir.evaluate import find_operator
from refcompiler.workbench.sandbox import is_users


def public_name(x: Any) -> str | None:
    if internals.is_operator(x):
        return f"torch.ops.{internals.op_path(x)}"
    if internals.traced_overloads(x) is not None:
        return f"torch.ops.{x}"
    name = getattr(x, "__name__", "")
    homes = {"operator": operator, "math": math, "torch": torch, "torch.nn.functional": torch.nn.functional}
    return next((f"{path}.{name}" for path, home in homes.items() if getattr(home, name, None) is x), None)


def _is_the_users(module: Any) -> bool:
    """Whether a module is neither installed nor ours, so that another process may not find it."""
    is_ours = module.__name__.partition(".")[0] in ("refcompiler", "torch", "__main__")
    return not is_ours and is_users(getattr(module, "__file__", None))


def pickled(objects: Sequence[Any]) -> bytes:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, x: Any) -> Any:
            if isinstance(x, type(torch.ops.aten)):
                return find_operator, (x.name,)
            if internals.traced_overloads(x) is not None or internals.is_operator(x):
                return find_operator, (str(public_name(x)).removeprefix("torch.ops."),)
            return super().reducer_override(x)

    with contextlib.ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            is_new = name not in cloudpickle.list_registry_pickle_by_value()
            if type(module) is type(sys) and module.__name__ == name and is_new and _is_the_users(module):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        Pickler(file := io.BytesIO()).dump(list(objects))
    return file.getvalue()
