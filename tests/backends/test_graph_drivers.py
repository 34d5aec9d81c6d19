"""The stream driver against autospecced `torch.cuda` and `torch.xpu`, and the strictness of the emulated one."""

import contextlib
import gc
from unittest import mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from refcompiler.backends import cuda, registry, xpu
from refcompiler.backends.graph_drivers import EmulatedGraphDriver, StreamGraphDriver, recordable
from refcompiler.ir.errors import DeviceError, Fault
from refcompiler.options import Options
from refcompiler.pipeline import compile_aten
from refcompiler.runtime.graphs.tree import Tree

aten = torch.ops.aten
POOL = (0, 7)


class Streams:
    """The stream and graph functions of a device module, with their real signatures. It logs what is asked."""

    def __init__(self, name):
        self.name, self.module, self.log = name, getattr(torch, name), []
        graph_class = f"{name.upper()}Graph"
        used = ["stream", "current_stream", "graph_pool_handle", "empty_cache", "synchronize"]
        self.specs = specs = {each: mock.create_autospec(getattr(self.module, each)) for each in used}
        specs["is_current_stream_capturing"] = mock.create_autospec(self.module.is_current_stream_capturing)
        specs["is_current_stream_capturing"].side_effect = lambda: self.capturing
        self.real_graph, self.real_stream = getattr(self.module, graph_class), self.module.Stream
        specs[graph_class] = self._new_graph
        specs["Stream"] = mock.create_autospec(self.real_stream.__new__.__get__(self.real_stream))
        specs["Stream"].side_effect = lambda index: self.new_stream(f"side stream of {index}")
        specs["stream"].side_effect = self.switched_to
        specs["current_stream"].side_effect = lambda index: self.current
        specs["graph_pool_handle"].return_value = POOL
        for each in ("synchronize", "empty_cache"):
            specs[each].side_effect = lambda *args, each=each: self.log.append((each, *args))
        self.current, self.capturing = self.new_stream("default stream"), False

    def new_stream(self, label):
        stream = mock.NonCallableMock(spec=self.real_stream, label=label)
        stream.wait_stream = mock.create_autospec(self.real_stream.wait_stream.__get__(stream))
        return stream

    @contextlib.contextmanager
    def switched_to(self, stream):
        previous, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = previous

    def _new_graph(self):
        graph = mock.create_autospec(self.real_graph, instance=True)

        def note(method, capturing):
            def effect(**keywords):
                self.capturing = capturing
                self.log.append((method, self.current.label, *keywords.items()))

            getattr(graph, method).side_effect = effect

        note("capture_begin", True), note("capture_end", False), note("replay", False)
        return graph

    def patched(self):
        return mock.patch.multiple(self.module, **self.specs)


@pytest.fixture(params=["cuda", "xpu"])
def streams(request):
    streams = Streams(request.param)
    with streams.patched():
        yield streams


def test_capture_is_on_a_side_stream_and_replay_on_the_current_one(streams):
    driver = StreamGraphDriver(streams.module, 1)
    graph = driver.capture(lambda: streams.log.append(("work", gc.isenabled())), driver.new_pool())
    driver.replay(graph)
    mode = {"cuda": [("capture_error_mode", "thread_local")], "xpu": []}[streams.name]
    assert streams.log == [
        ("synchronize", 1),
        ("empty_cache",),
        ("capture_begin", "side stream of 1", ("pool", POOL), *mode),
        ("work", False),
        ("capture_end", "side stream of 1"),
        ("replay", "default stream"),
    ]
    assert gc.isenabled()
    driver.capture(lambda: None, POOL)
    assert streams.specs["Stream"].call_count == 1


def test_a_failed_capture_is_ended_and_leaves_the_stream_as_it_was(streams):
    def work():
        raise RuntimeError("the real cause")

    with pytest.raises(RuntimeError, match="the real cause"):
        StreamGraphDriver(streams.module, 0).capture(work, POOL)
    assert (streams.capturing, streams.current.label, gc.isenabled()) == (False, "default stream", True)
    # The second is an empty one, whose end lets the generator draw again.
    assert [entry[0] for entry in streams.log[2:]] == ["capture_begin", "capture_end"] * 2


def test_a_new_stream_waits_for_the_last_and_a_capturing_one_is_left_alone(streams):
    driver, first, second = StreamGraphDriver(streams.module, 0), streams.current, streams.new_stream("second")
    assert driver.ready() and driver.ready()
    first.wait_stream.assert_not_called()
    with streams.switched_to(second):
        assert driver.ready()
    second.wait_stream.assert_called_once_with(first)
    streams.capturing = True
    assert not driver.ready()


