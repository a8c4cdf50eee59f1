"""hf-clm report: one self-contained HTML page about one run or several, finished or not."""

import os
from collections.abc import Sequence
from pathlib import Path

from hf_clm.commands.flags import Parser
from hf_clm.errors import UserError
from hf_clm.system import disk, ownership
from hf_clm.system.unrecorded import is_report

_REPORT = "report.html"


def command(argv: Sequence[str]) -> int:
    parser = Parser("report", usage="RUN [RUN ...] [--output FILE]", description=str(__doc__))
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run folder")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="default: report.html in the run folder, or here for several"
    )
    flags = parser.parse_args(argv)
    from hf_clm.report.page import render_report  # It is slow to import, so --help comes first.

    default_folder = flags.runs[0] if len(flags.runs) == 1 else Path()
    output = flags.output or default_folder / _REPORT
    page = render_report(flags.runs)
    try:
        _write(output, page)
    except OSError as error:
        raise UserError(f"cannot write {output}: {error.strerror}. Choose another --output.") from error
    print(f"Wrote {output}")
    return 0


def _write(output: Path, page: str) -> None:
    """Of the files that are already there, only an earlier report is replaced."""
    from hf_clm.checkpoints.run_folder import RunFolder

    belongs_to_a_run = output.name == _REPORT and (output.parent / ownership.RECORD).exists()
    if os.path.lexists(output) and not _is_earlier_report(output, belongs_to_a_run=belongs_to_a_run):
        raise UserError(f"{output} is not a report as hf-clm wrote it. Choose another --output, or move it away.")
    if belongs_to_a_run:
        RunFolder(output.parent).write_text(output.name, page)
    else:
        disk.write_text(output, page)


def _is_earlier_report(path: Path, *, belongs_to_a_run: bool) -> bool:
    """A run's record also tells whether the user has edited the report since."""
    if belongs_to_a_run:
        return ownership.read(path.parent).owns(path.name)
    return is_report(path)
