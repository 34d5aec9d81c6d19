"""Lowerings for the library's products with packed or grouped weights. The weights' expression is all that differs."""

from __future__ import annotations

import torch
from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.backends.device import ProductShape
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import Array, apply, index_array, non_negative, where
from refcompiler.ir.index import Index
from refcompiler.ir.ops import compute_dtype
from refcompiler.lower.builder import Builder, trusted
from refcompiler.lower.registry import Unsupported, aten, expect, lowers

_MOST_ROWS_FOR_A_GROUP = 2  # on average; more would rather share one reading of their group's matrix


def _require_generated(b: Builder, x: Array, columns: Index, each_row_alone: bool = False) -> None:
    """The library would have to be given the weights written out."""
    rows, depth, columns = (ix.estimate(size, b.sizes.hints) for size in (*x.shape, columns))
    shape = ProductShape(*((rows, 1) if each_row_alone else (1, rows)), columns, depth, expanded=True)
    is_matrix = compute_dtype(x.dtype) == torch.float32 and min(columns, depth) > 1
    if not is_matrix or b.target.product_panel(shape, torch.float32, b.options.autotune) is None:
        raise Unsupported("matmul is a library call")


@lowers(aten._weight_int8pack_mm)
def int8_product(b: Builder, x: Array, weights: Array, scales: Array) -> Array:
    expect(x.rank == weights.rank == 2 and weights.dtype == torch.int8 and scales.shape == weights.shape[:1])
    expect(x.shape[1] == weights.shape[1] and scales.dtype == x.dtype)
    _require_generated(b, x, weights.shape[0])
    return b.product(x.widen(), weights.permute([1, 0]).to(torch.float32)) * scales.to(torch.float32)


def packing() -> str:
    """The kind of processor that PyTorch packs int4 weights for. Code that reads them serves no other kind."""
    return torch.backends.cpu.get_cpu_capability()


def reads_packed_weights(graph: fx.GraphModule) -> bool:
    """Whether the code for an ATen graph depends on `packing`."""
    bodies = (module.graph for module in internals.modules_in(graph))
    return any(body.find_nodes(op="call_function", target=aten._weight_int4pack_mm_for_cpu.default) for body in bodies)


@lowers(aten._weight_int4pack_mm_for_cpu)
def int4_product(b: Builder, x: Array, packed: Array, group: int, scales_and_zeros: Array) -> Array:
    """Columns are packed in blocks, each laid out as [depth, block / 2] bytes.

    Where PyTorch has vector code, a byte holds columns j and j + block / 2. Otherwise, and in a last block that is not
    full, it holds columns 2j and 2j + 1.
    """
    expect(x.rank == packed.rank == 2 and packed.dtype == torch.uint8 and scales_and_zeros.dtype == x.dtype)
    columns, depth = packed.shape[0], ix.mul(packed.shape[1], 2)
    expect(
        group in (32, 64, 128, 256) and ix.exact_div(depth, group) is not None and ix.exact_div(columns, 16) is not None
    )
    expect(x.shape[1] == depth and scales_and_zeros.shape == (ix.floordiv(depth, group), columns, 2))
    _require_generated(b, x, columns)
    block = {"AVX512": 64, "AVX2": 32}.get(packing())
    if block is None or ix.exact_div(columns, block) is None:
        raise Unsupported("its weights are not packed in whole vector blocks")
    shape, half = (depth, columns), block // 2
    k, n = pg.own_indices(shape)
    byte = packed.reshape((ix.floordiv(columns, block), depth, half))
    byte = byte.reindex(shape, [ix.floordiv(n, block, shape), k, ix.mod(n, half, shape)]).to(torch.int32)
    is_high = non_negative(shape, ix.sub(ix.mod(ix.floordiv(n, half, shape), 2, shape), 1))
    scale, zero = (scales_and_zeros.widen().reindex(shape, [ix.floordiv(k, group, shape), n, part]) for part in (0, 1))
    nibble = where(is_high, byte >> 4, byte & 15).to(torch.float32)
    return b.product(x.widen(), apply("fma", nibble, scale, zero - scale * 8))


@lowers(aten._grouped_mm)
def grouped_product(
    b: Builder, x: Array, weights: Array, offs: Array | None = None, *rest: object, **more: object
) -> Array:
    """With few rows, each gathers the matrix of its group. Rows after the last group are left undefined by eager."""
    if offs is None or any(extra is not None for extra in (*rest, *more.values())) or (x.rank, weights.rank) != (2, 3):
        raise Unsupported("matmul is a library call")
    (rows, depth), (groups, _, columns) = x.shape, weights.shape
    expect(weights.shape[1] == depth)
    expect(offs.shape == (groups,) and offs.dtype == torch.int32 and x.dtype == weights.dtype)
    if ix.estimate(rows, b.sizes.hints) > _MOST_ROWS_FOR_A_GROUP * ix.estimate(groups, b.sizes.hints):
        raise Unsupported("matmul is a library call")
    _require_generated(b, x, columns, each_row_alone=True)
    row = index_array((rows, 1), pg.own_indices((rows,))[0], torch.int32)
    group = b.reduce("sum", (offs.placed([1], 2) <= row).to(torch.int64), [1]).min(ix.sub(groups, 1)).max(0)
    shape = (rows, depth, columns)
    chosen = weights.widen().reindex(
        shape, [trusted(b.store(group).placed([0, 1], 3).expand(shape), groups), *pg.own_indices(shape)[1:]]
    )
    return b.product(x.widen().placed([0, 2], 3), chosen).reshape((rows, columns))
