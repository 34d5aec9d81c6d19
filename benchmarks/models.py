"""Pretrained models as workloads, for inference and for training."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.generation import PROMPT_LENGTH, Generation
from benchmarks.workload import Workload

HUB_TIMEOUT_SECONDS = 5
DROPOUT = 0.1

Batch = dict[str, Tensor]


class Positional(nn.Module):
    """Gives a transformers model a workload's signature: tensors in, and the logits or (loss, logits) out."""

    def __init__(self, network: nn.Module, keywords: tuple[str, ...]) -> None:
        super().__init__()
        self.network, self.keywords = network, keywords

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        output = self.network(**dict(zip(self.keywords, inputs, strict=True)))
        # Detached, or a compiled backward pass would be handed a gradient of zeros for them, which eager is spared.
        return (output.loss, output.logits.detach()) if self.training else output.logits


class SentenceEncoder(Positional):
    """Mean-pooled embeddings. It learns to match each sentence of a batch's first half with its label in the second."""

    def __init__(self, network: nn.Module, keywords: tuple[str, ...]) -> None:
        super().__init__(network, keywords)
        network.pooler = None

    def forward(self, tokens: Tensor, present: Tensor, labels: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        hidden = self.network(input_ids=tokens, attention_mask=present).last_hidden_state
        weights = present.unsqueeze(-1).to(hidden.dtype)
        embeddings = F.normalize((hidden * weights).sum(1) / weights.sum(1), dim=-1)
        if labels is None:
            return embeddings
        queries, answers = embeddings.chunk(2)
        return F.cross_entropy(20.0 * queries @ answers.T, labels), embeddings.detach()


@dataclass(frozen=True)
class Model:
    """`architecture` names a class of transformers, whose default config with `config` on top is the checkpoint's.

    `dropouts` names the settings that are turned on for training with dropout, if the model is timed that way too.
    """

    repository: str
    architecture: str
    batch: Callable[[torch.Generator], Batch]
    config: Mapping[str, Any] = field(default_factory=dict)
    wrapper: type[Positional] = Positional
    trains: bool = True
    generates: bool = False
    dropouts: tuple[str, ...] = ()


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


def _sentence_pairs(generator: torch.Generator) -> Batch:
    present = torch.arange(64) < torch.randint(32, 65, (16, 1), generator=generator)
    tokens = torch.randint(1000, 30000, present.shape, generator=generator)
    return {"input_ids": tokens * present, "attention_mask": present.long(), "labels": torch.arange(8)}


def _translations(generator: torch.Generator) -> Batch:
    present = torch.arange(96) < torch.tensor([[96], [80], [91], [67]])
    source, target = (torch.randint(2, 32000, (4, length), generator=generator) for length in (96, 32))
    return {
        "input_ids": source * present,
        "attention_mask": present.long(),
        "decoder_input_ids": F.pad(target[:, :-1], (1, 0)),
        "labels": target,
    }


def _speech(generator: torch.Generator) -> Batch:
    return {
        "input_features": 0.5 * torch.randn(1, 80, 3000, generator=generator),
        "decoder_input_ids": torch.randint(50257, (1, 32), generator=generator),
    }


def _images(count: int, generator: torch.Generator) -> Batch:
    return {
        "pixel_values": torch.randn(count, 3, 224, 224, generator=generator),
        "labels": torch.randint(1000, (count,), generator=generator),
    }


def _prompt(generator: torch.Generator) -> Batch:
    return {"input_ids": torch.randint(50257, (1, PROMPT_LENGTH), generator=generator)}


MODELS: dict[str, Model] = {
    "distilbert": Model(
        "distilbert/distilbert-base-uncased",
        "DistilBertForMaskedLM",
        _masked_tokens,
        {"dropout": 0.0, "attention_dropout": 0.0},
        dropouts=("dropout", "attention_dropout"),
    ),
    "minilm": Model(
        "sentence-transformers/all-MiniLM-L6-v2",
        "BertModel",
        _sentence_pairs,
        {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6, "use_cache": False}
        | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
        SentenceEncoder,
        dropouts=("hidden_dropout_prob", "attention_probs_dropout_prob"),
    ),
    "gpt2": Model(
        "openai-community/gpt2",
        "GPT2LMHeadModel",
        _next_tokens,
        {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0, "use_cache": False},
    ),
    "t5": Model(
        "google-t5/t5-small", "T5ForConditionalGeneration", _translations, {"dropout_rate": 0.0, "use_cache": False}
    ),
    # In training its layer drop branches on a random number, which breaks the graph for every compiler.
    "whisper": Model(
        "openai/whisper-tiny", "WhisperForConditionalGeneration", _speech, {"use_cache": False}, trains=False
    ),
    "vit": Model("google/vit-base-patch16-224", "ViTForImageClassification", partial(_images, 1), {"num_labels": 1000}),
    "resnet50": Model("microsoft/resnet-50", "ResNetForImageClassification", partial(_images, 4), {"num_labels": 1000}),
    "generation": Model(
        "distilbert/distilgpt2", "GPT2LMHeadModel", _prompt, {"n_layer": 6}, trains=False, generates=True
    ),
}


class Loader:
    """Builds workloads from models, with pretrained weights where they can be had, and records which it used."""

    def __init__(self, random_weights: bool = False) -> None:
        self.random_weights = random_weights
        self.weights: dict[str, str] = {}
        self._hub_failure: str | None = None

    def workload(self, model: Model, device: torch.device | str, training: bool, dropout: bool = False) -> Workload:
        if dropout:
            model = replace(model, config={**model.config, **dict.fromkeys(model.dropouts, DROPOUT)})
        batch = model.batch(torch.Generator().manual_seed(0))
        if model.generates:
            return Generation.after(batch["input_ids"].to(device), self._network(model).to(device).eval())
        if not training:
            batch.pop("labels", None)
        module = model.wrapper(self._network(model), tuple(batch)).to(device).train(training)
        inputs = tuple(tensor.to(device) for tensor in batch.values())
        return Workload(module, inputs, torch.ones((), device=device) if training else None, dropout)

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
