"""`python -m treadle`."""

import sys

from treadle._cli import main

sys.exit(main())
