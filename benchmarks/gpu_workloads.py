"""Programs and training steps that are hard to spread over a GPU, at the sizes that one is given.

Each entry of `GPU_WORKLOADS` is called as those of `PROGRAMS` are. The transformers have their real widths and four
layers, since further layers repeat the same kernels.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.adamw import adamw

from benchmarks.models import Positional
from benchmarks.programs import Maker, Program
from benchmarks.workload import Workload


def batch_norm(make: Maker) -> Workload:
    def program(x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.batch_norm(x, mean, variance, weight, bias, training=True)

    images, side, channels = make.sizes_anywhere(64, 56, 256, small=(4, 9, 24))
    mean, variance, weight, bias = (make.constant(channels).float() for _ in range(4))
    x = make.constant(images, side, side, channels).permute(0, 3, 1, 2)
    return Workload(program, (x, mean, variance.abs(), weight, bias))


def column_sums(make: Maker) -> Workload:
    return Workload(lambda x: x.sum(0), (make.constant(*make.sizes_anywhere(32768, 768, small=(523, 40))),))


def layer_norm(make: Maker) -> Workload:
    def program(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.layer_norm(x, weight.shape, weight, bias)

    rows, width = make.sizes_anywhere(32768, 768, small=(301, 48))
    inputs = make.variable(rows, width), make.variable(width), make.variable(width)
    return Workload(program, inputs, make.cotangent(rows, width))


def cross_entropy(make: Maker) -> Workload:
    def program(logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits, labels)

    tokens, classes = make.sizes_anywhere(8192, 50257, small=(6, 5003))
    inputs = make.variable(tokens, classes, scale=3.0), make.integers(tokens, below=classes)
    return Workload(program, inputs, make.cotangent())


def cumsum(make: Maker) -> Workload:
    return Workload(lambda x: x.cumsum(0), (make.constant(*make.sizes_anywhere(1 << 24, small=(20011,))),))


def adamw_many(make: Maker) -> Workload:
    def program(*tensors: Tensor) -> tuple[()]:
        weights, gradients, means, squares, steps = (list(tensors[k::5]) for k in range(5))
        settings = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.01, "eps": 1e-8}
        capturable = torch.compiler.is_compiling() or not weights[0].is_cpu  # eager refuses it on the CPU
        flags = {"foreach": True, "capturable": capturable, "amsgrad": False, "maximize": False}
        adamw(weights, gradients, means, squares, [], steps, **flags, **settings)
        return ()

    layers, width = make.sizes_anywhere(4, 768, small=(1, 6))
    # The twelve parameters of a GPT-2 layer.
    matrices = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    inputs = []
    for shape in [*matrices, *(shape[:1] for shape in matrices), *[(width,)] * 4] * layers:
        weight, gradient, mean, root = (make.constant(*shape, scale=0.02) for _ in range(4))
        inputs += [weight, gradient, mean, root.square() + 1e-4, torch.full((), 100.0, device=make.device)]
    return Workload(program, tuple(inputs))


class _Autocast(Positional):
    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        with torch.autocast(inputs[0].device.type, torch.bfloat16):
            return super().forward(*inputs)


def _damp_residual_branches(network: Any) -> None:
    """Starts each block near the identity, as ResNets are commonly trained.

    At a scale of one, rounding to bfloat16 alone changes most gradients beyond recognition, and no check can fail.
    """
    for stage in network.resnet.encoder.stages:
        for block in stage.layers:
            nn.init.constant_(block.layer[-1].normalization.weight, 0.02)


def _without_layer_drop(network: Any) -> None:
    """transformers 5.17 branches on a random number even at a rate of zero, which breaks any compiler's graph.

    Only these two modules read their flag for that. Their layers go on training.
    """
    network.model.encoder.training = network.model.decoder.training = False


def training_step(
    architecture: str,
    full: dict[str, Any],
    small: dict[str, Any],
    make: Maker,
    prepare: Callable[[Any], None] = lambda network: None,
) -> Workload:
    """Under bfloat16 autocast, or in float32 if that is the maker's dtype. "batch" is the tokens' or images' shape."""
    import transformers

    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    model_class, config = getattr(transformers, architecture), full | small if make.small else dict(full)
    shape = config.pop("batch")
    with torch.device(make.device):
        network = model_class(model_class.config_class(**config))
    if "num_mel_bins" in config:
        clips, length = shape
        frames = 2 * config["max_source_positions"]
        batch = {
            "input_features": make.constant(clips, config["num_mel_bins"], frames, scale=0.5).float(),
            "labels": make.integers(clips, length, below=config["vocab_size"]),
        }
    elif "vocab_size" in config:
        tokens = make.integers(*shape, below=config["vocab_size"])
        batch = {"input_ids": tokens, "labels": tokens.clone()}
    else:
        images = make.constant(*shape).float().permute(0, 3, 1, 2)
        batch = {"pixel_values": images, "labels": make.integers(shape[0], below=config["num_labels"])}
    wrapper = Positional if make.dtype == torch.float32 else _Autocast
    module = wrapper(network, tuple(batch)).train()
    prepare(network)
    has_dropout = any(isinstance(each, nn.Dropout) and each.p > 0 for each in network.modules())
    return Workload(module, tuple(batch.values()), torch.ones((), device=make.device), random=has_dropout)


