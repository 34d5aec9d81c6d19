"""Pretrained models as workloads, for inference and for training with dropout off."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.workload import Workload

HUB_TIMEOUT_SECONDS = 5

Batch = dict[str, Tensor]


@dataclass(frozen=True)
class Model:
    """`architecture` names a class of transformers, whose default config with `config` on top is the checkpoint's."""

    repository: str
    architecture: str
    batch: Callable[[torch.Generator], Batch]
    config: Mapping[str, Any] = field(default_factory=dict)


def _masked_tokens(generator: torch.Generator) -> Batch:
    mask_token, ignored = 103, -100
    tokens = torch.randint(1000, 30000, (2, 128), generator=generator)
    present = torch.arange(128) < torch.tensor([[128], [101]])
    masked = present & (torch.rand(tokens.shape, generator=generator) < 0.15)
    return {
        "input_ids": tokens.masked_fill(masked, mask_token) * present,
        "attention_mask": present.long(),
        "labels": tokens.masked_fill(~masked, ignored),
    }


def _next_tokens(generator: torch.Generator) -> Batch:
    tokens = torch.randint(50257, (2, 64), generator=generator)
    return {"input_ids": tokens, "labels": tokens.clone()}


def _images(generator: torch.Generator) -> Batch:
    return {
        "pixel_values": torch.randn(4, 3, 224, 224, generator=generator),
        "labels": torch.randint(1000, (4,), generator=generator),
    }


MODELS: dict[str, Model] = {
    "distilbert": Model(
        "distilbert/distilbert-base-uncased",
        "DistilBertForMaskedLM",
        _masked_tokens,
        {"dropout": 0.0, "attention_dropout": 0.0},
    ),
    "gpt2": Model(
        "openai-community/gpt2",
        "GPT2LMHeadModel",
        _next_tokens,
        {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0, "use_cache": False},
    ),
    "resnet50": Model("microsoft/resnet-50", "ResNetForImageClassification", _images, {"num_labels": 1000}),
}


class Positional(nn.Module):
    """Gives a transformers model a workload's signature: tensors in, and the logits or (loss, logits) out."""

    def __init__(self, network: nn.Module, keywords: tuple[str, ...]) -> None:
        super().__init__()
        self.network, self.keywords = network, keywords

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        output = self.network(**dict(zip(self.keywords, inputs, strict=True)))
        # Detached, or a compiled backward pass would be handed a gradient of zeros for them, which eager is spared.
        return (output.loss, output.logits.detach()) if self.training else output.logits


class Loader:
    """Builds workloads from models, with pretrained weights where they can be had, and records which it used."""

    def __init__(self, random_weights: bool = False) -> None:
        self.random_weights = random_weights
        self.weights: dict[str, str] = {}
        self._hub_failure: str | None = None

    def workload(self, model: Model, device: torch.device | str, training: bool) -> Workload:
        batch = model.batch(torch.Generator().manual_seed(0))
        if not training:
            del batch["labels"]
        module = Positional(self._network(model), tuple(batch)).to(device).train(training)
        inputs = tuple(tensor.to(device) for tensor in batch.values())
        return Workload(module, inputs, torch.ones((), device=device) if training else None)

    def _network(self, model: Model) -> nn.Module:
        # Imported late, so that the programs run without the `benchmarks` extra.
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        architecture = getattr(transformers, model.architecture)
        network = None if self.random_weights else self._pretrained(architecture, model)
        self.weights[model.repository] = "random" if network is None else "pretrained"
        if network is None:
            torch.manual_seed(0)
            network = architecture(architecture.config_class(**model.config))
        # Left unset, transformers logs a warning from inside the forward pass, which Dynamo cannot trace.
        if getattr(network, "loss_type", "") is None:
            network.loss_type = "ForCausalLM"
        return network

    def _pretrained(self, architecture: Any, model: Model) -> nn.Module | None:
        import huggingface_hub

        try:
            return architecture.from_pretrained(model.repository, local_files_only=True, **model.config)
        except OSError:
            pass
        if self._hub_failure is None:
            try:
                # One short request first: a download retries for minutes before it gives up on an unreachable hub.
                url = huggingface_hub.hf_hub_url(model.repository, "config.json")
                huggingface_hub.get_hf_file_metadata(url, timeout=HUB_TIMEOUT_SECONDS)
                print(f"Downloading {model.repository}.", file=sys.stderr)
                return architecture.from_pretrained(model.repository, **model.config)
            except Exception as error:  # The hub's client raises the errors of whichever HTTP library it is built on.
                self._hub_failure = type(error).__name__
        print(
            f"{model.repository} is not cached and the model hub is out of reach ({self._hub_failure}): "
            "using the same architecture with random weights.",
            file=sys.stderr,
        )
        return None
