import sys

from hnp_pyro.cli import main

sys.exit(main())
