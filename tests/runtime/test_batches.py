"""Runs of CPU kernels that share one native call and a workspace."""

import contextlib
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from refcompiler.ir.plan import Allocate, Launch
from refcompiler.runtime.batches import batch_launches
from tests.harness import CPU


def alternate(x):
    first = x.softmax(0)
    for _ in range(4):
        x = (x.softmax(1) * 9).softmax(0) * 9
    return x + first


def test_a_run_is_one_launch_and_its_temporaries_are_never_tensors():
    graph = CPU.check(alternate, torch.randn(40, 50), tolerance=1e-4).graphs[0]
    plan, _ = batch_launches(graph.plan, graph.executable.devices, graph.executable.launchers)
    assert sum(isinstance(i, Launch) for i in graph.plan.instructions) > 8
    assert [type(i) for i in plan.instructions if isinstance(i, Allocate | Launch)] == [Allocate, Launch]


def test_each_thread_has_its_own_workspace():
    compiled, inputs = CPU.compile(alternate), [torch.randn(200, 300) for _ in range(64)]
    want = list(map(compiled, inputs))
    with ThreadPoolExecutor(8) as pool:
        assert all(map(torch.equal, pool.map(compiled, inputs), want))


def test_a_fault_names_the_line_of_its_own_kernel():
    def fn(x, ids):
        x = x.softmax(0)
        picked = x[ids].softmax(1)
        return picked.sum(0)

    with pytest.raises(IndexError, match=r"picked = x\[ids\]"):
        CPU.compile(fn)(torch.randn(40, 50), torch.tensor([1, 40]))


def test_the_profiler_sees_each_launch_by_name(one_target):
    x = torch.randn(30, 50, device=one_target.tensors)
    kernels, compiled = one_target.explain(alternate)(x).kernels, one_target.compile(alternate)
    want = compiled(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        got = compiled(x)
    counts = {event.key: event.count for event in profile.key_averages() if event.key.startswith("kernel")}
    assert counts == {kernel.name: kernel.launches for kernel in kernels}
    assert torch.equal(got, want)


def slow(x, w, progress):
    """Several time slices of one thread, in one batch."""
    for _ in range(4):
        x = (x[:, :, None] * w).sin().mean(1).softmax(0) * 64
    progress.copy_(x.sum())
    return x


@pytest.fixture
def one_thread():
    usual = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(usual)


@pytest.mark.parametrize("interrupts", [True, False])
def test_a_signal_is_handled_between_kernels(interrupts, one_thread):
    """A handler that returns may have run another batch meanwhile, which must leave this one's temporaries alone."""
    compiled, other = CPU.compile(slow), CPU.compile(alternate)
    x, w, small, seen = torch.randn(256, 512), torch.randn(512, 512), torch.randn(200, 300), []
    want, progress = compiled(x, w, torch.zeros(())), torch.zeros(())
    other(small)

    def handler(*_):
        seen.append(progress.item())
        other(small)
        if interrupts:
            raise KeyboardInterrupt

    usual = signal.signal(signal.SIGVTALRM, handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.01)
    try:
        with pytest.raises(KeyboardInterrupt) if interrupts else contextlib.nullcontext():
            assert torch.equal(compiled(x, w, progress), want)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, usual)
    assert seen == [0]
