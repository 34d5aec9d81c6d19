"""`python -m refcompiler`."""

import sys

from refcompiler.cli import main

if __name__ == "__main__":
    sys.exit(main())