@pytest.mark.parametrize("family", [cuda, xpu])
def test_a_compiled_function_launches_into_the_capture_and_then_only_replays(family, monkeypatch):
    """All of the real path, with CPU tensors standing for the GPU's. No kernel runs, so only addresses are checked."""
    pytest.importorskip("triton")
    from tests.backends.triton import recording

    device = family.device()
    streams, inputs = Streams(device.name), [torch.randn(8) for _ in range(5)]
    graph = make_fx(lambda x: x + 1, tracing_mode="fake")(inputs[0])
    monkeypatch.setitem(registry._registered, "cpu", device)
    with recording.machine(device.name) as machine, streams.patched():
        machine.get_current_stream = lambda index: streams.current.label
        run = compile_aten(graph, "inference", Options(mode="reduce-overhead")).executable.entry_point()
        addresses = [run([x])[0].data_ptr() for x in inputs]
    warm_up, captured = machine.launches
    assert (warm_up.stream, warm_up.args["in0"]) == ("default stream", inputs[0].data_ptr())
    assert captured.stream.startswith("side stream")
    assert captured.args["in0"] not in [x.data_ptr() for x in inputs]
    assert addresses[1:] == [captured.args["out0"]] * 4
    assert [entry[0] for entry in streams.log if entry[0].startswith(("capture", "replay"))] == [
        "capture_begin",
        "capture_end",
        *["replay"] * 4,
    ]


def test_cublas_workspaces_are_freed_on_both_sides_of_a_capture():
    streams = Streams("cuda")

    def release():
        streams.log.append(("release",))

    with streams.patched(), mock.patch.object(torch._C, "_cuda_clearCublasWorkspaces", release, create=True):
        tree = Tree(cuda.device(), 0, StreamGraphDriver(torch.cuda, 0))
        tree.capture(lambda: None, tree.pool())
    asked = [entry[0] for entry in streams.log]
    assert asked == ["release", "synchronize", "empty_cache", "capture_begin", "capture_end", "release"]


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of PyTorch")
def test_pytorch_has_the_function_that_frees_workspaces():
    assert callable(torch._C._cuda_clearCublasWorkspaces)


# The emulated driver


@recordable
def scale(x, out, factor):
    out.copy_(x * factor)
    return Fault.INDEX if factor < 0 else 0


@pytest.fixture
def driver():
    return EmulatedGraphDriver()


def test_nothing_runs_during_capture(driver):
    x, out, noise, state = torch.ones(2, 2), torch.zeros(2, 2), torch.zeros(4), torch.get_rng_state()

    def work():
        assert not driver.ready()
        scale(aten.mm.default(x, x), out, 3)
        noise.copy_(aten.rand.default([4]))

    graph = driver.capture(work, driver.new_pool())
    assert not out.any() and not noise.any() and torch.equal(torch.get_rng_state(), state)
    x += 1
    driver.replay(graph)
    assert out.tolist() == [[24, 24]] * 2
    torch.set_rng_state(state)
    assert torch.equal(noise, torch.rand(4))


def test_numbers_and_addresses_are_frozen(driver):
    x, out, factor = torch.ones(2), torch.zeros(2), [2]
    old = x.view(2)
    graph = driver.capture(lambda: scale(x, out, factor[0]), driver.new_pool())
    factor[0] = 5
    x.set_(torch.full((2,), 7.0))
    driver.replay(graph)
    assert torch.equal(out, old * 2)


def test_freed_memory_is_poison(driver):
    inputs, out = [torch.ones(2)], torch.zeros(2)
    graph = driver.capture(lambda: scale(inputs[0], out, 2), driver.new_pool())
    inputs.clear()
    driver.replay(graph)
    assert out.isnan().all()


def test_nothing_in_the_pool_outlives_a_replay(driver):
    x, leaked = torch.ones(2), []
    driver.replay(driver.capture(lambda: leaked.append(aten.neg.default(x)), driver.new_pool()))
    assert leaked[0].isnan().all()


def test_what_the_work_returns_lasts_until_the_next_replay_in_its_pool(driver):
    x, kept, pool = torch.ones(2), [], driver.new_pool()
    first = driver.capture(lambda: kept.append(aten.neg.default(x)) or kept, pool)
    elsewhere, beside = (driver.capture(lambda: None, each) for each in (driver.new_pool(), pool))
    driver.replay(first)
    driver.replay(elsewhere)
    assert kept[0].tolist() == [-1, -1]
    driver.replay(beside)
    assert kept[0].isnan().all()


def test_destroying_a_graph_frees_the_workspace_that_another_pools_graph_uses(driver):
    x, pool = torch.ones(2, 2), driver.new_pool()
    first, beside, elsewhere = (driver.capture(lambda: x @ x, each) for each in (pool, pool, driver.new_pool()))
    driver.replay(elsewhere)
    del first
    gc.collect()
    driver.replay(beside)
    with pytest.raises(DeviceError, match="workspace"):
        driver.replay(elsewhere)


@pytest.mark.parametrize("waits", [torch.Tensor.item, aten.nonzero.default, bool])
def test_waiting_for_the_device_fails_the_capture(driver, waits):
    x = torch.ones(1)
    with pytest.raises(DeviceError, match="waits for the device"):
        driver.capture(lambda: waits(x), driver.new_pool())
    assert driver.ready()


def test_a_library_call_that_refuses_zeros_is_still_recorded(driver):
    x, y, out = torch.tensor([7, 9]), torch.tensor([2, 3]), torch.tensor([0, 0])
    driver.replay(driver.capture(lambda: out.copy_(aten.floor_divide.default(x, y)), driver.new_pool()))
    assert out.tolist() == [3, 3]


def test_faults_wait_to_be_taken(driver):
    x = torch.ones(2)
    graph = driver.capture(lambda: scale(x, x, -1), driver.new_pool())
    assert driver.take_faults() == 0
    driver.replay(graph)
    assert [driver.take_faults(), driver.take_faults()] == [Fault.INDEX, 0]
