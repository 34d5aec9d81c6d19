"""Rolls up again the Python loops that Dynamo has unrolled.

    for t in range(1000):                        h, ys = loop(step, h, x.movedim(1, 0), w)
        h = tanh(x[:, t] + h @ w)        ->      y = ys.movedim(0, 1).contiguous()
        ys.append(h)
    y = stack(ys, 1)

rounds.py writes the step. This module finds the rounds, settles what they update and what the rest of the graph takes
from them, and puts the loop in their place. A loop that fails any test stays unrolled, which is only slower to compile.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.functionalize.layers import kinds_of, periods_from
from refcompiler.functionalize.loops.joins import is_a_join, join_stacks
from refcompiler.functionalize.loops.looper import Looper
from refcompiler.functionalize.loops.parts import own_copy
from refcompiler.functionalize.loops.rounds import Carry, Later, Rounds, Unlike, memory
from refcompiler.ir.program import THIN
from refcompiler.torch_internals import example

FEWEST_ROUNDS = 16  # a shorter loop compiles soon enough, and unrolled its rounds can fuse with each other
_PEELED = (0, 0), (1, 0), (0, 1), (1, 1), (2, 0), (2, 1)  # the rounds that stay unrolled, at the start and at the end
_SMALLEST_WIDE = 1 << 22  # elements


def loops_in(module: fx.GraphModule) -> Iterator[Loop]:
    """The caller may roll each before it takes the next."""
    nodes = [node for node in module.graph.nodes if node.op not in ("placeholder", "output")]
    if len(nodes) < FEWEST_ROUNDS or any(node.target is torch.autograd.grad for node in nodes):
        return
    kinds, places = kinds_of(nodes)
    start, failed = 0, dict[int, int]()  # where the run of each length that could not be rolled ends
    while start < len(nodes):
        for length in periods_from(start, kinds, places, shortest=1):
            if start < failed.get(length, 0):
                continue
            ahead = range(start + length, len(nodes))
            end = failed[length] = next((k for k in ahead if kinds[k] != kinds[k - length]), len(nodes))
            if (end - start) // length >= FEWEST_ROUNDS and (loop := _best_loop(nodes[start:end], length)):
                start = nodes.index(loop.rounds.rounds[-1][-1], start)
                yield loop
                break
        start += 1


def _best_loop(run: list[fx.Node], length: int) -> Loop | None:
    """If the first or the last round lacks some nodes, it is not plain where a round begins."""
    found = []
    for first in {0, len(run) % length}:
        rounds = [run[k : k + length] for k in range(first, len(run) - length + 1, length)]
        for before, after in _PEELED:
            with contextlib.suppress(Unlike):
                found.append(Loop(Rounds(rounds[before : len(rounds) - after])))
                break
    return min(found, key=lambda loop: len(loop.rounds.carries), default=None)


def _size(x: Any) -> int:
    return math.prod(map(internals.typical, x.shape)) if isinstance(x, torch.Tensor) else 0


class Loop:
    """Rounds whose effects on the rest of the graph are understood."""

    def __init__(self, rounds: Rounds) -> None:
        self.rounds, self.graph = rounds, rounds.rounds[0][0].graph
        self.inside = rounds.place
        if not rounds.carries and all(j in rounds.parts and j not in rounds.stores for j in range(len(rounds.columns))):
            raise Unlike  # it only takes a tensor apart, for a loop that follows
        sequences = [x for later, _ in rounds.sequences.values() for x in later.operands if isinstance(x, fx.Node)]
        initial = [carry.initial for carry in rounds.carries.values() if isinstance(carry.initial, fx.Node)]
        self.outer_memory = {x for node in (*initial, *sequences, *rounds.fixed) for x in memory(node)}
        self.updated: dict[int, tuple[fx.Node, Hashable]] = {}
        self._check_operands(initial, sequences)
        self._carry_updates(initial, sequences)
        self.last: dict[fx.Node, Any] = {}  # the nodes that are a carry's last value, each with that carry's key
        self.stacked: dict[int, list[fx.Node]] = {}  # the other nodes that are used outside, by their column
        self._find_uses()

    def _check_operands(self, initial: list[fx.Node], sequences: list[fx.Node]) -> None:
        rounds = self.rounds
        if any(map(internals.has_size_from_data, example([*initial, *sequences, *rounds.fixed]))):
            raise Unlike
        # Unrolled, each round computes a wide matrix again from its thin sources. A loop would need it stored.
        given = sum(map(_size, example(self.graph.find_nodes(op="placeholder"))))
        if any(_size(example(node)) >= max(THIN * given, _SMALLEST_WIDE) for node in rounds.fixed):
            raise Unlike
        for number, store in rounds.stores.items():
            others = [x.base for j, x in rounds.stores.items() if j != number] + [*initial, *rounds.fixed]
            if abs(store.stride) < store.width or any(memory(store.base) & memory(node) for node in others):
                raise Unlike
        # What the last round computes only for a next one has no gradient. A loop would give it 0, and 0 * inf is NaN.
        passed_on = (rounds.columns[carry.next] for carry in rounds.carries.values() if isinstance(carry.next, int))
        if any(getattr(example(column[-1]), "requires_grad", False) and not column[-1].users for column in passed_on):
            raise Unlike

    def _carry_updates(self, initial: list[fx.Node], sequences: list[fx.Node]) -> None:
        """A tensor that every round updates in place becomes a carry, and gets its last value after the loop."""
        rounds, second = self.rounds, self.rounds.rounds[1]
        earlier = self.outer_memory.union(*map(memory, rounds.rounds[0]))
        writers = [node for j, node in enumerate(second) if j not in rounds.stores and internals.written_by(node)]
        if any(map(internals.changes_only_metadata, writers)):
            raise Unlike
        written = {x for node in writers for target in internals.written_by(node) for x in memory(target)}
        for storage in written & earlier:
            owners = [node for node in (*initial, *sequences, *rounds.fixed) if storage in memory(node)]
            if len(owners) != 1 or owners[0] in sequences:
                raise Unlike
            key: Hashable
            if (owner := owners[0]) in rounds.fixed:
                key, given = owner, rounds.fixed.pop(owner)
                rounds.carries[key] = Carry(given, owner, given)
            else:
                key, carry = next((key, x) for key, x in rounds.carries.items() if x.initial is owner)
                if not isinstance(carry.next, int) or example(rounds.columns[carry.next][-1]) is not example(owner):
                    raise Unlike
            self.updated[storage] = owner, key

    def _find_uses(self) -> None:
        rounds = self.rounds
        finals = {
            rounds.columns[key[0]][1 - len(key)]: key
            for key in rounds.carries
            if isinstance(key, tuple) and key[0] not in rounds.stores
        }
        later = itertools.dropwhile(lambda node: node is not rounds.rounds[-1][-1], self.graph.nodes)
        written = {x for node in list(later)[1:] for target in internals.written_by(node) for x in memory(target)}
        written.update(self.updated, *(memory(store.base) for store in rounds.stores.values()))
        taken: set[int] = set()
        for node, (_, number) in self.inside.items():
            if not (users := [user for user in node.users if user not in self.inside]):
                continue
            if not internals.is_plain(value := example(node)):
                raise Unlike
            (storage,) = memory(node)
            if storage in self.updated and value is example(self.updated[storage][0]):
                self.last[node] = self.updated[storage][1]
                continue
            if not all(map(is_a_join, users)):  # any other use could tell how it lies in memory, and beside what
                layout = internals.layout_of(value)
                if storage in self.outer_memory or storage in taken or layout.extent != layout.numel or layout.overlaps:
                    raise Unlike
                taken.add(storage)
            if storage in written and (node not in finals or storage in self.outer_memory):
                raise Unlike
            if node in finals and not all(map(is_a_join, users)) and (storage in written or number not in self.stacked):
                self.last[node] = finals[node]
            else:
                self.stacked.setdefault(number, []).append(node)


def _zeros(like: torch.Tensor) -> Later:
    shape = list(like.shape)
    return Later(lambda: torch.zeros(shape, dtype=like.dtype, device=like.device), ())


def roll(
    module: fx.GraphModule, loop: Loop, looper: Looper, with_inner_loops: Callable[[fx.GraphModule], fx.GraphModule]
) -> None:
    rounds, graph = loop.rounds, module.graph
    for number, (node, *others) in list(loop.stacked.items()):
        if not others and node is rounds.columns[number][-1]:  # only the last is wanted, which a carry can hold
            given = rounds.graph.placeholder(f"last_{number}")
            rounds.carries[node], loop.last[node] = Carry(given, _zeros(example(node)), number), node
            del loop.stacked[number]
    step = with_inner_loops(_step_of(loop))
    reverse = next((from_end for _, from_end in rounds.sequences.values() if from_end), False)
    sources: list[list[fx.Node | Later]] = [
        [x.initial for x in rounds.carries.values()],
        [x for x, _ in rounds.sequences.values()],
    ]
    # Each `Later` goes in as its operands, so that the graph knows which nodes it needs.
    arguments = [[x.operands if isinstance(x, Later) else (x,) for x in each] for each in sources]

    def rolled(initial: Any, sequences: Any, fixed: Any, filled: Any, updated: Any) -> list[torch.Tensor]:
        carries, xs = (
            [x.function(*given) if isinstance(x, Later) else given[0] for x, given in zip(each, values, strict=True)]
            for each, values in zip(sources, (initial, sequences), strict=True)
        )
        directions = (from_end for _, from_end in rounds.sequences.values())
        xs = [x if from_end == reverse else x.flip(0) for x, from_end in zip(xs, directions, strict=True)]
        last, stacks = looper.run(step, carries, xs, fixed, len(rounds.rounds), reverse)
        for base, store, stack in zip(filled, rounds.stores.values(), stacks[len(loop.stacked) :], strict=True):
            store.over_time(base, len(stack)).copy_(stack if (store.stride < 0) == reverse else stack.flip(0))
        for tensor, (_, key) in zip(updated, loop.updated.values(), strict=True):
            number = list(rounds.carries).index(key)
            last[number] = tensor.copy_(last[number])
        return [*last, *stacks]

    def add(function: Callable[..., Any], operands: Sequence[Any], like: fx.Node, value: Any = None) -> fx.Node:
        node = graph.call_function(function, tuple(operands))
        node.meta = {"stack_trace": like.meta.get("stack_trace"), "example_value": value}
        return node

    end = rounds.rounds[-1][-1]
    with graph.inserting_before(end.next):
        changed = [store.base for store in rounds.stores.values()], [owner for owner, _ in loop.updated.values()]
        results = add(rolled, (*arguments, list(rounds.fixed), *changed), end)
        for node, key in loop.last.items():
            last = add(operator.getitem, (results, list(rounds.carries).index(key)), node, example(node))
            node.replace_all_uses_with(last, lambda user: user not in loop.inside)
        items: dict[fx.Node, tuple[fx.Node, int]] = {}
        for place, nodes in enumerate(loop.stacked.values(), len(rounds.carries)):
            like = example(nodes[0])
            stack = add(operator.getitem, (results, place), nodes[0], internals.example_stack(like, len(rounds.rounds)))
            numbers = (loop.inside[node][0] for node in nodes)
            items |= {
                node: (stack, len(rounds.rounds) - 1 - k if reverse else k)
                for node, k in zip(nodes, numbers, strict=True)
            }
        join_stacks(items)
        unbound: dict[fx.Node, fx.Node] = {}
        for node, (stack, position) in items.items():
            if any(user not in loop.inside for user in node.users):
                unbound[stack] = unbound.get(stack) or add(torch.unbind, (stack,), node, ())
                item = add(own_copy, (add(operator.getitem, (unbound[stack], position), node),), node, example(node))
                node.replace_all_uses_with(item, lambda user: user not in loop.inside)
    _erase(graph, set(loop.inside))


def _step_of(loop: Loop) -> fx.GraphModule:
    rounds, graph, names = loop.rounds, fx.Graph(), dict[fx.Node, fx.Node]()
    for node in (*(carry.given for carry in rounds.carries.values()), *rounds.sequences, *rounds.fixed.values()):
        names[node] = graph.node_copy(node)
    for _, key in loop.updated.values():
        given = rounds.carries[key].given
        names[given] = graph.call_function(torch.clone, (names[given],))
        names[given].meta = dict(given.meta)
    for node in rounds.graph.nodes:
        if node.op != "placeholder":
            names[node] = graph.node_copy(node, names.__getitem__)
    results = [
        *map(rounds.next_of, rounds.carries.values()),
        *(rounds.made[j] for j in (*loop.stacked, *rounds.stores)),
    ]
    graph.output([names[node] for node in results])
    return fx.GraphModule(torch.nn.Module(), graph)


def _erase(graph: fx.Graph, nodes: set[fx.Node]) -> None:
    """Also the nodes that only took parts of a tensor for them."""
    for node in reversed(graph.nodes):
        if node in nodes and not node.users:
            nodes.update(x for x in node.all_input_nodes if x.target in (operator.getitem, own_copy, torch.unbind))
            graph.erase_node(node)
