"""The compile cache under faults. Whatever happens to it, a compile gives eager's answer."""

import errno
import functools
import gc
import os
import pickle
import signal
import stat
import subprocess
import sys
import tempfile
import time
import weakref
from pathlib import Path

import pytest
import torch

import refcompiler
from refcompiler import cache, cli
from refcompiler.backends import store
from refcompiler.backends.c import library, scratch, toolchain
from refcompiler.cache import keys


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """A cache that starts empty. Its path, and that of the temporary directory, have spaces and accents."""
    (tmp_path / "témp dir").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "témp dir"))
    monkeypatch.setattr(scratch, "_SHARED_MEMORY", str(tmp_path / "memory"))
    monkeypatch.setenv("REFCOMPILER_CACHE_DIR", str(tmp_path / "a caché"))
    return tmp_path / "a caché"


@pytest.fixture
def builds(monkeypatch):
    """Runs one function as a new process would, compares it with eager, and returns how often C was compiled."""
    runs, build = [], toolchain.Toolchain.build
    monkeypatch.setattr(toolchain.Toolchain, "build", lambda self, jobs: runs.append(jobs) or build(self, jobs))

    def run():
        torch.compiler.reset()
        runs.clear()
        monkeypatch.setattr(library, "_loaded", weakref.WeakValueDictionary())
        x = torch.randn(11)
        torch.testing.assert_close(refcompiler.compile(double)(x), x * 2)
        return len(runs)

    return run


def double(x):
    return x * 2


def name(number, suffix=".so"):
    return f"{number:032x}{suffix}"


def rewrite(entry, contents):
    """Replaces an entry with one whose checksum is right."""
    store.add(entry.parent, entry.name.removeprefix("refcompiler-"), contents)


def ours(directory):
    return list(Path(directory).glob("refcompiler-*"))


def test_kernels_are_built_once_and_kept_private(builds, home):
    mask = os.umask(0)
    try:
        assert [builds(), builds()] == [1, 0]
    finally:
        os.umask(mask)
    assert stat.S_IMODE(home.stat().st_mode) == 0o700
    kinds = {(suffix, 0o600) for suffix in (".so", ".shared", ".graph")}
    assert {(x.suffix, stat.S_IMODE(x.stat().st_mode)) for x in home.iterdir()} == kinds
    assert ours(tempfile.gettempdir()) == []


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:99] + bytes([data[99] ^ 1]) + data[100:],
    ],
    ids=["emptied", "truncated", "one bit"],
)
def test_damaged_entries_are_rebuilt_and_running_code_is_unharmed(damage, builds, home, caplog):
    builds()
    running = refcompiler.compile(double)
    for entry in home.iterdir():
        entry.write_bytes(damage(entry.read_bytes()))
    assert running(torch.ones(11)).tolist() == [2] * 11
    assert [builds(), builds()] == [1, 0]
    assert "damaged" in caplog.text


@pytest.mark.parametrize(
    ("suffix", "contents", "warning"),
    [
        (".so", b"built for another C library", "does not load"),
        (".graph", b"cno_such_module\nPlan\n.", "cannot be read"),
        (".graph", pickle.dumps(list(range(99)))[:-9], "cannot be read"),
    ],
)
def test_sound_entries_that_do_not_load_are_replaced(suffix, contents, warning, builds, home, caplog):
    builds()
    for entry in home.glob(f"*{suffix}"):
        rewrite(entry, contents)
    builds()
    assert warning in caplog.text
    caplog.clear()
    assert (builds(), "cache" in " ".join(caplog.messages)) == (0, False)


def test_entries_may_vanish_between_check_and_load(builds, home, monkeypatch):
    def read_then_lose(directory, entry, read=store.read):
        contents = read(directory, entry)
        (home / f"refcompiler-{entry}").unlink()
        return contents

    builds()
    monkeypatch.setattr(store, "read", read_then_lose)
    assert builds() == 0
    assert not list(home.glob("*.so"))


def test_the_cache_may_be_cleared_during_a_write(builds, home, monkeypatch, caplog):
    monkeypatch.setattr(os, "replace", lambda *paths, replace=os.replace: store.clear(home) or replace(*paths))
    assert builds() == 1
    assert (ours(home), "cache" in " ".join(caplog.messages)) == ([], False)


# Trust


@pytest.mark.parametrize("mode", [0o777, 0o770])
def test_a_cache_that_others_can_write_is_not_used(mode, builds, home, caplog):
    builds()
    before = ours(home)
    home.chmod(mode)
    assert builds() == 1
    assert "others can write" in caplog.text
    assert ours(home) == before


def test_another_users_cache_is_not_used(builds, monkeypatch, caplog):
    builds()
    someone_else = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: someone_else)
    assert builds() == 1
    assert "others can write" in caplog.text


def test_an_entry_that_others_can_write_is_not_used(builds, home):
    builds()
    next(home.glob("*.so")).chmod(0o666)
    assert [builds(), builds()] == [1, 0]


