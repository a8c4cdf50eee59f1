"""Everything a user sees on the terminal: one copy per node, and no library noise."""

import contextlib
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterable
from typing import TextIO

from tqdm import tqdm

from hf_clm.system.closed_output import TolerantStream

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline
_CURSOR_UP = "\x1b[A"
# The seconds between two updates of a progress bar.
_TERMINAL_INTERVAL = 0.1
_LOG_FILE_INTERVAL = 60
_TQDM_MAX_INTERVAL = 10

_LIBRARY_LOGGERS = (
    "transformers",
    "datasets",
    "accelerate",
    "huggingface_hub",
    "evaluate",
    "DeepSpeed",
    "torchao",
    "bitsandbytes",
)
_LIBRARY_MODULES = r"(torch|transformers|accelerate|deepspeed|datasets|pydantic|peft|bitsandbytes)(\.|$)"

_MIB = 2**20
_GIB = 2**30
_MINUTE = 60
_HOUR = 3600

_notes_printed: set[str] = set()


# Messages


def prints_for_node() -> bool:
    """Whether this process prints for its node. Without a launcher, LOCAL_RANK is unset or -1."""
    return int(os.environ.get("LOCAL_RANK", 0)) <= 0


def printable(text: str) -> str:
    """Spell out control characters, so that text from data or a model cannot steer the terminal."""
    return _CONTROL_CHARACTER.sub(lambda match: f"\\x{ord(match.group()):02x}", text)


def say(text: str = "") -> None:
    if prints_for_node():
        _write(text, sys.stdout)


def note(text: str) -> None:
    """Say this once. A run that starts over within one process would otherwise repeat its notes."""
    if text not in _notes_printed:
        _notes_printed.add(text)
        say(f"note: {text}")


def forget_notes() -> None:
    _notes_printed.clear()


def warn(text: str) -> None:
    if prints_for_node():
        _write(f"warning: {text}", sys.stderr)


def table(title: str, rows: Iterable[tuple[str, str]]) -> None:
    """Print rows of a label and a text in two columns. A text may have several lines."""
    rows = list(rows)
    label_width = max((len(label) for label, _ in rows), default=0)
    lines = ["", title]
    for label, text in rows:
        label_column = f"  {label:<{label_width}}  "
        indented_line_break = "\n" + " " * len(label_column)
        lines.append(label_column + indented_line_break.join(text.splitlines()))
    say("\n".join(lines) + "\n")


def _write(text: str, file: TextIO) -> None:
    if getattr(file, "errors", None) == "strict":  # A terminal that lacks our dashes and arrows would raise an error.
        text = text.encode(file.encoding, "replace").decode(file.encoding)
    with contextlib.ExitStack() as stack:
        if sys.stderr.isatty():
            # tqdm clears its bars first, and draws them again below the text.
            stack.enter_context(tqdm.external_write_mode(file))
        print(printable(text), file=TolerantStream(file), flush=True)


# Progress bars


def progress(description: str, total: int | None, *, disable: bool = False, **tqdm_options: object) -> tqdm:
    """A progress bar on a terminal, and a line now and then in a log file."""
    if sys.stderr.isatty():
        interval = _TERMINAL_INTERVAL
    else:
        interval = _LOG_FILE_INTERVAL
        tqdm_options["file"] = _BarAsLines()
    return tqdm(
        desc=description,
        total=total,
        disable=disable or not prints_for_node(),
        mininterval=interval,
        maxinterval=max(_TQDM_MAX_INTERVAL, interval),
        dynamic_ncols=True,
        **tqdm_options,
    )


class _BarAsLines:
    """A file for tqdm that prints each new state of a bar as a line, without the codes that redraw it."""

    def __init__(self) -> None:
        self._last_line = ""

    def write(self, text: str) -> None:
        line = text.replace(_CURSOR_UP, "").strip()
        if line and line != self._last_line:
            self._last_line = line
            print(line, file=TolerantStream(sys.stderr), flush=True)

    def flush(self) -> None:
        pass


# Quantities in words


def count(number: float) -> str:
    """As in "12,345" or "1.2B"."""
    for unit, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M")):
        if number >= unit:
            return f"{number / unit:.1f}{suffix}"
    return f"{number:,.0f}"


def size(n_bytes: float) -> str:
    if n_bytes >= _GIB:
        return f"{n_bytes / _GIB:.2f} GiB"
    return f"{n_bytes / _MIB:.1f} MiB"


def duration(seconds: float) -> str:
    if seconds < 3 * _MINUTE:
        return f"{seconds:.0f} s"
    if seconds < 2 * _HOUR:
        return f"{seconds / _MINUTE:.0f} min"
    return f"{seconds / _HOUR:.1f} h"


def plural(number: int, noun: str) -> str:
    """As in "1 step" or "2 batches"."""
    if number == 1:
        return f"{number:,} {noun}"
    ending = "es" if noun.endswith(("s", "ch")) else "s"
    return f"{number:,} {noun}{ending}"


# The libraries' output


def quiet_libraries(level: str = "passive") -> None:
    """Keep the libraries to errors, unless `level`, which is the log_level option, asks for more."""
    import datasets
    import transformers
    from huggingface_hub.utils import enable_progress_bars

    if level != "passive":
        transformers.logging.set_verbosity(getattr(logging, level.upper(), logging.DEBUG))
        return
    for name in _LIBRARY_LOGGERS:
        logging.getLogger(name).setLevel(logging.ERROR)
    # DeepSpeed resets its logger's level when it is imported, but leaves a filter in place.
    logging.getLogger("DeepSpeed").addFilter(_is_error)
    warnings.filterwarnings("ignore", module=_LIBRARY_MODULES)
    warnings.filterwarnings("ignore", category=FutureWarning)
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    if prints_for_node() and sys.stderr.isatty():
        # The hub keeps its bars, so that a long download does not look like a hang.
        enable_progress_bars()


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR
