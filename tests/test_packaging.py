"""Installs the package outside the checkout, as a user would."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
RUN_A_MODEL = """
import sys, torch, refcompiler, refcompiler.cli
from refcompiler import backends, ir
assert all(module.__file__.startswith(sys.argv[1]) for module in (refcompiler, backends, ir))
model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.GELU(), torch.nn.LayerNorm(256))
x = torch.randn(64, 256)
torch.testing.assert_close(torch.compile(model, backend="refcompiler")(x), model(x), rtol=1e-4, atol=1e-4)
"""


def run(*command, **keywords):
    subprocess.run(list(map(str, command)), check=True, **keywords)


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_compiles_a_model(route, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__"))
    pip = [sys.executable, "-m", "pip", "--quiet"]
    if route == "wheel":
        run(*pip, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, source)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
        for command in (["init"], ["add", "."], ["commit", "-m", "test"]):
            run("git", *identity, *command, cwd=source, stdout=subprocess.DEVNULL)
        requirement = f"git+{source.as_uri()}"
    run(*pip, "install", "--no-deps", "--no-build-isolation", "--target", site, requirement)

    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"refcompiler", "bin"}
    sources = {
        path for top in ("refcompiler", "ir", "backends") for path in (source / top).rglob("*") if path.is_file()
    }
    shipped = [path for path in (site / "refcompiler").rglob("*") if path.is_file() and path.suffix != ".pyc"]
    assert len(shipped) == len(sources)
    run(sys.executable, "-c", RUN_A_MODEL, site, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(site)})
