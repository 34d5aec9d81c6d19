"""Drops the copy that a scatter starts from, when nothing needs the original afterwards.

For example:

    copy    = cache[i0, i1]
    copy_1  = copy with [position, i0] = key[i0]       ->      copy_1 = cache with [position, i0] = key[i0]
    cache_1 = copy_1[i0, i1]    (in place of cache)                     (in place of cache)
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from refcompiler.ir import program as pg
from refcompiler.ir.expr import Load, Value
from refcompiler.schedule.simplify import remove_dead_steps, returned_values


def shared_storage(program: pg.Program) -> dict[Value, set[Value]]:
    """For each result of a library call that may be a view, the storages that it may be a view of."""
    bases: dict[Value, set[Value]] = {}
    for step in program.steps:
        if isinstance(step, pg.Extern) and step.aliases:
            roots = {root for value in step.reads for root in (program.root(value), *bases.get(value, ()))}
            bases.update(dict.fromkeys(step.writes, roots))
    return bases


def _copied(step: pg.Step | None) -> Value | None:
    """The value that a step copies whole, if that is all it does."""
    if not isinstance(step, pg.Map) or not isinstance(step.body, Load):
        return None
    whole = step.body.value.shape == step.output.shape and step.body.at == pg.own_indices(step.output.shape)
    return step.body.value if whole else None


def update_in_place(program: pg.Program) -> pg.Program:
    if not any(isinstance(step, pg.Scatter) for step in program.steps):
        return program
    writer = {value: step for step in program.steps for value in step.writes}
    last_read = {value: k for k, step in enumerate(program.steps) for value in step.reads}
    held = {*returned_values(program)}
    held.update(v for step in program.steps if isinstance(step, pg.Extern) and step.aliases for v in step.reads)
    scatters = {step.base: (k, step) for k, step in enumerate(program.steps) if isinstance(step, pg.Scatter)}
    write_backs = {program.root(v): writer[v] for v in program.storage if v in writer and isinstance(writer[v], pg.Map)}

    def is_last_use(copy: Value) -> Value | None:
        source = _copied(writer.get(copy))
        if source is None or source in held or program.strides[source] != program.strides[copy]:
            return None
        return source if last_read[source] < scatters[copy][0] and source not in successor else None

    # A run of scatters can share one storage, each taking over from the one before.
    successor: dict[Value, pg.Scatter] = {}
    for base, (_, scatter) in scatters.items():
        if (source := is_last_use(base)) is not None:
            successor[source] = scatter
    storage, rebased, dropped = dict(program.storage), {}, set()
    versions: defaultdict[Value, list[Value]] = defaultdict(list)
    for value, root in program.storage.items():
        versions[root].append(value)
    for source, scatter in successor.items():
        if source in write_backs:
            # An input may only change if the run ends as its new value anyway.
            final = scatter.output
            while final in successor:
                final = successor[final].output
            stored = _copied(write_backs[source])
            while stored is not None and stored is not final:
                stored = _copied(writer.get(stored))
            if stored is None or final in held:
                continue
            dropped.add(write_backs[source])
        elif not isinstance(writer.get(source), pg.Loop):
            continue
        rebased[scatter] = replace(scatter, base=source)
        storage.update(dict.fromkeys(versions[scatter.base], storage.get(source, source)))
    steps = tuple(rebased.get(step, step) for step in program.steps if step not in dropped)  # type: ignore[call-overload]
    return remove_dead_steps(replace(program, steps=steps, storage=storage))
