"""Each private function of PyTorch's that we replace is still there and still called, and is put back afterwards.

A release that moves one makes our compiles fail. One that only stops calling it would go unnoticed, but for this.
"""

import collections
import functools
import inspect
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._higher_order_ops import associative_scan

import refcompiler
from refcompiler.torch_internals import dynamo
from tests.harness import IS_TORCH_2_11

FUNCTIONS = [
    "FakeTensorMode.dispatch",
    "InstructionTranslatorBase._load_attr",
    "InstructionTranslatorBase.log_graph_break",
    "InvokeSubgraphHigherOrderVariable.call_function",
    "MemoryFormatMeta.from_tensor",
    "SubgraphTracer.create_node",
    "collect_metadata_analysis.coerce_tangent_and_suggest_memory_format",
    "graph_capture_wrappers.PropagateUnbackedSymInts",
    "partitioners.get_default_op_list",
    "traceback.set_stack_trace",
    "utils._maybe_fake_tracing",
]
VALUES = [
    *["compiler._is_compiling_flag"] * IS_TORCH_2_11,
    "dropout.default.py_kernels",
    "higher_order.associative_scan",
    "node._side_effectful_functions",
    "pgo._CODE_STATE",
]

Patch = collections.namedtuple("Patch", "owner attribute usual")


def training_step(x):
    y = F.dropout(torch.compiler.nested_compile_region(lambda x: x.sin())(x))
    torch._dynamo.graph_break()
    return associative_scan(lambda a, b: a + b, y, 0, combine_mode="generic")


@pytest.fixture(scope="module")
def watched():
    """The patches that one compile makes, by name, and the names of those that were called."""
    patches, called, patch_object = {}, set(), mock.patch.object

    def counting(name, replacement):
        @functools.wraps(replacement)
        def call(*args, **kwargs):
            called.add(name)
            return replacement(*args, **kwargs)

        return call

    def spy(owner, attribute, replacement):
        if not sys._getframe(1).f_globals["__name__"].startswith("refcompiler."):  # PyTorch makes patches of its own
            return patch_object(owner, attribute, replacement)
        name = f"{getattr(owner, '__name__', '')}.{attribute}"
        name = next((known for known in FUNCTIONS + VALUES if f".{name}".endswith(f".{known}")), name)
        patches.setdefault(name, Patch(owner, attribute, inspect.getattr_static(owner, attribute, None)))
        if isinstance(replacement, staticmethod):
            replacement = staticmethod(counting(name, replacement.__func__))
        elif name in FUNCTIONS:
            replacement = counting(name, replacement)
        return patch_object(owner, attribute, replacement)

    torch.compiler.reset()
    assert torch.ops.higher_order.associative_scan  # the namespace has it as an attribute only once it has been asked
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(mock.patch, "object", spy)
        refcompiler.explain(training_step)(torch.ones(3, requires_grad=True))
    return patches, called


@pytest.mark.parametrize("name", FUNCTIONS)
def test_pytorch_still_calls(name, watched):
    assert name in watched[1]


@pytest.mark.parametrize("name", VALUES)
def test_pytorch_still_has(name, watched):
    assert name in watched[0]


@pytest.mark.parametrize("name", dynamo._TRACING)
def test_dynamo_still_has_the_setting(name):
    """We pass over one that is missing, since PyTorch 2.11 lacks one of them."""
    assert hasattr(torch._dynamo.config, name) or (IS_TORCH_2_11 and name == "invalidate_compile_context_weakrefs")


def test_the_hooks_that_time_dynamo_are_called_and_removed():
    assert refcompiler.explain(training_step)(torch.ones(3)).seconds["capture"] > 0
    assert not torch._dynamo.callback_handler.start_callbacks and not torch._dynamo.callback_handler.end_callbacks


def test_every_patch_is_undone(watched):
    left = {name for name, x in watched[0].items() if inspect.getattr_static(x.owner, x.attribute, None) != x.usual}
    assert left <= {"compiler._is_compiling_flag"}  # it was read while Dynamo had set it
    assert not torch.compiler.is_compiling()


CALLBACK = """
import torch
from torch._dynamo.convert_frame import CatchErrorsWrapper
usual = CatchErrorsWrapper.__call__
import refcompiler
print(CatchErrorsWrapper.__call__ is usual)
refcompiler.compile(lambda x: x.t())(torch.ones(2, 2))
print(CatchErrorsWrapper.__call__ is usual)
torch.compile(lambda x: x, backend="refcompiler")
print(CatchErrorsWrapper.__call__ is usual)
"""


def test_dynamos_callback_is_wrapped_only_when_that_is_needed():
    process = subprocess.run([sys.executable, "-c", CALLBACK], capture_output=True, text=True, check=True)
    assert process.stdout.split() == ["True", str(not IS_TORCH_2_11), "False"]
