"""Kernels built by hand, each with arguments and the answer that PyTorch gives. Together they cover the emitter."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir.combiner import Combiner
from refcompiler.ir.expr import Fault, Load, Value, Var, cast, const, op
from refcompiler.ir.kernel import Fold, Kernel, Let, Phase, Store, Update
from refcompiler.ir.ops import OPS, compute_dtype, dtype_name

i0, i1, i2 = ix.axes(3)
s0, s1 = ix.size_symbol("s0", 0), ix.size_symbol("s1", 0)
f32, i64 = torch.float32, torch.int64


@dataclass
class Case:
    kernel: Kernel
    args: list  # the kernel's tensors, then its scalars
    expected: dict[int, torch.Tensor]  # by position among the arguments
    exact: bool = True

    def check(self, args):
        for position, expected in self.expected.items():
            tolerance = {"rtol": 0, "atol": 0} if self.exact else {}
            torch.testing.assert_close(args[position].cpu(), expected, equal_nan=True, **tolerance)


CASES: dict[str, Callable[[], Case]] = {}


def case(*variants):
    def register(function):
        for variant in variants or [()]:
            labels = [dtype_name(part) if isinstance(part, torch.dtype) else str(part) for part in variant]
            CASES["-".join([function.__name__, *labels])] = functools.partial(_seeded, function, *variant)
        return function

    return register


def _seeded(function, *args):
    torch.manual_seed(0)
    return function(*args)


def buffer(name, size, dtype=f32):
    return Value(name, dtype, (size,), torch.device("cpu"))


def load(source, address):
    return Load(source, (ix.normalize(address),))


def store(target, address, value):
    return Store(target, ix.normalize(address), value)


def kernel(buffers, outer, *phases, scalars=(), hints=None):
    phases = tuple(Phase(inner, tuple(statements)) for inner, statements in phases)
    return Kernel(tuple(buffers), tuple(scalars), (), outer, phases, hints or {})


def elementwise(function, *inputs):
    """A kernel that maps `function` over the elements of tensors, with its arguments."""
    n = inputs[0].numel()
    sources = [buffer(f"in{k}", n, tensor.dtype) for k, tensor in enumerate(inputs)]
    value = function(*(load(source, i0) for source in sources))
    out = buffer("out0", n, value.dtype)
    return kernel([*sources, out], (n,), ((), [store(out, i0, value)])), [*inputs, torch.empty(n, dtype=value.dtype)]


def checked_index(data, size):
    holds = op("and", op("le", const(0, i64), data), op("lt", data, ex.index_value(size)))
    return ix.Indirect(ex.Checked(holds, data, const(0, i64), Fault.INDEX), size)


def whole_numbers(shape, dtype, low=-3, high=4):
    """Data whose sums are exact in any order."""
    return torch.randint(0 if dtype in (torch.bool, torch.uint8) else low, high, shape).to(dtype)


def torch_function(name):
    """PyTorch's equal of an op of the IR."""
    renamed = {name: f"bitwise_{name}" for name in ("and", "or", "xor", "not")}
    renamed |= {"min": "minimum", "max": "maximum", "irem": "fmod"}
    renamed |= {"shl": "bitwise_left_shift", "shr": "bitwise_right_shift"}
    if name == "idiv":
        return functools.partial(torch.div, rounding_mode="trunc")
    return getattr(torch, renamed.get(name, name))


