"""The JSON that reports and comparisons are saved as. Within a version, fields are only ever added."""

from __future__ import annotations

import dataclasses
import json
import math
from importlib import metadata
from typing import Any

import torch

VERSION = 1


def to_json(schema: str, **fields: Any) -> str:
    made_with = {"refcompiler": metadata.version("refcompiler"), "torch": torch.__version__}
    heading = {"schema": schema, "version": VERSION, "made_with": made_with | {"threads": torch.get_num_threads()}}
    return json.dumps(_plain(heading | fields), indent=1, allow_nan=False)


def _plain(x: Any) -> Any:
    if dataclasses.is_dataclass(x):
        x = {field.name: getattr(x, field.name) for field in dataclasses.fields(x)}
    if isinstance(x, dict) or hasattr(x, "_asdict"):
        return {key: _plain(item) for key, item in (x if isinstance(x, dict) else x._asdict()).items()}
    if isinstance(x, list | tuple):
        return list(map(_plain, x))
    return str(x) if isinstance(x, float) and not math.isfinite(x) else x
