"""`python -m sapwood`."""

import sys

from sapwood._selfcheck.cli import main

if __name__ == "__main__":
    sys.exit(main())
