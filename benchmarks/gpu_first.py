"""`gpu_check --first`."""

import sys

from .gpu_check import main

sys.argv.append("--first")
sys.exit(main())
