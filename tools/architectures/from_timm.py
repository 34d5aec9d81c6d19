"""Image models of timm, each made from its family's class with a few narrow blocks."""

import importlib
import inspect
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from tools.architectures.case import Case, Subject

CLASSES = 5


@dataclass(frozen=True)
class Named:
    """A setting that is a class within `timm.models`. The catalogue can be listed where timm is not installed."""

    path: str


@dataclass(frozen=True)
class Family:
    kind: str  # a class, or a function that returns a model, within `timm.models`
    settings: dict[str, Any]
    side: int = 32  # of the first images
    resizes: bool = True  # whether it takes images of another size too


def _fixed_size(kind: str, side: int = 32, **settings: Any) -> Family:
    return Family(kind, settings | {"img_size": side}, side, resizes=False)


def _any_size(kind: str, side: int = 32, **settings: Any) -> Family:
    return Family(kind, settings, side)


def _residual(block: str, **settings: Any) -> Family:
    return Family("resnet.ResNet", settings | {"block": Named(block), "layers": (1, 1, 0, 0), "channels": (16,) * 4})


_TOKENS = {"patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2}
_MIXER = {"patch_size": 8, "embed_dim": 16, "num_blocks": 2}

MODELS = {
    # Convolutional networks. timm has tiny forms of some, for its own tests.
    "EfficientNet": _any_size("efficientnet.test_efficientnet", 64),
    "EfficientNet-EvoNorm": _any_size("efficientnet.test_efficientnet_evos", 64),
    "NFNet": _any_size("nfnet.test_nfnet", 64),
    "ECA-ResNet-D": _residual(
        "resnet.Bottleneck", stem_type="deep", stem_width=8, avg_down=True, block_args={"attn_layer": "eca"}
    ),
    "BlurPool-ResNet": _residual("resnet.BasicBlock", aa_layer=Named("resnet.BlurPool2d")),
    "Res2Net": _residual("res2net.Bottle2neck", base_width=16),
    "ResNeSt": _residual("resnest.ResNestBottleneck", block_args={"radix": 2, "avd": True}),
    "SKNet": _residual("sknet.SelectiveKernelBasic"),
    "ConvNeXt": _any_size("convnext.ConvNeXt", 64, depths=(1, 1, 0, 0), dims=(8, 16, 16, 16)),
    "ConvMixer": _any_size("convmixer.ConvMixer", dim=16, depth=2, kernel_size=5, patch_size=4),
    "DenseNet": _any_size("densenet.DenseNet", growth_rate=4, block_config=(2, 2)),
    "VGG": _any_size("vgg.VGG", cfg=[8, "M", 16, "M"], mlp_ratio=0.01, norm_layer=nn.BatchNorm2d),
    "DPN": _any_size("dpn.DPN", 64, k_sec=(1, 1, 1, 1), inc_sec=(2, 2, 2, 2), k_r=4, groups=2, small=True),
    "GhostNet": _any_size("ghostnet.GhostNet", cfgs=[[[3, 16, 16, 0, 1]], [[5, 24, 24, 0.25, 2]]], version="v2"),
    "InceptionNeXt": _any_size("inception_next.MetaNeXt", depths=(1, 1), dims=(16, 24)),
    "FasterNet": _any_size("fasternet.FasterNet", embed_dim=8, depths=(1, 1), feature_dim=16, drop_path_rate=0.0),
    "StarNet": _any_size("starnet.StarNet", base_dim=8, depths=[1, 1]),
    "RepViT": _any_size("repvit.RepVit", embed_dim=(16, 32), depth=(1, 0)),
    "MambaOut": _any_size("mambaout.MambaOut", depths=(1, 1), dims=(12, 24)),
    "FocalNet": _any_size("focalnet.FocalNet", embed_dim=8, depths=(1, 1), focal_levels=(2, 2), drop_path_rate=0.0),
    # Transformers, and their relatives without attention
    "DeiT": _fixed_size("deit.VisionTransformerDistilled", **_TOKENS),
    "ViT-RelPos": _fixed_size("vision_transformer_relpos.VisionTransformerRelPos", **_TOKENS),
    "ViT-SAM": _fixed_size(
        "vision_transformer_sam.VisionTransformerSAM",
        **_TOKENS,
        use_rel_pos=True,
        window_size=3,
        global_attn_indexes=(1,),
        neck_chans=8,
    ),
    "NaFlexViT": _any_size("naflexvit.NaFlexVit", **_TOKENS, pos_embed_grid_size=(3, 3), global_pool="map"),
    "EVA-02": _fixed_size("eva.Eva", **_TOKENS, use_rot_pos_emb=True, swiglu_mlp=True, qkv_fused=False),
    "CaiT": _fixed_size("cait.Cait", **_TOKENS | {"depth": 1}, depth_token_only=1),
    "ConViT": _fixed_size("convit.ConVit", **_TOKENS | {"embed_dim": 8, "num_heads": 4}, local_up_to_layer=1),
    "XCiT": _any_size("xcit.Xcit", **_TOKENS | {"depth": 1}, cls_attn_layers=1),
    "TNT": _fixed_size("tnt.TNT", patch_size=8, embed_dim=24, inner_dim=8, depth=1),
    "PiT": _fixed_size(
        "pit.PoolingVisionTransformer", patch_size=8, stride=4, base_dims=(8, 8), depth=(1, 1), heads=(1, 2)
    ),
    "CrossViT": _fixed_size(
        "crossvit.CrossVit", img_scale=(1.0, 0.75), patch_size=(8, 12), embed_dim=(12, 24), depth=((1, 1, 0),)
    ),
    "MLP-Mixer": _fixed_size("mlp_mixer.MlpMixer", **_MIXER),
    "ResMLP": _fixed_size(
        "mlp_mixer.MlpMixer",
        **_MIXER,
        block_layer=Named("mlp_mixer.ResBlock"),
        norm_layer=Named("mlp_mixer.Affine"),
        mlp_ratio=2,
    ),
    "gMLP": _fixed_size(
        "mlp_mixer.MlpMixer",
        **_MIXER,
        block_layer=Named("mlp_mixer.SpatialGatingBlock"),
        mlp_layer=Named("mlp_mixer.GatedMlp"),
        mlp_ratio=2,
    ),
    "Sequencer": _any_size(
        "sequencer.Sequencer2d", 16, layers=(1,), patch_sizes=(4,), embed_dims=(8,), hidden_sizes=(4,), mlp_ratios=(2,)
    ),
    # Hierarchies of attention, most of them with convolutions
    "PVTv2": _any_size(
        "pvt_v2.PyramidVisionTransformerV2", depths=(1, 1), embed_dims=(8, 16), num_heads=(1, 2), sr_ratios=(2, 1)
    ),
    "Twins": _any_size(
        "twins.Twins", embed_dims=(16,), num_heads=(2,), mlp_ratios=(2,), depths=(2,), sr_ratios=(2,), wss=(3,)
    ),
    "DaViT": _any_size("davit.DaVit", depths=(1,), embed_dims=(16,), num_heads=(2,), window_size=3),
    "NesT": _fixed_size(
        "nest.Nest", num_levels=2, embed_dims=(8, 16), num_heads=(1, 2), depths=(1, 1), drop_path_rate=0.0
    ),
    "Hiera": Family(
        "hiera.Hiera",
        {"img_size": (32, 32), "embed_dim": 8, "stages": (1, 1), "q_pool": 1, "mask_unit_size": (4, 4)},
        resizes=False,
    ),
    "GCViT": _fixed_size(
        "gcvit.GlobalContextVit", embed_dim=8, depths=(2,), num_heads=(2,), window_ratio=(8,), window_size=None
    ),
    "LeViT": _fixed_size("levit.Levit", 64, embed_dim=(16, 32), key_dim=4, depth=(1, 0), num_heads=(2, 2)),
    "TinyViT": _any_size(
        "tiny_vit.TinyVit", embed_dims=(8, 16), depths=(0, 1), num_heads=(1, 2), window_sizes=(3, 3), drop_path_rate=0.0
    ),
    "EfficientViT": _any_size(
        "efficientvit_mit.EfficientVit", widths=(8, 8, 8, 16), depths=(0, 1, 1, 1), head_dim=8, head_widths=(16, 16)
    ),
    "SHViT": _any_size("shvit.SHViT", 64, embed_dim=(16,), partial_dim=(4,), qk_dim=(4,), depth=(1,), types=("s",)),
    "SwiftFormer": _any_size("swiftformer.SwiftFormer", layers=[2], embed_dims=[16], downsamples=[False]),
    "EdgeNeXt": _any_size(
        "edgenext.EdgeNeXt",
        64,
        dims=(8, 16, 16, 16),
        depths=(0, 1, 0, 0),
        global_block_counts=(0, 1, 0, 0),
        heads=(2,) * 4,
    ),
    "VOLO": _fixed_size(
        "volo.VOLO",
        layers=(1, 1),
        stem_hidden_dim=8,
        embed_dims=(8, 16),
        num_heads=(2, 2),
        post_layers=("ca",),
        use_aux_head=True,
    ),
    "Visformer": _fixed_size(
        "visformer.Visformer",
        64,
        init_channels=8,
        embed_dim=16,
        depth=(1, 1, 0),
        num_heads=2,
        attn_stage="011",
        spatial_conv="100",
    ),
}


def cases() -> list[Case]:
    return [Case("timm", name, partial(_subject, family)) for name, family in MODELS.items()]


def _subject(family: Family) -> Subject:
    settings = {
        name: _look_up(value.path) if isinstance(value, Named) else value for name, value in family.settings.items()
    }
    model = _look_up(family.kind)(num_classes=CLASSES, **settings)
    keyword = next(iter(inspect.signature(model.forward).parameters))
    side = family.side
    height, width = (side * 3 // 2, side * 2) if family.resizes else (side, side)
    return Subject(model, {keyword: torch.randn(4, 3, side, side)}, {keyword: torch.randn(5, 3, height, width)})


def _look_up(path: str) -> Any:
    module, _, name = path.partition(".")
    return getattr(importlib.import_module(f"timm.models.{module}"), name)
