"""Devices from outside the package: `register_device`, the entry-point group, and the example device."""

import ast
import contextlib
import dataclasses
import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import refcompiler
from refcompiler import extend
from refcompiler.backends import registry
from refcompiler.cli import main
from refcompiler.ir.evaluate import evaluate_kernel
from tests.harness import IS_TORCH_2_11, Target, leaf

EXAMPLES = Path(__file__).parents[2] / "examples"


class Abacus(extend.Device):
    """PyTorch has no such device type, so it is its own emulator."""

    name = "abacus"

    def __init__(self):
        self.kernels, self.launches = {}, 0

    def emulator(self):
        return self

    def fingerprint(self):
        return "beads"

    def emit(self, name, kernel):
        self.kernels[name] = kernel
        return extend.KernelSource(name, str(kernel))

    def build(self, sources, options):
        return [functools.partial(self.launch, self.kernels[source.name]) for source in sources]

    def launch(self, kernel, *args):
        self.launches += 1
        return evaluate_kernel(kernel, *args)


def abacus(**attributes):
    return type("Changed", (Abacus,), attributes)()


def on_abacus(fn):
    return refcompiler.compile(fn, device="abacus", emulate=True)


@pytest.fixture(autouse=True)
def no_outside_devices(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    monkeypatch.setattr(registry, "_answered", set())
    registry._plug_ins.cache_clear()
    yield
    registry._plug_ins.cache_clear()
    sys.modules.pop("abacus_plug_in", None)


def install(folder, package, entry):
    """Leaves what pip would of a package with this entry point."""
    info = folder / f"{package}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[refcompiler.devices]\n{entry}\n")


@pytest.fixture
def plug_in(tmp_path, monkeypatch):
    def make(code, name="abacus"):
        install(tmp_path, "beads", f"{name} = abacus_plug_in:device")
        (tmp_path / "abacus_plug_in.py").write_text(f"from {__name__} import *\n{code}\n")
        monkeypatch.syspath_prepend(tmp_path)

    return make


@pytest.mark.parametrize(
    ("device", "message"),
    [
        ("abacus", "Expected an instance of refcompiler.extend.Device, and got 'abacus'"),
        (Abacus, r"got its class: pass Abacus\(\)"),
        (abacus(name="cuda"), "'cuda' is a built-in device"),
        (abacus(name="abacus:0"), "a device type with no index"),
        (abacus(name=None), "name must be"),
        (abacus(capabilities={}), "capabilities must be an instance of Capabilities"),
        (dataclasses.make_dataclass("Compared", [], bases=(Abacus,))(), "must be hashable"),
    ],
)
def test_a_bad_device_is_refused(device, message):
    with pytest.raises(refcompiler.RefcompilerError, match=message):
        refcompiler.register_device(device)
    assert "abacus" not in registry.names()


def test_registering_again_retires_compiled_code():
    first, second, x = Abacus(), Abacus(), torch.arange(4.0)
    refcompiler.register_device(first)
    compiled = on_abacus(lambda x: x * 2)
    compiled(x)
    refcompiler.register_device(second)
    assert compiled(x).tolist() == [0, 2, 4, 6]
    assert (first.launches, second.launches) == (1, 1)


def test_a_new_or_unchanged_device_retires_nothing():
    device, x = Abacus(), torch.ones(3)
    refcompiler.register_device(device)
    compiled = on_abacus(lambda x: x * 2)
    compiled(x)
    refcompiler.register_device(device)
    refcompiler.register_device(abacus(name="slide_rule"))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert compiled(x).tolist() == [2, 2, 2]


@pytest.mark.parametrize("loss", [F.mse_loss, F.smooth_l1_loss])
def test_a_loss_on_a_dtype_that_the_device_lacks(loss):
    if loss is F.mse_loss and IS_TORCH_2_11:
        pytest.skip("eager refuses this gradient in mixed dtypes")
    refcompiler.register_device(abacus(capabilities=extend.Capabilities(dtypes=frozenset({torch.float32}))))
    x, target = torch.randn(5, dtype=torch.bfloat16, requires_grad=True), torch.randn(5)
    got, want = (torch.autograd.grad(fn(x, target), x) for fn in (on_abacus(lambda x, y: loss(x, y)), loss))
    torch.testing.assert_close(got, want)


def test_an_unavailable_device_gives_its_reason():
    refcompiler.register_device(abacus(unavailable=lambda self: "a bead is missing"))
    with pytest.raises(refcompiler.RefcompilerError, match="'abacus' cannot be used: a bead is missing"):
        refcompiler.compile(torch.sin, device="abacus")


def test_a_context_surrounds_the_launches():
    seen = []

    @contextlib.contextmanager
    def context(self, index):
        seen.append(self.launches)
        yield
        seen.append(self.launches)

    refcompiler.register_device(abacus(context=context))
    on_abacus(lambda x: x * 2)(torch.ones(3))
    assert seen == [0, 1]


