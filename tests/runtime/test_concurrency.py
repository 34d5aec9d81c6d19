"""Compiled code among threads, inside itself, and in the workers of a DataLoader."""

import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import refcompiler
from refcompiler import pipeline
from tests.harness import Target, leaf

THREADS = 8


@pytest.fixture(autouse=True)
def cold_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("REFCOMPILER_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def lowered(monkeypatch):
    """The role of each graph that is lowered."""
    roles, lower = [], pipeline.lower
    monkeypatch.setattr(pipeline, "lower", lambda aten, role, *rest: roles.append(role) or lower(aten, role, *rest))
    return roles


def in_threads(work):
    """Starts `work(number, barrier)` in all the threads at once, switching often, and raises the first error."""
    barrier, interval = threading.Barrier(THREADS), sys.getswitchinterval()

    def run(number):
        try:
            barrier.wait()
            work(number, barrier)
        except threading.BrokenBarrierError:
            pass  # another thread has the error
        except BaseException:
            barrier.abort()
            raise

    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(run, range(THREADS)))
    finally:
        sys.setswitchinterval(interval)
    assert gc.isenabled()


def several_kernels(x, w):
    """Its temporaries lie in a workspace, and a library call stands between two batches of kernels."""
    y = (x - x.mean(0)).softmax(1)
    z = F.layer_norm((y - y.amax(0)) @ w, w.shape[1:])
    return z * z.sum(0) - z.amin()


def test_eight_threads_race_to_compile_and_make_a_thousand_calls_each(lowered):
    compiled, w = refcompiler.compile(several_kernels), torch.randn(48, 40).double()

    def work(number, barrier):
        x = torch.randn(64, 48).double()
        first = compiled(x, w)
        torch.testing.assert_close(first, several_kernels(x, w))
        assert all(torch.equal(compiled(x, w), first) for _ in range(1000))

    in_threads(work)
    assert lowered == ["inference"]


def test_threads_race_to_the_first_backward(lowered):
    def work(number, barrier):
        x, w = leaf(64, 48, dtype=torch.float64), leaf(48, 40, dtype=torch.float64)
        want = torch.autograd.grad(several_kernels(x, w).sin().sum(), (x, w))
        for step in range(20):
            loss = compiled(x, w).sin().sum()
            if step == 0:
                barrier.wait()
            torch.testing.assert_close(torch.autograd.grad(loss, (x, w)), want)

    for _ in range(2):  # the second time, from what the race left in the cache
        torch.compiler.reset()
        compiled = refcompiler.compile(several_kernels)
        in_threads(work)
        assert lowered == ["forward", "backward"]


def test_threads_compile_and_train_different_modules_while_others_run():
    activations = [nn.Tanh(), nn.GELU(), nn.SiLU(), nn.Softplus()]
    served = nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6)).requires_grad_(False)
    server, training = refcompiler.compile(served), set(range(len(activations)))
    server(torch.randn(3, 6))

    def work(number, barrier):
        x = torch.randn(3, 6)
        if number >= len(activations):
            pause = threading.Event()
            while training and not pause.wait(0.005):
                torch.testing.assert_close(server(x), served(x))
            return
        try:
            model = nn.Sequential(nn.Linear(6, 5), activations[number])
            weights = list(model.parameters())
            got, want = (torch.autograd.grad(f(x).square().sum(), weights) for f in (refcompiler.compile(model), model))
            torch.testing.assert_close(got, want)
        finally:
            training.remove(number)

    in_threads(work)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_threads_share_an_emulated_gpu(mode):
    def fn(x):
        return (x - x.mean(0)).softmax(1)

    def work(number, barrier):
        for x in torch.randn(6, 8, 12):
            torch.testing.assert_close(compiled(x), fn(x))

    pytest.importorskip("triton")
    compiled = Target("cuda", emulate=True).compile(fn, mode=mode)
    in_threads(work)


def test_a_fault_in_one_thread_stays_there():
    compiled, x = refcompiler.compile(lambda x, i: x[i].sum(0) * x[i].amax()), torch.ones(50, 20)

    def work(number, barrier):
        indices = torch.full((300,), 49 + number % 2)
        for _ in range(100):
            if number % 2:
                with pytest.raises(IndexError):
                    compiled(x, indices)
            else:
                assert compiled(x, indices).tolist() == [300] * 20

    in_threads(work)


def test_a_custom_op_calls_the_function_that_is_running_it():
    @torch.library.custom_op("concurrency::descend", mutates_args=())
    def descend(x: torch.Tensor, depth: torch.Tensor) -> torch.Tensor:
        return current(x, w, depth - 1) if depth else x.clone()

    descend.register_fake(lambda x, depth: torch.empty_like(x))

    def fn(x, w, depth):
        before = several_kernels(x, w)
        return several_kernels(descend(before, depth), w) + before

    x, w, results = torch.randn(9, 9).double(), torch.randn(9, 9).double(), []
    for current in (fn, refcompiler.compile(fn, fullgraph=True)):
        results.append(current(x, w, torch.tensor(2)))
    torch.testing.assert_close(*results)


def test_hooks_call_the_module_that_is_running_them():
    def observe(wrap):
        torch.manual_seed(0)
        model, x, inside = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), leaf(3, 4), []
        call = wrap(model)

        @torch.compiler.disable
        def again(module, args, y):
            if inside:
                return y
            inside.append(True)
            return y + call(y)

        def in_backward(gradient):
            with torch.enable_grad():
                return torch.autograd.grad(call(x).sum(), x)[0] * gradient

        model[0].register_forward_hook(again)
        y = call(x)
        y.register_hook(in_backward)
        return y, torch.autograd.grad(y.sum(), x)

    torch.testing.assert_close(observe(refcompiler.compile), observe(lambda model: model))


LOADER = """
import torch, refcompiler

def scale(x):
    return (x - x.mean()).tanh()

torch.set_num_threads(2)
compiled, fresh = refcompiler.compile(scale), refcompiler.compile(lambda x: x.cos() + 1)
items = [torch.randn(1 << 20) for _ in range(4)]
compiled(items[0])  # large enough to start the pool of threads, which a fork does not inherit

def collate(batch):
    return batch[0], compiled(batch[0]), fresh(batch[0])

forked = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 120}
loader = torch.utils.data.DataLoader(items, collate_fn=collate, **forked)
for x, scaled, other in loader:
    torch.testing.assert_close((scaled, compiled(x), other), (scale(x), scale(x), x.cos() + 1))
    print("ok")
"""


def test_dataloader_workers_call_and_compile_after_a_fork():
    assert subprocess.check_output([sys.executable, "-c", LOADER], text=True).split() == ["ok"] * 4
