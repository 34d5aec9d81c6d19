"""Denoisers and autoencoders of diffusers. Each has its default configuration with every size made small."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from tools.architectures.case import Case, Inputs, Subject

CHANNELS, WIDTH, HEADS, PROMPT = 4, 16, 2, 5

# Each small value, and the names that the models' constructors have for it.
_NAMES_OF_SIZES = [
    (CHANNELS, "in_channels out_channels latent_channels"),
    (WIDTH, "cross_attention_dim joint_attention_dim caption_projection_dim pooled_projection_dim caption_channels"),
    (WIDTH, "text_embed_dim time_embed_dim text_dim freq_dim ffn_dim hidden_size embedding_dim"),
    (HEADS, "num_attention_heads num_cross_attention_heads norm_num_groups"),
    (WIDTH // HEADS, "attention_head_dim cross_attention_head_dim"),
    (1, "num_layers layers_per_block num_single_layers num_mmdit_layers num_single_dit_layers"),
    (8, "sample_size"),
    ((8, 16), "block_out_channels"),
]
_SMALL = {name: value for value, names in _NAMES_OF_SIZES for name in names.split()}


def _image(batch: int, side: int) -> Inputs:
    return _sample(torch.randn(batch, CHANNELS, side, side))


def _labelled_image(batch: int, side: int) -> Inputs:
    return _image(batch, side) | {"class_labels": torch.randint(1000, (batch,))}


def _video(batch: int, side: int) -> Inputs:
    return _sample(torch.randn(batch, CHANNELS, 3, side, side))


def _frames_first(batch: int, side: int) -> Inputs:
    return _sample(torch.randn(batch, 3, CHANNELS, side, side))


def _sound(batch: int, side: int) -> Inputs:
    return _sample(torch.randn(batch, CHANNELS, 4 * side))


def _tokens(batch: int, side: int) -> Inputs:
    """An image as a sequence, with each of the ways in which a model is told the positions."""
    positions = {"img_ids": torch.randint(side, (2 * side, 3)).float(), "txt_ids": torch.zeros(PROMPT, 3)}
    grid = {"num_frames": 1, "height": 2, "width": side}
    return _sample(torch.randn(batch, 2 * side, CHANNELS)) | positions | grid


def _embedding(batch: int, side: int) -> Inputs:
    return _sample(torch.randn(batch, WIDTH)) | {"proj_embedding": torch.randn(batch, WIDTH)}


def _sample(tensor: torch.Tensor) -> Inputs:
    return {"sample": tensor, "hidden_states": tensor}


@dataclass(frozen=True)
class Model:
    sample: Callable[[int, int], Inputs]
    settings: dict[str, Any] = field(default_factory=dict)  # those that the names above do not cover


def _blocks(down: str, up: str) -> dict[str, Any]:
    return {"down_block_types": tuple(down.split()), "up_block_types": tuple(up.split())}


MODELS = {
    "UNet1DModel": Model(
        _sound,
        _blocks("DownResnetBlock1D DownResnetBlock1D", "UpResnetBlock1D")
        | {"mid_block_type": "MidResTemporalBlock1D", "out_block_type": "OutConv1DBlock", "act_fn": "mish"}
        | {"time_embedding_type": "positional", "use_timestep_embedding": True, "layers_per_block": 0},
    ),
    "UNet2DModel": Model(_image, _blocks("DownBlock2D DownBlock2D", "UpBlock2D UpBlock2D") | {"mid_block_type": None}),
    "UNet2DConditionModel": Model(
        _image,
        _blocks("DownBlock2D", "UpBlock2D")
        | {"block_out_channels": (16,), "num_attention_heads": None, "attention_head_dim": HEADS},
    ),
    "AutoencoderKL": Model(_image, {"block_out_channels": (8,)}),
    "VQModel": Model(_image, {"block_out_channels": (8,), "num_vq_embeddings": 32, "mid_block_add_attention": False}),
    "AutoencoderTiny": Model(
        _image,
        {"encoder_block_out_channels": (8, 8), "decoder_block_out_channels": (8, 8)}
        | {"num_encoder_blocks": (1, 1), "num_decoder_blocks": (1, 1)},
    ),
    "AutoencoderDC": Model(
        _image,
        {"encoder_block_out_channels": (8, 16), "decoder_block_out_channels": (8, 16)}
        | {"encoder_layers_per_block": (1, 1), "decoder_layers_per_block": (1, 1)}
        | {"encoder_block_types": ("ResBlock", "EfficientViTBlock"), "encoder_qkv_multiscales": ((), (3,))},
    ),
    "AutoencoderOobleck": Model(
        _sound,
        {"encoder_hidden_size": 8, "decoder_channels": 8, "decoder_input_channels": 4, "audio_channels": CHANNELS}
        | {"downsampling_ratios": [2], "channel_multiples": [1]},
    ),
    "DiTTransformer2DModel": Model(_labelled_image),
    "PixArtTransformer2DModel": Model(_image),
    "SD3Transformer2DModel": Model(_image, {"num_layers": 2, "pos_embed_max_size": 8, "qk_norm": "rms_norm"}),
    "FluxTransformer2DModel": Model(_tokens, {"axes_dims_rope": (2, 2, 4)}),
    "SanaTransformer2DModel": Model(_image),
    "AuraFlowTransformer2DModel": Model(_image, {"pos_embed_max_size": 64}),
    "CogView4Transformer2DModel": Model(_image, {"condition_dim": 4, "rope_axes_dim": (16, 16)}),
    "PriorTransformer": Model(_embedding, {"num_embeddings": PROMPT}),
    "CogVideoXTransformer3DModel": Model(
        _frames_first, {"sample_width": 8, "sample_height": 8, "sample_frames": 9, "max_text_seq_length": PROMPT}
    ),
    "WanTransformer3DModel": Model(_video, {"rope_max_seq_len": 16}),
    "LTXVideoTransformer3DModel": Model(_tokens),
    "MochiTransformer3DModel": Model(_video, {"attention_head_dim": 8, "max_sequence_length": PROMPT}),
}


def cases() -> list[Case]:
    return [Case("diffusers", name, partial(_subject, name)) for name in MODELS]


def _subject(name: str) -> Subject:
    import diffusers

    kind, entry = getattr(diffusers, name), MODELS[name]
    small = {setting: _SMALL[setting] for setting in inspect.signature(kind).parameters if setting in _SMALL}
    model = kind(**small | entry.settings)
    accepted = inspect.signature(model.forward).parameters

    def inputs(batch: int, side: int) -> Inputs:
        offered = _conditions(batch) | entry.sample(batch, side)
        return {keyword: value for keyword, value in offered.items() if keyword in accepted}

    return Subject(model, inputs(batch=2, side=8), inputs(batch=3, side=12))


def _conditions(batch: int) -> Inputs:
    """All that a denoiser may be told beside its sample. The last prompt is padded."""
    present = torch.ones(batch, PROMPT, dtype=torch.long)
    present[-1, -2:] = 0
    sizes = {name: torch.randint(8, (batch, 2)) for name in ("original_size", "target_size", "crop_coords")}
    return sizes | {
        "timestep": torch.randint(1, 50, (batch,)),
        "encoder_hidden_states": torch.randn(batch, PROMPT, WIDTH),
        "encoder_attention_mask": present,
        "pooled_projections": torch.randn(batch, WIDTH),
    }
