"""A saved function refuses to run where a global that it reads has changed."""

import sys

import pytest
import torch
from torch.testing import assert_close

import refcompiler
from tests.saved import programs
from tests.saved.test_saved import load, save

SCALE, SETTINGS, TABLE, ACTIVATION = 2.0, {"shift": 1, "unread": 0}, torch.arange(4.0), torch.relu
ORDER = (1, 0)
THIS = sys.modules[__name__]
X = torch.tensor([-2.0, -1.0, 1.0, 2.0])


def helper(x):
    return x * SCALE


def reads_globals(x):
    return (
        ACTIVATION(helper(x))
        + SETTINGS["shift"]
        + TABLE.view(2, 2).permute(ORDER).flatten()
        + programs.with_an_offset(x)
    )


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "function.pt"
    save(refcompiler.compile(reads_globals, fullgraph=True), path, X)
    return path


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (THIS, "SCALE", 3.0),
        (THIS, "SETTINGS", {"shift": 2, "unread": 0}),
        (THIS, "ORDER", (0, 1)),
        (THIS, "ACTIVATION", torch.tanh),
        (THIS, "helper", lambda x: x / SCALE),
        (THIS, "TABLE", torch.ones(4)),
        (programs, "OFFSET", 7),
    ],
)
def test_a_changed_global_is_refused(path, monkeypatch, owner, name, value):
    loaded = load(path)
    assert_close(loaded(X), reads_globals(X))
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, value)
        for function in (loaded, load(path)):
            with pytest.raises(RuntimeError, match="must be as it was when the function was saved"):
                function(X)
    assert_close(loaded(X), reads_globals(X))


def test_a_write_to_a_global_tensor_is_refused(path, monkeypatch):
    monkeypatch.setattr(THIS, "TABLE", TABLE.clone())
    loaded = load(path)
    assert_close(loaded(X), reads_globals(X))
    TABLE.add_(1)
    with pytest.raises(RuntimeError, match="the global TABLE"):
        loaded(X)


def test_what_is_not_read_may_change_and_what_is_absent_keeps_its_saved_value(path, monkeypatch):
    want = reads_globals(X)
    monkeypatch.setitem(SETTINGS, "unread", 5)
    monkeypatch.setitem(SETTINGS, "new", 5)
    monkeypatch.delattr(THIS, "SCALE")
    monkeypatch.delattr(THIS, "TABLE")
    assert_close(load(path)(X), want)
