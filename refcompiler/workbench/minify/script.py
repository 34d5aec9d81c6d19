"""Writes part of a recorded graph as a script that stands alone, and that verifies it."""

from __future__ import annotations

import base64
import contextlib
import inspect
import io
import itertools
import operator
import textwrap
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.backends import registry
from refcompiler.capture.origins import origin_of
from refcompiler.ir.program import flat
from refcompiler.runtime.printer import arguments_of, literal
from refcompiler.workbench.minify.pickling import pickled, public_name
from refcompiler.workbench.minify.recording import Recording, State, is_item_of_results
from refcompiler.workbench.verify.replay import copied

_IMPORTS = "import base64\nimport io\nimport math\nimport operator\nimport pickle\nimport sys\nimport zlib\n"
_MAIN = """
def unpack(text):
    return zlib.decompress(base64.b64decode(text))


if __name__ == "__main__":
    found = reproduce(torch.load(io.BytesIO(unpack(TENSORS)), weights_only=False), pickle.loads(unpack(OBJECTS)))
    print(found)
    sys.exit(0 if found.ok else 1)
"""
_TAKEN = {"base64", "io", "math", "operator", "pickle", "sys", "zlib", "torch", "refcompiler", "objects", "tensors"}


def _comment(text: object) -> str:
    return f"# {' '.join(str(text).split())}"


def _name(node: fx.Node) -> str:
    return f"{node.name}_" if node.name in _TAKEN else node.name


