import sys

from accelerators.cli import main

if __name__ == "__main__":
    sys.exit(main())
