"""Times transformers' mixtures of experts on the CPU, in training and on prompts, and checks the results."""

import sys

from benchmarks import specialists
from benchmarks.expert_programs import EXPERT_PROGRAMS

if __name__ == "__main__":
    sys.exit(specialists.main("benchmarks.experts", __doc__, EXPERT_PROGRAMS, {}))
