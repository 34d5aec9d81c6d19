"""Saving and loading by PyTorch's own conventions."""

import contextlib
import io
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.aot_compile import ModelInput
from torch.testing import assert_close

import refcompiler
from refcompiler import RefcompilerError, pipeline, saved
from refcompiler.backends.c import library
from refcompiler.saved import SavedGraph, archive
from tests.harness import IS_TORCH_2_11
from tests.saved.programs import Layer, Order, block, check, check_int4, inputs, int4_operands, int4_product, network

ROOT = Path(__file__).parents[2]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "function.pt"


@pytest.fixture
def saving_enabled():
    """PyTorch 2.11 asks for this where it is not our `compile` that makes the function."""
    with torch._dynamo.config.patch(enable_aot_compile=True) if IS_TORCH_2_11 else contextlib.nullcontext():
        yield


def save(compiled, path, *args):
    ahead = compiled.aot_compile((args, {}))
    ahead.save_compiled_function(str(path))
    return ahead


def load(path):
    with open(path, "rb") as file:
        return torch.compiler.load_compiled_function(file)


def as_a_later_release(monkeypatch):
    monkeypatch.setattr(saved, "RELEASE", "later")


@pytest.mark.parametrize("dynamic", [False, True], ids=["fixed", "symbolic"])
@pytest.mark.parametrize("trains", [False, True], ids=["inference", "training"])
def test_a_function_loads_as_built_and_in_a_later_release(one_target, trains, dynamic, path, monkeypatch, caplog):
    where = one_target.tensors
    ahead = save(one_target.compile(block, fullgraph=True, dynamic=dynamic), path, *inputs(5, trains, where))
    check(ahead, 5, trains, where)
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "lower", None)
        check(load(path), 9 if dynamic else 5, trains, where)
    as_a_later_release(monkeypatch)
    check(load(path), 9 if dynamic else 5, trains, where)
    assert caplog.text.count("compiled again, since another release") == 1


def test_a_loaded_function_has_second_derivatives(path):
    def curvature(fn):
        x, w, total = inputs(trains=True)
        (slope,) = torch.autograd.grad(fn(x, w, total)[1].sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), w), total

    save(refcompiler.compile(block, fullgraph=True), path, *inputs(trains=True))
    assert_close(curvature(load(path)), curvature(block), rtol=1e-3, atol=1e-3)


def test_a_module_trains_after_loading(monkeypatch, saving_enabled):
    x = torch.randn(3, 2, 6, 6)
    compiled = refcompiler.compile(network(), fullgraph=True)
    compiled._aot_compile([ModelInput((x,), {}, [])])
    data = compiled._save_aot_compiled_module()
    for _ in range(2):
        eager, loaded = network(), refcompiler.compile(network(), fullgraph=True)
        loaded._load_aot_compiled_module(data)
        for model in eager, loaded:
            model(x).square().sum().backward()
        got, want = ((model.state_dict(), [p.grad for p in model.parameters()]) for model in (loaded, eager))
        assert_close(got, want, rtol=1e-4, atol=1e-4)
        as_a_later_release(monkeypatch)


def wrapped(function):
    """As transformers wraps a function that a kernel may replace."""

    class Wrapper(torch.nn.Module):
        def forward(self, x):
            return function(x)

    return Wrapper()


def applies(module, x):
    return module(x) + 1


def test_a_module_whose_class_has_no_name_is_saved(path):
    x = torch.randn(4)
    save(refcompiler.compile(applies, fullgraph=True), path, wrapped(sine), x)
    assert_close(load(path)(wrapped(sine), x), x.sin() + 1)
    with pytest.raises(RuntimeError, match="check failed"):
        load(path)(wrapped(torch.cos), x)


def scaling(factor):
    return (lambda x: x * 2) if factor == 2 else (lambda x: x * 3)


def hooked():
    layer = Layer()
    layer.linear.register_forward_hook(lambda module, args, result: -result)
    return layer


