"""A PyTorch compiler that gives eager's answer. What this module exports is the public interface."""

from refcompiler.api import compile, explain
from refcompiler.ir.errors import RefcompilerError

__all__ = ["RefcompilerError", "compile", "explain"]
