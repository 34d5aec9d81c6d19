"""Gives two ops lowerings of our own, for one compile: a formula for tanh, and a reduction for a custom op."""

import torch

import refcompiler
from refcompiler import extend

aten = torch.ops.aten


def tanh_by_exp(x: extend.Array) -> extend.Array:
    """`pointwise` has promoted x, and widened it to float32 if it was a half."""
    grown = extend.apply("expm1", x.min(20) * 2)
    return grown / (grown + 2)


@torch.library.custom_op("examples::spread", mutates_args=())
def spread(x: torch.Tensor, dim: int) -> torch.Tensor:
    return x.amax(dim) - x.amin(dim)


spread.register_fake(lambda x, dim: x.sum(dim))


def lower_spread(b, x: extend.Array, dim: int) -> extend.Array:
    """A lowering takes the builder and then the op's own arguments."""
    if not x.dtype.is_floating_point:
        raise extend.Unsupported("only floats are lowered")  # the op stays a library call, with this reason
    x, dims = x.widen(), [x.dim(dim)]
    return b.reduce("max", x, dims) - b.reduce("min", x, dims)


def contrast(x: torch.Tensor) -> torch.Tensor:
    return spread((x / 4).tanh(), -1) / 2


options = {"lowerings": {aten.tanh: extend.pointwise(tanh_by_exp), torch.ops.examples.spread: lower_spread}}
x = torch.randn(64, 1000)

for title, chosen in (("As it is", {}), ("With the lowerings", options)):
    report = refcompiler.explain(contrast, options=chosen)(x)
    print(
        f"{title}: {len(report.kernels)} kernel(s), and library calls to {[call.op for call in report.library_calls]}"
    )

found = refcompiler.verify(contrast, options=options)(x)
print(found)
assert found.ok and not report.library_calls
