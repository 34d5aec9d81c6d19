"""Raising our errors through Dynamo, so that they arrive with their own type and message."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch._dynamo import exc

__all__ = ["as_backend_failure"]


def as_backend_failure(error: Exception, backend: Callable[..., Any]) -> Exception:
    """The same error, as one that is a BackendCompilerFailed too. Dynamo would wrap any other in one."""
    kind: Any = type(error)
    return _backend_failure_type(kind)(backend, error, None).with_traceback(error.__traceback__)


@functools.cache
def _backend_failure_type(kind: Any) -> Any:
    def pickled(self: Any) -> Any:
        return self.inner_exception.__reduce__()

    members = {"__module__": kind.__module__, "__reduce__": pickled, "__str__": lambda self: str(self.inner_exception)}
    return type(kind.__name__, (exc.BackendCompilerFailed, kind), members)
