"""`python -m hf_clm` is the hf-clm command."""

import sys

from hf_clm.cli import main

sys.exit(main())
