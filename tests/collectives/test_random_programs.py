"""Random programs with collectives, on a network that does each one at the last moment: when it is awaited.

So a result that is read too soon is NaN, and an operand that is overwritten too soon gives a wrong one.
"""

import random

import pytest
import torch
import torch.distributed as dist

import refcompiler

pytestmark = [pytest.mark.job, pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")]

SIDE, RANKS = 6, 2

# The other rank is taken to hold half of what this one does.
EFFECTS = {
    "all_reduce": lambda x: 1.5 * x.contiguous(),
    "all_gather_into_tensor": lambda x: torch.cat([x, 0.5 * x]).contiguous(),
    "reduce_scatter_tensor": lambda x: 1.5 * x.chunk(RANKS)[0].contiguous(),
}

LINES = [
    "{new} = wait(ops.all_reduce({a}, 'sum', 'group'))",
    "{new} = wait(ops.all_reduce({a}.T, 'sum', 'group')).T",
    "{new} = wait(ops.all_reduce({a}.sum(), 'sum', 'group')).cos() * {b}",
    "{new} = wait(ops.all_gather_into_tensor({a}, 2, 'group'))[1::2]",
    "{new} = wait(ops.all_gather_into_tensor({a}[0], 2, 'group')).view(2, -1)[1] + {b}",
    "{new} = wait(ops.reduce_scatter_tensor(torch.cat([{a}, {b}]), 'sum', 2, 'group'))",
    "{new} = ({a} @ {b}).sin()",
    "{new} = {a}.softmax(0) - {b}",
    "{new} = {a} * torch.rand({b}.shape)",
    "{new} = {a}.index_copy(0, rows, {b}[:2])",
    "{new} = {a}.mul_(0.5).clone()",
]


@pytest.fixture
def log():
    """The names of the collectives so far."""
    started, pending = [], {}

    def starter(name):
        def start(x, *_):
            started.append(name)
            result = torch.full_like(EFFECTS[name](x), torch.nan)
            pending[result.data_ptr()] = result, name, x
            return result

        return start

    def wait(x):
        if entry := pending.pop(x.data_ptr(), None):
            result, name, operand = entry
            result.copy_(EFFECTS[name](operand))
        return x

    with torch.library._scoped_library("_c10d_functional", "IMPL") as library:
        for name in EFFECTS:
            library.impl(name, starter(name), "CPU")
        library.impl("wait_tensor", wait, "CPU")
        yield started
    assert not pending


def random_program(chance):
    names, lines = ["x", "y", "z"], []
    for number in range(16):
        lines.append(chance.choice(LINES).format(new=f"t{number}", a=chance.choice(names), b=chance.choice(names)))
        names.append(f"t{number}")
    return "\n    ".join(["def program(x, y, z, rows):", *lines, f"return {', '.join(chance.sample(names[3:], 6))}"])


@pytest.mark.parametrize("seed", range(32))
def test_a_random_program_matches_eager(seed, log):
    chance, ops = random.Random(seed), torch.ops._c10d_functional
    text, scope = random_program(chance), {"torch": torch, "ops": ops, "wait": ops.wait_tensor}
    exec(text, scope)
    options = {"merge_collectives": seed % 2 == 1, "overlap_bytes": chance.choice([None, 300])}
    compiled = refcompiler.compile(scope["program"], dynamic=seed % 8 == 7, fullgraph=True, options=options)

    def observe(program):
        torch.manual_seed(seed)
        log.clear()
        inputs = [torch.randn(SIDE, SIDE, dtype=torch.float64) for _ in range(3)]
        return (program(*inputs, torch.tensor([4, 1])), inputs), list(log)

    (got, our_log), (want, eager_log) = observe(compiled), observe(scope["program"])
    torch.testing.assert_close(got, want, msg=lambda problem: f"{text}\n{problem}")
    assert len(our_log) <= len(eager_log) if options["merge_collectives"] else our_log == eager_log
