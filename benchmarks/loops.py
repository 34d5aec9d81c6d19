"""Times recurrent networks, scans and other loops over time on the CPU, and checks the results.

With jax installed, three of them are timed beside `jax.lax.scan` too.
"""

import sys

from benchmarks import specialists
from benchmarks.loop_peers import PEERS
from benchmarks.loop_programs import LOOP_PROGRAMS

if __name__ == "__main__":
    sys.exit(specialists.main("benchmarks.loops", __doc__, LOOP_PROGRAMS, PEERS))
