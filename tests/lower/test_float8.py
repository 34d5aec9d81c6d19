"""Conversions to and from float8 are generated, and give eager's bits."""

import functools

import pytest
import torch

from tests.harness import Target
from tools import cubins

FORMATS = [torch.float8_e4m3fn, torch.float8_e5m2]


def edges(dtype):
    """Each number of the format and each tie between two, with their neighbours in float32."""
    numbers = torch.arange(256, dtype=torch.uint8).view(dtype).float()
    largest = torch.finfo(dtype).max
    beyond = torch.tensor([1.03125, 1 + 1 / 28, 1 + 1 / 14, 1.125, 2, 1e30, torch.inf]) * largest
    points = torch.cat([numbers, (numbers[1:] + numbers[:-1]) / 2, beyond, -beyond, torch.tensor([1e-40, -1e-40])])
    return torch.cat([points, *(points.nextafter(torch.tensor(end)) for end in (-torch.inf, torch.inf))])


@pytest.mark.parametrize("dtype", FORMATS)
def test_conversions_give_eagers_bits(one_target, dtype):
    other = FORMATS[1 - FORMATS.index(dtype)]

    def fn(x, codes):
        narrow = x.to(dtype), x.double().to(dtype), x.bfloat16().to(dtype), codes.T.contiguous(), codes.to(other)
        return *narrow, codes.float(), codes.half(), x.to(dtype).bfloat16()

    inputs = edges(dtype), torch.arange(256, dtype=torch.uint8).view(dtype).reshape(16, 16)
    inputs = [x.to(one_target.tensors) for x in inputs]
    report = one_target.explain(fn)(*inputs)
    assert not report.library_calls
    for got, want in zip(report.result, fn(*inputs), strict=True):
        is_number = ~want.float().isnan()
        assert got.dtype == want.dtype and got.float().isnan().equal(~is_number)
        assert got.float().view(torch.int32)[is_number].equal(want.float().view(torch.int32)[is_number])


def quantize(x):
    scale = x.abs().amax(-1, keepdim=True).float() / 448
    return (x / scale).to(torch.float8_e4m3fn), scale


def test_scaling_by_rows_is_one_kernel(one_target):
    x = torch.randn(9, 70, device=one_target.tensors).bfloat16()
    report = one_target.explain(quantize)(x)
    assert (len(report.kernels), report.library_calls) == (1, [])
    assert report.result[0].view(torch.uint8).equal(quantize(x)[0].view(torch.uint8))


def test_other_ops_on_it_are_the_librarys(one_target):
    x = torch.randn(4, 6, device=one_target.tensors).to(FORMATS[0])
    report = one_target.explain(lambda x: torch.cat([x, x]).float())(x)
    assert len(report.library_calls) == 1 and report.result.equal(torch.cat([x, x]).float())


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("has_instructions", [False, True])
def test_a_gpus_two_ways_to_convert_give_the_same_bytes(dtype, has_instructions, monkeypatch):
    compat = pytest.importorskip("refcompiler.backends.triton.compat")
    gpu = compat.GPUTarget("cuda", 90 if has_instructions else 80, 32)
    monkeypatch.setattr(compat, "constants", functools.partial(compat.constants, target=gpu))
    largest, x = torch.finfo(dtype).max, edges(dtype)

    def fn(x, numbers):
        return x.to(dtype), (numbers * 2).to(dtype), numbers.clamp(-largest, largest).to(dtype)

    got = Target("cuda", True).compile(fn)(x, numbers := x[~x.isnan()])
    assert [y.view(torch.uint8).tolist() for y in got] == [y.view(torch.uint8).tolist() for y in fn(x, numbers)]


def test_it_builds_with_the_gpus_conversion_where_there_is_one():
    pytest.importorskip("triton")
    (kernel,) = Target("cuda", True).explain(quantize)(torch.randn(64, 1024).bfloat16()).kernels
    without, with_it = (cubins.build(kernel.source, architecture) for architecture in (80, 90))
    assert without.problems == with_it.problems == []
    assert "cvt.rn.satfinite.e4m3x2.f32" in with_it.ptx and "e4m3x2" not in without.ptx