@pytest.mark.parametrize("code", ["device = Abacus", "device = Abacus()", "device = lambda: Abacus()"])
def test_a_plug_in_loads_when_its_device_is_asked_for(plug_in, code):
    plug_in(code)
    with pytest.raises(refcompiler.RefcompilerError, match="Did you mean 'abacus'"):
        refcompiler.compile(torch.sin, device="abakus")
    assert "abacus_plug_in" not in sys.modules
    assert on_abacus(lambda x: x + 1)(torch.ones(2)).tolist() == [2, 2]
    assert registry.get("abacus").launches == 1


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("import no_such_driver", "ModuleNotFoundError: No module named 'no_such_driver'"),
        ("", "AttributeError"),
        ("device = 3", "Expected an instance"),
        ("device = abacus(name='other')", "The device that it gives is named 'other'"),
    ],
)
def test_a_broken_plug_in_fails_only_for_its_own_device(plug_in, code, cause):
    plug_in(code)
    assert refcompiler.compile(lambda x: x + 1, device="cpu")(torch.ones(2)).tolist() == [2, 2]
    with pytest.raises(refcompiler.RefcompilerError, match="needs a device to emulate"):
        refcompiler.compile(torch.sin, emulate=True)
    with pytest.raises(
        refcompiler.RefcompilerError, match=f"plug_in:device in the package beads, did not load. {cause}"
    ):
        on_abacus(torch.sin)


def test_doctor_shows_a_broken_plug_in(plug_in, capsys):
    plug_in("raise OSError('no driver')")
    assert main(["doctor"]) == 0
    (line,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("abacus"))
    assert "not usable" in line and "package beads" in line and "OSError: no driver" in line


def test_rival_plug_ins_are_refused_until_one_is_registered(plug_in, tmp_path):
    plug_in("device = Abacus")
    install(tmp_path, "pebbles", "abacus = pebbles:device")
    with pytest.raises(refcompiler.RefcompilerError, match=r"package beads and .* package pebbles"):
        on_abacus(torch.sin)
    refcompiler.register_device(device := Abacus())
    assert registry.get("abacus") is device


def test_a_plug_in_cannot_take_a_built_in_name(plug_in):
    plug_in("device = abacus(name='cpu')", name="cpu")
    assert type(registry.get("cpu")).__name__ == "Cpu"


# The example gives PyTorch a device type for good, so it runs in processes of its own.


def run_python(*arguments, path=()):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [EXAMPLES, *path]))}
    process = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def test_the_example_passes_the_quick_conformance_set(tmp_path):
    saved = tmp_path / "results.json"
    words = "-m refcompiler conformance --import simulated_device --device sim --quick --json"
    run_python(*words.split(), saved)
    results = json.loads(saved.read_text())["results"]
    mixed = [result for result in results if result["suite"] == "mixed"]
    assert len(mixed) == 5 and all(result["outcome"] in ("generated", "library", "raises") for result in mixed)
    assert sum(result["outcome"] == "generated" for result in results) >= 20


THROUGH_AN_ENTRY_POINT = """
import runpy, sys, torch, simulated_accelerator
x = torch.arange(4.0, device="sim")
assert "simulated_device" not in sys.modules
assert torch.compile(lambda x: x * 2 + 1, backend="refcompiler")(x).tolist() == [1, 3, 5, 7]
assert "simulated_device" in sys.modules
runpy.run_module("simulated_device", run_name="__main__")
"""


def test_the_example_is_found_through_an_entry_point_by_its_tensors(tmp_path):
    install(tmp_path, "sim", "sim = simulated_device:Simulated")
    assert "np.exp(" in run_python("-c", THROUGH_AN_ENTRY_POINT, path=[tmp_path])


def test_the_example_uses_only_public_names():
    tree = ast.parse((EXAMPLES / "simulated_device.py").read_text())
    imports = [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert [line for line in imports if "refcompiler" in line] == [
        "import refcompiler",
        "from refcompiler import extend as ir",
    ]
    public = {"ir": extend.__all__, "refcompiler": refcompiler.__all__}
    used = [(ast.unparse(node.value), node.attr) for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    assert [(module, name) for module, name in used if name not in public.get(module, [name])] == []


def only_pointwise(self, name, kernel):
    if any(phase.inner for phase in kernel.phases):
        raise extend.Unsupported("no reductions yet")
    return Abacus.emit(self, name, kernel)


def nothing(self, name, kernel):
    raise extend.Unsupported("no reductions yet")


@pytest.mark.parametrize("emit", [only_pointwise, nothing])
def test_the_ops_of_a_declined_kernel_go_to_the_library(emit):
    def fn(x, w, state):
        state.mul_(2)
        hidden = F.layer_norm((x @ w).tanh() @ w, (24,))
        return torch.cond(x[0, 0] > 0, lambda h: h.softmax(1), lambda h: h.cumsum(0), (hidden,)) @ w + 1

    refcompiler.register_device(device := abacus(emit=emit))
    report = Target("abacus", True).check(fn, leaf(20, 24), leaf(24, 24), torch.ones(3), tolerance=1e-3)
    declined = {
        call.op for call in report.library_calls if call.reason == "abacus declined its kernel: no reductions yet"
    }
    assert {
        "aten.native_layer_norm.default",
        "aten.cumsum.default",
        "aten.native_layer_norm_backward.default",
    } <= declined
    assert ("aten.tanh.default" in declined) == (emit is nothing) == (device.launches == 0)
