"""Virtual environments that lay a few packages over the current one, such as another PyTorch or Triton."""

import os
import site
import subprocess
import sys
import venv
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def home(name: str) -> Path:
    return ROOT / f".venv-{name}"


def overlay(name: str, requirements: Sequence[str]) -> Path:
    """The Python of an environment that has `requirements` first, and then all that this one has. It is made once."""
    folder = home(name)
    python, stamp = folder / "bin" / "python", folder / ".ready"
    contents = "\n".join([sys.prefix, *requirements])
    if stamp.exists() and stamp.read_text() == contents:
        return python
    print(f"Installing {', '.join(requirements)} in {folder.name}.", file=sys.stderr)
    venv.create(folder, clear=True, symlinks=True, with_pip=True)
    # Most of PyTorch's modules are never imported, so compiling them all ahead would be wasted.
    install = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-compile"]
    subprocess.run([*install, *requirements], check=True)
    # Added only now, or pip would count the other environment's packages as installed.
    lines = [f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages()]
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "underlying.pth").write_text("".join(lines))
    stamp.write_text(contents)
    return python


def run_module(python: Path, module: str, arguments: Sequence[str]) -> int:
    """Runs `python -m module`, with a Triton cache of that environment's own."""
    environment = {**os.environ, "TRITON_CACHE_DIR": str(python.parent.parent / "triton-cache")}
    status = subprocess.run([python, "-m", module, *arguments], cwd=ROOT, env=environment).returncode
    if status < 0:
        print(f"{module} was killed by signal {-status} before it finished.", file=sys.stderr)
    return status if status >= 0 else 1
