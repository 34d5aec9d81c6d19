"""Extreme tensors and graphs: very large, oddly laid out, very deep and very wide. And memory in a long job."""

import functools
import gc
import linecache
import mmap
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import flex_attention

import refcompiler
from refcompiler import pipeline
from refcompiler.capture import limits
from refcompiler.options import Options
from refcompiler.torch_internals import growth, variants
from tests.harness import CPU, Target, leaf
from tools import soak

# Tensors

HUGE = 2**31 + 64


def test_positions_past_two_to_the_31():
    def fn(x, at):
        read = x[-9:] + 1, x.flip(0)[:9] * 2, x[at], x[:: 2**28] + 1, F.pad(x, (3, 3))[-12:] + 1
        found = x.argmax(), x.view(-1, 64).sum(0), x.view(-1, 64).T[61, -2:] + 1
        x[at - 1] = 7
        return read, found

    # Pages that are never written take no memory.
    x = torch.frombuffer(mmap.mmap(-1, HUGE, mmap.MAP_PRIVATE), dtype=torch.uint8)
    x[5], x[-3] = 1, 9
    read, found = CPU.compile(fn)(x, torch.tensor([HUGE - 3, -3, 5]))
    assert [part.tolist() for part in read] == [
        [1] * 6 + [10, 1, 1],
        [0, 0, 18] + [0] * 6,
        [9, 9, 1],
        [1] * 9,
        [1] * 6 + [10] + [1] * 5,
    ]
    assert [part.tolist() for part in found] == [HUGE - 3, [0] * 5 + [1] + [0] * 55 + [9, 0, 0], [1, 10]]
    assert (x[-5:].tolist(), x[3:7].tolist()) == ([0, 7, 9, 0, 0], [0, 7, 1, 0])


def test_a_result_past_two_to_the_31():
    result = CPU.compile(lambda x: x + torch.arange(64, dtype=torch.uint8))(
        torch.ones(1, 1).byte().expand(2**25 + 1, 1)
    )
    assert result.numel() == HUGE
    assert (result[:: 2**12] == torch.arange(1, 65)).all()


def test_a_size_that_grows_past_two_to_the_31_needs_no_recompile():
    compiled = CPU.compile(lambda x: (x.sum(), (x * 3.0).mean()), dynamic=True)
    for size in (100, HUGE):
        with torch.compiler.set_stance("fail_on_recompile" if size == HUGE else "default"):
            assert [x.item() for x in compiled(torch.ones(1, dtype=torch.uint8).expand(size))] == [size, 3]


def misaligned(dtype, offset):
    memory = torch.frombuffer(bytearray(offset + 24 * 40 * dtype.itemsize), dtype=dtype, offset=offset)
    return memory.copy_(torch.randint(-3, 4, memory.shape)).view(24, 40)


def a_little_of_each(x):
    return x + 1, x.sum(0), x.sum(1), x.float().softmax(1), x.T.contiguous(), x.cumsum(1), torch.cat([x, x.flip(0)])


def test_alignment_is_never_assumed():
    def fn(*xs):
        return [(a_little_of_each(x), x.mul_(2)) for x in xs]

    compiled = CPU.compile(fn)
    for offset in (0, 4, 3):  # Dynamo has no guard on an address, so the same kernels get all three
        xs = [misaligned(dtype, offset) for dtype in (torch.float32, torch.int64)]
        want = fn(*(x.clone() for x in xs))
        torch.testing.assert_close(compiled(*xs), want)


@pytest.mark.parametrize(
    ("shape", "strides"),
    [((9, 20), (0, 1)), ((9, 20), (1, 0)), ((9, 20), (0, 0)), ((9, 20), (3, 2)), ((0, 20), (20, 1)), ((9, 0), (1, 1))],
    ids=["same rows", "same columns", "one element", "overlapping", "no rows", "no columns"],
)
def test_expanded_overlapping_and_empty_inputs(shape, strides):
    CPU.check(a_little_of_each, torch.randn(99).as_strided(shape, strides).requires_grad_())


