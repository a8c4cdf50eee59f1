"""hf-clm report: one self-contained HTML page about one run or several, finished or not."""

from collections.abc import Sequence
from pathlib import Path

from ..errors import UserError
from .flags import Parser


def command(argv: Sequence[str]) -> int:
    parser = Parser("report", "RUN [RUN ...] [--output FILE]", str(__doc__))
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run folder")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="default: report.html in the run folder, or here for several"
    )
    own = parser.parse_args(argv)
    from ..report.page import write_report

    output = own.output or (own.runs[0] if len(own.runs) == 1 else Path()) / "report.html"
    try:
        write_report(own.runs, output)
    except OSError as error:
        raise UserError(f"cannot write {output}: {error.strerror}. Choose another --output.") from error
    print(f"Wrote {output}")
    return 0
