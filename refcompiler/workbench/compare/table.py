"""What `compare` returns."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass

from refcompiler.workbench import export
from refcompiler.workbench.units import duration, size

_HEADINGS = ("run time", "speed-up", "compile time", "kernels", "library calls", "memory")


@dataclass
class Row:
    """One way of running the function. What could not be measured is None."""

    name: str
    error: float | None = None
    run_seconds: float | None = None
    compile_seconds: float | None = None
    cache: str | None = None  # "cold", "partly warm" or "warm"
    kernels: int | None = None
    library_calls: int | None = None
    peak_bytes: int | None = None
    failure: str | None = None


@dataclass(frozen=True, repr=False)
class Comparison:
    rows: dict[str, Row]  # "eager", "inductor" and "refcompiler"
    reference: str  # what errors are measured against: "fp64" or "eager"
    notes: list[str]

    def to_json(self) -> str:
        return export.to_json("refcompiler.comparison", **vars(self))

    def _cells(self, row: Row) -> list[str]:
        eager = self.rows["eager"].run_seconds
        cells = [
            None if row.error is None else f"{row.error:.1e}",
            row.run_seconds and duration(row.run_seconds),
            eager and row.run_seconds and f"{eager / row.run_seconds:.2f}x",
            row.compile_seconds and duration(row.compile_seconds) + (f", {row.cache}" if row.cache else ""),
            row.kernels,
            row.library_calls,
            None if row.peak_bytes is None else size(row.peak_bytes),
        ]
        return ["-" if cell is None else str(cell) for cell in cells]

    def __repr__(self) -> str:
        table = {"": [f"error vs {self.reference}", *_HEADINGS]}
        table |= {name: self._cells(row) for name, row in self.rows.items() if not row.failure}
        widths = [max(map(len, column)) for column in zip(*table.values(), strict=True)]
        texts = {name: "  ".join(map(str.rjust, cells, widths)) for name, cells in table.items()}
        texts |= {name: f"failed: {row.failure}" for name, row in self.rows.items() if row.failure}
        lines = [f"{name:<{max(map(len, self.rows))}}  {texts[name]}" for name in ("", *self.rows)]
        return "\n".join([*lines, "", *(textwrap.fill(note, len(lines[0])) for note in self.notes)])
