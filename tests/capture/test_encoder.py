"""In inference, the encoder's padded positions hold what eager's do."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import refcompiler

AT_THE_END = torch.arange(5) >= torch.tensor([[5], [2], [3]])


def encoder(**settings):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 16, batch_first=True), 3, **settings).eval()


def with_a_final_norm():
    net = encoder(norm=nn.LayerNorm(16))
    nn.init.normal_(net.norm.bias)
    return net


@pytest.mark.parametrize("make", [encoder, with_a_final_norm, lambda: encoder(enable_nested_tensor=False)])
@torch.no_grad()
def test_they_are_zeros_only_where_eager_packs_the_sequences(make):
    net, x = make(), torch.randn(3, 5, 16)
    compiled = refcompiler.compile(net, fullgraph=True)
    for padding in AT_THE_END, AT_THE_END.flip(1):
        want = net.forward(x, src_key_padding_mask=padding)
        assert_close(compiled(x, src_key_padding_mask=padding), want, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_under_torch_compile_with_symbolic_sizes_and_two_calls():
    net, x = encoder(), torch.randn(3, 5, 16)

    def pooled(x, padding):
        return net(net(x, src_key_padding_mask=padding) + 1, src_key_padding_mask=padding).sum(1)

    compiled = torch.compile(pooled, backend="refcompiler", dynamic=True)
    assert_close(compiled(x, AT_THE_END), pooled(x, AT_THE_END), rtol=1e-4, atol=1e-4)


class Shifted(nn.TransformerEncoderLayer):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs).relu() * 2


def hook_the_last_layer(net):
    net.layers[-1].register_forward_hook(lambda module, inputs, result: result * 2)


def hook_a_part_of_every_layer(net):
    for layer in net.layers:
        layer.linear1.register_forward_pre_hook(lambda module, inputs: None)


def give_the_last_layer_its_own_forward(net):
    net.layers[-1] = Shifted(16, 2, 16, batch_first=True).eval()


def share_one_hooked_layer(net):
    hook_the_last_layer(net)
    net.layers = nn.ModuleList([net.layers[-1]] * 3)


def break_the_graph_in_a_layer(net):
    net.layers[1].register_forward_hook(lambda *_: torch._dynamo.graph_break())


def break_the_graph_after_the_layers(net):
    net.norm = nn.LayerNorm(16)
    net.norm.register_forward_hook(lambda *_: torch._dynamo.graph_break())


@pytest.mark.parametrize(
    "change",
    [
        hook_the_last_layer,
        hook_a_part_of_every_layer,
        give_the_last_layer_its_own_forward,
        share_one_hooked_layer,
        break_the_graph_in_a_layer,
        break_the_graph_after_the_layers,
    ],
)
@torch.no_grad()
def test_layers_that_are_not_one_fused_node(change):
    net, x = encoder(), torch.randn(3, 5, 16)
    change(net)
    compiled = refcompiler.compile(net)
    for padding in AT_THE_END, AT_THE_END.flip(1):
        assert_close(compiled(x, src_key_padding_mask=padding), net(x, None, padding), rtol=1e-4, atol=1e-4)


def test_hooked_layers_keep_their_values_where_eager_does_not_pack():
    def uses(x, padding):
        with_gradients = net(x, src_key_padding_mask=padding)
        with torch.no_grad():
            with_two_masks = net(x, torch.eye(5, dtype=torch.bool).roll(1, 0), padding, is_causal=False)
            on_its_own = net.layers[-1](x, src_key_padding_mask=padding)
            return with_gradients, with_two_masks, on_its_own, net(x, src_key_padding_mask=padding)

    net, x = encoder(), torch.randn(3, 5, 16)
    hook_a_part_of_every_layer(net)
    assert_close(refcompiler.compile(uses, fullgraph=True)(x, AT_THE_END), uses(x, AT_THE_END), rtol=1e-4, atol=1e-4)
