"""Greedy token-by-token generation with a static cache. One token's pass is compiled, and the loop stays in Python."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.workload import Function, Step, Workload

PROMPT_LENGTH = 32
NEW_TOKENS = 16
CACHE_LENGTH = 128


class Decoder(nn.Module):
    """Gives the next token and its logits. The cache is an argument, so that an exported graph can update it too."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        from transformers.cache_utils import Cache, StaticLayer

        self.network, self.cache_type, self.layer_type = network, Cache, StaticLayer

    def forward(self, tokens: Tensor, position: Tensor, *cache: Tensor) -> tuple[Tensor, Tensor]:
        layers = []
        for keys, values in zip(cache[::2], cache[1::2], strict=True):
            layer = self.layer_type(max_cache_len=CACHE_LENGTH)
            layer.keys, layer.values, layer.cumulative_length = keys, values, position.clone()
            layer.device, layer.batch_size, layer.is_initialized = keys.device, len(keys), True
            layers.append(layer)
        output = self.network(input_ids=tokens, past_key_values=self.cache_type(layers=layers), use_cache=True)
        logits = output.logits[:, -1]
        return logits.argmax(-1, keepdim=True), logits


@dataclass(frozen=True)
class Generation(Workload):
    """A step generates NEW_TOKENS tokens, each time from the end of the same prompt."""

    @classmethod
    def after(cls, prompt: Tensor, network: Any) -> "Generation":
        config, decoder = network.config, Decoder(network).eval()
        shape = len(prompt), config.num_attention_heads, CACHE_LENGTH, config.hidden_size // config.num_attention_heads
        cache = [torch.zeros(shape, device=prompt.device) for _ in range(2 * config.num_hidden_layers)]
        with torch.no_grad():
            token, _ = decoder(prompt, prompt.new_tensor(0), *cache)
        return cls(decoder, (token, prompt.new_tensor(prompt.shape[1]), *cache))

    def step(self, function: Function) -> Step:
        first, start, *cache = self.inputs
        positions = [start + count for count in range(NEW_TOKENS)]

        def generate() -> Any:
            token, outputs = first, []
            for position in positions:
                token, logits = function(token, position, *cache)
                outputs += token, logits
            return tuple(outputs), ()

        return generate

    def least_bytes(self) -> int:
        """For each token: it reads all the weights."""
        assert isinstance(self.function, nn.Module)
        return sum(weight.nbytes for weight in self.function.parameters())
