"""`python -m jmp_scale`."""

import sys

from jmp_scale._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
