"""Trains twelve small transformers models for one step, compiled and in eager mode, and prints how they compare.

    python -m tools.compiled_away [--only BERT T5] [--device cuda [--emulate]]

Outputs, gradients and buffers are compared in fp32 and under bf16 autocast, with an fp64 run as the judge of rounding.
"Compiled away" is the share of eager's ATen calls that are gone, among those that are not views, allocations, or
library calls by design (matmul, convolution, attention).
"""

import argparse
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

import refcompiler
from benchmarks.accuracy import Reference, Verdict
from benchmarks.aten_census import COMPUTE, census
from benchmarks.models import Batch, Positional
from benchmarks.workload import Function, Workload

VOCABULARY, CLASSES = 64, 5
LEAST_COMPILED_AWAY = 0.99


def _text(length: int = 8) -> Batch:
    tokens = torch.randint(4, VOCABULARY, (2, length))
    present = torch.arange(length) < torch.tensor([[length], [length - 3]])
    return {"input_ids": tokens, "attention_mask": present.long(), "labels": tokens.masked_fill(~present, -100)}


def _translation() -> Batch:
    return _text() | {"labels": torch.randint(4, VOCABULARY, (2, 6))}


def _speech() -> Batch:
    return {"input_features": torch.randn(2, 8, 20), "labels": torch.randint(4, VOCABULARY, (2, 6))}


def _long_text() -> Batch:
    return _text(16) | {"global_attention_mask": (torch.arange(16) == 0).long().repeat(2, 1)}


def _images(side: int) -> Callable[[], Batch]:
    return lambda: {"pixel_values": torch.randn(4, 3, side, side), "labels": torch.randint(CLASSES, (4,))}


@dataclass(frozen=True)
class Architecture:
    model: str  # a class of transformers
    batch: Callable[[], Batch]
    config: Mapping[str, Any] = field(default_factory=dict)
    traced_whole: bool = True  # whether Dynamo hands all of it over

    def build(self, device: str = "cpu") -> tuple[nn.Module, tuple[Tensor, ...]]:
        """A module in training mode with dropout off, which returns (loss, logits), and its inputs."""
        import transformers

        transformers.logging.set_verbosity_error()
        kind = getattr(transformers, self.model)
        config = kind.config_class(**self.config)
        for name, value in config.to_dict().items():
            if "drop" in name and isinstance(value, float):
                setattr(config, name, 0.0)
        torch.manual_seed(0)
        network, batch = kind(config), self.batch()
        # Left unset, transformers logs a warning from inside the forward pass, which Dynamo cannot trace.
        network.loss_type = network.loss_type or "ForCausalLM"
        return Positional(network, tuple(batch)).to(device).train(), tuple(x.to(device) for x in batch.values())

    def workload(self, device: str = "cpu") -> Workload:
        return Workload(*self.build(device), cotangent=torch.ones((), device=device))


_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 3, "use_cache": False}
_LAYER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
_DECODER = _TOKENS | _LAYER | {"num_key_value_heads": 1, "head_dim": 8}
_SEQ2SEQ = _TOKENS | {"d_model": 16, "decoder_start_token_id": 2}
for _side in ("encoder", "decoder"):
    _SEQ2SEQ |= {f"{_side}_layers": 1, f"{_side}_attention_heads": 2, f"{_side}_ffn_dim": 24}
_T5 = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 2}
_STAGES = {"num_labels": CLASSES, "hidden_sizes": [8, 16], "depths": [1, 1]}

ARCHITECTURES = {
    "BERT": Architecture("BertForMaskedLM", _text, _TOKENS | _LAYER | {"max_position_embeddings": 32}),
    "GPT-2": Architecture("GPT2LMHeadModel", _text, _TOKENS | {"n_embd": 16, "n_layer": 1, "n_head": 2}),
    "Llama": Architecture("LlamaForCausalLM", _text, _DECODER),
    "Qwen3": Architecture("Qwen3ForCausalLM", _text, _DECODER),
    "T5": Architecture("T5ForConditionalGeneration", _translation, _TOKENS | _T5),
    "BART": Architecture("BartForConditionalGeneration", _translation, _SEQ2SEQ),
    "Whisper": Architecture(
        "WhisperForConditionalGeneration", _speech, _SEQ2SEQ | {"num_mel_bins": 8, "max_source_positions": 10}
    ),
    "Longformer": Architecture(
        "LongformerForMaskedLM",
        _long_text,
        _TOKENS | _LAYER | {"attention_window": 4, "max_position_embeddings": 32},
        traced_whole=False,
    ),
    "ViT": Architecture(
        "ViTForImageClassification", _images(8), _LAYER | {"num_labels": CLASSES, "image_size": 8, "patch_size": 4}
    ),
    "ResNet": Architecture(
        "ResNetForImageClassification", _images(16), _STAGES | {"embedding_size": 4, "layer_type": "basic"}
    ),
    "ConvNeXt": Architecture(
        "ConvNextForImageClassification", _images(16), _STAGES | {"num_stages": 2, "layer_scale_init_value": 0.5}
    ),
    "MobileNetV2": Architecture(
        "MobileNetV2ForImageClassification", _images(64), {"num_labels": CLASSES, "depth_multiplier": 0.1}
    ),
}


class Autocast(nn.Module):
    """Runs a module under bf16 autocast, which leaves its fp64 copy alone."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *inputs: Tensor) -> Any:
        with torch.autocast(inputs[0].device.type, torch.bfloat16):
            return self.module(*inputs)


def _computing_calls(workload: Workload, function: Function) -> dict[str, int]:
    return {op: count for (kind, op), count in census(workload.step(function)).items() if kind == COMPUTE}


def compare(workload: Workload, compile_fn: Callable[[Function], Function]) -> tuple[Verdict, float, dict[str, int]]:
    """The verdict, the share of eager's calls that are compiled away, and the calls that are left."""
    compiled = compile_fn(workload.function)
    verdict = Reference(workload).check(compiled)
    eager, left = (_computing_calls(workload, function) for function in (workload.function, compiled))
    return verdict, 1 - sum(left.values()) / sum(eager.values()), left


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=ARCHITECTURES, default=list(ARCHITECTURES), metavar="MODEL")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--emulate", action="store_true")
    given = parser.parse_args()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler prints lines into the table
    compile_fn = refcompiler.compile(device=given.device, emulate=given.emulate)
    failures = 0
    print("| Model | Precision | Against eager | Compiled away | Calls left |\n|---|---|---|---|---|")
    for name in given.only:
        architecture = ARCHITECTURES[name]
        full = architecture.workload("cpu" if given.emulate else given.device)
        mixed = Workload(Autocast(full.function), full.inputs, full.cotangent)  # type: ignore[arg-type]
        for precision, workload in ("fp32", full), ("bf16", mixed):
            torch.compiler.reset()
            verdict, share, left = compare(workload, compile_fn)
            failures += not verdict.ok or (architecture.traced_whole and share < LEAST_COMPILED_AWAY)
            most = sorted(left, key=left.__getitem__, reverse=True)
            calls = ", ".join(
                [f"{op.removeprefix('aten::')} x{left[op]}" for op in most[:4]] + ["..."] * bool(most[4:])
            )
            print(
                f"| {name} | {precision} | {'' if verdict.ok else 'WRONG: '}{verdict} | {share:.1%} | {calls} |",
                flush=True,
            )
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
