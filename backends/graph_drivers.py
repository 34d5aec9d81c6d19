"""Graph drivers: one over PyTorch's stream capture, for CUDA and XPU alike, and a strict one for emulation."""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, has_torch_function

from refcompiler.backends.device import Launcher
from refcompiler.ir.errors import DeviceError
from refcompiler.ir.program import flat, map_tree


class StreamGraphDriver:
    """`runtime` is torch.cuda or torch.xpu. Call it with its GPU current, as `Device.context` makes it."""

    def __init__(self, runtime: Any, index: int | None) -> None:
        self._runtime, self._index = runtime, index
        self._last_stream: Any = None

    @functools.cached_property
    def _capture_stream(self) -> Any:
        # The default stream cannot be captured. Graphs share their pool's memory only if they were captured on one.
        return self._runtime.Stream(self._index)

    def ready(self) -> bool:
        if self._runtime.is_current_stream_capturing():
            return False
        stream = self._runtime.current_stream(self._index)
        if self._last_stream is not None and stream != self._last_stream:
            stream.wait_stream(self._last_stream)
        self._last_stream = stream
        return True

    def new_pool(self) -> Any:
        return self._runtime.graph_pool_handle()

    def capture(self, work: Callable[[], object], pool: Any) -> Any:
        self._runtime.synchronize(self._index)
        self._runtime.empty_cache()  # the pool cannot take cached blocks, and they cannot be released during capture
        try:
            return self._capture(work, pool)
        except BaseException:
            # A capture that breaks leaves PyTorch's generator refusing to draw outside one, until another has ended.
            with contextlib.suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
                self._capture(lambda: None, self.new_pool())
            raise

    def _capture(self, work: Callable[[], object], pool: Any) -> Any:
        runtime = self._runtime
        graph = (getattr(runtime, "CUDAGraph", None) or runtime.XPUGraph)()
        # By default CUDA fails a capture for what any thread does, such as a data loader's pinning of memory.
        has_modes = "capture_error_mode" in inspect.signature(graph.capture_begin).parameters
        with _collector_paused(), runtime.stream(self._capture_stream):
            graph.capture_begin(pool=pool, **({"capture_error_mode": "thread_local"} if has_modes else {}))
            try:
                work()
            except BaseException:
                with contextlib.suppress(RuntimeError):  # it would only say that something failed earlier
                    graph.capture_end()
                raise
            graph.capture_end()
        return graph

    def replay(self, graph: Any) -> None:
        graph.replay()


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Destroying an old graph is not allowed during capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


# Emulation

_POISON = 0xFF  # NaN in every floating type, and -1 in the signed integers
_METADATA = {"__get__", "size", "stride", "numel", "dim", "storage_offset", "data_ptr", "untyped_storage"}
_HOST_READS = {"item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__"}
_DEPENDS_ON_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_capturing = threading.local()
_Pool = weakref.WeakSet[torch.UntypedStorage]  # what outlives the replays of its graphs


class EmulatedGraphDriver:
    """Makes on CPU tensors the mistakes show that a GPU would punish.

    Nothing runs during capture. A graph keeps numbers and addresses, never tensors. Memory that has been freed since
    reads as poison. So does all of a pool after each replay in it, but for the tensors that that graph's work returned.

    Library calls share a workspace, as cuBLAS's do on one stream. The first call allocates it in its own graph's pool,
    and destroying any graph frees it. From then on only the graphs of that pool may be replayed with it.
    """

    def __init__(self) -> None:
        self._faults = 0
        self._workspace: _Workspace | None = None

    def ready(self) -> bool:
        return getattr(_capturing, "graph", None) is None

    def new_pool(self) -> _Pool:
        return weakref.WeakSet()

    def capture(self, work: Callable[[], object], pool: _Pool) -> _EmulatedGraph:
        graph = _capturing.graph = _EmulatedGraph(pool)
        weakref.finalize(graph, self.release_workspaces)
        try:
            with graph:
                if not has_torch_function((pool,)):
                    raise DeviceError("library calls cannot be recorded while torch functions are disabled")
                graph.kept = {x.untyped_storage() for x in flat(work()) if isinstance(x, torch.Tensor)}
        finally:
            _capturing.graph = None
        pool.update(graph.kept.intersection(graph.temporaries))
        if not all(node.is_kernel for node in graph.nodes):
            graph.workspace = self._workspace = self._workspace or _Workspace(pool)
        return graph

    def release_workspaces(self) -> None:
        self._workspace = None

    def replay(self, graph: _EmulatedGraph) -> None:
        workspace = graph.workspace
        if workspace and workspace is not self._workspace and workspace.pool is not graph.pool:
            raise DeviceError("a graph was replayed after the workspace of its library calls had been freed")
        try:
            for node in graph.nodes:
                self._faults |= node.run()
        finally:
            for storage in {*graph.temporaries, *graph.pool} - graph.kept:
                _fill(storage, _POISON)

    def take_faults(self) -> int:
        faults, self._faults = self._faults, 0
        return faults


