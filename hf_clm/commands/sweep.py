"""hf-clm sweep: train a run for each choice of the swept settings, and rank them. The same command continues."""

import time
from collections.abc import Sequence

from hf_clm.commands.flags import Parser
from hf_clm.config.sweep_options import SWEEP_OPTIONS
from hf_clm.sweep import request
from hf_clm.sweep.sweep import sweep


def command(argv: Sequence[str]) -> int:
    started = time.time()
    parser = Parser(
        "sweep", usage="FILE [--key value ...]", description=f"{__doc__} It takes every key of `hf-clm train` too."
    )
    parser.add_argument(
        "--check", action="store_true", help="validate every trial and print the plan, without training"
    )
    parser.add_argument("--retry_failed", "--retry-failed", action="store_true", help="run the failed trials again")
    if "-h" in argv or "--help" in argv:
        # These are read with the settings, so the parser knows them only to list them.
        keys = parser.add_argument_group("keys of FILE, which are flags too")
        for name, option in SWEEP_OPTIONS.items():
            keys.add_argument(f"--{name}", metavar="", help=option.help)
        keys.add_argument("--sweep.KEY", nargs="+", metavar="VALUE", help="One swept key, with its values.")
    flags, setting_flags = parser.parse_known_args(argv)
    return sweep(request.read(setting_flags), started=started, retry_failed=flags.retry_failed, only_check=flags.check)
