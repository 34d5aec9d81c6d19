"""A PyTorch release that the tests do not run on gets one warning."""

import subprocess
import sys

import pytest

from refcompiler.torch_internals import release
from tools import versions

PRETEND = """
import torch, torch._dynamo
torch.__version__ = type(torch.__version__)("2.99.0+cpu")
import refcompiler
for fn in (lambda x: x + 1, lambda x: x * 2):
    print(refcompiler.compile(fn)(torch.ones(())).item())
"""


def test_an_untested_release_gets_one_warning_and_still_compiles():
    process = subprocess.run([sys.executable, "-c", PRETEND], capture_output=True, text=True, check=True)
    assert (
        process.stderr.count("refcompiler is tested on PyTorch 2.11, 2.13, 2.14 and 2.16, and this is 2.99.0+cpu") == 1
    )
    assert process.stdout.split() == ["2.0", "2.0"]


@pytest.mark.parametrize("version", ["2.11.0", "2.13.0+cpu", "2.14.3+cu130"])
def test_tested_releases(version):
    assert release.is_tested(version)


@pytest.mark.parametrize("version", ["2.1.1", "2.12.0", "2.110.0", "2.14.0.dev20260601+cpu", "2.13.0a0+git1234", "3.0"])
def test_untested_releases(version):
    assert not release.is_tested(version)


def test_the_tool_covers_each_tested_release():
    assert tuple(versions.RELEASES) == release.TESTED