def test_a_write_to_an_expanded_input_is_refused_as_in_eager():
    memory = torch.ones(4)
    with pytest.raises(RuntimeError, match="elements share memory"):
        CPU.compile(lambda x: x.add_(1))(memory.expand(3, 4))
    assert memory.tolist() == [1] * 4


# Graphs

ORDER = torch.tensor([3, 0, 5, 1, 2, 4])
LINKS = {
    "arithmetic": lambda x, k: x + 0.5,
    "diamonds": lambda x, k: torch.maximum(x, -x),
    "views": lambda x, k: x.view([(4, 15), (3, 4, 5), (2, 30), (5, 6, 2)][k % 4]),
    "shuffles": lambda x, k: x.T.reshape(6, 10),
    "rotations": lambda x, k: x.repeat(2, 1)[1:7],
    "reflections": lambda x, k: F.pad(x, (2, -2), mode="reflect"),
    "gathers": lambda x, k: x[ORDER],
    "updates": lambda x, k: x.index_add(0, ORDER, x, alpha=-0.001),
}


def chain(link, length):
    def fn(x):
        for k in range(length):
            x = link(x, k)
        return (x * 2,)

    return fn


def compile_aten(fn, *args):
    """From an ATen graph on. PyTorch's own tracing of a large graph takes several times as long as our stages."""
    compiled = pipeline.compile_aten(make_fx(fn)(*args), "inference", Options())
    torch.testing.assert_close(compiled.executable.entry_point()(list(args)), fn(*args))
    return sum(len(source.text) for sources in compiled.executable.sources.values() for source in sources)


@pytest.mark.parametrize("name", LINKS)
def test_a_chain_longer_than_the_recursion_limit(name):
    characters = compile_aten(chain(LINKS[name], sys.getrecursionlimit() + 1), torch.randn(6, 10).double())
    assert characters < 500_000


def relaxed(x, steps):
    for _ in range(steps):
        x = x - 0.01 * x.tanh()
    return x


BETWEEN_PRODUCTS = {
    "scores": lambda scores, x, steps: relaxed(scores, steps).softmax(-1) @ x,
    "transposed scores": lambda scores, x, steps: relaxed(scores, steps).mT @ x,
    "bias": lambda scores, x, steps: (scores + relaxed(x[0, :, :1] - x[0, :, 0], steps)).softmax(-1) @ x,
}


@pytest.mark.parametrize("name", BETWEEN_PRODUCTS)
def test_a_long_chain_between_two_products(name):
    steps = sys.getrecursionlimit() // 5  # each is three ops, and a walk takes several frames for each
    compile_aten(lambda x: (BETWEEN_PRODUCTS[name](0.1 * x @ x.mT, x, steps),), torch.randn(2, 64, 8) / 4)


def test_a_long_score_mod_of_flex_attention():
    def attend(x):
        return flex_attention(x, x, x, lambda score, *_: relaxed(score, 70))

    x = torch.randn(1, 2, 32, 8)
    want = relaxed(x @ x.mT / 8**0.5, 70).softmax(-1) @ x
    torch.testing.assert_close(refcompiler.compile(attend, fullgraph=True)(x), want)


def test_diamonds_beside_and_between_two_products(one_target):
    """Each of these has 2**30 paths, so a walk that forgets where it has been never ends."""

    def attend(x, bias):
        position = torch.arange(64, device=x.device)
        keep, gain = position[:, None] >= position, bias.cos().sign()
        for k in range(30):
            bias, gain = bias + 0.1 * bias.tanh(), gain * gain
            keep = (keep & (position[:, None] != position + k + 1)) & (keep & (position[:, None] != position + k + 31))
        return (torch.where(keep, x @ x.mT + bias, -torch.inf).softmax(-1) * gain) @ x

    one_target.check(attend, torch.randn(2, 64, 8).requires_grad_(), torch.randn(64, 64), tolerance=1e-4)


