"""Models of transformers. Each has its default configuration with every size made small."""

import inspect
from functools import partial
from typing import Any

import torch

from tools.architectures.case import Case, Inputs, Subject

VOCABULARY, WIDTH, HEADS, LAYERS, IMAGE_SIDE, MEL_BINS = 64, 32, 4, 2, 32, 8

# Each small value, and the names that configurations have for it.
_NAMES_OF_SIZES = [
    (VOCABULARY, "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size vocab_size_per_layer_input"),
    (WIDTH, "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size pooler_hidden_size output_hidden_size"),
    (48, "intermediate_size d_ff ffn_dim d_inner hidden_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size dff"),
    (16, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size projection_dim"),
    (LAYERS, "num_hidden_layers num_layers n_layer n_layers"),
    (1, "encoder_layers decoder_layers num_encoder_layers num_decoder_layers"),
    (HEADS, "num_attention_heads num_heads n_head n_heads attention_heads"),
    (HEADS, "encoder_attention_heads decoder_attention_heads"),
    (2, "num_key_value_heads num_experts_per_tok"),
    (WIDTH // HEADS, "head_dim d_kv d_head"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts rotary_dim"),
    (64, "max_position_embeddings n_positions max_seq_len"),
    (5, "sliding_window"),
    (IMAGE_SIDE, "image_size"),
    (8, "patch_size"),
    (MEL_BINS, "num_mel_bins"),
    (1, "pad_token_id"),
    (2, "bos_token_id decoder_start_token_id"),
    (3, "eos_token_id"),
]
_SMALL = {name: value for value, names in _NAMES_OF_SIZES for name in names.split()}

_STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
_WINDOWS = {"embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4, "patch_size": 4}
_WAVEFORM = {
    "conv_dim": [8, 8],
    "conv_stride": [4, 2],
    "conv_kernel": [6, 3],
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
    "apply_spec_augment": False,  # it draws from NumPy's generator
}
_LATENT_ATTENTION = {
    "kv_lora_rank": 8,
    "q_lora_rank": 8,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 4,
    "v_head_dim": 6,
    "num_key_value_heads": HEADS,
}
_ONE_GROUP = {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}

# Each class, with the settings that the names above do not cover.
MODELS: dict[str, dict[str, Any]] = {
    # Decoders
    "LlamaForCausalLM": {},
    "GPT2LMHeadModel": {},
    "OpenAIGPTLMHeadModel": {},
    "GPTJForCausalLM": {},
    "GPTNeoForCausalLM": {"attention_types": [[["global", "local"], 1]], "window_size": 4},
    "GPTNeoXForCausalLM": {},
    "CTRLLMHeadModel": {},
    "OPTForCausalLM": {"word_embed_proj_dim": 16},
    "BloomForCausalLM": {},
    "FalconForCausalLM": {},
    "MptForCausalLM": {},
    "XGLMForCausalLM": {},
    "MistralForCausalLM": {},
    "Qwen3ForCausalLM": {},
    "Gemma2ForCausalLM": {},
    "PhiForCausalLM": {},
    "CohereForCausalLM": {"use_qk_norm": True},
    "NemotronForCausalLM": {},
    "Glm4ForCausalLM": {},
    "DiffLlamaForCausalLM": {},
    "BitNetForCausalLM": {},
    "ApertusForCausalLM": {},
    "Lfm2ForCausalLM": {"layer_types": ["conv", "full_attention"]},
    # Mixtures of experts
    "MixtralForCausalLM": {},
    "Qwen2MoeForCausalLM": {},
    "GraniteMoeForCausalLM": {},
    "GptOssForCausalLM": {},
    "DeepseekV3ForCausalLM": _LATENT_ATTENTION | _ONE_GROUP,
    "Llama4ForCausalLM": {"intermediate_size_mlp": 48, "attention_chunk_size": 4},
    # Recurrences
    "MambaForCausalLM": {"state_size": 4, "num_hidden_layers": 1},
    "Mamba2ForCausalLM": {"state_size": 4, "n_groups": 2, "head_dim": 16, "chunk_size": 4, "num_hidden_layers": 1},
    "RwkvForCausalLM": {"attention_hidden_size": WIDTH},
    "RecurrentGemmaForCausalLM": {"lru_width": WIDTH, "block_types": ["recurrent", "attention"]},
    # Encoders
    "BertForMaskedLM": {},
    "AlbertForMaskedLM": {},
    "DebertaForMaskedLM": {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]},
    "DebertaV2ForMaskedLM": {"relative_attention": True, "pos_att_type": ["c2p", "p2c"], "position_buckets": 4},
    "MPNetForMaskedLM": {},
    "ModernBertForMaskedLM": {"local_attention": 4},
    "MobileBertForMaskedLM": {"intra_bottleneck_size": 16, "num_feedforward_networks": 2, "embedding_size": 16},
    "SqueezeBertForMaskedLM": {},
    "ConvBertForMaskedLM": {},
    "RoFormerForMaskedLM": {},
    "FNetForMaskedLM": {},
    "NystromformerForMaskedLM": {},
    "YosoForMaskedLM": {},
    "EsmForMaskedLM": {"position_embedding_type": "rotary"},
    "XLMWithLMHeadModel": {},
    "XLNetLMHeadModel": {},
    "FunnelForMaskedLM": {"block_sizes": [1, 1]},
    "BigBirdForMaskedLM": {"attention_type": "original_full"},
    "LongformerForMaskedLM": {"attention_window": 4, "num_hidden_layers": 1},
    "IBertForMaskedLM": {},
    # Encoders with decoders
    "T5ForConditionalGeneration": {"num_layers": 1},
    "LongT5ForConditionalGeneration": {"num_layers": 1, "local_radius": 3},
    "BartForConditionalGeneration": {},
    "M2M100ForConditionalGeneration": {},
    "PegasusXForConditionalGeneration": {"block_size": 4, "num_global_tokens": 2},
    "FSMTForConditionalGeneration": {},
    # Images
    "ViTForImageClassification": {},
    "BeitForImageClassification": {"use_relative_position_bias": True},
    "Dinov2ForImageClassification": {},
    "DINOv3ViTModel": {},
    "ViTMAEModel": {},
    "YolosForObjectDetection": {"image_size": [32, 48], "num_detection_tokens": 4},
    "SwinForImageClassification": _WINDOWS,
    "Swinv2ForImageClassification": _WINDOWS,
    "ResNetForImageClassification": _STAGES,
    "RegNetForImageClassification": _STAGES | {"groups_width": 4},
    "BitForImageClassification": _STAGES | {"hidden_sizes": [32, 64], "num_groups": 2},
    "ConvNextV2ForImageClassification": _STAGES | {"num_stages": 2, "patch_size": 4},
    "PoolFormerForImageClassification": _STAGES | {"num_encoder_blocks": 2},
    "SegformerForSemanticSegmentation": _STAGES | {"num_encoder_blocks": 2, "decoder_hidden_size": 8},
    "GLPNForDepthEstimation": _STAGES | {"num_encoder_blocks": 2, "decoder_hidden_size": 8},
    # Sound
    "Wav2Vec2Model": _WAVEFORM,
    "WavLMModel": _WAVEFORM,
    "Wav2Vec2ConformerModel": _WAVEFORM | {"conv_depthwise_kernel_size": 3, "num_hidden_layers": 1},
    "SEWModel": _WAVEFORM,
    "WhisperForConditionalGeneration": {"max_source_positions": 10},
    "MoonshineForConditionalGeneration": {"encoder_num_hidden_layers": 1, "decoder_num_hidden_layers": 1},
    # Text with images
    "CLIPModel": {},
    "SiglipModel": {},
}


def cases() -> list[Case]:
    return [Case("transformers", name, partial(_subject, name)) for name in MODELS]


def _subject(name: str) -> Subject:
    import transformers

    transformers.logging.set_verbosity_error()
    kind = getattr(transformers, name)
    config = kind.config_class(**_small_settings(kind.config_class()) | MODELS[name])
    model = kind(config)
    # Left unset, transformers logs a warning from inside the forward pass, which Dynamo cannot trace.
    model.loss_type = getattr(model, "loss_type", None) or "ForCausalLM"
    return Subject(model, _inputs(model, batch=2, length=8), _inputs(model, batch=3, length=12))


def _small_settings(default: Any) -> dict[str, Any]:
    """What to change in a configuration, and in those inside it, for a small model with no dropout."""
    settings: dict[str, Any] = {}
    for name, value in default.to_dict().items():
        if name in default.sub_configs and isinstance(value, dict):
            settings[name] = _small_settings(getattr(default, name))
        elif name in _SMALL and (isinstance(value, int) or (value is None and name != "sliding_window")):
            settings[name] = _SMALL[name]
        elif "drop" in name and isinstance(value, float):
            settings[name] = 0.0
    return settings


def _inputs(model: Any, batch: int, length: int) -> Inputs:
    """Those that the model's `forward` names. The last sentence is padded."""
    accepted = inspect.signature(model.forward).parameters
    tokens = torch.randint(4, VOCABULARY, (batch, length))
    present = torch.ones_like(tokens)
    present[-1, -3:] = 0
    # A model with a table of positions takes images of one size only.
    side = IMAGE_SIDE if hasattr(model.config, "image_size") or "input_ids" in accepted else 4 * length
    offered = {
        "input_ids": tokens,
        "decoder_input_ids": torch.randint(4, VOCABULARY, (batch, length - 2)),
        "pixel_values": torch.randn(batch, 3, side, side),
        "input_values": torch.randn(batch, 200 * length if "decoder_input_ids" in accepted else 16 * length),
        "input_features": torch.randn(batch, MEL_BINS, 20),
    }
    if "input_ids" in accepted:
        offered["attention_mask"] = present
    if "decoder_input_ids" in accepted:
        offered["labels"] = offered["decoder_input_ids"].roll(-1, 1)
    elif "input_ids" in accepted:
        offered["labels"] = tokens.masked_fill(present == 0, -100)
    return {name: value for name, value in offered.items() if name in accepted}
