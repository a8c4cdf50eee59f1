"""hf-clm status: the runs in a folder, ranked, with their state, progress and the settings that differ."""

from collections.abc import Sequence
from pathlib import Path

from hf_clm.commands.flags import Parser
from hf_clm.report.status_json import status_json
from hf_clm.report.status_table import status_table
from hf_clm.report.study import read_study
from hf_clm.system import console, disk


def command(argv: Sequence[str]) -> int:
    parser = Parser("status", usage="FOLDER [FOLDER ...] [--metric NAME] [--json]", description=str(__doc__))
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER", help="a run, or a folder with runs below it")
    parser.add_argument("--metric", metavar="NAME", help="rank by this score, such as eval/code/loss")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    flags = parser.parse_intermixed_args(argv)
    study = read_study(flags.folders, metric=flags.metric)
    console.say(disk.to_json(status_json(study), indent=2) if flags.json else status_table(study))
    return 0
