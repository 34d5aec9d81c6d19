"""Installs and imports the libraries that the models come from.

timm imports torchvision, and PyPI's torchvision is linked against the CUDA build of PyTorch. Beside a CPU build its
import fails, and with it that of transformers' models. So these packages stay out of the project's own environment.
"""

import importlib
import importlib.util
import sys
from collections.abc import Collection
from pathlib import Path

import torch

from tools import environments

# They are installed without their dependencies, which would bring a second PyTorch. So the last lines name those that
# the project's environment lacks.
REQUIREMENTS = [
    *("timm==1.0.32", "torchvision==0.28.0", "diffusers==0.44.0"),
    *("importlib_metadata", "zipp"),
    *("requests", "certifi", "charset_normalizer", "idna", "urllib3"),
]
# Importing a model of the library loads what all its models share, so that no fork has to.
_MODULES = {
    "transformers": "transformers.models.llama.modeling_llama",
    "timm": "timm",
    "diffusers": "diffusers.models.unets",
}


def python_with(libraries: Collection[str]) -> Path | None:
    """The Python of an environment that has these libraries, which it makes if need be. None if this one has them."""
    if all(importlib.util.find_spec(name) for name in ("timm", "diffusers") if name in libraries):
        return None
    return environments.overlay("architectures", ["--no-deps", *REQUIREMENTS])


def load(libraries: Collection[str]) -> None:
    if importlib.util.find_spec("torchvision"):
        _import_torchvision()
    for library, module in _MODULES.items():
        if library in libraries:
            importlib.import_module(module)


def _import_torchvision() -> None:
    """Without its native library, it stops at two operators that it takes for granted. No model here calls them."""
    try:
        importlib.import_module("torchvision")
    except RuntimeError as error:
        if "torchvision::nms" not in str(error):
            raise
        for name in [name for name in sys.modules if name.startswith("torchvision.")]:
            del sys.modules[name]
        for operator in ("nms", "qnms"):
            torch.library.define(f"torchvision::{operator}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")
        importlib.import_module("torchvision")
