"""Random programs that are all views of a few bases, and writes through them.

The views include windows with gaps or a tail, expansions, conjugates, detached tensors and `as_strided`. The input may
be a part of its storage, and a parameter may lie in that storage too. Most views are returned, so outputs share a base.
"""

import random
import warnings

import torch
from torch import nn

import refcompiler
from tests.fuzz.generator import AGREES, SCOPE, layout_of, overlaps

REFUSED, EAGER_REFUSES = "refused with the user's line", "refused by eager"
_DOCUMENTED = ("only a part of its storage", "reaches outside", "a history of its own", "of another dtype")

INPUTS = {
    "dense": lambda memory: memory[:42].view(6, 7).clone(),
    "offset": lambda memory: memory[5:47].view(6, 7),
    "transposed": lambda memory: memory[:42].view(7, 6).T,
    "block": lambda memory: memory.view(10, 12)[2:8, 3:10],
}


class Program:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.layout = self.random.choice(list(INPUTS))
        self.trains, self.dynamic = self.random.random() < 0.5, self.random.random() < 0.15
        self.shares_with_weight = not self.trains and self.random.random() < 0.25
        self.lines, self.names = ["y = x * 2", "z = torch.complex(x * 1, 1 - x)"], ["x", "y", "z"]
        self.names = self.random.sample(self.names, self.random.choice([1, 1, 2]))
        wanted = self.random.randint(5, 9)
        for _ in range(100):
            if len(self.lines) < wanted:
                self.attempt(self.random.choice([self.view, self.view, self.write]))
        returned = [name for name in self.names if self.random.random() < 0.6]
        self.source = self.with_results(f"[{', '.join([*returned, 'x * 1', 'y * 1', 'z * 1', 'weight.sum()'])}]")

    def with_results(self, results, *more):
        body = "".join(f"    {line}\n" for line in (*self.lines, *more))
        return f"def program(x, weight):\n{body}    return {results}\n"

    def arguments(self, shares_with_weight):
        """The leaf, the memory that the input lies in, and the arguments."""
        leaf = (torch.arange(120.0) % 11 - 5).requires_grad_(self.trains)
        memory = leaf.clone()
        weight = nn.Parameter(memory[30:40] if shares_with_weight else torch.ones(10), requires_grad=False)
        return leaf, memory, (INPUTS[self.layout](memory), weight)

    def values(self, *more):
        return function(self.with_results("locals()", *more))(*self.arguments(False)[2])

    def attempt(self, kind):
        name = self.names[-min(int(self.random.expovariate(0.8)) + 1, len(self.names))]
        x, target = self.values()[name], f"v{len(self.lines)}"
        if not x.dim() or not (text := kind(name, x)):
            return
        line = f"{target} = {text}" if kind == self.view else text
        try:
            with warnings.catch_warnings(action="error"):
                values = self.values(line)
        except (RuntimeError, IndexError, Warning):
            return
        if kind == self.write or values[target].numel():
            self.lines.append(line)
            self.names += [target] * (kind == self.view)

    def view(self, a, x):
        r = self.random
        dim = r.randrange(x.dim())
        lead, size = ":, " * dim, x.shape[dim]
        choices = [
            f"{a}.unfold({dim}, {r.randint(1, 3)}, {r.randint(1, 4)})",
            f"{a}.unfold({dim}, 2, 3)",
            f"{a}[{lead}{r.randrange(size)}]",
            f"{a}[{lead}{r.randrange(size)}::{r.randint(1, 2)}]",
            f"{a}.transpose({dim}, -1)",
            f"{a}.expand(2, *{a}.shape)",
            f"{a}.detach()",
            f"{a}.as_strided(({r.randint(1, size)},), ({x.stride(dim)},))",
        ]
        return r.choice(choices + [f"{a}.conj()", f"{a}.conj()", f"{a}.real", f"{a}.imag"] * x.is_complex())

    def write(self, a, x):
        if overlaps(x):
            return None
        number = self.random.choice(["1j", "(2 - 1j)"] if x.is_complex() else ["3", "-2"])
        forms = [".add_({})", ".mul_({})", ".fill_({})", "[0] = {}", f".copy_({a}.flip(0) * {{}})"]
        return a + self.random.choice(forms).format(number)

    def observe(self, fn):
        """Two calls, the second of which may have a parameter in the input's memory."""
        seen = []
        for shares_with_weight in (False, self.shares_with_weight):
            leaf, memory, arguments = self.arguments(shares_with_weight)
            tensors = [*fn(*arguments), arguments[0], memory]
            live = [torch.view_as_real(x * 1) if x.is_complex() else x for x in tensors if x.requires_grad]
            loss = sum((k + 1) * x.square().sum() for k, x in enumerate(live))
            gradients = torch.autograd.grad(loss, leaf) if live else ()
            seen.append((tensors, gradients, layout_of(tensors), [x.requires_grad for x in tensors]))
        return seen


def function(source):
    scope = dict(SCOPE)
    exec(source, scope)
    return scope["program"]


def check(seed):
    """Raises if a value, a gradient or the sharing of memory differs from eager's."""
    program = Program(seed)
    torch.compiler.reset()
    try:
        want = program.observe(function(program.source))
    except RuntimeError:  # the backward needs something that has been overwritten
        return EAGER_REFUSES
    try:
        got = program.observe(refcompiler.compile(function(program.source), dynamic=program.dynamic))
        torch.testing.assert_close(got, want)
    except Exception as error:
        if isinstance(error, refcompiler.RefcompilerError) and any(words in str(error) for words in _DOCUMENTED):
            return REFUSED
        settings = f"{program.layout}, trains={program.trains}, dynamic={program.dynamic}"
        settings += ", and a weight in its memory" * program.shares_with_weight
        raise AssertionError(f"seed {seed} fails ({settings}):\n{program.source}{error}") from error
    return AGREES
