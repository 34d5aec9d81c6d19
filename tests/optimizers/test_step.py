"""A compiled `optimizer.step` gives eager's parameters and state, from one graph."""

import copy
import functools
import logging
import types
import warnings

import pytest
import torch
from torch import nn, optim

import refcompiler
from refcompiler.ir.plan import Allocate, Launch
from refcompiler.optimizers.step import MOST_WHOLE_GRAPHS
from tests.harness import CPU, Counted

# Eager's own `step` is taken before a scheduler wraps it.
pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")

MATRICES = [(6, 20), (20, 6)]
SHAPES = [*MATRICES, (7,)]

OPTIMIZERS = {
    "sgd": (optim.SGD, {"momentum": 0.9, "dampening": 0.2}),
    "sgd-nesterov": (optim.SGD, {"momentum": 0.9, "nesterov": True, "maximize": True}),
    "adam": (optim.Adam, {"amsgrad": True}),
    "adamw": (optim.AdamW, {}),
    "adamw-fused": (optim.AdamW, {"fused": True}),
    "rmsprop": (optim.RMSprop, {"momentum": 0.5, "centered": True}),
    "adafactor": (optim.Adafactor, {}),
}


def parameters(shapes=SHAPES, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    return [nn.Parameter(torch.randn(shape, generator=generator).to(device, dtype)) for shape in shapes]


def two_groups(weights):
    return [{"params": weights[:1], "weight_decay": 0.1}, {"params": weights[1:], "weight_decay": 0, "lr": 0.02}]


def weights_of(optimizer):
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def give_gradients(optimizer, seed, skipped=()):
    generator = torch.Generator().manual_seed(seed)
    for k, weight in enumerate(weights_of(optimizer)):
        gradient = torch.randn(weight.shape, generator=generator).to(weight)
        weight.grad = None if k in skipped else gradient


def train(optimizer, step=None, steps=4, skipped=lambda seed: ()):
    """Under a schedule that warms up from a rate of 0."""
    schedule = optim.lr_scheduler.LambdaLR(optimizer, lambda count: count / 3)
    for seed in range(steps):
        give_gradients(optimizer, seed, skipped(seed))
        (step or optimizer.step)()
        schedule.step()
    return weights_of(optimizer), optimizer.state_dict()["state"]


def pair(kind, make=parameters, **settings):
    return [kind(two_groups(make()), **{"lr": 0.05, **settings}) for _ in range(2)]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_step_matches_eager_and_compiles_once(name):
    ours, eager = pair(OPTIMIZERS[name][0], **OPTIMIZERS[name][1])
    step = Counted(CPU, ours.step)
    torch.testing.assert_close(train(ours, step.compiled), train(eager))
    assert step.graphs == ["inference"] and not step.library_ops
    assert [list(state) for state in ours.state.values()] == [list(state) for state in eager.state.values()]


def test_muon_is_as_close_to_the_exact_iteration_as_eager_is(monkeypatch):
    """Its products are in bfloat16, so that eager's own result moves with the order of a sum."""
    ours, eager = pair(optim.Muon, lambda: parameters(MATRICES), adjust_lr_fn="match_rms_adamw")
    exact = copy.deepcopy(eager)
    step = Counted(CPU, ours.step)
    (got, our_state), (want, eager_state) = train(ours, step.compiled), train(eager)
    torch.testing.assert_close(our_state, eager_state)
    assert step.graphs == ["inference"]

    def in_float64(x, coefficients, steps, eps):
        left, values, right = torch.linalg.svd(x.double() / x.norm(), full_matrices=False)
        for _ in range(steps):
            values = sum(factor * values**power for factor, power in zip(coefficients, (1, 3, 5), strict=True))
        return (left * values @ right).float()

    monkeypatch.setattr(optim._muon, "_zeropower_via_newtonschulz", in_float64)
    for a, b, truth in zip(got, want, train(exact)[0], strict=True):
        assert (a - truth).norm() <= 2 * (b - truth).norm() < 0.01 * truth.norm()


def test_each_parameter_is_read_and_written_once(one_target):
    shapes = [(64, 48), (48, 64), (3, 5, 4, 4), (48,), ()]
    ours, eager = pair(optim.AdamW, lambda: parameters(shapes, device=one_target.tensors))
    step = Counted(one_target, ours.step)
    torch.testing.assert_close(train(ours, step.compiled, 2), train(eager, steps=2))
    plan = step.seen[0].plan
    touched = [name for launch in plan.every(Launch) for name in launch.tensors]
    assert len(touched) == len(set(touched)) == 5 * len(shapes) and not plan.every(Allocate)
    # The counts of steps stay on the host.
    on_device = [launch for launch in plan.every(Launch) if launch.device.type == one_target.tensors]
    assert one_target.name == "cpu" or len(on_device) <= 2


def test_adafactor_stores_nothing_of_a_parameters_size():
    ours, _ = pair(optim.Adafactor, lambda: parameters([(96, 512), (512, 96)]))
    give_gradients(ours, 0)
    plan = refcompiler.explain(ours.step)().graphs[0].plan
    assert max(torch.Size(each.shape).numel() for each in plan.every(Allocate)) < 96 * 512 / 4


def test_half_precision_rounds_once_as_a_fused_optimizer_does():
    def make():
        weights = parameters([(4, 3, 2, 2), (9,)], torch.bfloat16)
        return [nn.Parameter(weights[0].to(memory_format=torch.channels_last)), weights[1]]

    ours, eager = (optim.AdamW(make(), lr=0.05, fused=fused) for fused in (False, True))
    step = refcompiler.compile(ours.step)
    for seed in range(3):
        for optimizer in ours, eager:
            give_gradients(optimizer, seed)
        channels_last = weights_of(eager)[0]  # the fused kernel needs the gradient in that layout too, and we do not
        channels_last.grad = channels_last.grad.to(memory_format=torch.channels_last)
        step()
        eager.step()
    torch.testing.assert_close(weights_of(ours), weights_of(eager))


def test_gradients_that_come_and_go_compile_a_bounded_number_of_graphs():
    ours, eager = pair(optim.Adam, lambda: parameters([(5,)] * 6), weight_decay=0)
    step = Counted(CPU, ours.step)

    def skipped(seed):
        return [k for k in range(6) if (seed * 11) >> k & 1]

    torch.testing.assert_close(train(ours, step.compiled, 12, skipped), train(eager, None, 12, skipped))
    assert len(step.graphs) == MOST_WHOLE_GRAPHS + 2  # and one for a single parameter of each group


@pytest.mark.parametrize("fused", [False, True])
def test_clipping_and_a_gradient_scaler(fused):
    def run(wrap):
        optimizer = optim.AdamW(weights := parameters(), lr=0.05, fused=fused)
        optimizer.step = wrap(optimizer.step)
        scaler = torch.amp.GradScaler("cpu", 16.0)
        for seed, factor in enumerate([float("inf"), 1.0, 3.0, float("inf"), 2.0]):
            optimizer.zero_grad()
            scaler.scale(sum(weight.sin().sum() for weight in weights) * factor).backward()
            if seed % 2 == 0:  # otherwise a fused optimizer does the unscaling
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(weights, 1.0)
            scaler.step(optimizer)
            scaler.update()
            if factor != float("inf"):
                gradients.append([weight.grad for weight in weights])
        return weights, optimizer.state_dict()["state"], scaler.get_scale()

    gradients = []
    torch.testing.assert_close(run(refcompiler.compile), run(lambda step: step))
    torch.testing.assert_close(gradients[:3], gradients[3:])


@pytest.mark.parametrize(("norm_type", "dtype"), [(2, torch.float32), ("inf", torch.float64)])
def test_a_closure_that_clips_joins_the_updates_pass(norm_type, dtype):
    def run(optimizer, step):
        norms = []
        clip = functools.partial(nn.utils.clip_grad_norm_, weights_of(optimizer), 2.5, norm_type=norm_type)
        results = train(optimizer, lambda: norms.append(step(clip)))
        return results, norms, [weight.grad for weight in weights_of(optimizer)]

    ours, eager = pair(optim.AdamW, lambda: parameters(dtype=dtype))
    step = Counted(CPU, ours.step)
    torch.testing.assert_close(run(ours, step.compiled), run(eager, eager.step))
    gradients = [x for launch in step.seen[-1].plan.every(Launch) for x in launch.tensors if x.startswith("gradient")]
    assert len(gradients) == len(SHAPES) and len(step.graphs) == (2 if norm_type == 2 else 1)


def test_a_closure_that_clips_only_some_gradients_is_run():
    ours, eager = pair(optim.SGD)
    for optimizer, step in (ours, refcompiler.compile(ours.step)), (eager, eager.step):
        give_gradients(optimizer, 0)
        step(functools.partial(nn.utils.clip_grad_norm_, weights_of(optimizer)[:1], 1.0))
    torch.testing.assert_close(weights_of(ours), weights_of(eager))


def test_a_step_inside_a_compiled_function():
    def update(optimizer, weights):
        norm = nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return norm

    ours, eager = pair(optim.AdamW)
    step = Counted(CPU, update)
    got = train(ours, lambda: step.compiled(ours, weights_of(ours)))
    torch.testing.assert_close(got, train(eager, lambda: update(eager, weights_of(eager))))
    assert len(step.graphs) == 2  # one clips, and one updates


@pytest.mark.parametrize("scheduled_first", [False, True])
def test_it_takes_the_methods_place(scheduled_first):
    """With a scheduler's wrapper, hooks and a closure, and visibly to autograd."""
    ours, eager = pair(optim.SGD)
    results = []
    for optimizer, wrap in (ours, refcompiler.compile), (eager, lambda step: step):
        weights, calls = weights_of(optimizer), []
        schedule = optim.lr_scheduler.StepLR(optimizer, 1) if scheduled_first else None
        optimizer.step = wrap(optimizer.step)
        schedule = schedule or optim.lr_scheduler.StepLR(optimizer, 1)
        optimizer.register_step_pre_hook(lambda *_, calls=calls: calls.append(0))
        optimizer.register_step_post_hook(lambda *_, calls=calls: calls.append(1))
        give_gradients(optimizer, 0)
        stale = weights[0].square().sum()
        with warnings.catch_warnings(action="error", category=UserWarning):
            losses = [optimizer.step(), schedule.step(), optimizer.step(lambda: 5.0)]
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            stale.backward()
        results.append((weights, losses, calls))
    torch.testing.assert_close(*results)


def test_a_checkpoint_passes_between_compiled_and_eager():
    ours, eager = pair(optim.AdamW)
    step = Counted(CPU, ours.step)
    train(ours, step.compiled, 2)
    train(eager, steps=2)
    states = copy.deepcopy([ours.state_dict(), eager.state_dict()])
    ours.load_state_dict(states[1])
    eager.load_state_dict(states[0])
    torch.testing.assert_close(train(ours, step.compiled, 3), train(eager, steps=3))
    assert len(step.graphs) == 1


def test_a_parameter_that_changes_its_layout_is_noticed():
    ours, eager = pair(optim.SGD)
    step = refcompiler.compile(ours.step)
    for optimizer, run in (ours, step), (eager, eager.step):
        for weight in weights_of(optimizer):
            give_gradients(optimizer, 0)
            run()
            weight.data = weight.data.t().contiguous().t().double()
    torch.testing.assert_close(weights_of(ours), weights_of(eager), rtol=1.3e-6, atol=1e-5)  # float32's own bounds


def test_what_no_rule_covers_is_traced(caplog):
    def run(wrap):
        memory = torch.arange(6.0)
        optimizer = optim.SGD([nn.Parameter(memory[:4]), nn.Parameter(memory[2:])], 0.1, weight_decay=0.5)
        give_gradients(optimizer, 0)
        wrap(optimizer.step)()
        return memory

    with caplog.at_level(logging.INFO, "refcompiler"):
        torch.testing.assert_close(run(refcompiler.compile), run(lambda step: step))
    assert "SGD.step is traced as any other function, since two of its tensors share memory" in caplog.text


def test_a_step_that_someone_has_changed_is_not_replaced():
    class Doubled(optim.SGD):
        def step(self):
            super().step()
            super().step()

    ours, eager = pair(Doubled)
    torch.testing.assert_close(train(ours, refcompiler.compile(ours.step), 2), train(eager, steps=2))


def test_a_wrapper_around_a_compiled_step_still_runs():
    (optimizer, _), calls = pair(optim.SGD), []
    inner = refcompiler.compile(optimizer.step).__func__
    optimizer.step = types.MethodType(functools.wraps(inner)(lambda self: calls.append(inner(self))), optimizer)
    refcompiler.compile(optimizer.step)()
    assert calls == [None]


def test_the_workbench_sees_the_same_graph():
    ours, eager = pair(optim.RMSprop)
    for optimizer in ours, eager:
        give_gradients(optimizer, 0)
    report, verification = refcompiler.explain(ours.step)(), refcompiler.verify(ours.step)()
    assert "rules.py" in str(report) and "scalar_tensor" in report.stage("aten").text
    assert verification.ok and verification.kernels == len(report.kernels)
    eager.step()
    eager.step()
    torch.testing.assert_close(weights_of(ours), weights_of(eager))
