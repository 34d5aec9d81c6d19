"""A compiled module must pass for the original in all but speed."""

import copy
import io

import pytest
import torch
from torch import nn

import refcompiler
from refcompiler.runtime.executable import Executable


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(4))
        self.body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))
        self.steps = 0

    def forward(self, x):
        return self.body(x).tanh() * self.gain

    def get_extra_state(self):
        return self.steps

    def set_extra_state(self, steps):
        self.steps = steps

    def train(self, mode=True):
        self.last_mode = mode
        return super().train(mode)


@pytest.fixture
def x():
    return torch.randn(6, 4)


@pytest.fixture
def agree(monkeypatch, x):
    """Compares two calls under one seed, and checks that the first ran our code and the second did not."""
    runs, entry_point = [], Executable.entry_point

    def counted(self):
        run = entry_point(self)
        return lambda args: runs.append(self) or run(args)

    def agree(compiled, eager):
        results = []
        for fn in (compiled, eager):
            runs.clear()
            torch.manual_seed(3)
            results.append(fn(x))
            assert bool(runs) == (fn is compiled)
        torch.testing.assert_close(*results)

    monkeypatch.setattr(Executable, "entry_point", counted)
    return agree


@pytest.mark.parametrize("nest", [lambda m: m, lambda m: nn.Sequential(nn.Sequential(m), nn.Linear(4, 2))])
def test_state_has_the_originals_keys(nest, agree):
    eager, compiled = nest(Net()).eval(), nest(refcompiler.compile(Net())).eval()
    for names in ("named_parameters", "named_buffers", "named_modules", "named_children"):
        assert list(dict(getattr(compiled, names)())) == list(dict(getattr(eager, names)()))
    assert list(compiled.state_dict()) == list(eager.state_dict())
    assert compiled.state_dict()._metadata == eager.state_dict()._metadata
    for assign in (False, True):
        eager = nest(Net()).eval()
        next(m for m in eager.modules() if isinstance(m, Net)).steps = 7
        compiled.load_state_dict(eager.state_dict(), assign=assign)
        agree(compiled, eager)
    restored = nest(Net()).eval()
    restored.load_state_dict(compiled.state_dict())
    agree(compiled, restored)
    assert next(m for m in restored.modules() if isinstance(m, Net)).steps == 7
    with pytest.raises(RuntimeError, match=r'Missing key.*"(0\.0\.)?gain"'):
        compiled.load_state_dict({})


def saved_and_loaded(module):
    file = io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
@pytest.mark.parametrize("nest", [lambda m: m, nn.Sequential])
def test_a_copy_is_compiled_and_has_its_own_weights(duplicate, nest, agree):
    model = Net().eval()
    compiled, before = nest(refcompiler.compile(model, device="cpu", fullgraph=True)), copy.deepcopy(model)
    agree(compiled, model)
    twin = duplicate(compiled)
    for weight in model.parameters():
        nn.init.normal_(weight)
    agree(twin, before)
    agree(compiled, model)


def test_train_and_eval(agree):
    model = Net()
    eager, compiled = copy.deepcopy(model), refcompiler.compile(model)
    for switched, mode in [(compiled, True), (compiled, False), (model, True), (nn.Sequential(compiled), False)]:
        assert switched.train(mode) is switched
        assert compiled.training == model.training == model.last_mode == mode
        agree(compiled, eager.train(mode))
        torch.testing.assert_close(list(compiled.buffers()), list(eager.buffers()))


@pytest.mark.parametrize("path", ["", "body", "body.0"])
def test_hooks_added_and_removed_after_the_first_call(path, agree):
    model = Net().eval()
    eager, compiled = copy.deepcopy(model), refcompiler.compile(model)
    agree(compiled, eager)
    handles = []
    for add in (
        lambda m: m.register_forward_hook(lambda module, args, y: y + 1),
        lambda m: m.register_forward_pre_hook(lambda module, args: args[0] * 2),
    ):
        handles += [add(each.get_submodule(path)) for each in (compiled, eager)]
        agree(compiled, eager)
    for handle in handles:
        handle.remove()
    agree(compiled, eager)


@pytest.mark.parametrize("path", ["", "body.0"])
def test_backward_hooks_added_after_the_first_call(path, x):
    model, gradients = Net().eval(), []
    for each in (copy.deepcopy(model), refcompiler.compile(model)):
        leaf = x.clone().requires_grad_()
        each(leaf).sum().backward()
        each.get_submodule(path).register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] * 3,))
        gradients.append(torch.autograd.grad(each(leaf).sum(), leaf))
    torch.testing.assert_close(*gradients)


def test_a_global_hook_runs_once_for_each_module(x):
    model, seen = Net().eval(), []
    compiled = refcompiler.compile(model)
    with nn.modules.module.register_module_forward_hook(lambda module, args, y: seen.append(type(module))):
        compiled(x)
    assert seen == [nn.Linear, nn.BatchNorm1d, nn.Dropout, nn.Sequential, Net]


def test_attributes_and_methods_are_the_originals(agree):
    model = Net().eval()
    compiled = refcompiler.compile(model)
    compiled.gain, compiled.note = nn.Parameter(torch.ones(4)), "kept"
    assert (model.gain is compiled.gain, model.note, "note" in dir(compiled)) == (True, "kept", True)
    del compiled.note
    assert not hasattr(model, "note")
    assert compiled.double().float().requires_grad_(False) is compiled
    assert repr(model) in repr(compiled)
    agree(compiled, model)
    body = refcompiler.compile(model.body)
    assert (bool(compiled), len(body), list(body)) == (True, 3, list(model.body))


def test_forward_may_be_wrapped(agree):
    model = Net().eval()
    compiled = refcompiler.compile(model)
    inner = compiled.forward
    compiled.forward = lambda x: inner(x) + 1
    agree(compiled, lambda x: model(x) + 1)


def test_the_originals_own_forward_may_be_compiled(agree):
    model = Net().eval()
    eager = copy.deepcopy(model)
    model.forward = refcompiler.compile(model.forward)
    agree(model, eager)


def test_compiling_again_or_inside_another_compiled_module(agree, x):
    model = Net().eval()
    compiled = refcompiler.compile(model)
    for twice in (refcompiler.compile(compiled), refcompiler.compile(torch.compile(model, backend="eager"))):
        assert list(twice.state_dict()) == list(model.state_dict())
        agree(twice, model)
    agree(refcompiler.compile(nn.Sequential(compiled, nn.ReLU()), fullgraph=True), nn.Sequential(model, nn.ReLU()))
    agree(refcompiler.compile(lambda x: compiled(x) * compiled.gain, fullgraph=True), lambda x: model(x) * model.gain)
    assert refcompiler.explain(compiled)(x).kernels


def test_lazy_modules_and_functional_calls(agree):
    lazy = nn.LazyLinear(3)
    agree(refcompiler.compile(lazy), lazy)
    model, other = Net().eval(), Net().eval()
    compiled = refcompiler.compile(model)
    agree(lambda x: torch.func.functional_call(compiled, dict(other.named_parameters()), x), other)
    agree(compiled, model)
