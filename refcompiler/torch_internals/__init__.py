"""Every private PyTorch name that the compiler uses, so that a new PyTorch release is this one package's work."""

from refcompiler.torch_internals import release  # noqa: F401
from refcompiler.torch_internals.aot import *  # noqa: F403
from refcompiler.torch_internals.convention import *  # noqa: F403
from refcompiler.torch_internals.copies import *  # noqa: F403
from refcompiler.torch_internals.derivatives import *  # noqa: F403
from refcompiler.torch_internals.dynamo import *  # noqa: F403
from refcompiler.torch_internals.dynamo_log import *  # noqa: F403
from refcompiler.torch_internals.entry import *  # noqa: F403
from refcompiler.torch_internals.failures import *  # noqa: F403
from refcompiler.torch_internals.guards import *  # noqa: F403
from refcompiler.torch_internals.marks import *  # noqa: F403
from refcompiler.torch_internals.miniature import *  # noqa: F403
from refcompiler.torch_internals.pickling import *  # noqa: F403
from refcompiler.torch_internals.repeats import *  # noqa: F403
from refcompiler.torch_internals.runtime import *  # noqa: F403
from refcompiler.torch_internals.saved_globals import *  # noqa: F403
from refcompiler.torch_internals.saved_guards import *  # noqa: F403
from refcompiler.torch_internals.saving import *  # noqa: F403
from refcompiler.torch_internals.state import *  # noqa: F403
from refcompiler.torch_internals.trace import *  # noqa: F403
from refcompiler.torch_internals.user_kernels import *  # noqa: F403
from refcompiler.torch_internals.values import *  # noqa: F403
from refcompiler.torch_internals.variants import *  # noqa: F403
from refcompiler.torch_internals.waits import *  # noqa: F403
from refcompiler.torch_internals.watch import *  # noqa: F403
from refcompiler.torch_internals.writes import *  # noqa: F403
