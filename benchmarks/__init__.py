"""Times refcompiler beside eager PyTorch and Inductor, and checks that they agree. Run `python -m benchmarks`."""

import logging

# transformers imports torchao, which warns of CUDA libraries that it cannot load, and of deprecated calls of its own.
for _name in ("torchao", "torch.utils._pytree"):
    logging.getLogger(_name).setLevel(logging.ERROR)
