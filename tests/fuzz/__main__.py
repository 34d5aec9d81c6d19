"""A long run of random programs: `python -m tests.fuzz --count 5000`."""

import argparse
import logging
import os
import sys
import tempfile
import warnings

from tqdm import tqdm

from tests.fuzz.engines import check


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=5000, help="how many programs to compare")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    seed, passed, failed, skipped = arguments.first, 0, 0, 0
    with tempfile.TemporaryDirectory() as cache, tqdm(total=arguments.count, disable=None) as progress:
        os.environ["REFCOMPILER_CACHE_DIR"] = cache
        while passed + failed < arguments.count:
            try:
                compared = check(seed)
                passed, skipped = passed + compared, skipped + (not compared)
            except AssertionError as error:
                failed += 1
                progress.write(f"{error}\n")
                sys.stdout.flush()
            seed += 1
            progress.update(passed + failed - progress.n)
    print(f"{passed} passed, {failed} failed, {skipped} skipped (PyTorch's own trace differs from eager)")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
