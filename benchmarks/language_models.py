"""Language models of several shapes, with their weights in several formats."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torchao import quantization as ao
from torchao.prototype.quantization.int4.inference_workflow import PrototypeInt4WeightOnlyConfig

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP = 32


def _shape(
    kind: type, vocabulary: int, width: int, inner: int, heads: tuple[int, int], layers: int, **rest: Any
) -> Any:
    sizes = {"vocab_size": vocabulary, "hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    return kind(**sizes, num_attention_heads=heads[0], num_key_value_heads=heads[1], **rest)


# A checkpoint's name, or the config of a model with random weights.
MODELS = {
    "smollm": SMOLLM,
    # Qwen2.5-0.5B, with a third of its layers
    "qwen": _shape(transformers.Qwen2Config, 151936, 896, 4864, (14, 2), 8, tie_word_embeddings=True),
    # Mixtral 8x7B, with a quarter of its width and an eighth of its layers
    "mixtral": _shape(transformers.MixtralConfig, 32000, 1024, 3584, (8, 2), 4),
    "tiny": _shape(transformers.LlamaConfig, 256, 64, 128, (2, 1), 1),
}

# Quantized models have bf16 activations. torchao quantizes linear layers, and so leaves a mixture's experts in bf16.
FORMATS: dict[str, torch.dtype | Callable[[], Any]] = {
    "float32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "int8": ao.Int8WeightOnlyConfig,
    "int8-group": lambda: ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(GROUP)),
    "int8-dynamic": ao.Int8DynamicActivationInt8WeightConfig,
    "int4": lambda: PrototypeInt4WeightOnlyConfig(group_size=GROUP),
    # These two keep each weight in a byte.
    "int4-unpacked": lambda: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(GROUP)),
    "int4-dynamic": lambda: ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(GROUP)),
}


def build(model: str, weights: str, layers: int | None = None) -> Any:
    """`layers` keeps only the first few."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    source, form = copy.deepcopy(MODELS[model]), FORMATS[weights]
    dtype = form if isinstance(form, torch.dtype) else torch.bfloat16
    config = transformers.AutoConfig.from_pretrained(source) if isinstance(source, str) else source
    config.num_hidden_layers = min(layers or config.num_hidden_layers, config.num_hidden_layers)
    del getattr(config, "layer_types", [])[config.num_hidden_layers :]
    torch.manual_seed(0)
    if isinstance(source, str):
        # Loaded weights are a mapping of the checkpoint file. A copy cannot be paged out in the middle of a sample.
        network = copy.deepcopy(transformers.AutoModelForCausalLM.from_pretrained(source, config=config, dtype=dtype))
    else:
        network = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    if not isinstance(form, torch.dtype):
        ao.quantize_(network, form())
    return network.eval()


@torch.no_grad()
def in_float64(network: Any) -> Any:
    """A copy whose weights have the values that the quantized ones stand for, so that it measures rounding alone."""
    widened = {id(weight): nn.Parameter(_values(weight).double(), False) for weight in network.parameters()}
    exact = copy.deepcopy(network, memo=widened).double()
    exact.set_experts_implementation("eager")  # grouped products have no float64
    return exact


def _values(weight: Any) -> Tensor:
    if type(weight) is nn.Parameter:
        return weight
    if isinstance(weight, ao.Int8Tensor):
        return weight.dequantize(torch.float32)
    if isinstance(weight, ao.IntxUnpackedToInt8Tensor):
        return weight.dequantize()
    return nn.functional.linear(torch.eye(weight.shape[1], dtype=weight.dtype), weight).T  # the packing is opaque


def bytes_read(network: Any, rows: int) -> int:
    """The weights that one pass over this many tokens needs, if experts are chosen evenly."""
    config, total = network.config, 0.0
    table, head = network.get_input_embeddings().weight, network.get_output_embeddings().weight
    for name, weight in network.named_parameters():
        if weight is table and weight is not head:
            continue
        parts = (
            [weight] if type(weight) is nn.Parameter else [getattr(weight, x) for x in weight.__tensor_flatten__()[0]]
        )
        unused = (1 - config.num_experts_per_tok / config.num_local_experts) ** rows if ".experts." in name else 0
        total += (1 - unused) * sum(part.nbytes for part in parts)
    return round(total)
