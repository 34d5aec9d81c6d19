"""What a check raises when a stage is wrong."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from refcompiler.ir.errors import CompileError
from refcompiler.ir.program import Origin

STAGES = ("functionalize", "pass", "lower", "schedule", "tiles", "emit", "build", "run")


@dataclass(eq=False)
class Finding(Exception):
    stage: str
    problem: str
    origins: Sequence[Origin] = ()
    culprit: str = ""  # the op or the pass, where one can be told
    kernel: str = ""
    error: str = ""  # the type of the exception, if the stage crashed

    @classmethod
    def of_crash(cls, stage: str, error: BaseException, origins: Sequence[Origin] = (), kernel: str = "") -> Finding:
        if isinstance(error, CompileError):
            stage, origins = error.stage or stage, origins or error.origins
        culprit = origins[0].op if origins and stage in ("functionalize", "lower") else ""
        return cls(stage, str(error), origins, culprit, kernel, type(error.__cause__ or error).__name__)
