"""Where the C back end runs lanes across rows, and how it scatters whole rows."""

import pytest
import torch
import torch.nn.functional as F

from refcompiler.backends.c import toolchain
from refcompiler.backends.c.configure import Machine, configure, vectorized
from refcompiler.backends.c.emit import emit
from tests.backends.test_cpu import any_toolchain  # noqa: F401
from tests.harness import CPU, Counted, leaf


def plans(report):
    """What the lanes of each kernel run along, with AVX2."""
    kernels = [kernel for graph in report.graphs for kernel in graph.plan.kernels.values()]
    configs = (configure(kernel, Machine(32)) for kernel in kernels)
    return [vectorized(x, config.lanes, config.across_rows)[0] for x, config in zip(kernels, configs, strict=True)]


def sources(report):
    return "".join(
        emit("k", kernel, Machine(32)).text for graph in report.graphs for kernel in graph.plan.kernels.values()
    )


def short_rows(x, y, columns):
    return (
        (x.softmax(1), x.argmax(1), x.sum(0), x.argmin(0), (x * y[0]).sum(), x.tril(), x.flip(1)),
        (torch.stack([x, y], -1), torch.cat([x, y[3:]]), torch.cat([y, x[:, :1]], 1), x[:, :-1] - x[:, 1:]),
        (x.cumsum(1), x.cummax(1), x[:, columns], y.index_add(1, columns, x[:, columns]), (x > 0).flip(1)),
    )


def test_short_rows_with_each_compiler(any_toolchain):  # noqa: F811
    def fn(x, pairs, narrow):
        return x.softmax(1), x.sum(0), x.double().cumsum(1), pairs.flip(1), narrow.flip(1), narrow.half().cumsum(1)

    CPU.check(fn, torch.randn(75, 3), torch.randn(75, 2), torch.randint(9, (75, 21), dtype=torch.int8))


@pytest.mark.parametrize(("length", "dtype"), [(2, torch.float64), (3, torch.bfloat16), (11, torch.float32)])
def test_short_rows(length, dtype):
    x, y = (torch.randint(-3, 4, (131, length)).to(dtype) for _ in range(2))
    report = CPU.check(short_rows, x, y, torch.randint(length, (9,)))
    windows = [window for plan in plans(report) for window in plan.windows]
    assert any(window.is_read for window in windows) and any(window.is_written for window in windows)


def test_rows_that_were_short_when_traced_may_grow():
    counted = Counted(CPU, lambda x, w: F.layer_norm(x, w.shape, w), dynamic=True)
    for rows, length in [(90, 3), (67, 15), (5, 2), (40, 300)]:
        counted.check(leaf(rows, length), leaf(length), tolerance=1e-3)
    assert counted.graphs == ["forward", "backward"]


def test_a_bad_shared_column_raises():
    for fn in (lambda x, at: x.index_select(1, at), lambda x, at: x.index_add(1, at, x)):
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            CPU.compile(fn)(torch.randn(64, 20), torch.arange(1, 21))


@pytest.mark.parametrize("shape", [(300, 70), (3, 300, 40), (20, 300, 33), (300, 3)])
def test_row_scatters_give_the_same_bits_on_any_number_of_threads(shape):
    def fn(x, to, y):
        spread = to[:, None].expand_as(y)
        return x.index_add(-2, to, y), x.scatter_reduce(-2, spread, y, "amax", include_self=False)

    x, to = torch.randn(shape), torch.randint(300, (4000,))
    y, before, compiled = torch.randn(*shape[:-2], 4000, shape[-1]), torch.get_num_threads(), CPU.compile(fn)
    try:
        torch.set_num_threads(1)
        want = fn(x, to, y)
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            torch.testing.assert_close(compiled(x, to, y), want, rtol=0, atol=0)
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            compiled(x, to + 1, y)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
def test_a_padded_row_is_read_in_vectors_between_its_ends(mode):
    x = torch.randn(2, 3, 9, 77).bfloat16()
    report = CPU.check(lambda x: F.pad(x, (19, 3, 2, 1), mode), x, tolerance=0)
    assert "? load_bf16" in report.kernels[0].source


@pytest.mark.parametrize("block", [32, 12])
def test_a_number_for_each_block_is_read_once_for_a_vector_that_lies_within_one(block):
    def fn(x, scales):
        return x * scales[:, None].expand(-1, block).flatten()[:1001]

    report = CPU.check(fn, torch.randn(1001), torch.randn(100))
    assert ("r[l]" in sources(report)) == (block == 12)


def test_rows_that_are_scattered_whole_share_their_count():
    def fn(x, to, y):
        means = x.scatter_reduce(0, to[:, None].expand(9, 20), y, "mean", include_self=False)
        return means, x.scatter_reduce(0, to[:, None].expand(9, 7), y, "mean"), x.index_reduce(0, to, y, "mean")

    report = CPU.check(fn, torch.randn(6, 20), torch.randint(6, (9,)), torch.randn(9, 20))
    assert any("int32[6]" in kernel.loops for kernel in report.kernels)


def test_rows_that_indices_pick_are_fetched_ahead():
    def fn(x, source, target):
        return torch.zeros_like(x).index_add(0, target, x[source]), x[target] * 2

    x, ends = torch.randint(9, (7000, 40)).float(), torch.randint(7000, (2, 1100))
    report = CPU.check(fn, x, *ends, tolerance=0)
    assert sum("__builtin_prefetch(&in" in kernel.source for kernel in report.kernels) == 2
    ends[1, -1] = 7000
    with pytest.raises(IndexError):
        CPU.compile(fn)(x, *ends)


def test_rows_of_an_empty_tensor_are_not_transposed_where_its_size_is_symbolic():
    def fn(x):
        return x[:, :, -1:4:2].clamp(-2, 3), x.mean([0, 2], keepdim=True)

    CPU.check(fn, leaf(48, 2, 5), dynamic=True)


@pytest.mark.parametrize(
    ("fn", "is_plain"),
    [(lambda x: x.abs() + x[0], False), (lambda x: x.abs(), True), (lambda x: x[:, :300] * 2, False)],
)
def test_plain_streams_are_left_to_a_wide_processors_own_prefetcher(fn, is_plain):
    (kernel,) = CPU.check(fn, torch.randn(1024, 1024)).kernels
    assert ("prefetch" in kernel.source) == (not is_plain or toolchain.find().vector_bytes < 64)
