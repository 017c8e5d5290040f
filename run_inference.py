"""Generate text. The same as `podtune generate`."""

import sys

from podtune.cli import main

if __name__ == "__main__":
    sys.exit(main(["generate", *sys.argv[1:]]))
