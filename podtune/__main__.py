import sys

from podtune.cli import main

sys.exit(main())
