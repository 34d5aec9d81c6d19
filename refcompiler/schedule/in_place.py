"""Drops the copy that a scatter or a user's kernel starts from, when nothing needs the original afterwards.

For example:

    copy    = cache[i0, i1]
    copy_1  = copy with [position, i0] = key[i0]       ->      copy_1 = cache with [position, i0] = key[i0]
    cache_1 = copy_1[i0, i1]    (in place of cache)                     (in place of cache)
"""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from dataclasses import replace

from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.expr import Const, Expr, Load, Op, Value, const, guarded, loads, op
from refcompiler.schedule.simplify import remove_dead_steps

_SPARSE = 4  # below this many elements for each one touched, passing over them all costs less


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


def _allocates(step: pg.Step | None, value: Value) -> bool:
    """Whether the memory of a step's result is ours, and nobody else's."""
    if isinstance(step, pg.Extern):
        return value in dict(step.updates) or pg.Into(value) in pg.flat(step.arguments)
    return isinstance(step, pg.Loop)


def _overwritten(step: pg.Step) -> dict[Value, Value]:
    """For each value that a step changes in place, what it becomes."""
    if isinstance(step, pg.Extern):
        return {old: new for new, old in step.updates if old is not None}
    return {step.base: step.output} if isinstance(step, pg.Scatter) else {}


def _rebased(step: pg.Step, sources: dict[Value, Value]) -> pg.Step:
    if sources.keys().isdisjoint(_overwritten(step)):
        return step
    if isinstance(step, pg.Extern):
        return replace(step, updates=tuple((new, old and sources.get(old, old)) for new, old in step.updates))
    assert isinstance(step, pg.Scatter)
    return replace(step, base=sources[step.base])


def accumulate_in_place(program: pg.Program) -> pg.Program:
    """other + (zeros with [at] += update) touches only other[at], as for a tied embedding's gradient."""
    has_barrier = any(isinstance(step, pg.Extern) and step.mutates for step in program.steps)
    if has_barrier or not any(isinstance(step, pg.Scatter) for step in program.steps):
        return program
    writer = {value: step for step in program.steps for value in step.writes}
    uses = Counter([*(value for step in program.steps for value in step.reads), *program.returned])
    versioned, changed_inputs = program.versioned, set(program.storage.values())
    changed_inputs.intersection_update(program.inputs)

    def sparse_term(load: object, total: Value) -> pg.Scatter | None:
        step = writer.get(load.value) if isinstance(load, Load) and load.at == pg.own_indices(total.shape) else None
        if not isinstance(step, pg.Scatter) or step.combiner is None or step.combiner.name != "sum":
            return None
        start = writer.get(step.base)
        while (source := _copied(start)) is not None:
            start = writer.get(source)
        is_zero = isinstance(start, pg.Map) and isinstance(start.body, Const) and start.body.value == 0
        can_move = uses[step.output] == 1 and changed_inputs.isdisjoint(step.reads)
        touched, size = (ix.estimate(count, program.hints) for count in (ix.mul(*step.domain), total.numel))
        is_sparse = step.output.shape == total.shape and touched * _SPARSE <= size
        return step if is_zero and can_move and is_sparse else None

    steps, strides, storage = list[pg.Step](), dict(program.strides), dict(program.storage)
    for step in program.steps:
        # A sum of halves has casts around it, and stays: its sparse term is rounded before it is added.
        if isinstance(step, pg.Map) and isinstance(step.body, Op) and step.body.name == "add":
            total, (a, b) = step.output, step.body.args
            for other, term in () if total in versioned or a is b else ((a, b), (b, a)):
                if (scatter := sparse_term(term, total)) and scatter.output not in [x.value for x in loads([other])]:
                    *earlier, step = _added_where_touched(step, other, scatter, strides, storage)
                    steps += earlier
                    break
        steps.append(step)
    return remove_dead_steps(replace(program, steps=tuple(steps), strides=strides, storage=storage))


def _added_where_touched(
    add: pg.Map, other: Expr, scatter: pg.Scatter, strides: dict[Value, ix.Shape], storage: dict[Value, Value]
) -> list[pg.Step]:
    """The updates are summed from zero, as in eager: added one by one to a large total, each could be rounded away."""
    total, origins = add.output, (*scatter.origins, *add.origins)
    dense, cleared, summed = (total.derived(role) for role in ("dense", "cleared", "summed"))
    before, after = (total.derived(role, scatter.domain) for role in ("before", "after"))
    strides |= dict.fromkeys((dense, cleared, summed), strides[total])
    strides |= dict.fromkeys((before, after), ix.dense_strides(scatter.domain))
    storage |= dict.fromkeys((cleared, summed, total), dense)
    zero, own = const(0, total.dtype), pg.own_indices(scatter.domain)
    old, increase = (guarded(scatter.condition, Load(value, scatter.at), zero) for value in (dense, summed))
    write = functools.partial(replace, scatter, origins=origins)
    return [
        pg.Map(dense, other, origins=add.origins),
        pg.Map(before, old, origins=origins),
        write(output=cleared, base=dense, update=zero, combiner=None),
        write(output=summed, base=cleared),
        pg.Map(after, op("add", Load(before, own), increase), origins=origins),
        write(output=total, base=summed, update=Load(after, own), combiner=None),
    ]


def update_in_place(program: pg.Program) -> pg.Program:
    updates = {old: (k, new) for k, step in enumerate(program.steps) for old, new in _overwritten(step).items()}
    if not updates:
        return program
    writer = {value: step for step in program.steps for value in step.writes}
    last_read = {value: k for k, step in enumerate(program.steps) for value in step.reads}
    held = {*program.returned}
    held.update(v for step in program.steps if isinstance(step, pg.Extern) and step.aliases for v in step.reads)
    write_backs = {program.root(v): writer[v] for v in program.storage if v in writer and isinstance(writer[v], pg.Map)}

    def is_last_use(copy: Value) -> Value | None:
        source = _copied(writer.get(copy))
        if source is None or source in held or program.strides[source] != program.strides[copy]:
            return None
        return source if last_read[source] < updates[copy][0] and source not in successor else None

    # A run of updates can share one storage, each taking over from the one before.
    successor: dict[Value, tuple[Value, Value]] = {}
    for base, (_, new) in updates.items():
        if (source := is_last_use(base)) is not None:
            successor[source] = base, new
    storage, rebased, dropped = dict(program.storage), {}, set()
    versions: defaultdict[Value, list[Value]] = defaultdict(list)
    for value, root in program.storage.items():
        versions[root].append(value)
    for source, (base, final) in successor.items():
        if source in write_backs:
            # An input may only change if the run ends as its new value anyway.
            while final in successor:
                final = successor[final][1]
            stored = _copied(write_backs[source])
            while stored is not None and stored is not final:
                stored = _copied(writer.get(stored))
            if stored is None or final in held:
                continue
            dropped.add(write_backs[source])
        elif not _allocates(writer.get(source), source):
            continue
        rebased[base] = source
        storage.update(dict.fromkeys(versions[base], storage.get(source, source)))
    steps = tuple(_rebased(step, rebased) for step in program.steps if step not in dropped)
    return remove_dead_steps(replace(program, steps=steps, storage=storage))
