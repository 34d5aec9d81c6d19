"""Ties graph nodes back to the user's program: its lines, and its names for the inputs."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
import traceback

import torch
from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.ir.errors import CompileError
from refcompiler.ir.program import Origin

_FRAME = re.compile(r'File "(.+)", line (\d+), in .*\n\s*(.*)')
_TORCH = os.path.dirname(torch.__file__) + os.sep
_NOT_THE_USERS = (_TORCH, os.path.dirname(os.path.dirname(__file__)) + os.sep, contextlib.__file__, "<eval_with_key>")
_AUTOGRAD_NODE = re.compile(r"(\S+) \(NodeCall")  # how compiled autograd marks the source of its nodes
_NOISE = re.compile(r"\b(L|G|self|_modules|_parameters|_buffers)\b")


def is_pytorchs(file: str) -> bool:
    return file.startswith(_TORCH)


@functools.lru_cache(maxsize=4096)
def _user_frame(stack: str) -> tuple[str, int, str]:
    """The innermost frame outside PyTorch."""
    frames = _FRAME.findall(stack)
    file, line, code = next(
        (f for f in reversed(frames) if not f[0].startswith(_TORCH)), frames[-1] if frames else ("", 0, "")
    )
    return file, int(line), "" if code.startswith('File "') else code.strip()


def origin_of(node: fx.Node) -> Origin:
    target = node.target
    op = internals.op_path(target) if internals.is_operator(target) else getattr(target, "__name__", str(target))
    return Origin(node.name, op, *_user_frame(node.meta.get("stack_trace") or ""))


def origin_of_derivative(name: str, stack: str) -> Origin:
    return Origin(name, name, *_user_frame(stack))


def failure(stage: str, origin: Origin | None, error: Exception) -> CompileError:
    """Names what a stage could not handle, the user's line and a way round."""
    way_round = "move that code into a function marked @torch.compiler.disable, which runs in eager mode"
    if internals.in_compiled_autograd():
        way_round = "run this backward with compiled autograd off; a compiled forward still has a compiled backward"
    place = f" in {origin}" if origin else ""
    if origin and (autograd_node := _AUTOGRAD_NODE.match(origin.code)):
        place = f" in autograd node {autograd_node[1]} ({origin.op})"
    if not origin or not origin.file or origin.file.startswith(_NOT_THE_USERS):
        callers = (
            frame for frame in reversed(traceback.extract_stack()) if not frame.filename.startswith(_NOT_THE_USERS)
        )
        place += "".join(f", called from {f.filename}:{f.lineno}: {f.line}" for f in itertools.islice(callers, 1))
    cause = re.split(r"\n+(While executing|from user code)", str(error))[0].strip()
    message = f"stage '{stage}' failed{place}\n  {type(error).__name__}: {cause}\n  To get round it, {way_round}."
    return CompileError(message, stage=stage, origins=[origin] if origin else [])


def user_names(captured: fx.GraphModule) -> list[str]:
    """For each input of a captured graph, an identifier close to what the user calls it."""
    sources = map(internals.source_of_input, captured.graph.find_nodes(op="placeholder"))
    return [
        re.sub(r"^(?=\d)", "item_", "_".join(re.findall(r"[A-Za-z0-9]+", _NOISE.sub("", text)))) for text in sources
    ]


def name_inputs(module: fx.GraphModule, names: list[str]) -> None:
    for node in module.graph.find_nodes(op="placeholder"):
        number = internals.input_number(node)
        if number is not None and number < len(names) and names[number]:
            node.meta["user_name"] = names[number]


def input_name(node: fx.Node) -> str:
    return node.meta.get("user_name", node.name)
