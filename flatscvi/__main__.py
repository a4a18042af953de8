"""``python -m flatscvi``."""

import sys

from flatscvi.cli import main

if __name__ == "__main__":
    sys.exit(main())
