"""Lowerings for the library's products with packed weights. The weights' expression is all that differs."""

from __future__ import annotations

import torch
from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.backends.device import ProductShape
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import Array, apply, non_negative, where
from refcompiler.ir.index import Index
from refcompiler.ir.ops import compute_dtype
from refcompiler.lower.builder import Builder
from refcompiler.lower.registry import Unsupported, aten, expect, lowers


def _require_generated(b: Builder, x: Array, columns: Index) -> None:
    """The library would have to be given the weights written out."""
    rows, depth, columns = (ix.estimate(size, b.sizes.hints) for size in (*x.shape, columns))
    shape = ProductShape(1, rows, columns, depth, expanded=True)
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
