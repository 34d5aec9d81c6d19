"""Chooses, for each grouped matrix product, between a generated `Product` and the library.

It runs once chains have been found, since a product whose rows come in groups cannot be part of one.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from refcompiler.backends.device import Device, ProductShape, Targets
from refcompiler.ir import program as pg
from refcompiler.lower.grouped import Grouped, GroupedWriter, grouped_products_of
from refcompiler.schedule.simplify import remove_dead_steps
from refcompiler.schedule.steering import Steering

_MOST_ROWS_ALONE = 2  # for a group, on average; more would rather share one reading of their matrix


class _Form(NamedTuple):
    product_for: Callable[[GroupedWriter, pg.Extern, Grouped], pg.Product]
    panel: int


def select_grouped_products(
    program: pg.Program, targets: Targets, autotune: bool, boundary: pg.Boundary, steering: Steering
) -> pg.Program:
    writer = GroupedWriter(program)
    for step in program.steps:
        products = grouped_products_of(step, program) if isinstance(step, pg.Extern) else []
        device = targets(step.writes[0].device) if products else None
        forms = [form for x in products if device and (form := _form(x, program, device, autotune))]
        if not isinstance(step, pg.Extern) or not forms or len(forms) < len(products):
            writer.steps.append(step)
            if isinstance(step, pg.Extern) and step.mutates:
                writer.forget()
            continue
        tf32 = step.writes[0].device.type in boundary.tf32
        made = [
            replace(form.product_for(writer, step, product), panel=form.panel, tf32=tf32)
            for product, form in zip(products, forms, strict=True)
        ]
        if steering.choose("generate", (True, False), made, program):
            for product, each in zip(products, made, strict=True):
                writer.finish(step, product, each)
        else:
            writer.steps.append(replace(step, reason="the schedule chose the library's", stays=True))
    return program if len(writer.strides) == len(program.strides) else remove_dead_steps(writer.result())


def _form(product: Grouped, program: pg.Program, device: Device, autotune: bool) -> _Form | None:
    """The first way to write it that the device takes."""
    rows, depth, columns, groups = map(
        program.typical, (*product.left.shape, product.right.shape[-1], product.offsets.numel)
    )
    ways: list[tuple[Callable[..., pg.Product], ProductShape]] = []
    if product.sums_groups:
        ways.append(
            (GroupedWriter.sums_of_groups, ProductShape(groups, rows, columns, -(-depth // groups), ragged=True))
        )
    else:
        # A symbolic number of rows may grow to any size.
        if type(product.length) is int and rows <= _MOST_ROWS_ALONE * groups:
            ways.append((GroupedWriter.each_row_alone, ProductShape(rows, 1, columns, depth, expanded=True)))
        if product.length != 1:
            shape = ProductShape(groups, -(-rows // groups), columns, depth, ragged=True)
            ways.append((GroupedWriter.groups_of_rows, shape))
    for product_for, shape in ways:
        if (panel := device.product_panel(shape, product.result.dtype, autotune)) is not None:
            return _Form(product_for, panel)
    return None
