"""A broken compiler, an interrupt, or bad input gives a named error, and leaves the next call working."""

import gc
import os
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import refcompiler
from refcompiler import pipeline
from refcompiler.backends.c import toolchain
from tests.harness import CPU, leaf


class Compiler:
    """A script that stands as CC. It runs some shell code before each build, and then the real compiler."""

    def __init__(self, folder):
        self.script, self.pids, self.real = folder / "cc", folder / "pids", toolchain.find().command[0]
        self.before_build("")

    def before_build(self, code, pattern="*-shared*"):
        self.script.write_text(f'case "$*" in {pattern}) {code};; esac\nexec {self.real} "$@"\n')

    def hang(self, then="true", pattern="*-shared*"):
        """As gcc does, it starts a process and writes a temporary file. Neither may outlive it."""
        start = f"sleep 600 & echo $$ $! >> {self.pids}; touch $TMPDIR/half-written.s"
        self.before_build(f"{start}; {then}; wait", pattern)

    def survivors(self):
        pids = self.pids.read_text().split()
        for _ in range(100):  # a kill takes a moment to arrive
            states = subprocess.run(["ps", "-o", "stat=", "-p", ",".join(pids)], capture_output=True, text=True).stdout
            if not (alive := [state for state in states.split() if state[0] != "Z"]):
                break
        return alive


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Afterwards, checks that nothing half-written is left."""
    made, temporary = Compiler(tmp_path), tmp_path / "tmp"
    temporary.mkdir()
    monkeypatch.setenv("CC", f"sh {made.script}")
    monkeypatch.setenv("REFCOMPILER_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    yield made
    assert list(tmp_path.rglob("*.partial")) == []


def update(x):
    return x.mul_(2).sin()


def assert_recovers(compiler, compiled, x):
    assert (x.tolist(), gc.isenabled()) == ([1] * 5, True)
    assert list(Path(tempfile.gettempdir()).rglob("half-written.s")) == []
    compiler.before_build("")
    with torch.compiler.set_stance("fail_on_recompile"), pytest.raises(RuntimeError, match="recompile"):
        compiled(x)  # so the failure has not left the function to eager for good
    torch.testing.assert_close(compiled(x), torch.full((5,), 2.0).sin())


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (r"printf 'bad \377 bytes'; exit 3", r"status 3\):\nbad . bytes"),
        ("kill -9 $$", "status -9"),
        ("exit 0", "wrote no library"),
        ('while [ "$1" != -o ]; do shift; done; echo text > "$2"; exit 0', "cannot be loaded"),
    ],
)
def test_a_failing_compiler(code, message, compiler):
    compiled, x = refcompiler.compile(update), torch.ones(5)
    compiler.before_build(code)
    with pytest.raises(refcompiler.RefcompilerError, match=message):
        compiled(x)
    assert_recovers(compiler, compiled, x)


@pytest.mark.parametrize("then", ["true", "exit 0"], ids=["itself", "its child"])
def test_a_hanging_compiler(then, compiler, monkeypatch):
    compiled, x = refcompiler.compile(update), torch.ones(5)
    compiler.hang(then)
    with monkeypatch.context() as patch, pytest.raises(refcompiler.RefcompilerError, match="did not finish"):
        patch.setattr(toolchain, "BUILD_TIMEOUT", 0.5)
        compiled(x)
    assert compiler.survivors() == []
    assert_recovers(compiler, compiled, x)


def test_a_compiler_that_hangs_when_asked_its_version(compiler, monkeypatch):
    compiler.hang(pattern="*")
    monkeypatch.setattr(toolchain, "PROBE_TIMEOUT", 0.5)
    with pytest.raises(refcompiler.RefcompilerError, match=r"(?s)does not work.*timed out"):
        refcompiler.compile(update, device="cpu")
    assert compiler.survivors() == []


def test_a_cc_that_cannot_be_parsed(monkeypatch):
    monkeypatch.setenv("CC", "gcc '-O2")
    with pytest.raises(refcompiler.RefcompilerError, match="cannot be split"):
        refcompiler.compile(update, device="cpu")


@pytest.fixture
def interruptible():
    """A test run in the background inherits a SIGINT that is ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


@pytest.mark.parametrize("moment", ["lowering", "starting the compiler", "building", "writing the cache"])
def test_ctrl_c_during_a_compile(moment, compiler, interruptible, monkeypatch):
    def interrupt(*_):
        signal.raise_signal(signal.SIGINT)

    def start_and_interrupt(*args, start=subprocess.Popen, **kwargs):
        process = start(*args, **kwargs)
        compiler.pids.write_text(f"{process.pid} ")
        interrupt()
        return process

    compiled, x = refcompiler.compile(update, device="cpu"), torch.ones(5)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        if moment == "lowering":
            patch.setattr(pipeline, "lower", interrupt)
        elif moment == "starting the compiler":
            compiler.hang()
            patch.setattr(subprocess, "Popen", start_and_interrupt)
        elif moment == "building":
            compiler.hang(f"kill -INT {os.getpid()}")
        else:
            patch.setattr(os, "replace", interrupt)
        compiled(x)
    assert not compiler.pids.exists() or compiler.survivors() == []
    assert_recovers(compiler, compiled, x)


