"""Everything a user sees on the terminal: one copy per node, and no library noise."""

import contextlib
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterable
from typing import Any, TextIO

from tqdm import tqdm

from hf_clm.system.closed_output import Survivor

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LIBRARIES = ("transformers", "datasets", "accelerate", "huggingface_hub", "evaluate", "DeepSpeed", "torchao")


_said: set[str] = set()


def is_speaker() -> bool:
    return int(os.environ.get("LOCAL_RANK", 0)) <= 0


def printable(text: str) -> str:
    """Spell out control characters, so that text from data or a model cannot steer the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match.group()):02x}", text)


def say(text: str = "") -> None:
    if is_speaker():
        _write(text, sys.stdout)


def _write(text: str, file: TextIO) -> None:
    with tqdm.external_write_mode(file) if sys.stderr.isatty() else contextlib.nullcontext():
        print(printable(text), file=Survivor(file), flush=True)


def note(text: str) -> None:
    """A run that starts over within one process would otherwise repeat its notes."""
    if text not in _said:
        _said.add(text)
        say(f"note: {text}")


def forget_notes() -> None:
    _said.clear()


def warn(text: str) -> None:
    if is_speaker():
        _write(f"warning: {text}", sys.stderr)


def table(title: str, rows: Iterable[tuple[str, str]]) -> None:
    rows = list(rows)
    width = max((len(label) for label, _ in rows), default=0)
    indent = "\n" + " " * (width + 4)
    say("\n".join(["", title, *(f"  {label:<{width}}  {indent.join(text.splitlines())}" for label, text in rows), ""]))


def progress(description: str, total: int | None, *, disable: bool = False, **options: Any) -> tqdm:
    interval = 0.1 if sys.stderr.isatty() else 60
    if not sys.stderr.isatty():
        options["file"] = _WholeLines()
    return tqdm(
        desc=description,
        total=total,
        disable=disable or not is_speaker(),
        mininterval=interval,
        maxinterval=max(10, interval),
        dynamic_ncols=True,
        **options,
    )


class _WholeLines:
    """A log file gets a bar as a line now and then, without the codes that redraw it."""

    def __init__(self) -> None:
        self.last = ""

    def write(self, text: str) -> None:
        line = text.replace("\x1b[A", "").strip()
        if line and line != self.last:
            self.last = line
            print(line, file=Survivor(sys.stderr), flush=True)

    def flush(self) -> None:
        pass


def count(number: float) -> str:
    for limit, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M")):
        if number >= limit:
            return f"{number / limit:.1f}{suffix}"
    return f"{number:,.0f}"


def size(n_bytes: float) -> str:
    return f"{n_bytes / 2**30:.2f} GiB" if n_bytes >= 2**30 else f"{n_bytes / 2**20:.1f} MiB"


def duration(seconds: float) -> str:
    if seconds < 180:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith(("s", "ch")) else "s")


def quiet_libraries(level: str = "passive") -> None:
    """Keep the libraries to errors, unless `log_level` asks for more."""
    import datasets
    import transformers

    if level != "passive":
        transformers.logging.set_verbosity(getattr(logging, level.upper(), logging.DEBUG))
        return
    for name in _LIBRARIES:
        logging.getLogger(name).setLevel(logging.ERROR)
    # DeepSpeed sets its own level when imported, but keeps a filter.
    logging.getLogger("DeepSpeed").addFilter(_errors_only)
    warnings.filterwarnings("ignore", module=r"(torch|transformers|accelerate|deepspeed|datasets|pydantic|peft)(\.|$)")
    warnings.filterwarnings("ignore", category=FutureWarning)
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    if is_speaker() and sys.stderr.isatty():
        from huggingface_hub.utils import enable_progress_bars

        enable_progress_bars()  # a long download must not look like a hang


def _errors_only(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR
