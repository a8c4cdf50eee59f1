"""hf-clm report: one self-contained HTML page about one run or several, finished or not."""

import os
from collections.abc import Sequence
from pathlib import Path

from hf_clm.commands.flags import Parser
from hf_clm.errors import UserError
from hf_clm.system import disk, ownership
from hf_clm.system.unrecorded import is_report


def command(argv: Sequence[str]) -> int:
    parser = Parser("report", "RUN [RUN ...] [--output FILE]", str(__doc__))
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run folder")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="default: report.html in the run folder, or here for several"
    )
    own = parser.parse_args(argv)
    from hf_clm.report.page import render_report

    output = own.output or (own.runs[0] if len(own.runs) == 1 else Path()) / "report.html"
    page = render_report(own.runs)
    try:
        _write(output, page)
    except OSError as error:
        raise UserError(f"cannot write {output}: {error.strerror}. Choose another --output.") from error
    print(f"Wrote {output}")
    return 0


def _write(output: Path, page: str) -> None:
    """Only an earlier report is replaced."""
    from hf_clm.checkpoints.run_folder import RunFolder

    written = ownership.read(output.parent)
    in_a_run = (output.parent / ownership.RECORD).exists() and output.name == "report.html"
    if os.path.lexists(output) and not (written.owns(output.name) if in_a_run else is_report(output)):
        raise UserError(f"{output} is not a report as hf-clm wrote it. Choose another --output, or move it away.")
    if in_a_run:
        RunFolder(output.parent).write_text(output.name, page)
    else:
        disk.write_text(output, page)
