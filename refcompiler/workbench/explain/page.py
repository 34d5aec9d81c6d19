"""A report as one web page. This gathers the data, and `page.js` draws it.

The user's text reaches the page only inside a block of JSON, and leaves that only as the content of text nodes.
"""

from __future__ import annotations

import base64
import hashlib
import html
import json
import linecache
import os
import re
import string
from collections import defaultdict
from collections.abc import Iterable
from importlib import resources
from typing import Any

from torch import fx

from refcompiler.capture.origins import is_pytorchs, origin_of
from refcompiler.ir.plan import Launch
from refcompiler.ir.program import Origin
from refcompiler.pipeline import CompiledGraph
from refcompiler.schedule.assemble import short_name
from refcompiler.workbench.explain.dataflow import Work, fused_graph
from refcompiler.workbench.explain.report import (
    KernelReport,
    LibraryCall,
    Report,
    grouped,
    hotspot_title,
    kernels_of,
    library_call,
    library_calls_of,
    measured,
    op_of,
    refusals_of,
)
from refcompiler.workbench.explain.stages import LISTINGS, graph_modules, tile_steps, tile_text
from refcompiler.workbench.explain.stopwatch import Stopwatch
from refcompiler.workbench.units import counted, duration, size

_CONTEXT = 2  # lines of source on each side of one that was compiled
_FRAME = re.compile(r'^ *File "(.+)", line (\d+), in \S+$', re.MULTILINE)


def document(report: Report) -> str:
    template, style, script = (
        resources.files(__package__).joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    # Only "<" can end a script element or open a comment in one.
    data = json.dumps(_data(report), separators=(",", ":")).replace("<", "\\u003c")
    policy = f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}"
    return string.Template(template).substitute(policy=policy, style=style, script=script, data=data)


def embedded(report: Report) -> str:
    """In a frame with an origin of its own, the page shares no styles, names or keys with the notebook."""
    return (
        '<iframe title="refcompiler report" sandbox="allow-scripts" '
        'style="width: 100%; height: 760px; border: 1px solid #8884; border-radius: 8px; box-sizing: border-box" '
        f'srcdoc="{html.escape(document(report))}"></iframe>'
    )


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


class _Source:
    """Numbers the lines of the user's code that the report refers to."""

    def __init__(self) -> None:
        self.ids: dict[tuple[str, int], int] = {}
        self.quoted: dict[tuple[str, int], str] = {}

    def line(self, file: str, number: int, code: str = "") -> int:
        if code:
            self.quoted[file, number] = code
        return self.ids.setdefault((file, number), len(self.ids))

    def files(self) -> list[dict[str, Any]]:
        numbers = defaultdict(list)
        for file, number in self.ids:
            numbers[file].append(number)
        return [self._file(file, numbers[file]) for file in sorted(numbers, key=is_pytorchs)]

    def _file(self, file: str, used: list[int]) -> dict[str, Any]:
        text = dict(enumerate(linecache.getlines(file), start=1))
        quoted = {number: self.quoted[file, number] for number in used if (file, number) in self.quoted}
        if any(code not in text.get(number, "") for number, code in quoted.items()):
            text = quoted  # the file has gone or changed since it was traced
        nearby = {number + step for number in used for step in range(-_CONTEXT, _CONTEXT + 1)} & text.keys()
        lines = [[n, text.get(n, "(no source)").rstrip(), self.ids.get((file, n))] for n in sorted({*used, *nearby})]
        return {"path": file, "name": os.path.basename(file), "lines": lines}


class _Nodes:
    """Numbers the nodes of one graph, and lists the source lines of each: its callers, and last its own."""

    def __init__(self, source: _Source, modules: Iterable[fx.GraphModule | None]) -> None:
        self.source, self.ids, self.lines = source, dict[Origin, int](), list[list[int]]()
        nodes = (node for module in modules for part in graph_modules(module).values() for node in part.graph.nodes)
        self.stacks = {origin_of(node): stack for node in nodes if (stack := node.meta.get("stack_trace"))}

    def __call__(self, origins: Iterable[Origin]) -> list[int]:
        return list(dict.fromkeys(map(self._number, origins)))

    def _number(self, origin: Origin) -> int:
        if origin not in self.ids:
            frames = _FRAME.findall(self.stacks.get(origin, ""))
            callers = [self.source.line(file, int(number)) for file, number in frames if not is_pytorchs(file)]
            own = [self.source.line(origin.file, origin.line, origin.code)] if origin.file else []
            self.ids[origin] = len(self.lines)
            self.lines.append([line for line in callers if line not in own] + own)
        return self.ids[origin]


