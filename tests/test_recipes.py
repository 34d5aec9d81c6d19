"""The manual's recipes run as they are written, and give what they give with nothing compiled."""

import contextlib
import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import refcompiler
from benchmarks.ranks import loopback

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "examples" / "distributed_training.py"
job = pytest.mark.job


def code_under(page, heading):
    section = (ROOT / "docs" / page).read_text().partition(f"## {heading}\n")[2].partition("\n## ")[0]
    return "\n".join(re.findall(r"^```python\n(.*?)^```$", section, re.DOTALL | re.MULTILINE))


def run(code, folder):
    torch.manual_seed(0)
    (file := folder / "recipe.py").write_text(code)
    with contextlib.chdir(folder):
        return runpy.run_path(str(file))


@pytest.mark.parametrize(
    ("page", "heading", "result", "roles", "library"),
    [
        ("optimizers.md", "Use", "losses", {"forward", "backward", "inference"}, "torch"),
        ("recipes.md", "Activation checkpointing", "gradients", {"forward", "backward"}, "torch"),
        ("recipes.md", "Per-sample gradients", "norms", {"inference"}, "torch"),
        ("recipes.md", "Resuming from a checkpoint", "loss", {"forward", "backward", "inference"}, "torch"),
        pytest.param("recipes.md", "LoRA", "losses", {"forward", "backward", "inference"}, "peft", marks=job),
        pytest.param("recipes.md", "A diffusers pipeline", "images", {"inference"}, "diffusers", marks=job),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_recipe_matches_eager(page, heading, result, roles, library, tmp_path, monkeypatch):
    pytest.importorskip(library)
    code, seen, usual = code_under(page, heading), set(), refcompiler.compile

    def watched(fn=None, **keywords):
        return usual(fn, **keywords, options={"passes": [lambda aten: seen.add(aten.meta["role"])]})

    monkeypatch.setattr(refcompiler, "compile", watched)
    got = run(code, tmp_path)[result]
    monkeypatch.setattr(refcompiler, "compile", lambda fn=None, **_: fn or (lambda fn: fn))
    torch.testing.assert_close(got, run(code, tmp_path)[result])
    assert seen == roles


def torchrun(*arguments):
    """The losses that the example prints on two ranks."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, *launcher, EXAMPLE, *arguments]
    done = subprocess.run(command, env={**os.environ, **loopback()}, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]


@job
@pytest.mark.parametrize(("way", "runs"), [("ddp", 1), ("fsdp", 2), ("tensor_parallel", 1)])
def test_torchrun_trains_and_resumes_as_one_eager_process_would(way, runs, tmp_path):
    example, steps, want = runpy.run_path(str(EXAMPLE)), 3, []
    model = example["Network"]()
    optimizer = torch.optim.AdamW(model.parameters(), example["RATE"])
    for step in range(runs * steps):
        optimizer.zero_grad()
        want.append(model(example["batch_of"](step)))
        want[-1].backward()
        optimizer.step()
    got = [loss for _ in range(runs) for loss in torchrun(way, f"--steps={steps}", f"--checkpoint={tmp_path / 'run'}")]
    torch.testing.assert_close(torch.tensor(got), torch.stack(want))
