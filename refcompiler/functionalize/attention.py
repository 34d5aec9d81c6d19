"""Recognizes attention that is written out by hand, and calls the library's fused op instead.

For example:

    (q @ k.mT / 8).softmax(-1) @ v      ->      scaled_dot_product_attention(q, k, v, scale=1 / 8)

The fused op rounds nothing in between, so under eager numerics only float32 qualifies. It also gives zeros for a row
that is masked entirely, where softmax gives NaN. That is put back, which leaves masks to graphs with no gradient.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from refcompiler import torch_internals as internals

_FEWEST_SCORES = 256 * 256  # for each head; fewer stay in cache between the three kernels
_SPELLINGS = {"truediv": "div", "bmm": "matmul"}
_READ_ONLY = {"transpose", "permute", "view", "reshape", "contiguous", "getitem", "getattr", "size", "unsqueeze"}


def _name(node: Any) -> str:
    """The op behind a node of a captured graph, whether it is written as a method, a function or an operator."""
    if not isinstance(node, fx.Node) or node.op not in ("call_method", "call_function"):
        return ""
    if isinstance(node.target, str):
        return _SPELLINGS.get(node.target, node.target)
    name = getattr(node.target, "__name__", "")
    is_known = node.target is getattr or any(node.target is getattr(home, name, None) for home in (torch, F, operator))
    return _SPELLINGS.get(name, name) if is_known else ""


def _traced(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def _attend(q: Tensor, k_transposed: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    result = F.scaled_dot_product_attention(q, k_transposed.mT, v, mask, scale=scale).contiguous()
    return result if mask is None else result.masked_fill(mask.amax(-1, keepdim=True) == -math.inf, math.nan)


def _does_nothing(p: Any = 0.5, training: Any = True, inplace: Any = False, *, train: Any = True) -> bool:
    """Given the arguments of a dropout."""
    return training is False or train is False or p == 0


def _match(last: fx.Node, any_float: bool) -> tuple[list[fx.Node], tuple[Any, ...]] | None:
    """Walks back from a product. Gives the nodes on the way, and the arguments of `_attend`."""
    chain = [last]

    def take(*names: str, arguments: int | None = 2) -> fx.Node | None:
        node: Any = chain[-1].args[0]
        if (
            _name(node) not in names
            or len(node.users) != 1
            or (arguments and (len(node.args) != arguments or node.kwargs))
        ):
            return None
        chain.append(node)
        return node

    if (dropout := take("dropout", arguments=None)) and not _does_nothing(*dropout.args[1:], **dropout.kwargs):
        return None
    if not (softmax := take("softmax", arguments=None)) or len(softmax.args) > 2 or softmax.kwargs.keys() - {"dim"}:
        return None
    masked, scaled, scores = take("add"), take("mul", "div"), take("matmul")
    factor: Any = scaled.args[1] if scaled else 1
    if scores is None or not isinstance(factor, int | float) or not 0 < factor < math.inf:
        return None
    operands = [*scores.args, last.args[1], masked.args[1] if masked else None]
    q, k, v, mask = map(_traced, operands)
    tensors = [q, k, v, *map(_traced, chain)] + [mask] * bool(masked)
    if not all(internals.is_plain_fake(x) and x.dtype == q.dtype for x in tensors):
        return None
    if not (q.dtype == torch.float32 or any_float) or (masked and (mask.dim() < 2 or _traced(last).requires_grad)):
        return None
    if [*softmax.args[1:], *softmax.kwargs.values()] not in ([-1], [3]) or not q.dim() == k.dim() == v.dim() == 4:
        return None
    shapes = [_traced(node).shape for node in chain[1:]]
    same = [(q.shape[:2], k.shape[:2]), (q.shape[:2], v.shape[:2]), (q.shape[3:], v.shape[3:]), (shapes[0], shapes[-1])]
    if not all(str(a) == str(b) for a, b in same) or math.prod(map(internals.typical, shapes[0][2:])) < _FEWEST_SCORES:
        return None
    return chain, (*operands, 1 / factor if _name(scaled) == "div" else float(factor))


def _nothing_changes_between(chain: list[fx.Node]) -> bool:
    node = chain[-1]
    while node is not chain[0]:
        if node not in chain and _name(node) not in _READ_ONLY:
            return False
        node = node.next
    return True


def recognize_attention(captured: fx.GraphModule, any_float: bool) -> None:
    changed = False
    for node in list(captured.graph.nodes):
        match = _match(node, any_float) if _name(node) == "matmul" and len(node.args) == 2 and not node.kwargs else None
        if match and _nothing_changes_between(match[0]):
            node.op, node.target, node.args, changed = "call_function", _attend, match[1], True
            for replaced in match[0][1:]:
                captured.graph.erase_node(replaced)
    if changed:
        captured.recompile()