def _figures(work: KernelReport | LibraryCall) -> dict[str, Any]:
    """What the roofline and the bars are drawn from."""
    if not work.seconds:
        return {}
    numbers = {"seconds": work.seconds, "flops": work.flops, "bytes": work.bytes_moved, "share": work.share}
    return {"measured": numbers | {"text": measured(work)}, "note": duration(work.seconds)}


def _box(
    work: Work, graph: CompiledGraph, kernels: dict[str, KernelReport], nodes: _Nodes, stopwatch: Stopwatch | None
) -> dict[str, Any]:
    i = work.instruction
    box = {"nodes": nodes(i.origins), "after": work.after, "inputs": work.inputs, "outputs": work.outputs}
    if not isinstance(i, Launch):
        note = "runs what is above" if i.bodies else "library"
        figures = _figures(library_call(i, graph, stopwatch))
        return box | {"kind": "call", "name": op_of(i), "note": note, "detail": i.reason} | figures
    ops = " · ".join(dict.fromkeys(map(short_name, i.origins)))
    kernel = kernels[i.kernel]
    return (
        box | {"kind": "kernel", "name": i.kernel, "note": size(kernel.bytes_moved), "detail": ops} | _figures(kernel)
    )


def _notes(entries: Iterable[Any], nodes: _Nodes) -> list[dict[str, Any]]:
    return [
        {"title": what, "reason": why, "advice": advice, "count": count, "nodes": nodes(origins)}
        for what, why, advice, count, origins in grouped(entries)
    ]


def _graph(graph: CompiledGraph, source: _Source, stopwatch: Stopwatch | None) -> dict[str, Any]:
    nodes, kernels = _Nodes(source, [graph.captured, graph.aten]), {k.name: k for k in kernels_of(graph, stopwatch)}
    tiles = {name: tile_text(name, steps) for name, steps in tile_steps(graph).items()}
    return {
        "role": graph.role,
        "listings": {name: [[x.text, nodes(x.origins)] for x in lines(graph)] for name, lines in LISTINGS.items()},
        "boxes": [_box(work, graph, kernels, nodes, stopwatch) for work in fused_graph(graph.plan)],
        "kernels": [
            {
                "name": k.name,
                "note": f"{k.device} · {size(k.bytes_moved)} · {counted(k.launches, 'launch')}",
                "loops": "\n".join([k.loops, *(f"# {choice}" for choice in k.choices)]),
                "tiles": tiles.get(k.name, "# Its device writes it straight from its loops."),
                "source": k.source.strip("\n"),
                "nodes": nodes(k.origins),
            }
            for k in kernels.values()
        ],
        "refusals": _notes(refusals_of(graph), nodes),
        "calls": _notes(library_calls_of(graph), nodes),
        "lines": nodes.lines,
    }


def _data(report: Report) -> dict[str, Any]:
    source = _Source()
    graphs = [_graph(graph, source, report.stopwatch) for graph in report.graphs]
    breaks = [
        {"title": f"{os.path.basename(at.file)}:{at.line}", "reason": at.reason, "advice": at.advice}
        | {"line": source.line(at.file, at.line, at.code)}
        for at in report.graph_breaks
    ]
    hotspots: list[dict[str, Any]] = [
        {"title": hotspot_title(spot), "reason": "measured" if spot.seconds else "an estimate", "advice": spot.advice}
        | next(({"line": source.line(at.file, at.line, at.code)} for at in spot.origins if at.file), {"nodes": []})
        for spot in report.hotspots
    ]
    counts = {"kernel": report.kernels, "library call": report.library_calls, "graph break": report.graph_breaks}
    figures = [counted(len(items), noun).split(" ", 1) for noun, items in counts.items()]  # type: ignore[arg-type]
    figures += [[size(report.bytes_moved), "moved by kernels"], [duration(sum(report.seconds.values())), "to compile"]]
    figures += [[duration(report.run_seconds), "to run"]] if report.run_seconds else []
    return {
        "name": report.name,
        "rates": max(map(vars, report.rates), key=lambda rates: rates["flops"], default=None),
        "absent": report.absent,
        "figures": figures,
        "times": [[stage, taken, duration(taken)] for stage, taken in report.seconds.items()],
        "graphs": graphs,
        "breaks": breaks,
        "hotspots": hotspots,
        "files": source.files(),
    }
