"""Times losses over a vocabulary, neighbour searches and pairwise sums on the CPU, and checks the results.

With faiss-cpu and pykeops installed, the searches and the sums are timed beside those too.
"""

import sys

from benchmarks import specialists
from benchmarks.wide_peers import PEERS
from benchmarks.wide_programs import WIDE_PROGRAMS

if __name__ == "__main__":
    sys.exit(specialists.main("benchmarks.wide", __doc__, WIDE_PROGRAMS, PEERS))
