"""Fine-tune a model. The same as `podtune finetune`."""

import sys

from podtune.cli import main

if __name__ == "__main__":
    sys.exit(main(["finetune", *sys.argv[1:]]))
