"""`nn.LSTM`, `nn.GRU` and `nn.RNN` as loops: one for each layer and direction, after one product for all its inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from refcompiler.functionalize.loops.looper import Looper
from refcompiler.functionalize.loops.steps import Step


def _lstm(h: Tensor, c: Tensor, x: Tensor, weights: Tensor, projection: Tensor | None = None) -> list[Tensor]:
    admit, keep, candidate, show = (x + F.linear(h, weights)).chunk(4, 1)
    c = keep.sigmoid() * c + admit.sigmoid() * candidate.tanh()
    h = show.sigmoid() * c.tanh()
    h = h if projection is None else F.linear(h, projection)
    return [h, c, h]


def _gru(h: Tensor, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> list[Tensor]:
    (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = x.chunk(3, 1), F.linear(h, weights, bias).chunk(3, 1)
    candidate = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return [(h - candidate) * (x_keep + h_keep).sigmoid() + candidate] * 2


def _tanh(h: Tensor, x: Tensor, weights: Tensor) -> list[Tensor]:
    return [(x + F.linear(h, weights)).tanh()] * 2


def _relu(h: Tensor, x: Tensor, weights: Tensor) -> list[Tensor]:
    return [(x + F.linear(h, weights)).relu()] * 2


_CELLS: dict[Any, Step] = {torch.lstm: _lstm, torch.gru: _gru, torch.rnn_tanh: _tanh, torch.rnn_relu: _relu}


def is_a_network(node: fx.Node) -> bool:
    """A call on packed sequences has its weights in the fourth place."""
    return node.op == "call_function" and node.target in _CELLS and len(node.args) == 9 and type(node.args[3]) is bool


def replace(node: fx.Node, looper: Looper) -> None:
    cell = _CELLS[node.target]

    def network(*arguments: Any) -> tuple[Tensor, ...]:
        return _network(looper, cell, *arguments)

    node.target = network


def _network(
    looper: Looper,
    cell: Step,
    x: Tensor,
    initial: Tensor | Sequence[Tensor],
    parameters: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    trains: bool,
    is_bidirectional: bool,
    is_batch_first: bool,
) -> tuple[Tensor, ...]:
    """It takes the arguments of `torch.lstm`, and returns the same."""
    states, directions = [initial] if isinstance(initial, Tensor) else initial, 1 + is_bidirectional
    x, each = x.transpose(0, 1) if is_batch_first else x, len(parameters) // (layers * directions)
    last_states = []
    for layer in range(layers):
        outputs = []
        for number in range(layer * directions, (layer + 1) * directions):
            of_inputs, of_state, *others = parameters[number * each : (number + 1) * each]
            bias = None
            if has_biases and cell is _gru:  # its second bias is scaled by a gate, so it stays in the loop
                bias, *others = others
            elif has_biases:
                bias, others = others[0] + others[1], others[2:]
            inputs, carries = F.linear(x, of_inputs, bias), [state[number] for state in states]
            reverse = bool(number % directions)
            last, (output,) = looper.run(cell, carries, [inputs], [of_state, *others], x.shape[0], reverse)
            last_states.append(last)
            outputs.append(output)
        x = torch.cat(outputs, 2) if is_bidirectional else outputs[0].contiguous()
        x = F.dropout(x, dropout, trains and layer < layers - 1)
    return x.transpose(0, 1) if is_batch_first else x, *map(torch.stack, zip(*last_states, strict=True))
