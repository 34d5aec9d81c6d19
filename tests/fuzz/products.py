"""Random programs around matrix products, large enough to be generated: layers, attention in any spelling, the
other wide matrices of wide.py, and the mixtures of experts.py.

Their values are inexact, so float64 judges: a result may be a few times as far from it as eager's is. It must also be
NaN or infinite just where eager's is.
"""

import contextlib
import math
import random
from collections import namedtuple

import torch
from torch.nn.attention.flex_attention import flex_attention

import refcompiler
from tests.fuzz.experts import HAS_EXPERTS, ExpertForms, grouped_mm
from tests.fuzz.generator import AGREES, SCOPE, layout_of
from tests.fuzz.wide import WideForms
from tests.small_matrices import counted_as_wide

LENGTHS = [1, 2, 3, 5, 8, 16, 17, 31, 48, 49, 64, 65, 97, 128, 130, 200, 257]
DEPTHS = [1, 2, 3, 8, 8, 16, 16, 20, 32, 33, 64, 80]
WIDTHS = [16, 17, 50, 64, 100, 128, 190, 256, 320, 515, 1100]
_MARGIN = 4  # times eager's own error
_MOST_EMULATED = 30_000  # elements of the largest input or result

# A size is a number or the name of one. Values are normal if `span` is None, and otherwise whole numbers in it.
Input = namedtuple("Input", "sizes dtype span scale order padding")