@case((f32,), (torch.float64,), (torch.uint8,), (torch.int8,), (i64,), (torch.bool,))
def every_op(dtype):
    names = [name for name, info in OPS.items() if dtype in info.dtypes and info.arity < 3]
    a, b, out = buffer("in0", 64, dtype), buffer("in1", 64, dtype), buffer("out0", 64 * len(names), dtype)
    if dtype.is_floating_point:
        data = [torch.randn(64, dtype=dtype), torch.randn(64, dtype=dtype)]
        data[0][0] = data[1][1] = torch.nan
    else:
        data = [torch.randint(-128, 128, (64,)).to(dtype), torch.randint(1, 8, (64,)).to(dtype)]
    values = [op(name, *[load(a, i0), load(b, i0)][: OPS[name].arity]) for name in names]
    body = [store(out, 64 * row + i0, cast(value, dtype)) for row, value in enumerate(values)]
    expected = torch.stack([torch_function(name)(*data[: OPS[name].arity]).to(dtype) for name in names])
    built = kernel([a, b, out], (64,), ((), body))
    return Case(built, [*data, torch.empty_like(expected)], {2: expected}, exact=not dtype.is_floating_point)


@case((f32,), (torch.bfloat16,), (torch.float16,))
def multiply_add(dtype):
    def body(a, b):
        product = cast(op("mul", cast(a, f32), cast(b, f32)), dtype)
        return cast(op("add", cast(product, f32), const(0.25, f32)), dtype)

    a, b = torch.randn(2, 1 << 14).to(dtype)
    return Case(*elementwise(body, a, b), {2: a * b + 0.25})


@case()
def divide_by_root():
    a, b = torch.randn(4096), torch.rand(4096)
    return Case(*elementwise(lambda a, b: op("div", a, op("sqrt", b)), a, b), {2: a / b.double().sqrt().float()})


@case()
def no_axes():
    step, x = buffer("out0", 1), torch.tensor([4.0])
    return Case(kernel([step], (), ((), [store(step, 0, op("add", load(step, 0), const(1, f32)))])), [x], {0: x + 1})


@case((f32,), (torch.float64,))
def scalar_argument(dtype):
    x, out, scale = buffer("in0", s0, dtype), buffer("out0", s0, dtype), ix.host_symbol("f0")
    body = [store(out, i0, op("mul", load(x, i0), cast(ex.Scalar(scale), dtype)))]
    data = torch.randn(1001, dtype=dtype)
    built = kernel([x, out], (s0,), ((), body), scalars=[s0, scale])
    return Case(built, [data, torch.empty_like(data), 1001, 0.1], {1: data * 0.1})


@case()
def swap_in_place():
    """The second store reads what the first overwrites."""
    a, b, x, y = buffer("out0", 300), buffer("out1", 300), torch.randn(300), torch.randn(300)
    body = [store(a, i0, load(b, i0)), store(b, i0, load(a, i0))]
    return Case(kernel([a, b], (300,), ((), body)), [x, y], {0: y.clone(), 1: x.clone()})


@case()
def transpose():
    x, out, data = buffer("in0", 3 * 70 * 50), buffer("out0", 3 * 70 * 50), torch.randn(3, 70, 50)
    body = [store(out, 3500 * i0 + 70 * i1 + i2, load(x, 3500 * i0 + i1 + 50 * i2))]
    return Case(kernel([x, out], (3, 50, 70), ((), body)), [data, torch.empty(3, 50, 70)], {1: data.transpose(1, 2)})


