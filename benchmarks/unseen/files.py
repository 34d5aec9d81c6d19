"""Makes a workload out of a Python file that defines `Model`, `get_init_inputs()` and `get_inputs()`."""

import importlib.machinery
import importlib.util
import inspect
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from benchmarks.workload import Function, Step, Workload

_NEEDED = ("Model", "get_init_inputs", "get_inputs")


class NotAProgram(Exception):
    """The file runs, and is not of the form that we can time."""


@dataclass(frozen=True)
class FileWorkload(Workload):
    """The model may take and return anything that holds tensors.

    In training every output that requires a gradient is given one, and `cotangent` holds them all, end to end.
    """

    arguments: tuple[Any, ...] = ()  # as `get_inputs` gave them, with `inputs` to stand in for their tensors
    trained: tuple[tuple[int, torch.Size], ...] = ()  # the number and shape of each output that has a gradient

    def step(self, function: Function) -> Step:
        inputs = iter(self.inputs)
        arguments = pytree.tree_map_only(Tensor, lambda _: next(inputs), self.arguments)
        if self.cotangent is None:
            return lambda: (_tensors_in(function(*arguments)), ())
        leaves = list(self._leaves().values())
        pieces = self.cotangent.split([shape.numel() for _, shape in self.trained])
        cotangents = [piece.view(shape) for piece, (_, shape) in zip(pieces, self.trained, strict=True)]

        def forward_and_backward() -> Any:
            outputs = _tensors_in(function(*arguments))
            roots = [outputs[number] for number, _ in self.trained]
            return outputs, torch.autograd.grad(roots, leaves, cotangents, materialize_grads=True)

        return forward_and_backward


def find_files(folder: Path) -> list[Path]:
    """In its subfolders too, and with 2_name.py before 10_name.py."""

    def is_a_program(path: Path) -> bool:
        is_hidden = any(part.startswith((".", "__")) for part in path.relative_to(folder).parts)
        return path.suffix.lower() == ".py" and path.is_file() and not is_hidden

    def in_reading_order(path: Path) -> list[Any]:
        return [int(part) if k % 2 else part for k, part in enumerate(re.split("([0-9]+)", str(path)))]

    return sorted(filter(is_a_program, folder.rglob("*")), key=in_reading_order)


def load(path: Path, device: torch.device, training: bool) -> FileWorkload:
    """It runs the file, and its model once in eager mode, so it raises whatever those raise."""
    torch.manual_seed(0)
    module = _imported(path)
    if missing := [name for name in _NEEDED if not callable(getattr(module, name, None))]:
        raise NotAProgram(f"it does not define {' or '.join(missing)}")
    model = _built(module.Model, module.get_init_inputs())
    if not isinstance(model, nn.Module):
        raise NotAProgram(f"its Model makes a {type(model).__name__}, which is no torch.nn.Module")
    given = module.get_inputs()
    arguments = tuple(given) if isinstance(given, list | tuple) else (given,)
    inputs = tuple(x.detach().to(device).requires_grad_(training and x.requires_grad) for x in _tensors_in(arguments))
    if not inputs:
        raise NotAProgram("its get_inputs() returns no tensor")
    model = model.to(device).train(training)
    if training and not any(x.requires_grad for x in (*inputs, *model.parameters())):
        inputs = tuple(x.requires_grad_(x.is_floating_point()) for x in inputs)
    return _completed(FileWorkload(model, inputs, arguments=arguments), training)


def _imported(path: Path) -> ModuleType:
    """It may import the files beside it. Dynamo looks a function's module up by name, so it is given a place."""
    sys.path.append(str(path.parent))
    loader = importlib.machinery.SourceFileLoader("benchmarked_program", str(path))
    spec = importlib.util.spec_from_loader(loader.name, loader)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _built(model_class: Any, given: Any) -> Any:
    """`get_init_inputs` returns the arguments. Some collections have it return keywords, or a pair of both."""
    match given:
        case None:
            return model_class()
        case Mapping():
            return model_class(**given)
        case [list() as args, dict() as kwargs] if _accepts(model_class, args, kwargs):
            return model_class(*args, **kwargs)
        case list() | tuple():
            return model_class(*given)
    raise NotAProgram(f"its get_init_inputs() returns a {type(given).__name__}, and should return a list")


def _accepts(function: Any, args: list[Any], kwargs: dict[Any, Any]) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _completed(workload: FileWorkload, training: bool) -> FileWorkload:
    """One call shows which outputs need a gradient, and whether the model draws random numbers."""
    saved, before = workload.save(), _generator_states(workload.device)
    with torch.set_grad_enabled(training):
        outputs, _ = workload.step(workload.function)()
    is_random = not all(map(torch.equal, before, _generator_states(workload.device)))
    workload.restore(workload.save() | saved)
    if not outputs:
        raise NotAProgram("its model returns no tensor")
    if not training:
        return replace(workload, random=is_random)
    trained = tuple((number, x.shape) for number, x in enumerate(outputs) if x.requires_grad)
    if not trained:
        raise NotAProgram("none of its outputs has a gradient")
    dtype = outputs[trained[0][0]].dtype
    cotangent = torch.randn(sum(shape.numel() for _, shape in trained), dtype=dtype, device="cpu")
    return replace(workload, random=is_random, cotangent=cotangent.to(workload.device), trained=trained)


def _generator_states(device: torch.device) -> list[Tensor]:
    module = torch.get_device_module(device)
    return [torch.get_rng_state(), *([] if module is torch.cpu else [module.get_rng_state(device)])]


def _tensors_in(value: Any) -> tuple[Tensor, ...]:
    if isinstance(value, Tensor):  # by far the commonest result, and this is on the clock
        return (value,)
    return tuple(leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor))