def test_a_file_in_the_caches_place(builds, home, caplog):
    home.write_text("mine")
    assert builds() == 1
    assert ("not using" in caplog.text, home.read_text()) == (True, "mine")


def test_a_user_with_no_home(monkeypatch):
    for variable in ("REFCOMPILER_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)
    assert cache.directory().parent == Path(tempfile.gettempdir())


# Disks. Permissions do not stop root, so the system's answers are simulated.


def refuse_writes(monkeypatch, code, *places):
    """Files there cannot be made if `code` is EROFS, and otherwise fail half-way."""

    def check(path):
        if any(place in Path(path).parents for place in places):
            raise OSError(code, os.strerror(code))

    def write(real, path, data):
        if code != errno.EROFS:
            real(path, data[: len(data) // 2])
            check(path)
            path.unlink()
        check(path)
        return real(path, data)

    monkeypatch.setattr(store, "write_private", functools.partial(write, store.write_private))
    monkeypatch.setattr(Path, "write_bytes", functools.partialmethod(lambda p, d, r=Path.write_bytes: write(r, p, d)))


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS], ids=["full", "read-only"])
@pytest.mark.parametrize("broken", ["cache", "temporary", "both"])
def test_a_disk_that_cannot_be_written(code, broken, builds, home, tmp_path, monkeypatch, caplog):
    (tmp_path / "memory").mkdir()
    temporary = Path(tempfile.gettempdir())
    refuse_writes(monkeypatch, code, *{"cache": [home], "temporary": [temporary], "both": [home, temporary]}[broken])
    assert builds() == 1
    assert os.strerror(code) in caplog.text
    assert (bool(ours(home)), list(tmp_path.rglob("*.partial"))) == (broken == "temporary", [])


def test_a_read_only_cache_is_still_read(builds, home, monkeypatch):
    builds()
    refuse_writes(monkeypatch, errno.EROFS, home)
    assert builds() == 0


def test_a_disk_that_fills_under_the_compiler(builds, tmp_path, monkeypatch, caplog):
    script, real = tmp_path / "cc", toolchain.find().command[0]
    full = "echo 'ld: final link failed: No space left on device'; exit 1"
    script.write_text(f'#!/bin/sh\ncase "$*" in *"mp dir"*) {full};; esac\nexec {real} "$@"\n')
    monkeypatch.setenv("CC", f"sh {script}")
    assert builds() == 2
    assert "No space left" in caplog.text


def test_nowhere_to_build_is_a_named_error(builds, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        refuse_writes(patch, errno.ENOSPC, tmp_path)
        with pytest.raises(refcompiler.RefcompilerError, match=r"(?s)nowhere to build.*TMPDIR.*No space left"):
            builds()
    assert builds() == 1


@pytest.mark.parametrize("where", ["témp dir", ""], ids=["temporary", "everywhere"])
def test_a_noexec_mount(where, builds, tmp_path, monkeypatch):
    def load(path, real=scratch.ctypes.CDLL):
        if str(path).startswith(str(tmp_path / where)):
            raise OSError(f"{path}: failed to map segment from shared object")
        return real(path)

    if not (where or hasattr(os, "memfd_create")):
        pytest.skip("needs files in memory")
    monkeypatch.setattr(scratch.ctypes, "CDLL", load)
    assert [builds(), builds()] == [1, 0]
    assert refcompiler.compile(torch.neg)(torch.ones(11)).tolist() == [-1] * 11


# Keys


def test_another_compiler_or_processor_gets_its_own_entries(builds, tmp_path, monkeypatch):
    """The command stays the same, as `gcc -march=native` does on two machines that share a home directory."""
    script, real = tmp_path / "cc", toolchain.find().command[0]
    monkeypatch.setenv("CC", f"sh {script}")
    for flags, expected in [("", 1), ("-D__NEW_EXTENSION__", 1), ("-U__VERSION__ -D__VERSION__=99", 1), ("", 0)]:
        script.write_text(f'exec {real} "$@" {flags}\n')
        toolchain._probe.cache_clear()
        assert builds() == expected


@pytest.mark.parametrize("changed", ["PyTorch", "refcompiler"])
def test_another_release_gets_its_own_graphs(changed, builds, home, monkeypatch):
    builds()
    before = set(home.glob("*.graph"))
    with monkeypatch.context() as patch:
        if changed == "PyTorch":
            patch.setattr(torch, "__version__", "99.0")
        else:
            patch.setattr(Path, "read_bytes", lambda p, read=Path.read_bytes: read(p) + b"#" * (p.name == "fuse.py"))
        release = keys._release()
    monkeypatch.setattr(keys, "RELEASE", release)
    builds()
    assert len(set(home.glob("*.graph")) - before) == len(before) > 0


# Size


@pytest.fixture
def bystanders(home):
    """What a user keeps in the same directory, some of it with names like ours. All is old, and none may be touched."""
    cache.directory()
    files = ["notes.txt", name(1), name(2, ".graph"), "draft.partial", "refcompiler-notes.txt", "refcompiler-1.so"]
    files += [f"sub/refcompiler-{name(3)}", f"refcompiler-{name(4)}/inside", f"refcompiler-{name(5)}.bak"]
    for file in files:
        (home / file).parent.mkdir(exist_ok=True)
        (home / file).write_bytes(bytes(5000))
    (home / f"refcompiler-{name(6, '.partial')}").symlink_to(home / "sub")
    everything = list(home.rglob("*"))
    for path in everything:
        os.utime(path, (0, 0), follow_symlinks=False)
    yield
    assert all(path.exists() for path in everything)


def test_the_least_recently_used_entries_go_first(home, bystanders, monkeypatch):
    monkeypatch.setenv("REFCOMPILER_CACHE_SIZE", "100K")
    listings = []
    monkeypatch.setattr(store, "entries", lambda path, real=store.entries: listings.append(path) or real(path))
    for number in range(100, 400):
        store.add(home, name(number), bytes(992))
        os.utime(home / f"refcompiler-{name(number)}", (number, number))
        assert store.read(home, name(100)) is not None
        assert sum(x.stat().st_size for x in home.glob(f"refcompiler-{'0' * 29}*.so") if x.stat().st_mtime) <= 100 << 10
    kept = [number for number in range(101, 400) if store.read(home, name(number))]
    assert kept == list(range(400 - len(kept), 400))
    assert len(kept) >= 80
    assert len(listings) <= 30


@pytest.mark.parametrize(("size", "keeps"), [("0", False), ("1.5 MiB", True), ("plenty", True)])
def test_the_limit_is_read_from_the_environment(size, keeps, builds, home, monkeypatch, caplog):
    monkeypatch.setenv("REFCOMPILER_CACHE_SIZE", size)
    assert builds() == 1
    assert (bool(ours(home)), "is not a size" in caplog.text) == (keeps, size == "plenty")


def test_info_and_clear(builds, home, bystanders, capsys):
    def command(action):
        assert cli.main(["cache", action]) == 0
        return " ".join(capsys.readouterr().out.split())

    builds()
    assert f"{home} limit 1024.0 MiB total 4 entries, 0.0 MiB libraries 2 entries" in command("info")
    assert "removed 4 entries" in command("clear")
    assert "total 0 entries" in command("info")
    assert builds() == 1


def test_clear_says_when_it_cannot(builds, monkeypatch, capsys):
    def refuse(path):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    builds()
    monkeypatch.setattr(Path, "unlink", refuse)
    assert cli.main(["cache", "clear"]) == 2
    assert "could not remove 4 entries" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_library_is_unloaded_with_its_last_graph(builds):
    def mapped():
        gc.collect()
        lines = Path("/proc/self/maps").read_text().splitlines()
        return {line.split(None, 5)[-1] for line in lines if tempfile.gettempdir() in line}

    builds()
    assert len(mapped()) == 2
    torch.compiler.reset()
    assert len(mapped()) == 1  # the library of threads stays


# Processes

# One import serves all the processes. They fork before any thread has started, and before anything is compiled.
RACE = """
import multiprocessing, os, signal, sys, torch, refcompiler
from refcompiler.backends import store

def train():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.LayerNorm(8))
    x = torch.randn(5, 8, requires_grad=True)
    results = [(y, torch.autograd.grad(y.sin().sum(), x)) for y in (refcompiler.compile(model)(x), model(x))]
    torch.testing.assert_close(*results)

def killed_in_mid_write():
    def write(path, data):
        if str(path.parent) == os.environ["REFCOMPILER_CACHE_DIR"]:
            real(path, data[:100])
            os.kill(os.getpid(), signal.SIGKILL)
        real(path, data)
    real, store.write_private = store.write_private, write
    train()

def together():
    barrier.wait()
    train()

context = multiprocessing.get_context("fork")
barrier = context.Barrier(4)
for targets in ([killed_in_mid_write], [together] * 4):
    processes = [context.Process(target=target) for target in targets]
    [process.start() for process in processes]
    print(*(process.join() or process.exitcode for process in processes), flush=True)
"""


def test_a_kill_in_mid_write_and_then_four_processes_on_a_cold_cache(builds, home):
    done = subprocess.run([sys.executable, "-c", RACE], capture_output=True, text=True)
    assert done.stdout.split() == [str(-signal.SIGKILL), "0", "0", "0", "0"], done.stderr
    assert "cache" not in done.stderr
    assert all(store.read(home, entry.path.name.removeprefix("refcompiler-")) for entry in store.entries(home))
    assert len(list(home.glob("*.so"))) == 2
    (left_over,) = home.glob("*.partial")

    # It might still be in use, so it stays for a while. So does the directory of a build that was killed.
    directories = [Path(tempfile.gettempdir(), f"refcompiler-{name(k, '.partial')}") for k in (1, 2)]
    for directory in directories:
        (directory / "inside").mkdir(parents=True)
    for old in (left_over, directories[0]):
        os.utime(old, (0, time.time() - 7200))
    builds()
    assert [path.exists() for path in (left_over, *directories)] == [False, False, True]
