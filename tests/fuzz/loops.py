"""Random loops with gradients: `scan`, `map`, `associative_scan`, `while_loop`, recurrent modules, and Python's `for`.

They are judged as those of products.py are. In eager mode the operators are plain Python loops, which is far quicker.
"""

import contextlib
import random
from unittest import mock

import torch
from torch._higher_order_ops import associative_scan, scan, while_loop
from torch._higher_order_ops.map import map as map_

import refcompiler
from refcompiler.functionalize.loops import rolling
from tests.fuzz.generator import AGREES, SCOPE
from tests.fuzz.products import ProductProgram, compare, observe
from tests.small_matrices import counted_as_wide


def _scan(step, carry, xs, dim=0, reverse=False):
    history = []
    for t in range(xs[0].shape[dim])[:: -1 if reverse else 1]:
        carry, results = step(carry, [x.select(dim, t) for x in xs])
        history.append(results)
    return carry, [torch.stack(ys[:: -1 if reverse else 1]).movedim(0, dim) for ys in zip(*history, strict=True)]


def _associative_scan(combine, xs, dim, reverse, combine_mode):
    def step(total, x):
        return [x if total is None else combine(total, x)] * 2

    return _scan(step, None, xs, dim, reverse)[1]


def _while_loop(test, step, state):
    while test(*state):
        state = step(*state)
    return state


PLAIN = {"scan": _scan, "associative_scan": _associative_scan, "while_loop": _while_loop}
PLAIN["map_"] = lambda step, xs: _scan(lambda _, x: (None, step(x)), None, xs)[1]
OPERATORS = {"scan": scan, "associative_scan": associative_scan, "while_loop": while_loop, "map_": map_}


