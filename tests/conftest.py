import importlib.util
import os

import pytest
import torch

from tests.harness import Target


def pytest_configure():
    # Workers that each start a full pool of spinning threads slow one another down many times over.
    if os.environ.get("PYTEST_XDIST_WORKER"):
        torch.set_num_threads(1)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        parameters = getattr(getattr(item, "callspec", None), "params", {})
        on_a_gpu = any(parameters.get(fixture) in ("cuda", "xpu") for fixture in ("target", "one_target", "graphed"))
        if on_a_gpu or "hardware" in item.nodeid:
            item.add_marker(pytest.mark.hardware)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REFCOMPILER_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def fresh_start():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", "emulated-cuda", "emulated-xpu", "cuda", "xpu"])
def target(request):
    """Each device that can run or be emulated here."""
    return _target(request.param)


@pytest.fixture(params=["cpu", "emulated-cuda", "cuda", "xpu"])
def one_target(request):
    """As `target`, with one emulated device: the two share nearly all their code."""
    return _target(request.param)


@pytest.fixture
def whole_graphs():
    """Keeps `.item()` and `nonzero` inside the graph."""
    with torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True):
        yield


def _target(label):
    name = label.removeprefix("emulated-")
    emulate = name != label
    if name != "cpu" and importlib.util.find_spec("triton") is None:
        pytest.skip("needs Triton")
    if name != "cpu" and not emulate and not getattr(torch, name).is_available():
        pytest.skip(f"needs a {name} device")
    return Target(name, emulate)
