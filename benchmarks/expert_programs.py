"""Mixtures of experts from transformers, with their default implementation and random weights.

Each entry of `EXPERT_PROGRAMS` is called as those of `PROGRAMS` are. Sizes are the tokens, the model's width, an
expert's width, and the number of experts. The proportions are those of the published models.
"""

import importlib
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.models import Positional
from benchmarks.programs import Maker, Program
from benchmarks.workload import Workload

_SMALL = (40, 64, 48, 6)
_ALIGNMENT = 8  # eager's grouped product wants rows of a multiple of 16 bytes
_HEAD, _WORDS, _SEQUENCES = 64, 2000, 4


@dataclass(frozen=True)
class Family:
    module: str
    prefix: str  # of its classes
    block: str
    chosen: int  # experts for each token
    sizes: tuple[int, int, int, int]
    large: tuple[int, int, int, int]


MIXTRAL = Family("mixtral", "Mixtral", "SparseMoeBlock", 2, (512, 512, 1792, 8), (4096, 2048, 7168, 8))
OLMOE = Family("olmoe", "Olmoe", "SparseMoeBlock", 8, (512, 640, 320, 64), (4096, 2048, 1024, 64))
QWEN = Family("qwen3_moe", "Qwen3Moe", "SparseMoeBlock", 8, (512, 512, 192, 128), (4096, 2048, 768, 128))
GPT_OSS = Family("gpt_oss", "GptOss", "MLP", 4, (512, 512, 512, 32), (4096, 2880, 2880, 32))
GRANITE = Family("granitemoe", "GraniteMoe", "MoE", 8, (1024, 512, 256, 32), (4096, 1024, 512, 32))


class Mixture(nn.Module):
    """PyTorch has no grouped product in float64, so the reference takes transformers' loop over the experts."""

    def __init__(self, network: nn.Module, config: Any) -> None:
        super().__init__()
        self.network, self.config = network, config

    def double(self) -> "Mixture":
        self.config._experts_implementation = "eager"
        return super().double()

    def forward(self, *inputs: Tensor) -> Tensor:
        results = self.network(*inputs)
        return results if isinstance(results, Tensor) else results[0]


def _configured(family: Family, make: Maker) -> tuple[Any, Any, int]:
    """The family's module, a configuration, and the number of tokens."""
    import transformers

    tokens, *widths, experts = make.sizes(*family.sizes, small=_SMALL, large=family.large)
    width, inner = (size // _ALIGNMENT * _ALIGNMENT for size in widths)
    config = getattr(transformers, f"{family.prefix}Config")(
        hidden_size=width,
        intermediate_size=inner,
        num_experts_per_tok=min(family.chosen, experts // 2),
        num_hidden_layers=2,
        num_attention_heads=max(width // _HEAD, 1),
        num_key_value_heads=1,
        head_dim=_HEAD,
        vocab_size=_WORDS,
        use_cache=False,
        eos_token_id=None,
        experts_implementation="grouped_mm",  # what the default, "auto", chooses here
    )
    config.num_experts = config.num_local_experts = experts
    config.moe_intermediate_size = inner
    return importlib.import_module(f"transformers.models.{family.module}.modeling_{family.module}"), config, tokens


def _initialized(network: nn.Module, config: Any, make: Maker) -> Mixture:
    for parameter in network.parameters():
        if parameter.dim() > 1:
            parameter.data = make.constant(*parameter.shape, scale=config.hidden_size**-0.5)
        elif not parameter.eq(1).all():  # a bias, and not a norm's weight
            parameter.data = make.constant(*parameter.shape, scale=0.01)
    return Mixture(network, config).to(make.device, make.dtype).train(make.backward)


def block(family: Family, make: Maker) -> Workload:
    """The router and the experts of one layer."""
    module, config, tokens = _configured(family, make)
    network = _initialized(getattr(module, family.prefix + family.block)(config), config, make)
    shape = 1, tokens, config.hidden_size
    return Workload(network, (make.variable(*shape),), make.cotangent(*shape))


def model(family: Family, make: Maker) -> Workload:
    """Two whole layers, between an embedding and a loss."""
    module, config, tokens = _configured(family, make)
    network = Positional(getattr(module, f"{family.prefix}ForCausalLM")(config), ("input_ids", "labels"))
    words = make.integers(_SEQUENCES, tokens // _SEQUENCES, below=_WORDS)
    return Workload(_initialized(network, config, make), (words, words.clone()), torch.ones((), device=make.device))


EXPERT_PROGRAMS: dict[str, Program] = {
    **{
        f"{family.module}_train": Program(partial(block, family), backward=True)
        for family in (MIXTRAL, OLMOE, QWEN, GPT_OSS, GRANITE)
    },
    **{f"{family.module}_prompt": Program(partial(block, family)) for family in (MIXTRAL, OLMOE)},
    "olmoe_model_train": Program(partial(model, OLMOE), backward=True),
    "olmoe_bf16_train": Program(partial(block, OLMOE), torch.bfloat16, backward=True),
}
