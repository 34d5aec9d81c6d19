"""A sample of `python -m tools.sanitize`, and proof that it sees the faults that it is there for."""

import re
from collections import Counter
from dataclasses import replace

import pytest
import torch

import refcompiler
from tools import sanitize, standalone


def require(name):
    if missing := sanitize.BUILDS[name].missing:
        pytest.skip(f"needs {missing}")
    return sanitize.BUILDS[name]


@pytest.mark.parametrize(("name", "first"), [("gcc-avx2", 0), ("clang-sse2", 4), ("aarch64-gcc", 8)])
def test_random_programs_run_clean(name, first):
    require(name)
    counts = Counter()
    assert list(sanitize.check(sanitize.random_programs(range(first, first + 4)), [name], counts)) == []
    assert counts[name] >= 4


def _doubled(x):
    return x * 2


def _normalized(x):
    return x.view(30, -1).softmax(-1)


@pytest.mark.parametrize(
    ("name", "fn", "right", "wrong", "report"),
    [
        # With AVX2 the tail of a loop is inline assembly, which the sanitizer cannot see into.
        ("gcc-avx2", _doubled, r"first_x8\(stop", "first_x8(1 + stop", "SEGV"),
        ("gcc-avx2", _normalized, r"parts \* bytes \+ 64", "parts * bytes / 2", "-byte region"),
        ("clang-sse2", _doubled, r"&in0\[", "&in0[-1 + ", "AddressSanitizer"),
        ("clang-sse2", _doubled, r"i32 fault = 0;", "i32 fault = 0 << (end + 40);", "shift exponent"),
        ("aarch64-gcc", _doubled, r"2\.0f", "3.0f", "differs from the evaluator"),
    ],
)
def test_a_planted_fault_is_caught(monkeypatch, name, fn, right, wrong, report):
    build, emit = require(name), standalone.emit

    def spoiled(*args):
        source = emit(*args)
        return replace(source, text=re.sub(right, wrong, source.text))

    monkeypatch.setattr(standalone, "emit", spoiled)
    launches = standalone.record("", lambda: refcompiler.compile(fn, **standalone.RECORDER)(torch.randn(300)), build)
    (problem,) = standalone.problems(launches, build)
    assert report in problem
