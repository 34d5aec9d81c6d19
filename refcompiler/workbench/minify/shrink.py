"""Shrinks the graph in which `verify` finds a fault, and writes a script that shows it in a new process."""

from __future__ import annotations

import logging
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import fx

from refcompiler.capture.origins import origin_of
from refcompiler.workbench.minify.recording import Recording
from refcompiler.workbench.minify.script import Script
from refcompiler.workbench.verify.call import Verification

log = logging.getLogger("refcompiler")


@dataclass(frozen=True)
class Minified:
    """What `minify` made."""

    verification: Verification  # of the whole call
    reproduced: bool = False  # whether the script, run in a new process, failed in the same way
    path: Path | None = None  # None if there was no fault
    nodes: int = 0
    original_nodes: int = 0
    output: str = ""  # what the script printed

    def __str__(self) -> str:
        if self.path is None:
            return f"There is no fault to shrink, and no script was written. {self.verification}"
        size = f"{self.nodes} of the graph's {self.original_nodes} nodes"
        if self.reproduced:
            return f"{self.verification}\n{self.path} has {size}, and fails in the same way in a new process."
        outcome = f"The fault does NOT reproduce in a new process. {self.path} has {size}, and printed:"
        return f"{self.verification}\n{outcome}\n{self.output}"


def shrink_to_script(found: Verification, keywords: Mapping[str, Any], path: Path) -> Minified:
    if found.ok:
        return Minified(found)
    script, *fallbacks = _candidates(found, keywords)
    for candidate in (script, *fallbacks):
        if (smallest := _shrink(candidate, found, keywords)) is not None:
            script = smallest
            break
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(script.text(found.headline), encoding="utf-8")
    ran = subprocess.run([sys.executable, path.absolute()], capture_output=True, text=True, errors="replace")
    reproduced = ran.returncode == 1 and found.headline in ran.stdout.splitlines()
    output = (ran.stdout + ran.stderr[-2000:] * (not reproduced)).strip()
    result = Minified(found, reproduced, path, script.size, len(script.recording.steps), output)
    if not reproduced:
        log.warning("the fault does not reproduce from %s in a new process", path)
    return result


def _candidates(found: Verification, keywords: Mapping[str, Any]) -> Iterator[Script]:
    """The ATen graph is the nearest to the fault. The captured graph, which comes last, is the most faithful."""
    for evidence in found.evidence:
        recording = Recording(evidence, is_aten=evidence is not found.evidence[-1])
        yield Script(recording, recording.steps, keywords)


def _shrink(whole: Script, found: Verification, keywords: Mapping[str, Any]) -> Script | None:
    def fails(kept: Sequence[fx.Node]) -> bool:
        try:
            again = Script(whole.recording, kept, keywords).run()
        except Exception as error:
            log.debug("a part of the graph does not run by itself: %s", error)
            return False
        return not again.ok and again.headline == found.headline

    # What `verify` pointed at is usually enough, and is far quicker to try than halves of the whole.
    names, lines = {x.node for x in found.origins}, {(x.file, x.line) for x in found.origins}
    named = [node for node in whole.kept if node.name in names]
    on_those_lines = [node for node in whole.kept if origin_of(node)[2:4] in lines]
    starts = dict.fromkeys(map(tuple, filter(None, (named, on_those_lines, whole.kept))))
    start = next(filter(fails, starts), None)
    return None if start is None else Script(whole.recording, _least(start, fails), keywords)


def _least(nodes: Sequence[fx.Node], fails: Callable[[Sequence[fx.Node]], bool]) -> list[fx.Node]:
    """Leaves out ever shorter runs of nodes, until no single one can go."""
    kept, length = list(nodes), (len(nodes) + 1) // 2
    while len(kept) > 1:
        before = len(kept)
        for start in reversed(range(0, before, length)):
            if (rest := kept[:start] + kept[start + length :]) and fails(rest):
                kept = rest
        if length == 1 and len(kept) == before:
            break
        length = (min(length, len(kept)) + 1) // 2
    return kept
