"""`refcompiler doctor` says what is installed, and why a device is or is not usable."""

import re
import shutil

import pytest
import torch

from refcompiler.cli import main

without_gpus = pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine with no GPU")


def doctor(capsys):
    status = main(["doctor"])
    text = capsys.readouterr().out
    return status, dict(re.findall(r"^(\S.{11}) (.*(?:\n {13}.*)*)", text, re.MULTILINE))


def entry(entries, label):
    return entries[label.ljust(12)]


def test_a_working_machine(capsys):
    status, entries = doctor(capsys)
    assert status == 0
    assert entry(entries, "PyTorch") == torch.__version__
    assert "-bit vectors" in entry(entries, "C compiler")
    assert entry(entries, "cpu") == "usable"
    for gpu in ("cuda", "xpu"):
        assert entry(entries, gpu).startswith(
            "usable: " if getattr(torch, gpu).is_available() else "not usable: PyTorch"
        )
        assert "emulate=True is" in entry(entries, gpu)


@without_gpus
def test_a_missing_c_compiler(capsys, monkeypatch):
    monkeypatch.setenv("CC", "no-such-cc")
    status, entries = doctor(capsys)
    assert (status, entry(entries, "C compiler")) == (1, "none that works")
    assert re.match("not usable: .*'no-such-cc', which was not found.*apt install gcc", entry(entries, "cpu"))


@without_gpus
def test_a_c_compiler_that_cannot_link(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("CC", f"{shutil.which('cc')} -lno_such_library")
    monkeypatch.setenv("REFCOMPILER_CACHE_DIR", str(tmp_path / "cache"))
    status, entries = doctor(capsys)
    assert status == 1
    assert entry(entries, "cpu").startswith("not usable: a trial kernel failed")
    assert "no_such_library" in entry(entries, "cpu")
