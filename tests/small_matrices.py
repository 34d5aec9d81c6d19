"""Makes the compiler treat a small matrix as it would a wide one, so that tests of those stay quick."""

import contextlib
from dataclasses import replace
from unittest import mock

from refcompiler.backends import cpu, registry

SIZES = {"smallest_wide_matrix": 2048, "chunk_elements": 2048, "chunk_rows": 32}


@contextlib.contextmanager
def counted_as_wide(chains=True):
    """With `chains`, a kernel may also keep one to itself though it has too few rows to fill the device."""
    gpus = [registry.get(name) for name in ("cuda", "xpu")]
    gpus += [gpu.emulator() for gpu in gpus]
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(cpu, "TUNING", replace(cpu.TUNING, **SIZES)))
        for gpu in gpus:
            stack.enter_context(mock.patch.dict(vars(gpu), capabilities=replace(gpu.capabilities, **SIZES)))
        for device in (registry.get("cpu"), *gpus) if chains else ():

            def panel(shape, *rest, usual=device.product_panel):
                return usual(shape._replace(is_reduced=False), *rest)

            stack.enter_context(mock.patch.object(device, "product_panel", panel))
        yield