_SMALL_TRANSFORMER = {
    "batch": (4, 40),
    "vocab_size": 1000,
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
_RESNET50 = partial(
    training_step,
    "ResNetForImageClassification",
    {"batch": (64, 224, 224, 3), "num_labels": 1000},
    {"batch": (4, 48, 48, 3), "num_labels": 10, "embedding_size": 16, "hidden_sizes": [32, 64], "depths": [1, 2]},
    prepare=_damp_residual_branches,
)
_BERT = partial(
    training_step,
    "BertForMaskedLM",
    {"batch": (32, 512), "vocab_size": 30522, "num_hidden_layers": 4},
    _SMALL_TRANSFORMER,
)
_LLAMA = partial(
    training_step,
    "LlamaForCausalLM",
    {
        "batch": (4, 2048),
        "vocab_size": 32000,
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_hidden_layers": 4,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "use_cache": False,
    },
    _SMALL_TRANSFORMER | {"num_key_value_heads": 2},
)


def _whisper_sizes(width: int, heads: int, layers: int) -> dict[str, int]:
    sizes = {"layers": layers, "attention_heads": heads, "ffn_dim": 4 * width}
    halves = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    return halves | {"d_model": width}


_WHISPER = partial(
    training_step,
    "WhisperForConditionalGeneration",
    {"batch": (8, 128), "vocab_size": 51865, "num_mel_bins": 80, "max_source_positions": 1500, "use_cache": False}
    | _whisper_sizes(width=768, heads=12, layers=4),
    {"batch": (2, 12), "vocab_size": 1000, "num_mel_bins": 16, "max_source_positions": 30}
    | dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1)
    | _whisper_sizes(width=64, heads=4, layers=1),
    prepare=_without_layer_drop,
)

GPU_WORKLOADS: dict[str, Callable[..., Workload]] = {
    "batch_norm_bf16": Program(batch_norm, torch.bfloat16),
    "column_sums_bf16": Program(column_sums, torch.bfloat16),
    "layer_norm_bf16_train": Program(layer_norm, torch.bfloat16, backward=True),
    "cross_entropy_bf16": Program(cross_entropy, torch.bfloat16),
    "cross_entropy_bf16_train": Program(cross_entropy, torch.bfloat16, backward=True),
    "cumsum": Program(cumsum),
    "adamw_48_tensors": Program(adamw_many),
    "resnet50_amp_train": Program(_RESNET50, torch.bfloat16),
    "bert_amp_train": Program(_BERT, torch.bfloat16),
    "llama_amp_train": Program(_LLAMA, torch.bfloat16),
    "whisper_amp_train": Program(_WHISPER, torch.bfloat16),
}
