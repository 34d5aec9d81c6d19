"""A PyTorch compiler that gives eager's answer. What this module exports is the public interface."""

from refcompiler.api import compare, compile, explain, minify, verify
from refcompiler.backends.registry import register_device
from refcompiler.ir.errors import RefcompilerError

__all__ = ["RefcompilerError", "compare", "compile", "explain", "minify", "register_device", "verify"]
