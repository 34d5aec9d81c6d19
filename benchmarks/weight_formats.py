"""Times products of a few rows with quantized weights in each packing, under both numerics, beside reading the weights.

Each flag takes several values, and every combination runs. The weights come from memory, as in decoding.
"""

import argparse
import itertools
import statistics
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import refcompiler
from benchmarks import machine
from benchmarks.tables import aligned
from benchmarks.timing import interleave

HOST = torch.device("cpu")
WEIGHTS = 1 << 27  # in all the matrices of one sample
WEIGHTS_IN_A_CALL = 1 << 25  # so that the cost of the call is small beside them


class Format(NamedTuple):
    """`multiply` takes the activations, and then the tensors."""

    multiply: Callable[..., Tensor]
    tensors: tuple[Tensor, ...]


def formats(
    columns: int, depth: int, group: int, dtype: torch.dtype = torch.bfloat16
) -> dict[str, Callable[[], Format]]:
    """Each makes a matrix of random weights."""
    groups = depth // group

    def unsigned(*shape: int) -> Tensor:
        return torch.randint(256, shape, dtype=torch.uint8)

    def signed(*shape: int) -> Tensor:
        return unsigned(*shape).view(torch.int8)

    def scales(*shape: int) -> Tensor:
        return (0.01 + 0.02 * torch.rand(shape)).to(dtype)

    def by_channel(x: Tensor, q: Tensor, scale: Tensor) -> Tensor:
        return F.linear(x, q.to(dtype)) * scale

    def transposed(x: Tensor, q: Tensor, scale: Tensor) -> Tensor:
        return x @ q.to(dtype) * scale

    def in_groups(x: Tensor, q: Tensor, scale: Tensor) -> Tensor:
        return F.linear(x, (q.unflatten(1, (-1, group)).to(dtype) * scale).flatten(1))

    def with_zeros(x: Tensor, q: Tensor, zero: Tensor, scale: Tensor) -> Tensor:
        return F.linear(x, ((q.unflatten(1, (-1, group)).to(dtype) - zero.to(dtype)) * scale).flatten(1))

    def interleaved(x: Tensor, packed: Tensor, scale: Tensor) -> Tensor:
        return in_groups(x, torch.stack([packed & 15, packed >> 4], -1).flatten(1).to(torch.int8) - 8, scale)

    def in_halves(x: Tensor, packed: Tensor, scale: Tensor) -> Tensor:
        return F.linear(x, ((torch.cat([packed & 15, packed >> 4], -1).to(dtype) - 8) * scale).flatten(1))

    def in_words(x: Tensor, packed: Tensor, scale: Tensor) -> Tensor:
        q = packed[:, None] >> torch.arange(0, 32, 4, dtype=torch.int32)[:, None] & 15
        return x @ ((q.reshape(-1, group, packed.shape[1]).to(dtype) - 8) * scale).flatten(0, 1)

    def library_packed(x: Tensor, packed: Tensor, scale_and_zero: Tensor) -> Tensor:
        return torch._weight_int4pack_mm_for_cpu(x, packed, group, scale_and_zero)

    by_group = columns, groups, 1
    return {
        "int8": lambda: Format(by_channel, (signed(columns, depth), scales(columns))),
        "int8-transposed": lambda: Format(transposed, (signed(depth, columns), scales(columns))),
        "int8-group": lambda: Format(in_groups, (signed(columns, depth), scales(*by_group))),
        "int8-zeros": lambda: Format(with_zeros, (signed(columns, depth), signed(*by_group) // 16, scales(*by_group))),
        "int4": lambda: Format(library_packed, (unsigned(columns, depth // 2), scales(groups, columns, 2))),
        "int4-interleaved": lambda: Format(interleaved, (unsigned(columns, depth // 2), scales(*by_group))),
        "int4-halves": lambda: Format(in_halves, (unsigned(columns, groups, group // 2), scales(*by_group))),
        "int4-words": lambda: Format(
            in_words, (unsigned(depth // 8, 4 * columns).view(torch.int32), scales(groups, 1, columns))
        ),
    }


@torch.no_grad()
def measure(name: str, columns: int, depth: int, group: int, rows: int, budget: float) -> dict[str, float]:
    """Milliseconds for 100 million weights."""
    torch.compiler.reset()
    multiply, tensors = formats(columns, depth, group)[name]()
    each = -(-WEIGHTS_IN_A_CALL // (columns * depth))
    count = -(-WEIGHTS // (each * columns * depth))
    calls = [[[tensor.clone() for tensor in tensors] for _ in range(each)] for _ in range(count)]
    x = torch.randn(rows, depth).bfloat16()

    def products(x: Tensor, matrices: list[list[Tensor]]) -> list[Tensor]:
        return [multiply(x, *matrix) for matrix in matrices]

    def step(numerics: str) -> Callable[[], object]:
        compiled = refcompiler.compile(products, fullgraph=True, options={"numerics": numerics})
        return lambda: [compiled(x, matrices) for matrices in calls]

    floor = torch.ones(count * each * sum(tensor.nbytes for tensor in tensors) // 4).sum
    samples, errors = interleave({"default": step("eager"), "fast": step("fast"), "floor": floor}, HOST, budget)
    for error in errors.values():
        raise error
    return {key: statistics.median(x) * 1e11 / (count * each * columns * depth) for key, x in samples.items()}


def main(argv: Sequence[str] | None = None) -> int:
    names = list(formats(1, 1, 1))
    parser = argparse.ArgumentParser(prog="python -m benchmarks.weight_formats", description=__doc__)
    parser.add_argument("--format", nargs="+", choices=names, default=names)
    parser.add_argument("--columns", nargs="+", type=int, default=[2560])
    parser.add_argument("--depth", nargs="+", type=int, default=[1792])
    parser.add_argument("--group", nargs="+", type=int, default=[64])
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 4])
    parser.add_argument("--budget", type=float, default=0.3, metavar="SECONDS", help="timing for each case")
    args = parser.parse_args(argv)
    if min(*args.columns, *args.depth, *args.group, *args.rows) < 1:
        parser.error("sizes must be positive")
    if any(depth % group for depth in args.depth for group in args.group):
        parser.error("each --group must divide each --depth")

    lines = [["ms for 100M weights", "columns", "depth", "group", "rows", "default", "fast", "floor"]]
    for case in itertools.product(args.format, args.columns, args.depth, args.group, args.rows):
        lines.append([*map(str, case), *(f"{taken:.2f}" for taken in measure(*case, args.budget).values())])
    print(*(f"{key}: {value}" for key, value in machine.describe(HOST).items()), "", sep="\n")
    print(aligned(lines))
    return 0


if __name__ == "__main__":
    sys.exit(main())
