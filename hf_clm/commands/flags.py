"""A command's own flags, ahead of the settings that it shares with `train`."""

import argparse
import contextlib
import sys
from typing import NoReturn

from hf_clm.errors import UserError


class Parser(argparse.ArgumentParser):
    """A parser whose errors are UserErrors, so that they are printed like any other mistake."""

    def __init__(self, command: str, *, usage: str, description: str) -> None:
        super().__init__(
            prog=f"hf-clm {command}",
            usage=f"hf-clm {command} {usage}",
            description=description,
            # An abbreviation of a command's flag could take a setting that starts with the same letters.
            allow_abbrev=False,
        )

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def positive_int(text: str) -> int:
    """The argparse type of a whole number above 0."""
    if not text.isdigit() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)


def output_kept_for_json(is_json: bool) -> contextlib.AbstractContextManager[object]:
    """With --json, all that is printed within this goes to standard error."""
    return contextlib.redirect_stdout(sys.stderr) if is_json else contextlib.nullcontext()
