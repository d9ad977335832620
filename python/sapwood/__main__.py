"""Python runs this for `python -m sapwood`, the self-check that `_selfcheck` implements.

Its exit status is 1 if anything is wrong, so that a job script can stop before it wastes a device.
"""

import sys

from sapwood._selfcheck.cli import main

if __name__ == "__main__":
    sys.exit(main())