def recordable(launcher: Launcher) -> Launcher:
    """A launcher that adds to the graph being captured, if there is one, as a launch on a capturing stream does."""

    def launch(*args: Any) -> int:
        if (graph := getattr(_capturing, "graph", None)) is None:
            return launcher(*args)
        graph.nodes.append(_Node(launcher, map_tree(_Address.of, (args, {})), is_kernel=True))
        return 0

    return launch


def _over(storage: torch.UntypedStorage, dtype: torch.dtype, *layout: Any) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *layout)


def _fill(storage: torch.UntypedStorage, byte: int) -> torch.UntypedStorage:
    _over(storage, torch.uint8).fill_(byte)
    return storage


@dataclass(eq=False)
class _Workspace:
    pool: _Pool  # where it was allocated


@dataclass(frozen=True)
class _Address:
    storage: Callable[[], torch.UntypedStorage | None]
    start: int
    length: int
    dtype: torch.dtype
    layout: tuple[Any, ...]  # offset, shape and strides

    @classmethod
    def of(cls, x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        storage, layout = x.untyped_storage(), (x.storage_offset(), x.shape, x.stride())
        return cls(weakref.ref(storage), storage.data_ptr(), storage.nbytes(), x.dtype, layout)

    def tensor(self) -> torch.Tensor:
        storage = self.storage()
        if storage is None or storage.data_ptr() != self.start:
            return self.filled_with(_POISON)
        return _over(storage, self.dtype, *self.layout)

    def filled_with(self, byte: int) -> torch.Tensor:
        return _over(_fill(torch.UntypedStorage(self.length), byte), self.dtype, *self.layout)


@dataclass(frozen=True)
class _Node:
    function: Callable[..., Any]
    arguments: Any
    results: Sequence[Any] = ()
    is_kernel: bool = False

    def call(self, load: Callable[[_Address], torch.Tensor]) -> Any:
        args, kwargs = map_tree(lambda x: load(x) if isinstance(x, _Address) else x, self.arguments)
        return self.function(*args, **kwargs)

    def run(self) -> int:
        returned = self.call(_Address.tensor)
        for place, result in zip(self.results, flat(returned), strict=False):
            if place is not None:
                if result.shape != place.layout[1]:
                    raise DeviceError(f"{self.function} was recorded, and the size of its result depends on data")
                distinct = tuple(slice(None) if stride else slice(1) for stride in place.layout[2])
                place.tensor()[distinct] = result[distinct]
        return returned if self.is_kernel else 0


@dataclass(eq=False)
class _EmulatedGraph(TorchFunctionMode):
    """While it is entered, it takes the place of every PyTorch call."""

    pool: _Pool
    kept: set[torch.UntypedStorage] = field(default_factory=set)
    nodes: list[_Node] = field(default_factory=list)
    temporaries: list[torch.UntypedStorage] = field(default_factory=list)
    workspace: _Workspace | None = None

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _METADATA:
            return func(*args, **kwargs)
        if name in _HOST_READS or _DEPENDS_ON_DATA.intersection(getattr(func, "tags", ())):
            raise DeviceError(f"{name} waits for the device, which is not allowed during capture")
        if func in (torch.empty, torch.empty_strided):
            return self._adopt(func(*args, **kwargs))

        # A GPU's library knows the layout of its results without running. Ours finds out by a rehearsal on blanks.
        node = _Node(func, map_tree(_Address.of, (tuple(args), kwargs)))
        blanks: list[torch.Tensor] = []

        def blank(address: _Address) -> torch.Tensor:
            blanks.append(address.filled_with(0))
            return blanks[-1]

        with torch.random.fork_rng(devices=[]):
            try:
                rehearsed = node.call(blank)
            except DeviceError:
                raise
            except RuntimeError:  # zeros are not in its domain
                shapes = node.call(lambda address: address.filled_with(0).to("meta"))
                rehearsed = map_tree(lambda x: torch.empty_like(x, device="cpu") if torch.is_tensor(x) else x, shapes)
        given = dict(zip(map(id, blanks), filter(torch.is_tensor, flat((tuple(args), kwargs))), strict=True))
        made = [x if torch.is_tensor(x) and id(x) not in given else None for x in flat(rehearsed)]
        if any(x is not None and x.untyped_storage() is y.untyped_storage() for x in made for y in blanks):
            return func(*args, **kwargs)  # a view is no work for the device
        places = [None if x is None else _Address.of(self._adopt(x)) for x in made]
        self.nodes.append(_Node(func, node.arguments, places))
        return map_tree(lambda x: given.get(id(x), x), rehearsed)

    def _adopt(self, x: torch.Tensor) -> torch.Tensor:
        self.temporaries.append(_fill(x.untyped_storage(), _POISON))
        return x
