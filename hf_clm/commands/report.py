"""hf-clm report: one self-contained HTML page about a run, or about the runs in some folders, finished or not."""

import os
from collections.abc import Sequence
from pathlib import Path

from hf_clm.commands.flags import Parser
from hf_clm.errors import UserError
from hf_clm.system import disk, ownership
from hf_clm.system.unrecorded import is_report

_REPORT = "report.html"


def command(argv: Sequence[str]) -> int:
    parser = Parser("report", usage="FOLDER [FOLDER ...] [--metric NAME] [--output FILE]", description=str(__doc__))
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER", help="a run, or a folder with runs below it")
    parser.add_argument("--metric", metavar="NAME", help="rank by this score, such as eval/code/loss")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="default: report.html in the folder, or here for several"
    )
    flags = parser.parse_intermixed_args(argv)
    from hf_clm.report.page import render_report  # It is slow to import, so --help comes first.

    default_folder = flags.folders[0] if len(flags.folders) == 1 else Path()
    output = flags.output or default_folder / _REPORT
    if os.path.isdir(output):
        raise UserError(f"{output} is a folder. Give --output a file, such as {output / _REPORT}.")
    page = render_report(flags.folders, metric=flags.metric)
    try:
        _write(output, page)
    except OSError as error:
        raise UserError(f"cannot write {output}: {error.strerror}. Choose another --output.") from error
    print(f"Wrote {output}")
    return 0


def _write(output: Path, page: str) -> None:
    """Of the files that are already there, only an earlier report is replaced."""
    belongs_to_a_run = output.name == _REPORT and (output.parent / ownership.RECORD).exists()
    if os.path.lexists(output) and not _is_earlier_report(output, belongs_to_a_run=belongs_to_a_run):
        raise UserError(f"{output} is not a report as hf-clm wrote it. Choose another --output, or move it away.")
    if belongs_to_a_run:
        from hf_clm.checkpoints.run_folder import RunFolder  # It imports torch, which takes seconds.

        RunFolder(output.parent).write_text(output.name, page)
    else:
        disk.write_text(output, page)


def _is_earlier_report(path: Path, *, belongs_to_a_run: bool) -> bool:
    """A run's record also tells whether the user has edited the report since."""
    if belongs_to_a_run:
        return ownership.read(path.parent).owns(path.name)
    return is_report(path)
