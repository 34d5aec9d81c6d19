"""A compiled module must pass for the original in all but speed."""

import copy
import functools
import inspect
import io
import weakref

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


def test_it_has_the_originals_class_and_equals_it():
    model = Net()
    compiled = refcompiler.compile(model)
    assert isinstance(compiled, Net)
    assert compiled.__class__ is Net
    assert (type(compiled).__name__, type(compiled).__module__) == ("Net", Net.__module__)
    assert vars(compiled) is vars(model)
    assert {model: 1}[compiled] == weakref.WeakKeyDictionary({compiled: 1})[model]
    assert next(compiled.modules()) is dict(nn.Sequential(compiled).named_modules())["0"] is compiled
    assert compiled != copy.deepcopy(model)
    assert type(type(compiled)()) is Net


def test_the_originals_class_hears_of_no_subclass_and_no_second_death():
    events = []

    class Registered(nn.Module):
        def __init_subclass__(cls, *, key):
            events.append(key)

        def __del__(self):
            events.append("released")

    class Layer(Registered, key="layer"):
        __slots__ = ("width",)

    model = Layer()
    model.width = 3
    assert refcompiler.compile(model).width == 3
    assert events == ["layer"]


def test_it_follows_a_change_of_class(agree):
    model = nn.Linear(4, 4)
    eager, compiled = copy.deepcopy(model), refcompiler.compile(model)
    agree(compiled, eager)
    for each in (eager, compiled):
        nn.utils.parametrize.register_parametrization(each, "weight", nn.Tanh())
    assert compiled.__class__ is type(model) is not nn.Linear
    torch.testing.assert_close(compiled.weight, eager.weight)
    agree(compiled, eager)


@pytest.mark.parametrize("compile_caller", [False, True])
def test_a_hook_is_handed_the_object_that_it_was_registered_on(compile_caller, agree):
    model, eager = Net().eval(), Net().eval()
    eager.load_state_dict(model.state_dict())
    compiled = refcompiler.compile(model)
    for each in (eager, compiled):
        each.register_forward_hook(lambda module, args, y, each=each: y + (module is each))
    caller = refcompiler.compile(nn.Sequential(compiled), fullgraph=True) if compile_caller else compiled
    agree(caller, eager)


def test_forward_alone_runs_no_hooks_and_a_new_forward_does(agree):
    model = Net().eval()
    eager, compiled = copy.deepcopy(model), refcompiler.compile(model)
    for each in (eager, model):
        each.register_forward_hook(lambda module, args, y: y + 1)
    agree(compiled.forward, eager.forward)
    for each in (eager, compiled):
        each.forward = functools.partial(twice, each.forward)
    agree(compiled, eager)
    copies = copy.deepcopy(compiled), copy.deepcopy(eager)
    nn.init.zeros_(model.gain)
    agree(*copies)


def twice(forward, x):
    return forward(x) * 2


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_global_hooks_that_come_and_go(kind, x):
    def scaling(factor):
        def hook(module, *values):
            changed = values[-1] if kind == "forward" else values[0][0]
            if type(module) is nn.Linear:
                return changed * factor if kind == "forward" else (changed * factor,)

        return hook

    def story(model):
        leaf, seen = x.clone().requires_grad_(), []
        for hook in (None, scaling(2), scaling(3), None):
            with getattr(nn.modules.module, f"register_module_{kind}_hook")(hook) if hook else torch.enable_grad():
                y = model(leaf)
                seen += [y, *torch.autograd.grad(y.sum(), leaf)]
        return seen

    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    torch.testing.assert_close(story(refcompiler.compile(model)), story(model))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
@pytest.mark.parametrize("state", [lambda m: m.forward, lambda m: functools.partial(Net.forward, m)])
def test_a_copy_runs_its_own_compiled_forward(duplicate, state, agree, x):
    model = Net().eval()
    before = copy.deepcopy(model)
    model.forward = refcompiler.compile(state(model))
    assert inspect.signature(model.forward) == inspect.signature(before.forward)
    agree(model, before)
    twin = duplicate(model)
    nn.init.zeros_(model.gain)
    agree(twin, before)
    twin(x).sum().backward()
    assert model.gain.grad is None
    assert twin.gain.grad is not None


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_of_a_module_that_holds_its_compiled_self(duplicate, agree):
    model = Net().eval()
    before = copy.deepcopy(model)
    model.faster = [refcompiler.compile(model)]
    twin = duplicate(model)
    nn.init.zeros_(model.gain)
    agree(twin.faster[0], before)


def test_a_shallow_copy_shares_weights_and_not_attributes(agree):
    compiled = refcompiler.compile(model := Net().eval())
    shallow = copy.copy(compiled)
    shallow.steps = 5
    assert (model.steps, shallow.gain is model.gain) == (0, True)
    agree(shallow, model)


def test_compiled_code_may_walk_over_compiled_layers(agree):
    layers = [nn.Linear(4, 4), nn.Linear(4, 4)]

    def walking(network):
        def walk(x):
            for layer in network.children():
                x = layer.forward(x) + isinstance(layer, nn.Linear)
            return x * sum(weight.sum() for weight in network.parameters())

        return walk

    compiled_layers = nn.Sequential(*map(refcompiler.compile, layers))
    agree(refcompiler.compile(walking(compiled_layers), fullgraph=True), walking(nn.Sequential(*layers)))


def test_compiled_code_sees_a_write_through_either_object(agree):
    class Noting(nn.Linear):
        last = None

        def forward(self, x):
            self.last = super().forward(x)
            return self.last * self.gain

    def calling(layer):
        def call(x):
            layer.gain = layer.gain + 1
            return layer(x) + layer.last

        return call

    model = Noting(4, 4)
    model.gain = 1
    eager = calling(copy.deepcopy(model))
    compiled = refcompiler.compile(calling(refcompiler.compile(model)), fullgraph=True)
    for _ in range(2):
        agree(compiled, eager)


def test_compiled_code_below_the_first_frame_may_ask_for_the_class(x):
    layer = refcompiler.compile(nn.Linear(4, 4))

    def named(x):
        return layer(x) * len(layer.__class__.__name__)

    eager_caller = torch.compiler.disable(lambda x: named(x), recursive=False)
    graphs = []
    compiled = refcompiler.compile(lambda x: eager_caller(x + 0), options={"passes": [graphs.append]})
    for _ in range(3):
        torch.testing.assert_close(compiled(x), layer._orig_mod(x) * len("Linear"))
    assert len(graphs) == 2  # the sum, and `named`
