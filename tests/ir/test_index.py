"""The index algebra against brute force."""

import itertools
import operator
import pickle
import random

import pytest
import sympy

from refcompiler.ir import index as ix
from refcompiler.schedule import rows

S, T = ix.size_symbol("s", 1), ix.size_symbol("t", 1)
SIZES = [1, 2, 3, 4, 6, 8, S, T, ix.mul(S, 2), ix.mul(S, T), ix.add(S, 1)]


def value(index, env):
    return ix.evaluate(index, env.__getitem__)


def random_index(r, extents, depth):
    """An index, and a function that computes it with Python's own arithmetic."""
    if depth == 0:
        leaf = r.choice([*ix.axes(len(extents)), *ix.axes(len(extents)), r.randint(-5, 5), S])
        return leaf, lambda env: value(leaf, env)
    a, f = random_index(r, extents, depth - 1)
    size = r.choice(SIZES + list(extents))
    kind = r.randrange(7)
    if kind == 0:
        return ix.floordiv(a, size, extents), lambda env: f(env) // value(size, env)
    if kind == 1:
        return ix.mod(a, size, extents), lambda env: f(env) % value(size, env)
    b, g = random_index(r, extents, r.randrange(depth))
    if kind == 2:
        ours, pythons = r.choice([(ix.minimum, min), (ix.maximum, max)])
        return ours(a, b, extents), lambda env: pythons(f(env), g(env))
    ours, pythons = (ix.sub, operator.sub) if kind == 3 else (ix.add, operator.add)
    return ours(ix.mul(a, size), b), lambda env: pythons(f(env) * value(size, env), g(env))


def points(extents):
    for s, t in [(1, 1), (2, 3), (3, 1)]:
        sizes = {S: s, T: t}
        for point in itertools.product(*(range(value(extent, sizes)) for extent in extents)):
            yield sizes | dict(zip(ix.axes(len(extents)), point, strict=True))


@pytest.mark.parametrize("seed", range(4))
def test_simplification_bounds_and_proofs_hold_at_every_point(seed):
    r = random.Random(seed)
    for _ in range(250):
        extents = tuple(r.choice(SIZES) for _ in range(r.randint(1, 2)))
        index, direct = random_index(r, extents, r.randint(1, 4))
        again, (low, high) = ix.substitute(index, {}, extents), ix.bounds(index, extents)
        never_negative = ix.proves_le(0, index, extents)
        for env in points(extents):
            want = direct(env)
            assert value(index, env) == value(again, env) == want
            assert eval(ix.render(index), {str(symbol): x for symbol, x in env.items()}) == want
            assert low is None or value(low, env) <= want
            assert high is None or want <= value(high, env)
            assert want >= 0 or not never_negative


@pytest.mark.parametrize("shape", [(2, 3, 4), (S, 3, T), (S, T, 5, 2), (4, ix.add(S, 1), T)])
def test_flattening_undoes_unflattening(shape):
    extents = (ix.mul(*shape),)
    assert ix.flatten(ix.unflatten(ix.axis(0), shape, extents), ix.dense_strides(shape), extents) == ix.axis(0)
    position = ix.flatten(ix.axes(len(shape)), ix.dense_strides(shape))
    assert ix.unflatten(position, shape, shape) == ix.axes(len(shape))


def test_exact_division_of_polynomials():
    assert ix.exact_div(ix.mul(ix.add(S, 1), T, 6), ix.mul(ix.add(S, 1), 2)) == ix.mul(T, 3)
    assert ix.exact_div(ix.add(ix.mul(S, T), 1), S) is None


def test_indices_are_sympy_expressions_that_pickle():
    index = ix.add(ix.mul(ix.floordiv(ix.axis(0), S), 3), ix.axis(1), 2)
    assert isinstance(index, sympy.Expr)
    assert ix.normalize(index * 2 - index) == index
    assert ix.normalize(pickle.loads(pickle.dumps(index))) == index


def test_a_float_is_no_index():
    with pytest.raises(TypeError, match="integers"):
        ix.add(ix.axis(0) * 0.5, 1)


def test_rows_are_found_through_a_reshape():
    i0, i1, i2 = ix.axes(3)
    digits = rows.digits_of(ix.flatten([i0, i1], [8, 1]), rows.whole((ix.mul(S, T), 8), [0]))
    found = rows.pieces_at(ix.flatten([i0, i1, i2], [ix.mul(T, 8), 8, 1]), digits, (S, T, 8))
    assert found == rows.whole((S, T, 8), [0, 1])
    assert rows.pieces_at(ix.add(ix.mul(i0, 8), i1, 1), digits, (ix.mul(S, T), 8)) is None
