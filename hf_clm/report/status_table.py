"""A study as a table for the terminal."""

import shutil
import textwrap
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from hf_clm.report.differences import is_bookkeeping, was_chosen
from hf_clm.report.records import Run
from hf_clm.report.states import State
from hf_clm.report.study import Study
from hf_clm.system import console

_WIDTH_WITHOUT_A_TERMINAL = 120
_LEAST_WIDTH = 60
_GAP = "  "
_NOTHING = "–"


class _Column(NamedTuple):
    title: str
    cells: list[str]
    flush_right: bool = False

    @property
    def width(self) -> int:
        return max(_width(text) for text in (self.title, *self.cells))

    def padded(self, text: str) -> str:
        padding = " " * (self.width - _width(text))
        return padding + text if self.flush_right else text + padding


def status_table(study: Study, width: int | None = None) -> str:
    """What does not fit beside a run's figures gets lines of its own, so that nothing is cut off."""
    width = max(_LEAST_WIDTH, width or shutil.get_terminal_size((_WIDTH_WITHOUT_A_TERMINAL, 0)).columns)
    ranks = _Column("#", [str(entry.rank or _NOTHING) for entry in study.entries], flush_right=True)
    figures = _figure_columns(study)
    names = [_one_line(run.name) for run in study.runs]
    room_for_names = width - _total_width([ranks, *figures]) - len(_GAP)
    beside = [name if _width(name) <= room_for_names else "" for name in names]
    columns = [ranks, _Column("run", beside), *figures]

    settings_below = {}
    only_named = []
    for key, labels in study.setting_labels().items():
        column = _Column(_one_line(key), [_one_line(label) for label in labels])
        if _total_width([*columns, column]) <= width:
            columns.append(column)
        elif is_bookkeeping(key) and key not in study.swept_keys:
            only_named.append(key)
        else:
            settings_below[key] = labels

    indent = " " * (ranks.width + len(_GAP))
    lines = [_row(columns, [column.title for column in columns])]
    for number, entry in enumerate(study.entries):
        cells = [column.cells[number] for column in columns]
        if not beside[number]:
            lines += _wrapped([names[number]], width, first=ranks.padded(cells[0]) + _GAP, later=indent)
            cells[0] = ""
        lines.append(_row(columns, cells))
        pairs = []
        for key, labels in settings_below.items():
            if was_chosen(entry.run, key) and labels[number] != _NOTHING:
                pairs.append(_one_line(f"{key}={labels[number]}"))
        lines += _wrapped(pairs, width, first=indent + _GAP, later=indent + _GAP)
        if entry.run.cause:
            words = _one_line(f"{entry.run.state}: {entry.run.cause}").split(" ")
            lines += _wrapped(words, width, first=indent + _GAP, later=indent + _GAP, gap=" ")
    lines.append("")
    remarks = [_census(study.runs), *study.remarks()]
    if only_named:
        remarks.append(f"--json has the other settings that differ: {', '.join(only_named)}.")
    for remark in remarks:
        lines += textwrap.wrap(_one_line(remark), width)
    return "\n".join(lines)


def _figure_columns(study: Study) -> list[_Column]:
    """A column in which no run has anything is left out."""
    runs = study.runs
    speeds = [console.count(run.tokens_per_second) if run.tokens_per_second else _NOTHING for run in runs]
    times = [_NOTHING if run.seconds_left is None else console.duration(run.seconds_left) for run in runs]
    columns = [
        _Column("state", [str(run.state) for run in runs]),
        _Column("step", [progress(run) for run in runs], flush_right=True),
        _Column("tokens/s", speeds, flush_right=True),
        _Column("left", times, flush_right=True),
        _Column("score", [study.score_label(entry) or _NOTHING for entry in study.entries], flush_right=True),
    ]
    return [column for column in columns if set(column.cells) != {_NOTHING}]


def progress(run: Run) -> str:
    if run.steps is None:
        return f"{run.step:,}" if run.step else _NOTHING
    if run.state == State.FINISHED:
        return f"{run.step:,}"
    return f"{run.step:,}/{run.steps:,}"


def _census(runs: Sequence[Run]) -> str:
    counts = Counter(run.state for run in runs)
    by_state = ", ".join(f"{counts[state]:,} {state}" for state in State if counts[state])
    return f"{console.plural(len(runs), 'run')}: {by_state}."


def _row(columns: Sequence[_Column], cells: Sequence[str]) -> str:
    return _GAP.join(column.padded(cell) for column, cell in zip(columns, cells, strict=True)).rstrip()


def _total_width(columns: Sequence[_Column]) -> int:
    return sum(column.width for column in columns) + len(_GAP) * (len(columns) - 1)


def _wrapped(items: Sequence[str], width: int, *, first: str, later: str, gap: str = _GAP) -> list[str]:
    """Lines that start with `first` or `later`. An item is broken only if it is longer than a whole line."""
    lines: list[str] = []
    for item in items:
        if lines and _width(lines[-1] + gap + item) <= width:
            lines[-1] += gap + item
            continue
        lines.append(later if lines else first)
        for character in item:
            if _width(lines[-1] + character) > width:
                lines.append(later)
            lines[-1] += character
    return lines


def _one_line(text: str) -> str:
    """A folder's name may hold anything, even a line break or bytes that are no UTF-8."""
    spelled_out = console.printable(text).replace("\n", "\\n").replace("\t", "\\t")
    return spelled_out.encode("utf-8", "replace").decode()


def _width(text: str) -> int:
    """In a terminal's cells, of which a Chinese character takes two."""
    if text.isascii():
        return len(text)
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)