class Script:
    """What a kept node takes from any other becomes an input, with its recorded layout and contents."""

    def __init__(self, recording: Recording, kept: Sequence[fx.Node], keywords: Mapping[str, Any]) -> None:
        self.recording, self.kept = recording, kept
        self.tensors: dict[str, Any] = {}
        self.objects: list[Any] = []  # what has no literal, such as the user's own lowerings
        self._bodies: list[str] = []
        self._parameters: list[str] = []
        self._set_up: list[str] = []
        self._is_dynamic = False
        self.size = len(kept)  # in nodes
        program = self._program()
        self.code = "\n\n".join([f"{_IMPORTS}\nimport torch\n\nimport refcompiler\n", *self._bodies, program])
        self.code += f"\n\n{self._reproduce(keywords)}"

    def run(self) -> Any:
        """In this process: the very text that is written, less the unpacking."""
        scope: dict[str, Any] = {}  # with no `__name__`, which PyTorch 2.11 would try to import
        exec(compile(self.code, "<minified>", "exec"), scope)
        return scope["reproduce"](copied(self.tensors), self.objects)

    def text(self, headline: str) -> str:
        tensors = io.BytesIO()
        torch.save(copied(self.tensors), tensors)
        blobs = {"TENSORS": tensors.getvalue(), "OBJECTS": pickled(self.objects)}
        data = [
            f'{name} = """\n{base64.encodebytes(zlib.compress(blob, 1)).decode()}"""' for name, blob in blobs.items()
        ]
        heading = [
            _comment(headline),
            f"# Found with PyTorch {torch.__version__}. The exit status is 1 while it is so.",
        ]
        return "\n".join([*heading, self.code, *_listings(self.objects), "", *data, "", _MAIN])

    # Python text

    def _object(self, x: object) -> str:
        self.objects.append(x)
        return f"objects[{len(self.objects) - 1}]"

    def _text(self, x: Any) -> str:
        return _name(x) if isinstance(x, fx.Node) else literal(x, self._text) or public_name(x) or self._object(x)

    def _statement(self, node: fx.Node) -> str:
        arguments = arguments_of(node.args, node.kwargs, self._text)
        if node.op == "call_method":
            call = f"{arguments[0]}.{node.target}({', '.join(arguments[1:])})"
        elif node.target is torch.ops.aten._local_scalar_dense.default:
            call = f"{arguments[0]}.item()"
        elif node.target is operator.getitem:
            call = f"{arguments[0]}[{arguments[1]}]"
        else:
            call = f"{self._text(node.target)}({', '.join(arguments)})"
        origin = origin_of(node)
        return f"{_name(node)} = {call}" + (f"  {_comment(origin.code)}" if origin.code else "")

    def _body(self, module: fx.GraphModule) -> str:
        """Writes the body of a higher-order op as a function, and returns its name."""
        lines = []
        for node in module.graph.nodes:
            if node.op == "get_attr":
                found = operator.attrgetter(node.target)(module)
                text = self._body(found) if isinstance(found, fx.GraphModule) else self._object(found)
                lines.append(f"{_name(node)} = {text}")
            elif node.op != "placeholder":
                lines.append(f"return {self._text(node.args[0])}" if node.op == "output" else self._statement(node))
        name = f"body{len(self._bodies)}"
        self._bodies.append(_function(name, map(_name, module.graph.find_nodes(op="placeholder")), lines))
        return name

    # The program and its inputs

    def _program(self) -> str:
        recording, inside = self.recording, set(self.kept)
        nodes = [x for x in recording.graph.nodes if x in inside or (is_item_of_results(x) and x.args[0] in inside)]
        inside.update(nodes)
        outside = dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in inside)
        lines = [line for node in outside for line in self._take(node)]
        for state, run in itertools.groupby(nodes, recording.states.__getitem__):
            lines += _within(state, recording.ambient, [self._statement(node) for node in run])
        # What is returned must be computed, so a value is returned if anything left out used it.
        results = [x for x in nodes if not x.users or not inside.issuperset(x.users)]
        returned = [x for x in results if isinstance(recording.value(x), torch.Tensor | int | float)]
        return _function("program", self._parameters, [*lines, f"return {self._text(tuple(returned))}"])

    def _take(self, node: fx.Node) -> list[str]:
        """Makes a node's value an input, and returns the lines with which the program gets it from there."""
        name, value, traced = _name(node), self.recording.value(node), internals.example(node)
        if isinstance(value, fx.GraphModule):
            return [f"{name} = {self._body(value)}"]
        if isinstance(value, torch.Tensor):
            self._tensor(name, value, traced)
        elif internals.is_static(traced):
            return [f"{name} = {self._text(value)}"]
        elif isinstance(traced, torch.SymInt) and not internals.depends_on_data(traced):
            self._parameters.append(name)
            self._set_up.append(f"{name} = {value}")
            self._is_dynamic = True
        else:
            self._tensor(f"{name}_holder", torch.tensor(value, dtype=torch.float64 if type(value) is float else None))
            self.size += 1
            return [f"{name} = {name}_holder.item()"]
        return []

    def _tensor(self, name: str, value: torch.Tensor, traced: Any = None) -> None:
        self._parameters.append(name)
        self.tensors[name] = value
        gradient = ", requires grad" * value.requires_grad
        self._set_up.append(f"{name} = tensors[{name!r}]  {_comment(internals.layout_text(value))}{gradient}")
        sizes = traced.shape if isinstance(traced, torch.Tensor) else value.shape
        fixed = [dim for dim, size in enumerate(sizes) if str(size).isdigit()]
        self._is_dynamic |= len(fixed) < len(sizes)
        self._set_up += [f"torch._dynamo.mark_static({name}, {fixed})"] if fixed else []

    def _reproduce(self, keywords: Mapping[str, Any]) -> str:
        lines = ["globals().update(objects=objects)  # the program refers to some"] if self.objects else []
        used = {str(keywords["device"]).partition(":")[0], *(x.device.type for x in self.tensors.values())}
        for device in filter(None, map(registry.get, sorted(used))):
            if not type(device).__module__.startswith("refcompiler."):
                lines.append(f"refcompiler.register_device({self._object(device)})")
        lines += [line for line in self._set_up if self._is_dynamic or "mark_static" not in line]
        chosen = {**keywords, "dynamic": self._is_dynamic, "fullgraph": True}
        settings = ", ".join(f"{key}={self._text(value)}" for key, value in chosen.items() if value not in (None, {}))
        lines.append(f"checked = refcompiler.verify(program, {settings})")
        call = [f"return checked({', '.join(self._parameters)})"]
        whole = "torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True)"
        lines += _within(self.recording.ambient, State({}, True), call, whole)
        return _function("reproduce", ["tensors", "objects"], lines)


def _function(name: str, parameters: Any, lines: Sequence[str]) -> str:
    return f"def {name}({', '.join(parameters)}):\n" + "".join(f"    {line}\n" for line in lines)


def _within(state: State, outer: State, lines: list[str], *more: str) -> list[str]:
    changed = (name for name, dtype in state.autocast.items() if outer.autocast.get(name) != dtype)
    contexts = [f"torch.autocast({name!r}, {state.autocast[name]})" for name in changed]
    contexts += [f"torch.autocast({name!r}, enabled=False)" for name in outer.autocast if name not in state.autocast]
    if state.grad_enabled != outer.grad_enabled:
        contexts.append("torch.enable_grad()" if state.grad_enabled else "torch.no_grad()")
    for context in reversed([*more, *contexts]):
        lines = [f"with {context}:", *(f"    {line}" for line in lines)]
    return lines


def _listings(objects: Sequence[Any]) -> Iterator[str]:
    for number, x in enumerate(flat(objects)):
        with contextlib.suppress(OSError, TypeError):
            source = textwrap.dedent(inspect.getsource(x if inspect.isroutine(x) else type(x)))
            yield "\n".join(
                [f"\n# objects[{number}] is stored below. Its source was:", *map("#   {}".format, source.splitlines())]
            )
