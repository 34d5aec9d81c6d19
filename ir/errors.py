"""The errors that refcompiler raises."""


class RefcompilerError(RuntimeError):
    """The base of all our errors."""


class UsageError(RefcompilerError, ValueError):
    """An argument or option that we do not know."""


class DeviceError(RefcompilerError):
    """A device, or the toolchain that it needs, cannot be used."""


class CompileError(RefcompilerError):
    """A stage failed. The message names the stage and, where one is known, the user's line."""


class BuildError(CompileError):
    """A device's own compiler rejected generated code, or did not finish."""


class IndexFault(RefcompilerError, IndexError):
    """An index read from a tensor was out of range. Eager raises IndexError or RuntimeError, and this is both."""


class DivisionFault(RefcompilerError, ZeroDivisionError):
    """An integer was divided by zero."""
