"""A user's own Triton kernels. With no GPU, Triton compiles and launches them on a stand-in that runs their twins."""

import contextlib
import ctypes
import functools
from unittest import mock

import pytest
import torch

import refcompiler
from refcompiler import torch_internals as internals
from refcompiler.ir.plan import Allocate, Launch
from refcompiler.options import parse
from refcompiler.runtime.graphs.tree import tree_of
from tests.harness import Counted, Target, leaf

triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def add(X, Y, OUT, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(OUT + i, tl.load(X + i, i < n) + tl.load(Y + i, i < n), i < n)


@triton.jit
def bump(A, B, n, step, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(A + i * step, tl.load(A + i * step, i < n) + 1, i < n)
    tl.store(B + i * step, tl.load(B + i * step, i < n) * 2, i < n)


def twin(launch):
    """What a GPU would do with the addresses, for as many elements as the grid covers."""
    args = launch.args
    count, step = min(args["n"], launch.grid[0] * args["BLOCK"]), args.get("step", 1)
    length = (count - 1) * step + 1
    rows = [
        torch.frombuffer((ctypes.c_float * length).from_address(x.data_ptr()), dtype=torch.float32)[::step]
        for x in args.values()
        if torch.is_tensor(x)
    ]
    if launch.function.name == "add":
        rows[2].copy_(rows[0] + rows[1])
    else:
        rows[0].add_(1), rows[1].mul_(2)


@pytest.fixture(params=["emulated", "cuda", "xpu"])
def target(request):
    if request.param != "emulated":
        if not getattr(torch, request.param).is_available():
            pytest.skip(f"needs a {request.param} device")
        yield Target(request.param)
        return
    from tests.backends.triton.recording import Machine

    machine = Machine("cuda")
    machine.launches = mock.Mock(append=twin)
    machine.get_benchmarker = lambda: lambda run, quantiles: (run(), run(), [1.0] * 3)[-1]
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(triton.runtime.driver, "_active", machine))
        stack.enter_context(mock.patch("torch.utils._triton.has_triton", lambda **kinds: True))
        yield Target("cuda", emulate=True)


def blocks(n):
    return lambda meta: (triton.cdiv(n, meta["BLOCK"]),)


def added(x, y, kernel=add):
    out = torch.empty_like(x)
    kernel[blocks(x.numel())](x, y, out, x.numel(), BLOCK=16)
    return out


def bumped(a, b):
    bump[blocks(a.numel())](a, b, a.numel(), a.stride(-1), BLOCK=16)


def counts(report):
    instructions = [i for graph in report.graphs for i in graph.plan.instructions]
    return tuple(sum(isinstance(i, kind) for i in instructions) for kind in (Launch, Allocate))


@torch.library.triton_op("tests::added", mutates_args={})
def added_op(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return added(x, y, torch.library.wrap_triton(add))


added_op.register_autograd(lambda ctx, g: (added_op(g, g) * 0.5, g))


@pytest.mark.parametrize("fn", [added, added_op])
def test_a_fresh_result_is_neither_filled_nor_copied(target, fn):
    report = target.check(lambda x, y: fn(x.sin(), y) * 2, torch.randn(5, 8), torch.randn(5, 8), fullgraph=True)
    assert counts(report) == (2, 3) and "add is your own Triton kernel" in str(report)


def test_an_op_trains_with_symbolic_sizes(target):
    run = Counted(target, lambda x, y: added_op(x.sin(), y).cos(), dynamic=True, fullgraph=True)
    for size in (20, 50):
        run.check(leaf(size), leaf(size))
    assert run.graphs == ["forward", "backward"]


def whole(x, y):
    bumped(x, y)


def reshaped(x, y):
    bumped(x.view(-1), y.view(-1))


def parts(x, y):
    bumped(x[:, 2], y[:4][:, 3])


def pieces_of_one(x, y):
    bumped(*x.chunk(2))


def one_after_another(x, y):
    bumped(x, y)
    bumped(y[1], x[2])


@pytest.mark.parametrize("fn", [whole, reshaped, parts, pieces_of_one, one_after_another])
def test_inputs_are_updated_where_they_are(target, fn):
    assert counts(target.check(fn, torch.randn(4, 6), torch.randn(4, 6), fullgraph=True)) == (0, 0)


def read_before_and_after(x):
    y, z = x.sin(), x.cos()
    before = y.T * 2
    bumped(y, z)
    return before + y.T, z, x


def same_tensor_twice(x):
    y = x.detach().sin()
    bumped(y, y)
    return y


def equal_tensors(x):
    a, b = torch.ones_like(x), torch.ones_like(x)
    bumped(a, b[:])
    return x * a, x * (b + 1)


def kept_copy(x):
    y = x.detach().clone()
    bumped(y, torch.zeros_like(x))
    return x * y


@pytest.mark.parametrize("fn", [read_before_and_after, same_tensor_twice, equal_tensors, kept_copy])
def test_a_write_reaches_all_that_shares_its_memory_and_nothing_else(target, fn):
    target.check(fn, torch.randn(4, 6) if fn is read_before_and_after else leaf(4, 6), fullgraph=True)


def test_tuning_repeats_no_update_and_each_configuration_has_its_grid(target):
    configs = [triton.Config({"BLOCK": size}) for size in (16, 64)]
    tuned = triton.autotune(configs, key=["n"], restore_value=["A", "B"])(bump)

    def fn(x, y):
        tuned[blocks(x.numel())](x, y, x.numel(), 1, num_warps=2)  # PyTorch makes a new tuner, which restores nothing

    run = target.compile(fn, fullgraph=True)
    for size in (40, 40, 100, 70):
        x, y = torch.ones(2, size, device=target.tensors).clone()
        run(x := x.clone(), y := y + 2)
        assert (x.tolist(), y.tolist()) == ([2] * size, [6] * size)


def test_it_is_recorded_in_a_graph_with_its_neighbours(target):
    def fn(x, state):
        y = added(x.sin(), x)
        bumped(state, y)
        return y.cos()

    run, state = target.compile(fn, mode="reduce-overhead"), torch.zeros(24, device=target.tensors)
    tree = tree_of(parse(target.name, target.emulate).target(state.device), state.device.index)
    for step in range(5):
        tree.counts.clear()
        x, state = torch.randn_like(state), state.clone()
        torch.testing.assert_close(run(x, state), ((x.sin() + x) * 2).cos())
        assert state.tolist() == [step + 1] * 24
    assert tree.counts == {"replays": 1}


def test_verify_passes_it(target):
    x = torch.randn(4, 6, device=target.tensors)
    check = functools.partial(refcompiler.verify, device=target.name, emulate=target.emulate)
    check(lambda x: read_before_and_after(added(x, x)))(x)


def test_its_source_is_in_the_key_of_the_cache(target):
    x, sources = torch.randn(8, device=target.tensors), []

    def note(node, source=internals.user_kernel_source):
        sources.append(source(node))
        return sources[-1]

    with mock.patch.object(internals, "user_kernel_source", note):
        target.compile(added)(x, x)
    assert (add.cache_key, {"n": 8, "BLOCK": 16}) in sources
