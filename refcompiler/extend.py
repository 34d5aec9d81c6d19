"""What the author of a lowering, a policy or a device imports. All of it is public."""

from refcompiler.backends.device import BuildOptions, Capabilities, Device, EagerTraits, KernelSource, format_index
from refcompiler.ir.array import Array, apply, where
from refcompiler.ir.expr import (
    Bitcast,
    Cast,
    Checked,
    Const,
    Expr,
    Guarded,
    IndexValue,
    Load,
    NonNegative,
    Op,
    Scalar,
    Var,
)
from refcompiler.ir.kernel import Fold, Kernel, Let, Store, Update
from refcompiler.lower.joining import concatenate
from refcompiler.lower.promotion import pointwise
from refcompiler.lower.registry import Unsupported
from refcompiler.schedule.policy import FusionCandidate
from refcompiler.schedule.steering import Choice

__all__ = ["Array", "Choice", "FusionCandidate", "Unsupported", "apply", "concatenate", "pointwise", "where"]
# For a device: the interface, and the statements and expressions of the kernels that it emits.
__all__ += ["BuildOptions", "Capabilities", "Device", "EagerTraits", "KernelSource", "format_index"]
__all__ += ["Fold", "Kernel", "Let", "Store", "Update"]
__all__ += ["Bitcast", "Cast", "Checked", "Const", "Expr", "Guarded", "IndexValue", "Load", "NonNegative", "Op"]
__all__ += ["Scalar", "Var"]