def test_ctrl_c_while_a_backward_compiles(compiler, interruptible):
    compiled, x = refcompiler.compile(lambda x: x.sin().sum()), leaf(5)
    loss = compiled(x)
    compiler.hang(f"kill -INT {os.getpid()}")
    with pytest.raises(KeyboardInterrupt):
        loss.backward()
    assert (compiler.survivors(), x.grad) == ([], None)
    compiler.before_build("")
    compiled(x).backward()
    torch.testing.assert_close(x.grad, x.cos())


# Memory


@pytest.mark.parametrize("size", [1 << 58, 1 << 62], ids=["no machine has it", "its bytes overflow"])
def test_an_allocation_too_large(size):
    def fn(x, calls):
        calls.add_(1)
        return x + 1

    compiled, calls = CPU.compile(fn, dynamic=True), torch.zeros(())
    compiled(torch.ones(1).expand(5), calls)
    with pytest.raises(RuntimeError, match=r"can't allocate memory|overflow"):
        compiled(torch.ones(1).expand(size), calls)
    assert compiled(torch.ones(1).expand(3), calls).tolist() == [2] * 3
    assert calls == 2


@pytest.mark.parametrize("size", [1 << 50, 1 << 61])
def test_scratch_too_large(size):
    def fn(x):
        y = x.exp().sin()
        return (y - y.sum(1, keepdim=True)).square().amax(1)

    compiled = CPU.compile(fn, dynamic=True)
    compiled(torch.ones(1, 1).expand(2, 500))
    with pytest.raises(RuntimeError, match=r"out of memory|can't allocate memory|overflow"):
        compiled(torch.ones(1, 1).expand(2, size))
    torch.testing.assert_close(compiled(x := torch.ones(1, 1).expand(2, 70)), fn(x))


# Indices

WRITES = {
    "index_put": lambda x, i: x.index_put_((i,), x.new_ones(())),
    "accumulate": lambda x, i: x.index_put_((i,), x.new_ones(()), accumulate=True),
    "index_add": lambda x, i: x.index_add_(0, i, x.new_ones(3, 8)),
    "index_copy": lambda x, i: x.index_copy_(1, i, x.new_ones(8, 3)),
    "scatter": lambda x, i: x.scatter_(1, i.expand(8, 3), 1.0),
    "gather": lambda x, i: x.add_(F.embedding(i, x).sum(0)),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_bad_index_writes_nothing_outside_its_tensor(name):
    compiled = CPU.compile(lambda x, i: WRITES[name](x, i).shape)  # were x returned, the writes would go to a copy
    for bad in (8, -9, 1 << 32, 2**63 - 1, -(2**63)):
        memory = torch.full((3, 8, 8), 5.0)
        with pytest.raises(IndexError) as caught:
            compiled(memory[1], torch.tensor([3, bad, 6]))
        assert isinstance(caught.value, refcompiler.RefcompilerError)
        assert (memory[0::2] == 5).all()
        if name != "gather":  # eager too stops part of the way, but never writes where no index points
            others = [0, 1, 2, 4, 5, 7]
            assert (memory[1][others][:, others] == 5).all()
    good, memory = torch.tensor([3, 0, 6]), torch.full((3, 8, 8), 5.0)
    compiled(memory[1], good)
    torch.testing.assert_close(memory[1], WRITES[name](memory[0], good))


@pytest.mark.parametrize(
    "update",
    [
        lambda x, table, i: x.add_(table[i]),
        lambda x, table, i: x.mul_((picked := table[i].exp()) + picked.sum(1, keepdim=True)),
        lambda x, table, i: x.index_put_((i.clamp(0, 2),), table[i]),
        lambda x, table, i: x.sub_((7 // (i - 7))[:, None]),
    ],
)
def test_a_fault_leaves_an_input_that_would_have_been_updated_from_it_as_it_was(update):
    x, table, compiled = torch.ones(3, 2), torch.tensor([[1.0, 1], [2, 2]]), CPU.compile(update)
    with pytest.raises((IndexError, ZeroDivisionError)):
        compiled(x, table, torch.tensor([1, 7, 0]))
    assert (x == 1).all()
    good = torch.tensor([1, 0, 1])
    torch.testing.assert_close(compiled(x, table, good), update(torch.ones(3, 2), table, good))


def test_a_write_to_a_bad_index_is_skipped():
    x = torch.zeros(3)
    with pytest.raises(IndexError, match=r"x\.index_put_"):
        CPU.compile(lambda x, i: x.index_put_((i,), x.new_full((), 9)).shape)(x, torch.tensor([7, 2]))
    assert x.tolist() == [0, 0, 9]
