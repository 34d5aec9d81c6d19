"""Draws an architecture of timm or transformers from a seed, with random weights, as the text of a Python file.

Even seeds give convolutional networks. Each pool is dealt in one fixed, shuffled order, so that a run of seeds repeats
no architecture until its pool is spent: the seeds that were tuned on share none with those that follow them.
"""

import random
from collections.abc import Sequence

from benchmarks.unseen.programs import Drawn

# One small member of each family. The models of the other suites are left out, since they have been tuned on.
CONVOLUTIONAL = """
convmixer_1024_20_ks9_p14 convnext_atto convnextv2_femto cs3darknet_focus_s cspnext_tiny densenet121 dla34 dla46x_c
dpn68 eca_nfnet_l0 eca_resnext26ts ecaresnet26t efficientnet_b0 efficientnet_es ese_vovnet19b_dw fasternet_t0 fbnetc_100
focalnet_tiny_srf gcresnext26ts gernet_s ghostnet_100 hardcorenas_a hgnetv2_b0 inception_next_atto inception_v3
lcnet_100 legacy_seresnet18 legacy_xception mambaout_femto mixnet_s mnasnet_100 mobilenetv3_large_100
mobilenetv4_conv_small mobileone_s1 nf_regnet_b1 rdnet_tiny regnetx_004 regnety_004 regnetz_b16 repghostnet_100
repvgg_a0 repvit_m0_9 res2net50_48w_2s resnest14d resnetv2_18 rexnet_100 selecsls42b skresnet18 starnet_s1
tf_efficientnetv2_b0 tinynet_c tresnet_m vgg11_bn xception41
""".split()  # noqa: SIM905
VISION_TRANSFORMERS = """
botnet26t_256 cait_xxs24_224 coat_lite_tiny coatnet_nano_rw_224 convit_tiny crossvit_9_240 davit_tiny
deit_tiny_distilled_patch16_224 edgenext_xx_small efficientformer_l1 efficientvit_b0 eva02_tiny_patch14_224 gcvit_xxtiny
gmlp_ti16_224 hiera_tiny_224 levit_128s mobilevit_xxs mvitv2_tiny nest_tiny_jx pit_ti_224 poolformer_s12 pvt_v2_b0
resmlp_12_224 shvit_s1 swiftformer_xs swin_tiny_patch4_window7_224 tiny_vit_5m_224 twins_svt_small visformer_tiny
xcit_nano_12_p16_224
""".split()  # noqa: SIM905
DECODERS = """
bloom cohere falcon gemma gemma2 glm gpt_bigcode gpt_neox granite granitemoe mistral mpt nemotron olmo2 opt persimmon
phi phi3 qwen3 stablelm starcoder2 xglm
""".split()  # noqa: SIM905
ENCODERS = "albert convbert deberta-v2 electra ernie megatron-bert mpnet nystromformer roberta roformer".split()  # noqa: SIM905

_IMAGE_MODEL = '''"""The architecture that the benchmark draws from seed {seed}."""

import timm
import torch

NAME, BATCH = "{name}", {batch}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network = timm.create_model(NAME)
        # Many a block starts with a scale of zero, which would hide a fault in all that it multiplies.
        for parameter in self.network.parameters():
            if not parameter.any():
                torch.nn.init.normal_(parameter, std=0.1)
        # With the statistics that a batch norm starts with, values die away from layer to layer.
        torch.optim.swa_utils.update_bn([torch.randn(4, *image_size())], self.network)

    def forward(self, images):
        return self.network(images)


def image_size():
    return timm.get_pretrained_cfg(NAME).input_size


def get_init_inputs():
    return []


def get_inputs():
    return [torch.randn(BATCH, *image_size())]
'''

_TEXT_MODEL = '''"""The architecture that the benchmark draws from seed {seed}."""

import torch
import transformers

NAME, BATCH, LENGTH, WIDTH, LAYERS, VOCABULARY = "{name}", {batch}, {length}, {width}, {layers}, 8192
SETTINGS = dict(
    vocab_size=VOCABULARY,
    hidden_size=WIDTH,
    embedding_size=WIDTH,
    word_embed_proj_dim=WIDTH,
    intermediate_size=3 * WIDTH,
    ffn_dim=3 * WIDTH,
    num_hidden_layers=LAYERS,
    num_attention_heads=WIDTH // 64,
    num_key_value_heads=WIDTH // 128,
    head_dim=64,
    pad_token_id=0,
    use_cache=False,
)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        default = transformers.AutoConfig.for_model(NAME)
        given = default.to_dict()
        known = {{*given, *default.attribute_map}}
        settings = {{name: value for name, value in SETTINGS.items() if name in known}}
        settings |= {{name: 0.0 for name, value in given.items() if "drop" in name and isinstance(value, float)}}
        self.network = transformers.{head}.from_config(type(default)(**settings))

    def forward(self, tokens):
        return self.network(input_ids=tokens).logits


def get_init_inputs():
    return []


def get_inputs():
    return [torch.randint(4, VOCABULARY, (BATCH, LENGTH))]
'''


def draw_architecture(seed: int) -> Drawn:
    draw = random.Random(f"architecture {seed}")
    if seed % 4 == 3:
        name = _dealt([*DECODERS, *ENCODERS], seed // 4)
        text = _TEXT_MODEL.format(
            seed=seed,
            name=name,
            head="AutoModelForCausalLM" if name in DECODERS else "AutoModelForMaskedLM",
            batch=draw.choice((1, 2, 2, 3)),
            length=draw.choice((64, 77, 128, 128, 200, 256)),
            width=draw.choice((256, 384, 512, 768)),
            layers=draw.choice((2, 3, 4)),
        )
        return Drawn(f"{seed:04}_text_{name}", text)
    if seed % 4 == 1:
        kind, name = "vision", _dealt(VISION_TRANSFORMERS, seed // 4)
    else:
        kind, name = "convolutional", _dealt(CONVOLUTIONAL, seed // 2)
    # A batch norm after the last pooling cannot train on one image.
    text = _IMAGE_MODEL.format(seed=seed, name=name, batch=draw.choice((2, 2, 3, 4)))
    return Drawn(f"{seed:04}_{kind}_{name}", text)


def _dealt(pool: Sequence[str], turn: int) -> str:
    return random.Random("deck").sample(pool, len(pool))[turn % len(pool)]
