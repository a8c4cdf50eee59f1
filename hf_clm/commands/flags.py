"""A command's own flags, ahead of the settings that it shares with `train`."""

import argparse
from typing import NoReturn

from hf_clm.errors import UserError


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, usage: str, description: str) -> None:
        super().__init__(f"hf-clm {command}", f"hf-clm {command} {usage}", description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def positive(text: str) -> int:
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)
