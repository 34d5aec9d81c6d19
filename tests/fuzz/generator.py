"""Makes random programs as Python source, by trying statements in eager mode and keeping those that work.

Most values are small whole numbers, so that every order of summation gives the same bits, and comparisons cannot
flip on rounding. What comes from an inexact op is marked, and meets only continuous ops afterwards.
"""

import random
import re
import warnings
from dataclasses import dataclass

import torch

from refcompiler.ir.layout import Layout

SIZES = [1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 8, 12, 16, 17, 33, 48, 130]
FLOATS = ["float32"] * 6 + ["float64", "bfloat16", "float16"]
DTYPES = [*FLOATS, "int64", "int32", "int16", "int8", "uint8", "bool"]
LARGEST, MOST_ELEMENTS = 256, 12_000
SCOPE = {"torch": torch, "F": torch.nn.functional}
AGREES, UPSTREAM = "agrees", "differs in PyTorch's own trace too"


@dataclass
class RandomProgram:
    source: str
    inputs: list
    dynamic: bool
    is_smooth: bool  # no inexact value meets a kink, where rounding would choose the gradient
    has_halves: bool

    def __str__(self):
        inputs = [f"{x.dtype}{list(x.shape)} with strides {x.stride()}" for x in self.inputs]
        return f"(dynamic={self.dynamic}):\n{self.source}{inputs}"

    def function(self):
        scope = dict(SCOPE)
        exec(self.source, scope)
        return scope["program"]


def storage_of(x):
    return x.untyped_storage()._cdata


def overlaps(x):
    return Layout(tuple(x.shape), x.stride(), x.dtype).overlaps


def layout_of(tensors):
    """For each tensor that has elements, the first whose storage it shares; and the strides that matter."""
    tensors = [x for x in tensors if x.numel()]
    storages = list(map(storage_of, tensors))
    strides = [[k for n, k in zip(x.shape, x.stride(), strict=True) if n > 1] for x in tensors]
    return [storages.index(storage) for storage in storages], strides


class Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.torch_random = torch.Generator().manual_seed(seed)
        self.values, self.inputs, self.lines = {}, {}, []
        self.inexact, self.overlapping, self.unused = set(), set(), []
        self.has_kinks = False

    def program(self):
        rank = self.random.choice([0, 1, 2, 2, 2, 3, 3, 3, 4])
        shape = [self.random.choice(SIZES if self.random.random() > 0.02 else [0]) for _ in range(rank)]
        while torch.Size(shape).numel() > MOST_ELEMENTS // 3:
            shape[shape.index(max(shape))] = self.random.choice(SIZES[:10])
        self.new_input(shape)
        kinds = [self.view] * 4 + [self.pointwise] * 4 + [self.reduction] * 3
        kinds += [self.rearrangement, self.indexing, self.update, self.smooth] * 2
        kinds += [self.product, self.assignment]
        wanted = self.random.randint(3, 12)
        for _ in range(200):
            if len(self.lines) < wanted:
                self.attempt(self.random.choice(kinds))
        others = [name for name in self.values if name not in self.inputs and self.random.random() < 0.15]
        outputs = ", ".join(dict.fromkeys(self.unused + others))
        body = "".join(f"    {line}\n" for line in self.lines)
        source = f"def program({', '.join(self.inputs)}):\n{body}    return [{outputs}]\n"
        has_halves = any(x.is_floating_point() and x.element_size() == 2 for x in self.values.values())
        dynamic = self.random.random() < 0.15
        return RandomProgram(source, list(self.inputs.values()), dynamic, not self.has_kinks, has_halves)

    def attempt(self, kind):
        name = list(self.values)[-min(int(self.random.expovariate(0.6)) + 1, len(self.values))]
        self.used, self.is_smooth, before = [name], False, set(self.inputs)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                text = kind(name, self.values[name])
                result = eval(text, SCOPE, self.values) if text else None
        except (RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError, Warning):
            result = None
        if result is None or (kind != self.update and not self.is_tame(result)):
            for fresh in self.inputs.keys() - before:
                del self.inputs[fresh], self.values[fresh]
            return
        if self.is_smooth or not all(map(self.is_exact, self.used)):
            self.inexact.add(storage_of(result))
            self.has_kinks |= bool(re.search(r"abs|clamp|amax|amin|maximum|max_pool|sort", text))
        target = f"v{len(self.lines)}"
        if storage_of(result) == storage_of(self.values[name]) and (
            name in self.overlapping or "expand" in text or "unfold" in text
        ):
            self.overlapping.add(target)
        self.values[target] = result
        self.unused = [other for other in self.unused if other not in self.used] + [target]
        self.lines.append(f"{target} = {text}")

    def is_tame(self, x):
        exact = not self.is_smooth and all(map(self.is_exact, self.used))
        if not exact and x.dtype not in (torch.float32, torch.float64):
            return False
        return x.numel() <= MOST_ELEMENTS and x.dim() <= 5 and bool((x.double().abs() <= LARGEST).all())

    def is_exact(self, name):
        return storage_of(self.values[name]) not in self.inexact

    def new_input(self, shape, dtype=None, low=-4, high=5, distinct=False):
        order = self.random.sample(range(len(shape)), len(shape)) if self.random.random() < 0.25 else range(len(shape))
        x = torch.randint(low, high, [shape[dim] for dim in order], generator=self.torch_random)
        x = x.permute([list(order).index(dim) for dim in range(len(shape))])
        x = torch.randperm(high, generator=self.torch_random)[: shape[0]].clone() if distinct else x
        dtype = getattr(torch, dtype or self.random.choice(DTYPES))
        name = f"x{len(self.inputs)}"
        self.inputs[name] = (x if dtype.is_signed else x.clamp_min(0)).to(dtype)
        self.values[name] = self.inputs[name].clone()
        return name

    def partner(self, x, same_dtype=False):
        """A value, old or new, that broadcasts to x."""
        fits = [
            name
            for name, y in self.values.items()
            if y.dim() <= x.dim()
            and all(m in (1, n) for m, n in zip(y.shape[::-1], x.shape[::-1], strict=False))
            and (y.dtype == x.dtype or not same_dtype)
        ]
        if fits and self.random.random() < 0.7:
            self.used.append(self.random.choice(fits))
        else:
            shape = [size if self.random.random() < 0.7 else 1 for size in x.shape[self.random.randint(0, 1) :]]
            self.used.append(self.new_input(shape, str(x.dtype)[6:] if same_dtype else None))
        return self.used[-1]

    def dim(self, x):
        return x.dim() - 1 if self.random.random() < 0.3 else self.random.randrange(x.dim())

    def dims(self, x):
        return sorted({self.dim(x) for _ in range(self.random.choice([1, 1, 2, 3]))})

    def pick(self, *templates):
        return self.random.choice(templates)

    def view(self, a, x):
        r, dim = self.random, self.dim(x) if x.dim() else 0
        size, lead = x.shape[dim] if x.dim() else 1, ":, " * dim
        factor = r.choice([n for n in range(1, size + 1) if size % n == 0] or [1])
        whole = r.choice([n for n in range(1, 50) if x.numel() % n == 0])
        return self.pick(
            f"{a}.permute({r.sample(range(x.dim()), x.dim())})",
            f"{a}.transpose({dim}, -1)",
            f"{a}.unflatten({dim}, ({factor}, -1))",
            f"{a}.flatten({dim}, {min(dim + 1, x.dim() - 1)})",
            f"{a}.reshape({self.pick(f'-1, {whole}', f'{whole}, -1')})",
            f"{a}[{lead}{r.randint(-size, size // 2)}:{r.choice(['', size - 1, -2])}:{r.choice([1, 1, 2, 3])}]",
            f"{a}[{lead}{r.randint(-size, size - 1) if size else 0}]",
            f"{a}.unsqueeze({dim}).expand({[*[-1] * dim, r.choice([1, 3, 16]), *[-1] * (x.dim() - dim)]})",
            f"{a}.chunk(2, {dim})[-1]",
            f"{a}.diagonal({r.randint(-1, 1)}, 0, -1)",
            f"{a}.unfold({dim}, {r.randint(1, 3)}, {r.randint(1, 2)})",
        )

    def pointwise(self, a, x):
        if self.random.random() < 0.3:
            continuous = (f"-{a}", f"{a}.abs()", f"{a} * 2", f"3 - {a}", f"{a}.clamp(-2, 3)", f"{a}.clone()")
            exact = (f"{a}.to(torch.{self.random.choice(DTYPES)})", f"{a} % 3", f"{a} // 2", f"{a} > 0")
            return self.pick(*continuous, *(exact if self.is_exact(a) and x.numel() and x.min() >= 0 else ()))
        b = self.partner(x)
        continuous = (f"{a} + {b}", f"{b} - {a}", f"{a} * {b}", f"torch.maximum({a}, {b})")
        exact = (f"{a} < {b}", f"torch.where({b} > 0, {a}, {b})", f"{a} == {b}")
        return self.pick(*continuous, *(exact if self.is_exact(a) and self.is_exact(b) else ()))

    def reduction(self, a, x):
        keep = self.random.random() < 0.6
        dim, dims = (self.dim(x), self.dims(x)) if x.dim() else (0, [])
        continuous = (
            *(f"{a}.{op}({dims}, keepdim={keep})" for op in ("sum", "amax", "amin")),
            f"{a} - {a}.amax({dims}, keepdim=True)",
            f"{a} + {a}.sum({dim}, keepdim=True)",
            f"{a}.sum()",
            f"{a}.cumsum({dim})",
            f"{a}.sort(dim={dim}, stable=True)[0]",
        )
        exact = (f"{a}.argmax({dim}, keepdim={keep})", f"{a}.argmin()", f"{a}.any({dim})", f"{a}.cummax({dim})[1]")
        return self.pick(*continuous, *(exact if self.is_exact(a) else ()))

    def smooth(self, a, x):
        self.is_smooth, dim = True, self.dim(x) if x.dim() else 0
        a = a if x.dtype == torch.float64 else f"{a}.float()"
        return self.pick(
            f"{a}.softmax({dim})",
            f"{a}.log_softmax({dim})",
            f"F.layer_norm({a}, {a}.shape[{dim}:], eps=1.0)",
            f"{a}.mean({self.dims(x)}, keepdim=True)",
            f"{a}.var({self.dims(x)}, keepdim=True)",
            f"{a}.tanh()",
            f"F.gelu({a})",
            f"F.avg_pool2d({a}, 3, 2, 1)",
        )

    def rearrangement(self, a, x):
        r, dim = self.random, self.dim(x)
        alike = [name for name, y in self.values.items() if y.shape == x.shape]
        self.used.append(b := r.choice(alike))
        return self.pick(
            f"torch.cat([{a}, {b}], {dim})",
            f"torch.stack([{b}, {a}, {b}], {dim})",
            f"F.pad({a}, {[r.randint(-1, 3) for _ in range(2 * r.randint(1, x.dim()))]}, value=1)",
            f"{a}.flip({self.dims(x)})",
            f"{a}.roll({r.randint(-5, 5)}, {dim})",
            f"{a}.repeat({[r.choice([1, 1, 2, 3]) for _ in x.shape]})",
            f"{a}.repeat_interleave(2, {dim})",
            f"{a}.tril({r.randint(-1, 1)})",
            f"F.max_pool2d({a}, 2)",
        )

    def indexing(self, a, x):
        dim = self.dim(x)
        size, kind = x.shape[dim], self.random.randrange(5)
        if kind == 0:
            shape = [self.random.choice([1, 3, size]) if d == dim else n for d, n in enumerate(x.shape)]
            return f"{a}.gather({dim}, {self.new_input(shape, 'int64', 0, size)})"
        if kind == 1:
            return f"{a}[{':, ' * dim}{self.new_input(self.pick([3], [2, 4], []), 'int64', -size, size)}]"
        b = self.partner(x, same_dtype=True)
        if kind == 2:
            return f"{a}.scatter_add({dim}, {self.new_input(x.shape, 'int64', 0, size)}, {b}.expand_as({a}))"
        if kind == 3:
            return f"{a}.index_add({dim}, {self.new_input([size], 'int64', 0, size)}, {b}.expand_as({a}))"
        places = self.new_input([1 + size // 2], "int64", 0, size, distinct=True)
        return f"{a}.index_copy({dim}, {places}, {b}.expand_as({a}).narrow({dim}, 0, {1 + size // 2}))"

    def product(self, a, x):
        if x.dtype not in (torch.float32, torch.float64):
            return None
        width = self.pick(1, 2, 5, 16)
        weight = self.new_input([width, x.shape[-1]], str(x.dtype)[6:], -1, 2)
        if self.random.random() < 0.5:
            return self.pick(f"{a} @ {weight}.T", f"{a} @ {weight}[0]")
        return f"F.linear({a}, {weight}, {self.new_input([width], str(x.dtype)[6:])})"

    def assignment(self, a, x):
        """Writes into a copy. Tracing checks the shapes of few of these."""
        dim, dtype, kind = self.dim(x), str(x.dtype)[6:], self.random.randrange(5)
        size, others = x.shape[dim], [*x.shape[:dim], *x.shape[dim + 1 :]]
        if kind == 0:
            return f"{a}.index_put(({self.new_input(x.shape[: dim + 1], 'bool', 0, 2)},), {self.new_input([], dtype)})"
        if kind == 1:
            rows = self.new_input([3], "int64", 0, x.shape[0])
            return f"{a}.index_put(({rows},), {self.new_input([3, *x.shape[1:]], dtype)}, accumulate=True)"
        if kind == 2:
            part = self.new_input([*others[:dim], size - size // 2, *others[dim:]], dtype)
            return f"{a}.slice_scatter({part}, {dim}, {self.pick(f'{size // 2}, {size}', 'step=2')})"
        if kind == 3:
            return f"{a}.select_scatter({self.new_input(others, dtype)}, {dim}, -1)"
        return f"{a}.masked_scatter({self.new_input(x.shape, 'bool', 0, 2)}, {self.new_input(x.shape, dtype)})"

    def update(self, a, x):
        b = self.partner(x, same_dtype=True)
        if a in self.overlapping or overlaps(x) or x.dtype == torch.int64 or not self.is_exact(b):
            return None
        # Eager leaves the result undefined when the two sides partly overlap.
        b += ".clone()" * (storage_of(self.values[b]) == storage_of(x))
        choices = [f"add_({b})", f"mul_({b})", f"copy_({b})", "fill_(2)", f"masked_fill_({b} > 1, 0)"]
        if x.dim() and x.numel():
            places = self.new_input([x.shape[0]], "int64", 0, x.shape[0])
            choices += [f"index_add_(0, {places}, {b}.expand_as({a}))", f"index_fill_(0, {places}[:2], 1)"]
        text = self.pick(*choices)
        return f"{a}.{text}" if self.is_tame(eval(f"{a}.clone().{text}", SCOPE, self.values)) else None
