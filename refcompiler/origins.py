"""Ties graph nodes back to the user's program: its lines, and its names for the inputs."""

from __future__ import annotations

import functools
import os
import re

import torch
from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.ir.program import Origin

_FRAME = re.compile(r'File "(.+)", line (\d+), in .*\n\s*(.*)')
_TORCH = os.path.dirname(torch.__file__) + os.sep
_NOISE = re.compile(r"\b(L|G|self|_modules|_parameters|_buffers)\b")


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


def failure(stage: str, origin: Origin | None, error: Exception) -> str:
    """The message for an op that a stage could not handle."""
    cause = str(error).partition("\n\nWhile executing")[0].strip()
    return (
        f"stage '{stage}' failed{f' in {origin}' if origin else ''}\n  {type(error).__name__}: {cause}\n"
        "  To get round it, move that code into a function marked @torch.compiler.disable, which runs in eager mode."
    )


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
