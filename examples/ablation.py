"""Prints what inlining, fusion and buffer reuse are each worth, by switching them off in turn."""

import timeit

import torch
import torch.nn.functional as F

import refcompiler

VARIANTS = {
    "everything on": {},
    "no inlining": {"inlining": False},
    "no fusion": {"fusion": False},
    "neither": {"inlining": False, "fusion": False},
    "no buffer reuse": {"buffer_reuse": False},
}


def block(x: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
    x = F.layer_norm(x + F.gelu(x * gain), gain.shape)
    return (x - x.mean(0)).softmax(-1) * gain


args = torch.randn(1024, 768), torch.randn(768)
print(f"{'':16} {'launches':>8} {'MB moved':>9} {'ms':>7}")
for name, options in VARIANTS.items():
    report = refcompiler.explain(block, options=options)(*args)
    compiled = refcompiler.compile(block, options=options)
    torch.testing.assert_close(compiled(*args), block(*args))
    seconds = min(timeit.repeat(lambda compiled=compiled: compiled(*args), number=5, repeat=5)) / 5
    launches = sum(kernel.launches for kernel in report.kernels)
    print(f"{name:16} {launches:8} {report.bytes_moved / 1e6:9.1f} {seconds * 1e3:7.2f}")