def patched():
    layer = Layer()
    layer.linear.forward = torch.sin
    return layer


UNLIKE_LAYERS = {
    "function": (Layer, lambda: Layer(F.silu)),
    "builtin": (lambda: Layer(torch.tanh), lambda: Layer(torch.sigmoid)),
    "method": (lambda: Layer(torch.Tensor.tanh), lambda: Layer(torch.Tensor.sigmoid)),
    "operator": (lambda: Layer(torch.ops.aten.sin.default), lambda: Layer(torch.ops.aten.cos.default)),
    "lambda": (lambda: Layer(scaling(2)), lambda: Layer(scaling(3))),
    "enum": (Layer, lambda: Layer(order=Order.BEFORE)),
    "hook": (Layer, hooked),
    "forward": (Layer, patched),
}


@pytest.mark.parametrize("difference", UNLIKE_LAYERS)
@torch.no_grad()
def test_a_module_that_calls_other_code_is_refused(difference, path):
    if difference == "method" and IS_TORCH_2_11:
        pytest.skip("Dynamo cannot trace a method that a module holds")
    (make, make_other), x = UNLIKE_LAYERS[difference], torch.randn(2, 4)
    save(refcompiler.compile(make().forward, fullgraph=True), path, x)
    loaded, alike = load(path), make()
    assert_close(loaded(alike, x), alike(x))
    with pytest.raises(RuntimeError, match="check failed"):
        loaded(make_other(), x)


def calls(function, x):
    return function(x) + 1


def test_a_function_argument_is_checked_under_torch_compile_too(path):
    x = torch.randn(4)
    with torch._dynamo.config.patch(enable_aot_compile=True):
        save(torch.compile(calls, backend="refcompiler", fullgraph=True), path, torch.sin, x)
    assert_close(load(path)(torch.sin, x), x.sin() + 1)
    with pytest.raises(RuntimeError, match="check failed"):
        load(path)(torch.cos, x)


def selects(x):
    return x * x.max().item(), x[x > 0] * 2


def test_numbers_and_sizes_from_data_are_rebuilt(path, monkeypatch, whole_graphs):
    x = torch.randn(8)
    save(refcompiler.compile(selects, fullgraph=True, dynamic=True), path, x)
    as_a_later_release(monkeypatch)
    loaded = load(path)
    for given in x, -x, torch.randn(11):
        assert_close(loaded(given), selects(given))


def in_a_new_process(code, **environment):
    threads = f"torch.set_num_threads({torch.get_num_threads()})"  # PyTorch guards on it
    prelude = f"import torch\nfrom tests.saved.programs import *\n{threads}\n"
    done = subprocess.run(
        [sys.executable, "-c", prelude + code], cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


def test_a_new_process_needs_no_compiler_and_no_cache(path, tmp_path, saving_enabled):
    save(torch.compile(block, backend="refcompiler", fullgraph=True), path, *inputs(trains=True))
    code = f"check(torch.compiler.load_compiled_function(open({str(path)!r}, 'rb')), trains=True)"
    in_a_new_process(code, PATH="", CC="", REFCOMPILER_CACHE_DIR=str(tmp_path / "empty"))
    assert not list((tmp_path / "empty").iterdir())


def test_code_for_another_processor_is_rebuilt_or_refused(path, monkeypatch, caplog):
    save(refcompiler.compile(block, fullgraph=True), path, *inputs())
    monkeypatch.setattr(library, "instruction_sets", frozenset)
    check(load(path))
    assert "instructions that this processor lacks" in caplog.text
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(RefcompilerError, match=r"this processor lacks.*needs a C compiler"):
        load(path)


def test_int4_weights_are_read_as_the_loading_processor_packs_them(path):
    compiled = refcompiler.compile(int4_product, fullgraph=True)
    check_int4(compiled)
    save(compiled, path, *int4_operands())
    code = f"""
import refcompiler
check_int4(torch.compiler.load_compiled_function(open({str(path)!r}, 'rb')))
check_int4(refcompiler.compile(int4_product, fullgraph=True))
"""
    in_a_new_process(code, ATEN_CPU_CAPABILITY="default")


def to_cosine(graph):
    for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default):
        node.target = torch.ops.aten.cos.default