def test_chains_of_updates_in_place_and_their_backward():
    def fn(x, total):
        for name in ("shuffles", "views", "shuffles", "gathers"):
            (x,) = chain(LINKS[name], 24)(x.view(6, 10))
        for k in range(24):
            x[k % 6].mul_(0.9).add_(x[(k + 1) % 6])
            total[k % 3] += x.detach()[0]
        return x

    CPU.check(fn, leaf(6, 10, dtype=torch.float64), torch.zeros(3, 10).double())


def test_more_inputs_and_outputs_than_a_foreign_call_takes():
    def fn(*xs):
        return torch.cat(xs), sum(xs[:300]), *torch._foreach_mul(xs, 2.0)

    compile_aten(fn, *torch.randn(1100, 5).double().unbind())


def test_a_graph_past_the_limit_is_refused_as_it_is_traced(monkeypatch):
    monkeypatch.setattr(limits, "MOST_NODES", 50)
    with pytest.raises(refcompiler.RefcompilerError, match=r"'capture'.*more than 50 nodes.*body of a long loop"):
        refcompiler.compile(chain(LINKS["arithmetic"], 10**6))(torch.ones(3))
    with pytest.raises(refcompiler.RefcompilerError, match=r"'capture'.*more than 50 nodes"):
        torch.compile(chain(LINKS["arithmetic"], 60), backend="refcompiler")(torch.ones(3))
    one_node = torch.compiler.allow_in_graph(chain(LINKS["arithmetic"], 60))
    with pytest.raises(refcompiler.RefcompilerError, match=r"'lower'.*more than 50 nodes"):
        refcompiler.compile(lambda x: one_node(x))(torch.ones(3))
    assert refcompiler.compile(chain(LINKS["arithmetic"], 40))(torch.ones(1))[0] == 42


# Memory. `python -m tools.soak` is the long form.


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_training_leaks_nothing():
    grown = soak.in_new_process(soak.training, 500)  # in an old heap, the resident size wanders
    assert (grown.resident < soak.NOISE, grown.objects < 50, grown.files <= 0) == (True, True, True), grown


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_discarded_compiles_leave_nothing_of_ours():
    def ours():
        modules = (str(type(x).__module__) for x in gc.get_objects())
        return sum(
            module.startswith(("refcompiler.ir", "refcompiler.runtime", "refcompiler.sched")) for module in modules
        )

    soak.cycles(0, "refcompiler", warm_up=1)
    before = ours()
    grown = soak.cycles(3, "refcompiler", warm_up=0)
    assert (ours() <= before, grown.mappings < 5, grown.files <= 0) == (True, True, True), grown


def test_the_source_of_a_discarded_triton_kernel_is_let_go():
    def listed():
        gc.collect()
        return {path for path in list(linecache.cache) if path.startswith("kernel_")}

    pytest.importorskip("triton")
    before = listed()
    Target("cuda", emulate=True).compile(lambda x: x * 41.5)(torch.ones(3))
    assert listed() - before
    torch.compiler.reset()
    assert listed() <= before


@pytest.mark.parametrize("compile", [refcompiler.compile, functools.partial(torch.compile, backend="refcompiler")])
def test_a_steady_loop_that_must_pass_the_limit_is_refused_early(compile, monkeypatch):
    def nested(x):
        for _ in range(40_000):
            for _ in range(3):
                x = x.sin() + 1
        return x

    def leaves_early(x):
        for k in range(10**9):
            x = x + 1
            if k == 99:
                break
        return x

    sizes = []
    monkeypatch.setattr(growth, "_LEAST_EVIDENCE", 10)
    monkeypatch.setattr(variants, "size_checks", [sizes.append, *variants.size_checks])
    with pytest.raises(refcompiler.RefcompilerError, match="more than 200,000 nodes"):
        compile(nested)(torch.ones(3))
    assert len(sizes) < 200
    assert compile(leaves_early)(torch.zeros(1)) == 100
