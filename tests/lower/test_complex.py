"""Complex arithmetic runs as pairs of reals: eager's values, gradients and aliasing, with only views left as calls."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import refcompiler
from tests.harness import CPU, Counted, leaf

VIEWS = {"view_as_real", "view_as_complex", "_conj"}
EDGES = [0.0, -0.0, 1.0, -2.5, 1e-30, 1e25, 88.9, math.inf, -math.inf, math.nan]


def calls(report):
    return {call.op.split(".")[1] for call in report.library_calls}


def numbers(*shape, dtype=torch.complex64):
    return torch.randn(shape, dtype=dtype)


def arithmetic(z, w):
    sums = [z + w, z - w, torch.add(z, w, alpha=2 - 1j), 1j - z, -z]
    products = [z * w, z * w.conj(), z * w.real, z * (2 + 1j), z / w, z / 3, z.reciprocal(), z**2]
    return *sums, *products, z.abs(), z.angle(), z.exp(), z == w, z != 0


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_arithmetic(one_target, dtype):
    report = one_target.check(arithmetic, numbers(5, 37, dtype=dtype).T, numbers(5, dtype=dtype), fullgraph=True)
    assert calls(report) <= VIEWS


def test_special_values():
    edges = torch.tensor([complex(*pair) for pair in itertools.product(EDGES, EDGES)])
    z, w = torch.cartesian_prod(torch.arange(len(edges)), torch.arange(0, len(edges), 3)).T
    z, w = edges[z], edges[w]
    for got, want in zip(refcompiler.compile(arithmetic)(z, w), arithmetic(z, w), strict=True):
        got, want = (torch.view_as_real(x) if x.is_complex() else x for x in (got, want))
        torch.testing.assert_close(got, want, equal_nan=True)


def test_moves_and_sums(one_target):
    def fn(z, x, rows):
        made = [torch.complex(x, x * 2), torch.polar(x, x + 1), x.to(z.dtype), z.to(torch.complex128), z.sgn()]
        moved = [torch.cat([z, x]), z.flip(0), z[rows], F.pad(z, (1, 2), value=3), torch.where(x > 0, z, x), z.tril()]
        return *made, *moved, z.sum(0), z.mean(), z.cumsum(1), z.mT[1:] * 2, z.masked_fill(x > 0, 1j)

    assert calls(one_target.check(fn, numbers(6, 19), torch.randn(6, 19), torch.tensor([4, -1]))) <= VIEWS


def test_gradients(one_target):
    def fn(z, w, x):
        return (z * w.conj() + x).abs(), torch.polar(x, x) / w, z.exp().imag

    one_target.check(fn, numbers(3, 21).requires_grad_(), numbers(21).requires_grad_(), leaf(3, 21), fullgraph=True)


def rotate(x, turns):
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * turns[:, None]).flatten(-2).type_as(x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_rotary_embedding_is_one_kernel(target, dtype):
    report = target.check(rotate, torch.randn(2, 9, 3, 64).to(dtype), numbers(9, 32))
    assert len(report.kernels) == 1 and calls(report) == {"view_as_real"}


def test_symbolic_sizes():
    counted = Counted(CPU, rotate, dynamic=True)
    for length, width in ((9, 20), (5, 33)):
        counted.check(leaf(2, length, 3, 2 * width), numbers(length, width))
    assert counted.graphs == ["forward", "backward"]


def test_views_of_a_result_share_its_memory(one_target):
    def fn(z, x):
        product = z * z
        x.mul_(2)
        return product, product.imag, product.conj(), torch.view_as_complex(x) * z, torch.fft.fft(product) * z

    one_target.check(fn, numbers(4, 5), torch.randn(4, 5, 2))


def test_verify_finds_nothing():
    assert refcompiler.verify(arithmetic)(numbers(7), numbers(7)).ok