@case()
def floor_division():
    out, shifted = buffer("out0", 40, i64), ix.add(i0, -20)
    value = ex.index_value(ix.add(ix.mul(ix.floordiv(shifted, s1), 100), ix.mod(shifted, s1)))
    built, n = kernel([out], (40,), ((), [store(out, i0, value)]), scalars=[s1]), torch.arange(-20, 20)
    return Case(built, [torch.empty(40, dtype=i64), 7], {0: n // 7 * 100 + n % 7})


@case()
def large_index_values():
    out = buffer("out0", 50, i64)
    built = kernel([out], (50,), ((), [store(out, i0, ex.index_value(ix.mul(i0, s0)))]), scalars=[s0])
    return Case(built, [torch.empty(50, dtype=i64), 1 << 30], {0: torch.arange(50) << 30})


@case()
def concatenate():
    a, b, out = buffer("in0", 60), buffer("in1", 40), buffer("out0", 100)
    value = ex.guarded(ex.non_negative(ix.add(i1, -6)), load(b, 4 * i0 + i1 - 6), load(a, 6 * i0 + i1))
    x, y = torch.randn(10, 6), torch.randn(10, 4)
    built = kernel([a, b, out], (10, 10), ((), [store(out, 10 * i0 + i1, value)]))
    return Case(built, [x, y, torch.empty(10, 10)], {2: torch.cat([x, y], 1)})


@case()
def embedding():
    table, ids, out = buffer("in0", 20 * 48), buffer("in1", 33, i64), buffer("out0", 33 * 48)
    body = [store(out, 48 * i0 + i1, load(table, 48 * checked_index(load(ids, i0), 20) + i1))]
    weight, tokens = torch.randn(20, 48), torch.randint(20, (33,))
    built = kernel([table, ids, out], (33, 48), ((), body))
    return Case(built, [weight, tokens, torch.empty(33, 48)], {2: weight[tokens]})


@case((37, 100), (8, 128), (3, 17001), (5, "symbolic"))
def softmax(rows, length):
    n, scalars = (s0, [301]) if length == "symbolic" else (length, [])
    x, out, at = buffer("in0", ix.mul(rows, n)), buffer("out0", ix.mul(rows, n)), n * i0 + i1
    top, e, total = Var("top", f32), Var("e", f32), Var("total", f32)
    shifted = Let(e, op("exp", op("sub", load(x, at), top)))
    built = kernel(
        [x, out],
        (rows,),
        ((n,), [Fold((top,), Combiner("max", (f32,)), (load(x, at),))]),
        ((n,), [shifted, Fold((total,), Combiner("sum", (f32,)), (e,))]),
        ((n,), [shifted, store(out, at, op("div", e, total))]),
        scalars=[s0] * len(scalars),
        hints={s0: 16},
    )
    data = torch.randn(rows, *scalars or [length])
    return Case(built, [data, torch.empty_like(data), *scalars], {1: data.softmax(1)}, exact=False)


def reduction(name, data, outer, inner, address, scalars=()):
    x, out, result = (
        buffer("in0", data.numel(), data.dtype),
        buffer("out0", ix.mul(*outer), data.dtype),
        Var("v", data.dtype),
    )
    fold = Fold((result,), Combiner(name, (data.dtype,)), (load(x, address),))
    return kernel([x, out], outer, (inner, [fold]), ((), [store(out, i0 if outer else 0, result)]), scalars=scalars)


@case((f32, 20), (f32, 700), (torch.uint8, 700), (torch.bool, 20), (torch.float64, 700))
def column_sum(dtype, height):
    data = whole_numbers((height, 45), dtype)
    built = replace(reduction("sum", data, (45,), (height,), i0 + 45 * i1), columnar=True)
    return Case(built, [data, torch.empty(45, dtype=dtype)], {1: data.sum(0).to(dtype)})


@case(("max", f32), ("min", torch.float64), ("max", torch.uint8), ("min", torch.int16))
def extreme_of_two_axes(name, dtype):
    data = (torch.rand(6, 5, 30) * 250).to(dtype)
    if dtype.is_floating_point:
        data[2, 3, 4] = torch.nan
    built = reduction(name, data, (5,), (6, 30), 30 * i0 + 150 * i1 + i2)
    return Case(built, [data, torch.empty(5, dtype=dtype)], {1: getattr(data, f"a{name}")((0, 2))})


@case((10000,), (1,), (0,))
def sum_of_all(length):
    data = whole_numbers((length,), f32)
    return Case(reduction("sum", data, (), (s0,), i0, [s0]), [data, torch.ones(1), length], {1: data.sum()[None]})


@case()
def empty_row_of_one_address():
    """The load does not depend on the loop, and must still not happen."""
    data = torch.empty(0)
    return Case(reduction("prod", data, (4,), (s0,), i0, [s0]), [data, torch.zeros(4), 0], {1: torch.ones(4)})


@case((50,), (9000,))
def argmax(length):
    x, out, best, where = buffer("in0", 7 * length), buffer("out0", 7, i64), Var("best", f32), Var("where", i64)
    fold = Fold((best, where), Combiner("argmax", (f32, i64)), (load(x, length * i0 + i1), ex.index_value(i1)))
    data = whole_numbers((7, length), f32)
    data[1, 40], data[1, 30], data[2] = torch.nan, torch.nan, -torch.inf
    built = kernel([x, out], (7,), ((length,), [fold]), ((), [store(out, i0, where)]))
    return Case(built, [data, torch.empty(7, dtype=i64)], {1: data.argmax(1)})


@case(("sum", 50), ("sum", 9000), ("logsumexp", 50), ("lastmax", 9000))
def scan(name, length):
    x, at, data = buffer("in0", 3 * length), length * i0 + i1, whole_numbers((3, length), f32)
    state = (load(x, at), ex.index_value(i1))[: 1 + (name == "lastmax")]
    results = tuple(Var(f"v{k}", part.dtype) for k, part in enumerate(state))
    fold = Fold(results, Combiner(name, tuple(part.dtype for part in state)), state, running=True)
    out = buffer("out0", 3 * length, results[-1].dtype)
    expected = {"sum": data.cumsum(1), "logsumexp": data.logcumsumexp(1), "lastmax": data.cummax(1).indices}[name]
    built = kernel([x, out], (3,), ((length,), [fold, store(out, at, results[-1])]))
    return Case(built, [data, torch.empty_like(expected)], {1: expected}, exact=name != "logsumexp")


@case()
def phases_of_different_lengths():
    a, b, out, total = buffer("in0", 6 * 5000), buffer("in1", 60), buffer("out0", 60), Var("total", f32)
    x, y = whole_numbers((6, 5000), f32), torch.randn(6, 10)
    built = kernel(
        [a, b, out],
        (6,),
        ((5000,), [Fold((total,), Combiner("sum", (f32,)), (load(a, 5000 * i0 + i1),))]),
        ((10,), [store(out, 10 * i0 + i1, op("mul", load(b, 10 * i0 + i1), total))]),
    )
    return Case(built, [x, y, torch.empty(6, 10)], {2: y * x.sum(1, keepdim=True)})


def scatter_rows(name, target, index, source):
    """target[index[k]] is combined with source[k]."""
    (count, width), dtype = source.shape, source.dtype
    ids, values, out = (
        buffer("in0", count, i64),
        buffer("in1", count * width, dtype),
        buffer("out0", target.numel(), dtype),
    )
    value = cast(load(values, width * i1 + i0), compute_dtype(dtype) if name else dtype)
    address = ix.normalize(width * checked_index(load(ids, i1), len(target)) + i0)
    update = Update(out, address, value, ex.TRUE, Combiner(name, (value.dtype,)) if name else None)
    return kernel([ids, values, out], (width,), ((count,), [update])), [index, source, target]


SCATTER_DTYPES = [torch.bool, torch.uint8, torch.int16, i64, torch.float16, torch.bfloat16, f32, torch.float64]


@case(*[(name, dtype) for name in ("sum", "prod", "max", "min") for dtype in SCATTER_DTYPES])
def scatter(name, dtype):
    target, source = whole_numbers((5, 40), dtype, -2, 3), whole_numbers((12, 40), dtype, -2, 3)
    index = torch.randint(5, (12,))
    if dtype.is_floating_point:
        target[index[0], :2] = source[1, 2:4] = torch.tensor([torch.nan, -torch.nan], dtype=dtype)
    reduce = {"max": "amax", "min": "amin"}.get(name, name)
    expected = target.scatter_reduce(0, index[:, None].expand(12, 40), source, reduce)
    return Case(*scatter_rows(name, target, index, source), {2: expected})


@case()
def scatter_without_combiner():
    target, source, index = torch.randn(30, 40), torch.randn(12, 40), torch.randperm(30)[:12]
    return Case(*scatter_rows(None, target, index, source), {2: target.index_copy(0, index, source)})
