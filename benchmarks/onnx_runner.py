"""Runs a module in ONNX Runtime, from an export that is kept on disk."""

import hashlib
import importlib.metadata
import inspect
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_UPDATE = "new_"


def export_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "refcompiler-benchmarks"


class OnnxRunner:
    """Has the module's signature, and loads it at the first call."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.session: Any = None

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        if self.session is None:
            self.session = _session(_exported(self.module, inputs))
            self.input_names = [each.name for each in self.session.get_inputs()]
            self.output_names = [each.name for each in self.session.get_outputs()]
        arrays = {f"input{k}": tensor.numpy() for k, tensor in enumerate(inputs)}
        results = self.session.run(None, {name: arrays[name] for name in self.input_names})
        outputs = []
        for name, result in zip(self.output_names, results, strict=True):
            if name.startswith(_UPDATE):
                # A copy by PyTorch would wake its threads, which would then spin against ONNX Runtime's.
                np.copyto(arrays[name.removeprefix(_UPDATE)], result)
            else:
                outputs.append(torch.from_numpy(result))
        return tuple(outputs)


class _Functional(nn.Module):
    """ONNX has no mutation, so the inputs that a module updates become further outputs."""

    def __init__(self, module: nn.Module, updated: Sequence[int]) -> None:
        super().__init__()
        self.module, self.updated = module, updated

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        copies = [tensor.clone() if k in self.updated else tensor for k, tensor in enumerate(inputs)]
        outputs = self.module(*copies)
        return *([outputs] if isinstance(outputs, Tensor) else outputs), *(copies[k] for k in self.updated)


def _exported(module: nn.Module, inputs: Sequence[Tensor]) -> Path:
    folder = export_directory() / _fingerprint(module, inputs)
    if not folder.exists():
        copies = [tensor.clone() for tensor in inputs]
        outputs = module(*copies)
        updated = [k for k, tensor in enumerate(copies) if tensor._version]
        names = [f"output{k}" for k in range(1 if isinstance(outputs, Tensor) else len(outputs))]
        folder.parent.mkdir(parents=True, exist_ok=True)
        # Moved into place once whole, so that a stopped export is never taken for a finished one.
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            partial = Path(scratch, "export")
            partial.mkdir()
            torch.onnx.export(
                _Functional(module, updated).eval(),
                tuple(inputs),
                partial / "model.onnx",
                input_names=[f"input{k}" for k in range(len(inputs))],
                output_names=names + [f"{_UPDATE}input{k}" for k in updated],
                verbose=False,
            )
            partial.rename(folder)
    return folder / "model.onnx"


def _fingerprint(module: nn.Module, inputs: Sequence[Tensor]) -> str:
    facts = [
        inspect.getsource(type(module).forward),
        module,
        [(tensor.shape, tensor.dtype) for tensor in inputs],
        [weight.flatten()[:8].tolist() for weight in module.parameters()],
        [importlib.metadata.version(package) for package in ("torch", "transformers", "onnxscript")],
    ]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _session(path: Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads spin within a run, as PyTorch's do, and stop at the end of it, when it is another contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
