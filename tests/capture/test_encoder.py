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
