"""The rules that keep the layers apart, checked on the source. Each rule is also shown to catch a breach."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = {
    path.relative_to(ROOT).as_posix(): ast.parse(path.read_text())
    for folder in ("ir", "backends", "refcompiler")
    for path in sorted((ROOT / folder).rglob("*.py"))
}
STAGES = ["optimizers", "capture", "functionalize", "partition", "lower", "collectives", "schedule", "cache", "runtime"]
ORDER = ["progress", "torch_internals", "options", *STAGES, "library_trials", "search", "pipeline", "saved", "extend"]
ORDER += ["workbench", "api", "__init__", "conformance", "cli", "__main__"]
PRIVATE_NAMES_ALLOWED = ("refcompiler/torch_internals", "refcompiler/conformance/torch_testing.py")
# Private members of tensors, storages, operators and nodes, whose owner's type the source does not show.
PRIVATE_MEMBERS = {"_schema", "_cdata", "_base", "_version", "_op", "_overloadname", "_expr", "_boxed_call"}


def dotted_names(tree):
    """Each name that is imported, and each chain of attributes that starts at one, in full."""
    bound = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{'.' * node.level}{node.module or ''}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                if prefix or alias.asname:
                    bound[alias.asname or alias.name] = prefix + alias.name
                else:
                    bound[alias.name.split(".")[0]] = alias.name.split(".")[0]
                yield node.lineno, prefix + alias.name
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and re.fullmatch(r"[\w.]+", text := ast.unparse(node)):
            first, _, rest = text.partition(".")
            if first in bound:
                yield node.lineno, f"{bound[first]}.{rest}"


def device_names(path, tree):
    """Outside `backends/`, a GPU is never named. The host may be, as a place for data, but is never compared with."""
    if path.startswith("backends/"):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and re.fullmatch(r"(cuda|xpu)(:\d*)?", str(node.value)):
            yield node.lineno, node.value
        elif isinstance(node, ast.Attribute) and node.attr in ("cuda", "xpu", "is_cuda", "is_xpu"):
            yield node.lineno, node.attr
        elif isinstance(node, ast.Compare | ast.MatchValue) and "'cpu'" in ast.unparse(node):
            yield node.lineno, ast.unparse(node)
    for line, name in dotted_names(tree):
        if re.match(r"(refcompiler\.backends\.(cpu|cuda|xpu|triton)|triton)\b", name):
            yield line, name


def upward_imports(path, tree):
    allowed = {"ir": r"\.ir\b", "backends": r"\.(ir|backends)\b", "refcompiler": ""}[path.split("/")[0]]
    for line, name in dotted_names(tree):
        ours = re.match(r"refcompiler\b", name)
        if re.match(r"\.|(ir|backends|tests|tools|benchmarks)\b", name) or (ours and not re.match(allowed, name[11:])):
            yield line, name


def imports_against_the_order(path, tree):
    """Each part of `refcompiler/` imports only those before it, so there is no cycle."""
    folder, part = (*path.removesuffix(".py").split("/"), "")[:2]
    if folder == "refcompiler" and part not in ORDER:
        yield 1, "a new part needs a place in ORDER"
    elif folder == "refcompiler":
        for line, name in dotted_names(tree):
            if (ours := re.match(r"refcompiler\.(\w+)", name)) and ours[1] in ORDER[ORDER.index(part) + 1 :]:
                yield line, name


def uses_of_inductor(path, tree):
    if path != "refcompiler/torch_internals/peer.py":
        yield from ((line, name) for line, name in dotted_names(tree) if "._inductor" in name)


def private_torch_names(path, tree):
    if path.startswith(PRIVATE_NAMES_ALLOWED):
        return
    for line, name in dotted_names(tree):
        # An operator's name is part of a graph's vocabulary, with or without an underscore.
        if re.match(r"torch\.(?!ops\.)(.*\.)?_(?!_)", name):
            yield line, name
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and node.attr in PRIVATE_MEMBERS and ast.unparse(node.value) != "self":
            yield node.lineno, ast.unparse(node)


@pytest.mark.parametrize(
    "rule", [device_names, upward_imports, imports_against_the_order, uses_of_inductor, private_torch_names]
)
def test_the_source_keeps_the_rule(rule):
    assert {path.split("/")[0] for path in SOURCES} == {"ir", "backends", "refcompiler"}
    assert [f"{path}:{line}: {what}" for path, tree in SOURCES.items() for line, what in rule(path, tree)] == []


@pytest.mark.parametrize(
    ("rule", "path", "code"),
    [
        (device_names, "refcompiler/a.py", "if x.device.type in ('cuda', 'mps'): pass"),
        (device_names, "refcompiler/a.py", "fast = target.name != 'cpu'"),
        (device_names, "ir/a.py", "y = 1 if x.is_xpu else 2"),
        (device_names, "refcompiler/a.py", "from refcompiler.backends import xpu"),
        (upward_imports, "ir/a.py", "from refcompiler.backends.device import Device"),
        (upward_imports, "backends/a.py", "def f():\n    from refcompiler import options"),
        (upward_imports, "backends/a.py", "from .. import options"),
        (imports_against_the_order, "refcompiler/lower/a.py", "from refcompiler.runtime import host"),
        (imports_against_the_order, "refcompiler/capture/a.py", "def f():\n    from refcompiler import pipeline"),
        (imports_against_the_order, "refcompiler/loose.py", ""),
        (uses_of_inductor, "refcompiler/torch_internals/a.py", "from torch import _inductor"),
        (uses_of_inductor, "refcompiler/a.py", "import torch\ntorch._inductor.config.debug = True"),
        (private_torch_names, "backends/a.py", "from torch.utils._pytree import tree_map"),
        (private_torch_names, "refcompiler/a.py", "import torch as t\nt._C._len_torch_dispatch_stack()"),
        (private_torch_names, "refcompiler/a.py", "op._schema"),
    ],
)
def test_the_rule_catches_a_breach(rule, path, code):
    assert list(rule(path, ast.parse(code)))


def test_each_folder_of_tests_mirrors_one_of_the_source():
    folders = {path.parent.name for path in (ROOT / "tests").glob("*/test_*.py")}
    assert folders <= {"ir", "backends", *(path.name for path in (ROOT / "refcompiler").iterdir())}


def test_no_name_hides_another_in_the_package_of_pytorchs_internals():
    """It gathers all that its modules define, so the later of two would silently stand for both."""
    modules = [tree for path, tree in SOURCES.items() if path.startswith("refcompiler/torch_internals/")]
    definitions = [node for tree in modules for node in tree.body]
    names = [node.name for node in definitions if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    names += [target.id for node in definitions for target in getattr(node, "targets", ()) if hasattr(target, "id")]
    assert {name for name in names if not name.startswith("_") and names.count(name) > 1} == set()