class LoopProgram(ProductProgram):
    """Time is "M", which a later call makes longer. Each state, and each slice of a sequence, has shape [B, D]."""

    def __init__(self, seed):
        self.seed, self.random = seed, random.Random(seed)
        self.lines, self.inputs, self.outputs, self.extreme = [], {}, [], None
        self.dtype = self.pick(*[torch.float32] * 6, torch.float64, torch.bfloat16)
        self.trains, self.dynamic, self.is_wide = self.chance(0.7), self.chance(0.15), self.chance(0.3)
        self.sizes = {
            "M": self.pick(1, 2, 5, 6, 7, 9, 12),
            "B": self.pick(1, 2, 3, 9, 20),
            "D": self.pick(1, 2, 3, 8, 17, 32),
        }
        self.time = self.pick(0, 0, 1, 2)
        self.has_eagers_layout = False
        self.pick(
            *[self.python_loop] * 5, *[self.scanned] * 3, self.associative, self.mapped, self.conditional, self.network
        )()
        body = "".join(f"    {line}\n" for line in self.lines)
        self.source = f"def program({', '.join(self.inputs)}):\n{body}    return [{', '.join(self.outputs)}]\n"
        self.emulate = self.chance(0.2)

    def function(self, operators=PLAIN):
        exec(self.source, scope := SCOPE | operators)
        return scope["program"]

    def sequence(self):
        sizes = ["B", "D"]
        sizes.insert(self.time, "M")
        return self.new("x", sizes)

    def states(self):
        starts = []
        for _ in range(self.pick(1, 1, 2, 3)):
            given = self.new("start", ["B", "D"], dense=True)
            starts.append(self.pick(f"{given}.clone()", f"{given} * 0.5", f"torch.zeros_like({given})"))
        return starts

    def term(self, names, may_draw):
        """An expression of shape [B, D] that neither grows nor has a kink."""
        a, b, c = (self.random.choice(names) for _ in range(3))
        scale = self.sizes["D"] ** -0.5
        elementwise = [
            lambda: f"({a} * 0.5 + {b} * 0.4)",
            lambda: f"({a}.sigmoid() * {b} + {c} * 0.1)",
            lambda: f"({a} + {self.new('w', self.pick(['D'], ['B', 1], [1], ['B', 'D']))} * {b}.tanh()).sin()",
            lambda: f"torch.lerp({a}, {b}, {c}.sigmoid())",
            lambda: f"({a}.detach() * {b}.cos())",
        ]
        others = [
            lambda: f"({a} @ {self.new('w', ['D', 'D'], scale=scale)} + {b}).tanh()",
            lambda: f"F.linear({a}, {self.new('w', ['D', 'D'], scale=scale)}, {self.new('bias', ['D'])}).tanh()",
            lambda: f"({self.new('w', ['B', 'B'], scale=0.2)} @ {a}).tanh()",
            lambda: f"({a} @ {b}.T @ {c} / 30).tanh()",
            lambda: f"({a} * ({b} @ {self.new('w', ['D'], scale=scale)}).sigmoid()[:, None])",
            lambda: f"({a}.softmax({self.pick(0, 1)}) + {b} * 0.5)",
            lambda: f"({a} - {b}.mean({self.pick(0, 1)}, True)).tanh()",
            lambda: f"({a}.{self.pick('flip(1)', 'roll(1, 1)', 'roll(1, 0)', 'cumsum(1).sin()')} * 0.9)",
            lambda: f"torch.cat([{a}[:, 1:], {b}[:, :1]], 1)",
            lambda: f"({a}[:, :, None] * {b}[:, None] * {c}[..., None]).tanh().mean({self.pick(1, 2)})",
            lambda: f"({a}[:, {self.new('i', ['D'], torch.int64, (0, self.sizes['D']))}] * 0.9)",
            lambda: f"F.dropout({a} * 0.5, 0.25)" if may_draw else f"({a} * 0.5)",
        ]
        return self.random.choice(elementwise if self.is_elementwise or self.chance(0.4) else others)()

    def step(self, states, slices, may_draw=False):
        """The lines that update the states, and leave a result in `y`."""
        self.is_elementwise, names, lines = self.chance(0.4), [*states, *slices], []
        for k in range(self.pick(0, 1, 2)):
            lines.append(f"v{k} = {self.term(names, may_draw)}")
            names.append(f"v{k}")
        updates = [self.term([state, *names], may_draw) for state in states]
        updates = [states[0] + " * 1" if k and self.chance(0.2) else update for k, update in enumerate(updates)]
        if states:
            lines.append(f"{', '.join(states)}, = {', '.join(updates)},")
        self.is_elementwise &= self.chance(0.5)
        return [*lines, f"y = {self.pick(f'{names[0]} * 1', self.term(names, may_draw))}"]

    def indented(self, lines):
        self.add(*(f"    {line}" for line in lines))

    def keep(self, *results):
        self.outputs += [x for x in results if self.chance(0.7)] or [self.random.choice(results)]

    def python_loop(self):
        self.sizes["M"], self.has_eagers_layout = max(self.sizes["M"], 8), True
        length, xs, starts = self.sizes["M"], [self.sequence() for _ in range(self.pick(1, 1, 2))], self.states()
        states, before = [f"h{k}" for k in range(len(starts))], ":, " * self.time
        self.add(f"{', '.join(states)}, = {', '.join(starts)},", "ys, total = [], 0")
        self.add(
            f"filled = {self.pick(f'torch.zeros_like({xs[0]})', f'{xs[0]} * 2')}",
            f"pieces = {xs[0]}.unbind({self.time})",
        )
        self.add("counter = torch.zeros_like(h0).detach()")
        ways = [f"{{}}[{before}t]"] * 3 + [f"{{}}.select({self.time}, t)", "pieces[t]", f"{{}}[{before}t - 1]"]
        ways += [f"{{}}[{before}t : t + 2].sum({self.time})", f"{{}}[{before}-t - 1]", f"({{}}[{before}t] + t / 7)"]
        lines = [f"s{k} = {self.random.choice(ways).format(x)}" for k, x in enumerate(xs)]
        slices = [f"s{k}" for k in range(len(xs))]
        if self.chance(0.2):
            lines.append(f"old = filled[{before}t {self.pick('- 1', '+ 1', '+ 0')}] * 0.5")
            slices.append("old")
        lines += self.step(states, slices, may_draw=self.dtype != torch.bfloat16 and not self.is_wide)
        results = [*states, "y"]
        self.add(f"for t in {self.pick(f'range(1, {length - 1})', f'range({length - 2}, 0, -1)')}:")
        joined = [f"torch.stack({self.pick('ys', 'ys', 'ys[::-1]', 'ys[1:]', '[h0, *ys]')}, {self.pick(0, 1, -1)})"]
        endings = {
            f"ys.append({self.pick('y', 'y', 'h0', 's0')})": [
                *joined,
                f"torch.cat(ys, {self.pick(0, 1)})",
                "sum(ys)",
                "ys[2] * 1",
            ],
            f"filled[{before}t] = {self.pick('y', 'h0', 'y[0]')}": ["filled"],
            self.pick("total += y.sum()", "total = total + y"): ["total"],
            "counter.add_(y.detach())": ["counter"],
            "h0 = h0 * 0.5 if t > 1 else h0": [],
        }
        for ending, more in endings.items():
            if self.chance(0.45):
                lines.append(ending)
                results += more
        self.indented(lines)
        self.keep(*results)

    def scanned(self):
        xs, starts = [self.sequence() for _ in range(self.pick(1, 2))], self.states()
        states, slices = [f"h{k}" for k in range(len(starts))], [f"s{k}" for k in range(len(xs))]
        self.add("def step(carry, now):")
        self.indented([f"({', '.join(states)},), ({', '.join(slices)},) = carry, now", *self.step(states, slices)])
        self.indented([f"return [{', '.join(f'{x}.contiguous().clone()' for x in states)}], [y.clone()]"])
        moved = ", ".join(f"{x}.movedim({self.time}, 0)" for x in xs)
        self.add(f"last, (ys,) = scan(step, [{', '.join(starts)}], [{moved}], reverse={self.chance(0.4)})")
        self.keep(*(f"last[{k}]" for k in range(len(states))), "ys", "ys.sum(0)", "ys.movedim(0, 1).contiguous()")

    def mapped(self):
        self.time, self.sizes["M"] = 0, max(self.sizes["M"], 2)
        xs = [self.sequence() for _ in range(2)]
        self.add("def step(now):")
        self.indented(["s0, s1 = now", *self.step([], ["s0", "s1"]), "return [y.clone()]"])
        self.add(f"(ys,) = map_(step, [{', '.join(xs)}])")
        self.keep("ys", "ys.mean(0)")

    def associative(self):
        """With a state that is expanded, as a selective scan's is, or one so long that it is cut into pieces."""
        is_long = self.chance(0.15) and self.dtype != torch.bfloat16
        self.sizes |= {"M": self.pick(2050, 3001), "B": 1, "D": self.pick(1, 3)} if is_long else {}
        a, b = f"{self.sequence()}.sigmoid()", self.sequence()
        kind, ending = self.random.randrange(4), "ys[1]"
        combined = "[p[0] * q[0], q[0] * p[1] + q[1]]"
        if kind == 0 and not is_long:
            rates = self.new("w", [8])
            a, b, ending = (
                f"({a}[..., None] * -{rates}.square()).exp()",
                f"{b}[..., None] * {rates}",
                f"(ys[1] @ {rates})",
            )
        elif kind == 1:
            combined = "[torch.logaddexp(p[0], q[0]), p[1] * 1]"
        self.add(
            f"ys = associative_scan(lambda p, q: {combined}, [{a}, {b}], {self.time}, {self.chance(0.4)}, 'generic')"
        )
        self.keep(ending, *["ys[0]"] * (kind > 0))

    def conditional(self):
        self.trains, starts = False, self.states()
        states = ", ".join(f"h{k}" for k in range(len(starts)))
        self.add(f"def step(count, {states}):")
        self.indented(self.step(states.split(", "), []))
        self.indented([f"return count + 1, *(x.contiguous().clone() for x in [{states}])"])
        limit = self.new("n", [1], torch.int64, (0, 6)) + "[0]"
        self.add(f"last = while_loop(lambda count, *_: count < {limit}, step, (torch.tensor(0), {', '.join(starts)}))")
        self.outputs += [f"last[{k + 1}]" for k in range(len(starts))]

    def network(self):
        kind, gates = self.pick(("lstm", 4), ("lstm", 4), ("gru", 3), ("rnn_tanh", 1))
        layers, directions, has_biases, self.time = self.pick(1, 2), self.pick(1, 2), self.chance(0.7), self.pick(0, 1)
        width = self.pick(4, 9, 16)
        out = 3 if kind == "lstm" and self.chance(0.3) else width
        weights, self.has_eagers_layout = [], True
        self.dtype = torch.float32 if self.dtype == torch.bfloat16 else self.dtype
        x = self.sequence()
        for layer in range(layers * directions):
            shapes = [[gates * width, "D" if layer < directions else out * directions], [gates * width, out]]
            shapes += [[gates * width]] * 2 * has_biases + [[out, width]] * (out != width)
            weights += [self.new("w", shape, scale=0.3, dense=True) for shape in shapes]
        h, c = (self.new("start", [layers * directions, "B", size], dense=True) for size in (out, width))
        settings = f"{has_biases}, {layers}, {self.pick(0.0, 0.0, 0.25)}, True, {directions == 2}, {self.time == 1}"
        self.add(
            f"ys = torch.{kind}({x}, {f'[{h}, {c}]' if kind == 'lstm' else h}, [{', '.join(weights)}], {settings})"
        )
        self.keep("ys[0]", "ys[1]", "ys[-1] * 2")


def check(seed):
    program = LoopProgram(seed)
    torch.compiler.reset()
    where = {"device": "cuda", "emulate": True} if program.emulate else {}
    compiled = refcompiler.compile(program.function(OPERATORS), dynamic=program.dynamic, fullgraph=True, **where)
    for call in range(1 + program.dynamic):
        want, exact = (observe(program, program.function(), call, exact) for exact in (False, True))
        try:
            with (
                mock.patch.object(rolling, "FEWEST_ROUNDS", 5),
                counted_as_wide() if program.is_wide else contextlib.nullcontext(),
            ):
                got = observe(program, compiled, call)
            compare(program, (got[0], got[1] if program.has_eagers_layout else want[1]), want, exact)
        except Exception as error:
            raise AssertionError(f"seed {seed} fails in call {call} with {program}\n{error}") from error
    return AGREES
