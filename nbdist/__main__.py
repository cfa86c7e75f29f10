"""`python -m nbdist`, which is the `nbdist` command."""

import sys

from .cli import main

if __name__ == "__main__":
    sys.exit(main())
