"""A long run of random programs: `python -m tests.fuzz --count 5000`."""

import argparse
import faulthandler
import gc
import logging
import os
import sys
import tempfile
import warnings
from collections import Counter

from tqdm import tqdm

from tests.fuzz import aliasing, convolutions, edges, engines, loops, products, tiles, tilings

CHECKS = {
    "engines": engines.check,
    "edges": edges.check,
    "products": products.check,
    "loops": loops.check,
    "convolutions": convolutions.check,
    "tilings": tilings.check,
    "tiles": tiles.check,
    "aliasing": aliasing.check,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=5000, help="how many programs to draw")
    parser.add_argument("--only", choices=CHECKS, help="one kind of program (default: all)")
    parser.add_argument("-v", "--verbose", action="store_true", help="print each seed's outcome")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    faulthandler.enable()
    gc.freeze()  # collections would otherwise walk all of PyTorch
    outcomes = Counter()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["REFCOMPILER_CACHE_DIR"] = cache
        for seed in tqdm(range(arguments.first, arguments.first + arguments.count), disable=None):
            for name in [arguments.only] if arguments.only else CHECKS:
                try:
                    outcome = CHECKS[name](seed)
                except AssertionError as error:
                    outcome = "failed"
                    tqdm.write(f"{error}\n")
                outcomes[name, outcome] += 1
                if arguments.verbose:
                    tqdm.write(f"seed {seed}, {name}: {outcome}")
                sys.stdout.flush()
    print(*(f"{name}: {count} {outcome}" for (name, outcome), count in sorted(outcomes.items())), sep="\n")
    return int(any(outcome == "failed" for _, outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