class ProductProgram(WideForms, ExpertForms):
    is_wide = False

    def __init__(self, seed):
        self.seed, self.random = seed, random.Random(seed)
        self.lines, self.inputs, self.sizes, self.outputs = [], {}, {}, ["y"]
        self.dtype = self.pick(*[torch.float32] * 5, torch.bfloat16, torch.bfloat16, torch.float16)
        self.trains, self.dynamic, self.takes_extremes = self.chance(0.4), self.chance(0.15), True
        # A pass may take two axes for one if they are equally long. So in some programs they all are.
        self.side = self.pick(16, 48, 64, 64, 128) if seed % 5 == 4 else None
        self.trains |= self.side is not None and self.chance(0.6)
        form = self.pick(self.layers, self.layers, self.written_out, self.written_out, self.written_out, self.fused)
        (self.wide if seed % 3 == 2 else self.experts if seed % 9 == 7 and HAS_EXPERTS else form)()
        body = "".join(f"    {line}\n" for line in self.lines)
        self.source = f"def program({', '.join(self.inputs)}):\n{body}    return [{', '.join(self.outputs)}]\n"
        self.extreme = self.pick(math.nan, math.inf, -math.inf, 1e4) if self.chance(0.2 * self.takes_extremes) else None
        self.emulate = self.chance(0.25) and max(x.numel() for x in self.arguments(0)) <= _MOST_EMULATED

    def __str__(self):
        settings = {name: getattr(self, name) for name in ("dtype", "trains", "dynamic", "emulate", "extreme", "sizes")}
        inputs = [f"{x.dtype}{list(x.shape)} with strides {x.stride()}" for x in self.arguments(0)]
        return f"{settings}:\n{self.source}{inputs}"

    def function(self, exact=False):
        dtypes = {"dtype": torch.float64 if exact else self.dtype, "wide": torch.float64 if exact else torch.float32}
        scope = SCOPE | dtypes | {"inf": math.inf, "flex_attention": flex_attention, "grouped_mm": grouped_mm}
        exec(self.source, scope)
        return scope["program"]

    def arguments(self, call):
        """A later call has longer sequences."""
        sizes = {name: size + 23 * call * (name in "MN" and size > 1) for name, size in self.sizes.items()}
        numbers, made = torch.Generator().manual_seed(self.seed), []
        for x in self.inputs.values():
            shape = [sizes.get(size, size) for size in x.sizes]
            stored = [shape[dim] + x.padding * (dim == x.order[-1]) for dim in x.order]
            data = (
                torch.randint(*x.span, stored, generator=numbers) if x.span else torch.randn(stored, generator=numbers)
            )
            data = (data if x.span else data * x.scale).to(x.dtype)[..., x.padding :]
            made.append(data.permute([x.order.index(dim) for dim in range(len(shape))]))
        if self.extreme is not None and not self.trains:
            draw = random.Random(self.seed)
            x = draw.choice([x for x in made if x.is_floating_point()])
            x[tuple(draw.randrange(size) for size in x.shape)] = self.extreme
        return made

    def pick(self, *choices):
        return self.random.choice(choices)

    def size(self, *choices):
        return self.side or self.pick(*choices)

    def chance(self, probability):
        return self.random.random() < probability

    def new(self, stem, sizes, dtype=None, span=None, scale=1.0, dense=False):
        name, order = f"{stem}{len(self.inputs)}", list(range(len(sizes)))
        if len(sizes) > 1 and not dense and self.chance(0.35):
            dim = self.random.randrange(max(len(sizes) - 3, 0), len(sizes) - 1)
            if 1 not in (self.sizes.get(size, size) for size in sizes[dim : dim + 2]):  # its stride would mean nothing
                order[dim : dim + 2] = order[dim + 1], order[dim]
        padding = 0 if dense else self.pick(0, 0, 0, 0, 3)
        self.inputs[name] = Input(sizes, dtype or self.dtype, span, scale, order, padding)
        return name

    def add(self, *lines):
        self.lines += lines

    # Layers

    def layers(self):
        self.sizes = {"M": self.size(1, 1, 4, *LENGTHS), "B": self.pick(1, 2, 3)}
        lead, depth = self.pick(["M"], ["M"], ["B", "M"]), self.size(*WIDTHS, *DEPTHS)
        x = self.new("x", [*lead, depth])
        self.add(f"y = {self.pick(x, x, f'{x} * 0.5', f'F.layer_norm({x}, [{depth}], eps=0.1)', f'F.silu({x})')}")
        for _ in range(self.pick(1, 1, 2)):
            width = self.size(*WIDTHS, 1, 8)
            self.pick(self.layer, self.layer, self.layer, self.layer, self.integer_layer)(lead, depth, width)
            self.epilogue(lead, depth := width)
        self.add(f"y = {self.pick('y', 'y', 'y', 'y.mT.contiguous()', 'y.sum(-2)', 'y.to(wide).logsumexp(-1)')}")

    def weights(self, depth, width):
        """An expression of shape [width, depth]."""
        kind, scale = self.random.randrange(7), depth**-0.5
        group = self.pick(*(size for size in (1, 2, 16, 32, 64, depth) if depth % size == 0))
        if kind == 0:
            return f"{self.new('w', [width, depth], self.pick(torch.float16, torch.bfloat16), scale=scale)}.to(dtype)"
        if kind == 1:
            whole = self.new("w", [width, depth], torch.int8, (-128, 128))
            return f"({whole}.to(dtype) * {self.new('scale', [width, 1], scale=scale / 64)})"
        if kind == 2 and depth % 2 == 0:
            w, join = self.new("w", [width, depth // 2], torch.uint8, (0, 256)), self.pick("stack", "cat")
            nibbles = f"torch.{join}([{w} & 15, {w} >> 4], -1).reshape({width}, -1, {group}).to(dtype)"
            return f"(({nibbles} - 8) * {self.new('scale', [width, depth // group, 1], scale=scale / 4)}).flatten(1)"
        if kind == 3:
            return (
                f"{self.new('book', [16], scale=scale)}[{self.new('w', [width, depth], torch.uint8, (0, 16))}.long()]"
            )
        return self.new("w", [width, depth], scale=scale)

    def layer(self, lead, depth, width):
        if self.chance(0.15) and self.sizes["M"] * depth * width < 1 << 20:
            experts, chosen = (
                self.new("w", [3, width, depth], scale=depth**-0.5),
                self.new("i", lead, torch.int64, (0, 3)),
            )
            return self.add(f"y = torch.einsum('...d,...wd->...w', y, {experts}[{chosen}])")
        w = self.weights(depth, width)
        if self.chance(0.35):
            return self.add(f"y = F.linear(y, {w}, {self.new('bias', [width])})")
        return self.add(f"y = {self.pick(f'y @ {w}.T', f'({w} @ y.mT).mT', f'torch.einsum({_LAYER!r}, y, {w})')}")

    def integer_layer(self, lead, depth, width):
        """The library's own. Those take no float64, so the judge multiplies as it is written here."""
        if len(lead) > 1 or self.trains or depth % 16:
            return self.layer(lead, depth, width)
        w, scales = self.new("w", [width, depth], torch.int8, (-128, 128), dense=True), f"scale{len(self.inputs)}"
        self.new("scale", [width], scale=depth**-0.5 / 64, dense=True)
        if self.chance(0.5):
            packed = f"torch._weight_int8pack_mm(y.contiguous(), {w}, {scales})"
            return self.add(f"y = y @ {w}.to(dtype).T * {scales} if dtype == torch.float64 else {packed}")
        whole = self.new("a", [*lead, depth], torch.int8, (-128, 128), dense=True)
        return self.add(f"y = y[:, :1] + (torch._int_mm({whole}, {w}.T).to(wide) / 64).to(dtype) * {scales}")

    def epilogue(self, lead, width):
        kind = self.random.randrange(8)
        if kind < 2:
            self.add(f"y = {self.pick('y + ', 'y.sigmoid() * ')}{self.new('z', self.pick([*lead, width], [*lead, 1]))}")
        elif kind == 2:
            self.add(f"kept{len(self.outputs)} = y", "y = y.tanh()")
            self.outputs.append(f"kept{len(self.outputs)}")
        elif kind < 6:
            self.add(f"y = {self.pick('F.gelu(y)', 'y.softmax(-1)', 'y - y.mean(-2, True) / 2', 'y.flip(-1) * y')}")

    # Attention

    def heads(self, lead):
        self.sizes = {"B": self.pick(1, 2), "H": self.pick(1, 2, 3, 4), "M": self.size(*LENGTHS)}
        self.keys = self.pick("M", "N")
        self.sizes["N"], self.depth = self.size(*LENGTHS[3:], 400, 520, 530), self.size(*DEPTHS)
        shared = [*lead[:-1], self.pick("H", "H", 1, 2 if self.sizes["H"] == 4 else 1)] if lead else []
        q = self.new("q", [*lead, "M", self.depth], scale=self.pick(1, 1, 1, 1, 20))
        k = self.new("k", [*shared, self.keys, self.depth])
        v = self.new("v", [*shared, self.keys, self.pick(self.depth, self.depth, self.size(*DEPTHS))])
        self.add(f"q, k, v = {q}, {k}, {v}")

    def kept(self, lead):
        """A boolean expression over the positions i and j. It may rule out whole rows."""
        kind, n = self.random.randrange(8), self.pick(1, 7, 40, 70)
        if kind == 0:
            return self.new("mask", [*lead[: self.pick(0, 2)], "M", self.keys], torch.bool, (0, 2))
        if kind == 1:
            sizes = [*lead[:1], *[1] * len(lead[1:]), 1, 1]
            return f"(j < {self.new('length', sizes, torch.int64, (0, 99))})"
        if kind == 2:
            return f"(i // {n} == j // {n})"
        if kind == 3:
            return f"torch.ones(len(i), len(j), dtype=torch.bool).{self.pick('tril', 'triu')}({self.pick(0, -1, n)})"
        window = f"((i >= j) & (i - j < {n}))"
        return self.pick("(i >= j)", "(i >= j)", "(i > j)", "(2 * j <= i + 3)", window, f"({window} | (j < 2))")

    def positions(self):
        self.add("i, j = torch.arange(q.shape[-2])[:, None], torch.arange(k.shape[-2])")

    def written_out(self):
        self.heads(lead := self.pick(["B", "H"], ["B", "H"], ["H"], []))
        self.positions()
        self.is_wide, self.chains = self.seed % 4 == 0, True
        if lead:
            self.add("k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))")
        scale = f"{self.depth**-0.5:.3}"
        spelled = "torch.einsum('...id,...jd->...ij', q, k)"
        self.add(
            f"s = {self.pick(f'q @ k.mT * {scale}', f'(q * {scale}) @ k.mT', f'{spelled} / 4', '(k @ q.mT).mT / 4')}"
        )
        if self.chance(0.4):
            self.modify(lead)
        for _ in range(self.pick(0, 1, 1, 1, 2)):
            kept, low = self.kept(lead), self.pick("-inf", "-inf", "-inf", "-1e4", f"{torch.finfo(self.dtype).min}")
            added = f"s + torch.zeros(s.shape[-2:], dtype=dtype).masked_fill(~{kept}, {low})"
            self.add(f"s = {self.pick(f's.masked_fill(~{kept}, {low})', f'torch.where({kept}, s, {low})', added)}")
        softmaxes = ["s.softmax(-1)"] * 5 + ["s.softmax(-1, dtype=wide).to(dtype)"] * 2 + ["s.log_softmax(-1).exp()"]
        spelled = "(e := (s - s.amax(-1, True).detach()).exp()) / e.sum(-1, True)"
        in_base_two = "(e := ((s - s.amax(-1, True).detach()) * 1.5).exp2()) / e.sum(-1, True)"
        heated = "(e := (s / 2 - s.amax(-1, True).detach() / 2).exp()) * e.sum(-1, True).reciprocal()"
        linear = "(e := s.relu()) / e.sum(-1, True)"  # a row that keeps nothing is 0 / 0
        sunk = "(e := torch.cat([s, q[..., :1]], -1)).sub(e.max(-1, True).values).softmax(-1)[..., :-1]"
        others = in_base_two, heated, linear, sunk, "s.sigmoid()", "s.relu().square() / 99", "s.softmax(-2)"
        self.add(f"p = {self.pick(*softmaxes, spelled, *others)}")
        if self.chance(0.2):
            self.add(f"p = {self.pick('F.dropout(p, 0.25)', 'p.masked_fill(i < j, 0)', 'p * (i >= j)')}")
        spelled = "torch.einsum('...ij,...jd->...id', p, v)"
        self.add(f"y = {self.pick('p @ v', 'p @ v', spelled, '(v.mT @ p.mT).mT', 'p @ v + (p @ k)[..., :1]')}")
        self.add(*["y += 1"] * self.chance(0.1))
        self.finish(lead)
        if self.chance(0.2):
            self.outputs.append(self.pick("p", "s.to(wide).logsumexp(-1)", "p.sum(-2)", "p.mT @ q"))

    def modify(self, lead):
        if self.chance(0.5):
            self.add(f"s = s + {self.new('bias', [*lead[self.pick(0, 1, 2) :], self.pick('M', 'M', 1), self.keys])}")
        else:
            self.add(f"s = {self.pick('(s / 5).tanh() * 5', 's - ((i - j).abs() / 16).to(dtype)', 's + s')}")

    def finish(self, lead):
        merged = ["y.transpose(-2, -3).flatten(-2)"] * bool(lead)
        self.add(f"y = {self.pick('y', 'y', 'y * q[..., :1].sigmoid()', *merged)}")

    def fused(self):
        self.heads(lead := ["B", "H"])
        self.takes_extremes = False  # which NaNs eager's kernels skip depends on their blocks
        if self.chance(0.3):
            return self.flex()
        self.positions()
        words = ["enable_gqa=True", *self.pick([], [], ["scale=0.4"]), *["dropout_p=0.25"] * self.chance(0.1)]
        kind = self.random.randrange(5)
        if kind == 0:
            words.append("is_causal=True")
        elif kind == 1:
            words.append(f"attn_mask={self.kept(lead)}")
        elif kind == 2:
            bias = self.new("bias", [self.pick("B", 1), self.pick("H", 1), self.pick("M", 1), self.keys])
            words.append(f"attn_mask={bias}{self.pick('', '.detach()', '.detach().masked_fill(i <= j, -inf)')}")
        self.add(f"y = F.scaled_dot_product_attention(q, k, v, {', '.join(words)})")
        return self.finish(lead)

    def flex(self):
        self.trains = False  # eager has no backward for it on the CPU
        slopes = self.new("slope", ["H"], scale=0.1)
        changed = self.pick(f"s + {slopes}[h] * (i - j)", "(s / 5).tanh() * 5", "s * (b + 1)")
        kept = self.pick("i >= j", "i > j", "(i - j).abs() < 20", "i // 30 == j // 30", "j >= 0")
        self.add(
            f"y = flex_attention(q, k, v, lambda s, b, h, i, j: torch.where({kept}, {changed}, -inf), enable_gqa=True)"
        )


_LAYER = "...d,wd->...w"


def observe(program, fn, call, exact=False):
    """Outputs and then gradients."""
    inputs = [x.double() if exact and x.is_floating_point() else x for x in program.arguments(call)]
    leaves = [x.requires_grad_() for x in inputs if program.trains and x.is_floating_point()]
    torch.manual_seed(program.seed)
    outputs, numbers = fn(*inputs), torch.Generator().manual_seed(program.seed)
    incoming = [torch.randint(-4, 5, x.shape, generator=numbers).to(x.dtype) / 4 for x in outputs]
    live = [(x, gradient) for x, gradient in zip(outputs, incoming, strict=True) if x.requires_grad]
    gradients = (
        torch.autograd.grad([x for x, _ in live], leaves, [x for _, x in live], materialize_grads=True) if live else ()
    )
    return [x.detach() for x in (*outputs, *gradients)], layout_of(outputs)


def compare(program, got, want, exact):
    assert got[1] == want[1], f"storage sharing and strides are {got[1]}, and in eager {want[1]}"
    for number, (x, y, true) in enumerate(zip(got[0], want[0], exact[0], strict=True)):
        assert (x.dtype, x.shape) == (y.dtype, y.shape), f"result {number} is {x.dtype}{list(x.shape)}"
        differs = x.isfinite() != y.isfinite()
        assert not differs.any(), (
            f"result {number} is {x[differs][0]} and not {y[differs][0]} at {differs.nonzero()[0]}"
        )
        if (finite := y.isfinite() & true.isfinite()).any():
            ours, eagers, size = (float(z[finite].abs().max()) for z in (x - true, y - true, true))
            step = max(torch.finfo(x.dtype).eps, torch.finfo(program.dtype).eps, 1e-5)
            assert ours <= _MARGIN * eagers + step * max(size, 1), f"result {number} errs by {ours}, eager by {eagers}"


def check(seed):
    program = ProductProgram(seed)
    torch.compiler.reset()
    where = {"device": "cuda", "emulate": True} if program.emulate else {}
    compiled = refcompiler.compile(program.function(), dynamic=program.dynamic, fullgraph=True, **where)
    for call in range(1 + program.dynamic):
        with torch.compiler.set_stance("force_eager"):
            want, exact = (observe(program, program.function(exact), call, exact) for exact in (False, True))
        try:
            with counted_as_wide(program.chains) if program.is_wide else contextlib.nullcontext():
                got = observe(program, compiled, call)
            compare(program, got, want, exact)
        except Exception as error:
            raise AssertionError(f"seed {seed} fails in call {call} with {program}\n{error}") from error
    return AGREES