def sine(x):
    return x.sin()


def test_a_users_pass_runs_again_if_it_has_a_name(path, monkeypatch):
    x = torch.randn(4)
    save(refcompiler.compile(sine, fullgraph=True, options={"passes": [to_cosine]}), path, x)
    save(refcompiler.compile(sine, fullgraph=True, options={"passes": [lambda g: to_cosine(g)]}), f"{path}2", x)
    assert_close(load(f"{path}2")(x), x.cos())
    as_a_later_release(monkeypatch)
    assert_close(load(path)(x), x.cos())
    with pytest.raises(RefcompilerError, match="cannot be imported by name"):
        load(f"{path}2")


def test_a_bad_file_gets_its_cause(path, monkeypatch):
    save(refcompiler.compile(sine, fullgraph=True), path, torch.randn(4))
    data = bytearray(path.read_bytes())
    ours = bytes(data[data.index(b"PK\3\4") : data.rindex(b"PK\5\6") + 22])
    data[data.index(ours) + len(ours) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(RefcompilerError, match="truncated or damaged"):
        load(path)
    with zipfile.ZipFile(foreign := io.BytesIO(), "w") as other:
        other.writestr("data.pkl", b"")
    with monkeypatch.context() as patch:
        patch.setattr(archive, "VERSION", 2)
        newer = archive.write({}, {})
    for given, cause in (ours[:-99], "truncated"), (foreign.getvalue(), "not a function"), (newer, "version 2"):
        with pytest.raises(RefcompilerError, match=cause):
            SavedGraph.deserialize_compile_artifacts(given)


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="it holds records of PyTorch 2.13")
def test_version_1_is_still_read():
    """Our part of `block`, saved for training with symbolic sizes. Never write this file again."""
    graph = SavedGraph.deserialize_compile_artifacts((Path(__file__).parent / "version_1.zip").read_bytes())
    check(lambda x, w, total: graph(total, *x.shape, x, w), 7, trains=True)


def test_cache_artifacts_warm_an_empty_cache(tmp_path, monkeypatch):
    with torch.compiler._cache.CacheArtifactManager.with_fresh_cache():
        monkeypatch.setenv("REFCOMPILER_CACHE_DIR", str(tmp_path / "here"))
        check(refcompiler.compile(block), 3, trains=True)
        data, _ = torch.compiler.save_cache_artifacts()
    torch.compiler.reset()
    monkeypatch.setenv("REFCOMPILER_CACHE_DIR", str(tmp_path / "there"))
    assert torch.compiler.load_cache_artifacts(data).artifacts["refcompiler"]
    assert sorted(os.listdir(tmp_path / "there")) == sorted(os.listdir(tmp_path / "here"))
    monkeypatch.setattr(pipeline, "functionalize", None)
    check(refcompiler.compile(block), 3, trains=True)


def test_caching_precompile_skips_dynamo_in_a_second_process(tmp_path):
    places = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "dynamo"), "TORCH_CACHING_PRECOMPILE": "1"}
    code = "import refcompiler\n{}check(refcompiler.compile(block), trains=True)\n"
    layers = """
for layer in Layer(torch.tanh), Layer(torch.sigmoid):  # this setting drops Dynamo's own guard on the activation
    torch.testing.assert_close(refcompiler.compile(layer.forward)(torch.ones(4)), layer(torch.ones(4)))
"""
    in_a_new_process(code.format("") + layers + "torch.compiler.save_cache_artifacts()", **places)
    in_a_new_process(code.format("torch.compiler.set_stance('fail_on_recompile')\n"), **places)
