"""Python runs this for `python -m sapwood`, the self-check that `_selfcheck` implements."""

import sys

from sapwood._selfcheck.cli import main

if __name__ == "__main__":
    sys.exit(main())
