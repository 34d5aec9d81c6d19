"""A simulated accelerator, "sim". It stands for a vendor's PyTorch plug-in, and knows nothing of refcompiler.

Importing it gives PyTorch the device type. Its memory is the host's, and its operators are PyTorch's CPU kernels.
A real plug-in does this in C++; doing it in Python takes some of PyTorch's private and experimental names.
"""

import functools
from typing import Any

import numpy
import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_map

aten = torch.ops.aten


class _Runtime(backend_registration._DummyBackendModule):
    """What becomes `torch.sim`. Random numbers come from the host's generator."""

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device: object = None) -> torch.Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, state: torch.Tensor, device: object = None) -> None:
        torch.set_rng_state(state)


backend_registration._setup_privateuseone_for_python_backend("sim", _Runtime())
SIM, _HOST = torch.device("sim", 0), torch.device("cpu")
_CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_TAKE_HOST_TENSORS = ("aten::_copy_from", "aten::index.", "aten::_index_put_impl_")


def memory(tensor: torch.Tensor) -> numpy.ndarray:
    """The device's memory from a tensor's first element on, as a flat array."""
    whole = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().on_host)
    return whole[tensor.storage_offset() :].numpy()


def _lay_out(tensor: torch.Tensor, storage: torch.UntypedStorage, like: torch.Tensor) -> torch.Tensor:
    place = storage, like.storage_offset(), like.shape, like.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNELS, tensor, *place)


def _with_numbers_as_tensors(op: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """PyTorch unwraps the 2 of `x % 2` on its way to Python, and only some operators would wrap it again."""
    if len(args) < 2 or torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__):
        return args

    def restored(x: Any, parameter: Any) -> Any:
        if not (isinstance(x, int | float | complex) and isinstance(parameter.type, torch.TensorType)):
            return x
        return torch.from_numpy(numpy.array(x)).to(torch.result_type(*args[:2]))

    return tuple(map(restored, args, op._schema.arguments))


@torch.compiler.disable  # as a real kernel would be, it is hidden from Dynamo
def _run(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs an operator on host tensors that share the arguments' memory, and hands its results to the device."""
    storages: dict[int, torch.UntypedStorage] = {}  # the device's, by the identity of the host's
    twins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def to_host(x: Any) -> Any:
        if isinstance(x, torch.device):
            return _HOST
        if isinstance(x, torch.UntypedStorage):
            storages[id(x.on_host)] = x
            return x.on_host
        if not isinstance(x, torch.Tensor):
            return x
        if x.device != SIM and x.dim() and not op.name().startswith(_TAKE_HOST_TENSORS):
            raise RuntimeError(f"{op} expected all tensors to be on {SIM}, and one is on {x.device}")
        twin = _lay_out(torch.empty(0, dtype=x.dtype), to_host(x.untyped_storage()), x) if x.device == SIM else x
        torch._C._set_conj(twin, x.is_conj())
        torch._C._set_neg(twin, x.is_neg())
        twins[id(twin)] = twin, x
        return twin

    def to_device(twin: Any) -> Any:
        if not isinstance(twin, torch.Tensor):
            return twin
        x = twins[id(twin)][1] if id(twin) in twins else torch._C._acc.create_empty_tensor((0,), twin.dtype)
        if x is twin:
            return x
        on_host = twin.untyped_storage()
        storage = storages.get(id(on_host))
        if storage is None or storage.data_ptr() != on_host.data_ptr():  # new, or moved by a resize
            storage = torch._C._construct_storage_from_data_pointer(on_host.data_ptr(), SIM, on_host.nbytes())
            storage.on_host = on_host
        torch._C._set_conj(x, twin.is_conj())
        torch._C._set_neg(x, twin.is_neg())
        return _lay_out(x, storage, twin)

    args, kwargs = tree_map(to_host, (_with_numbers_as_tensors(op, args), kwargs))
    if op is aten._copy_from.default:
        return to_device(args[1].copy_(args[0]))
    return tree_map(to_device, op(*args, **kwargs))


@torch.compiler.disable
def _autocast(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs an operator in autocast's dtype."""
    dtype = torch.get_autocast_dtype("sim")
    eligible = (torch.float16, torch.bfloat16, torch.float32)
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)):
        return op(*(x.to(dtype) if getattr(x, "dtype", None) in eligible else x for x in args), **kwargs)


def _clone_storage(storage: torch.UntypedStorage, usual: Any = torch.UntypedStorage.clone) -> torch.UntypedStorage:
    """For `copy.deepcopy`. The usual way would ask the device's allocator, and Python cannot register one."""
    if storage.device != SIM:
        return usual(storage)
    return torch.empty(0, dtype=torch.uint8, device=SIM).set_(storage).clone().untyped_storage()


def _operator(name: str) -> Any:
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(aten, packet), overload or "default")


torch.UntypedStorage.clone = _clone_storage
_kernels, _defaults = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
_names = [name for name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU") if name.startswith("aten::")]
for _op in map(_operator, [*_names, "_copy_from", "convolution", "convolution_backward"]):
    _kernels.impl(_op, functools.partial(_run, _op), "PrivateUse1")
for _op in map(_operator, ["linear", "matmul", "baddbmm", "conv2d", "scaled_dot_product_attention"]):
    _kernels.impl(_op, functools.partial(_autocast, _op), "AutocastPrivateUse1")
_defaults.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
# PyTorch resolves a lazy conjugate or negation by copying, so the copy itself must take such a tensor as it is.
for _key in ("Conjugate", "Negative"):
    _kernels.impl("_copy_from", torch.library.fallthrough_kernel, _key)
