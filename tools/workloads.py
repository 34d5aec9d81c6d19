"""The programs whose kernels the ahead-of-time builds check, and the means to collect those kernels."""

from __future__ import annotations

import argparse
import fnmatch
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

import refcompiler
from benchmarks.gpu_products import GPU_PRODUCTS
from benchmarks.gpu_workloads import GPU_WORKLOADS
from benchmarks.models import Positional
from benchmarks.programs import PROGRAMS
from benchmarks.workload import Workload
from refcompiler.backends.device import BuildOptions, Device, KernelSource, Launcher
from refcompiler.backends.triton.device import EmulatedDevice, GpuDevice, GpuFamily

_TRANSFORMER = {
    "vocab_size": 1000,
    "hidden_size": 128,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
}
# name: (a class of transformers, its configuration)
_MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "bert": ("BertForMaskedLM", {**_TRANSFORMER, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}),
    "llama": ("LlamaForCausalLM", {**_TRANSFORMER, "num_key_value_heads": 2, "use_cache": False}),
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 16, "hidden_sizes": [16, 32], "depths": [1, 1], "layer_type": "basic", "num_labels": 10},
    ),
}


def _training_step(
    architecture: str, config: dict[str, Any], small: bool, dtype: torch.dtype = torch.float32
) -> Workload:
    import transformers

    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    model_class = getattr(transformers, architecture)
    network = model_class(model_class.config_class(**config)).to(dtype)
    if "vocab_size" in config:
        tokens = torch.randint(config["vocab_size"], (2, 16) if small else (8, 64))
        batch = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens.clone()}
        batch["attention_mask"][0, -3:] = 0
    else:
        images = torch.randn((2, 3, 32, 32) if small else (8, 3, 64, 64))
        batch = {"pixel_values": images, "labels": torch.randint(config["num_labels"], images.shape[:1])}
    return Workload(Positional(network, tuple(batch)).train(), tuple(batch.values()), torch.ones(()))


# Each takes `small`, and makes a workload on CPU tensors.
WORKLOADS: dict[str, Callable[..., Workload]] = {
    **{f"{name}_train": functools.partial(_training_step, *model) for name, model in _MODELS.items()},
    "llama_bf16_train": functools.partial(_training_step, *_MODELS["llama"], dtype=torch.bfloat16),
    **PROGRAMS,
    **GPU_PRODUCTS,
}


def add_filter(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", nargs="+", default=["*"], metavar="PATTERN", help=f"of {', '.join(WORKLOADS)}")


def matching(parser: argparse.ArgumentParser, patterns: Sequence[str]) -> list[str]:
    for pattern in patterns:
        if not fnmatch.filter([*WORKLOADS, *GPU_WORKLOADS], pattern):
            parser.error(f"no workload matches {pattern!r}")
    return [name for name in WORKLOADS if any(fnmatch.fnmatch(name, pattern) for pattern in patterns)]


def compiled_for(device: Device, workload: Workload) -> Callable[..., Any]:
    """The workload's function, with its CPU tensors given to `device`, which takes over that name in this process."""
    torch.compiler.reset()
    refcompiler.register_device(device)
    return refcompiler.compile(workload.function, device=device.name, emulate=True)


class AsOnGpu(EmulatedDevice):
    """Emulates the very source that a GPU's tensors get, where `emulate=True` follows the CPU's eager mode."""

    eager = GpuDevice.eager

    def __init__(self, family: GpuFamily) -> None:
        super().__init__(family)
        self.name = f"as_on_{family.name}"


class Emitter(AsOnGpu):
    """Builds nothing."""

    def __init__(self, family: GpuFamily) -> None:
        super().__init__(family)
        self.name = f"emit_{family.name}"

    def unavailable(self) -> None:
        return None

    def build(self, sources: Sequence[KernelSource], options: BuildOptions) -> list[Launcher]:
        return [lambda *args: 0 for _ in sources]


def kernels_of(name: str, family: GpuFamily, small: bool = False) -> list[KernelSource]:
    """The kernels of one step, forward and backward."""
    workload, device = WORKLOADS[name](small=small), Emitter(family)
    torch.compiler.reset()
    refcompiler.register_device(device)
    # With no kernel run, the library calls get unset memory. That is harmless while none of them takes an index.
    with workload.grad_mode():
        report = refcompiler.explain(workload.function, device=device.name, emulate=True, fullgraph=True)(
            *workload.inputs
        )
    return [KernelSource(kernel.name, kernel.source) for kernel in report.kernels]
