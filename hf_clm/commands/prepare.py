"""hf-clm prepare: tokenize a run's data ahead of it, into the token store or into a corpus of its own."""

import argparse
import re
from collections.abc import Sequence

from hf_clm.commands.flags import Parser
from hf_clm.system.imports import import_without_collecting_garbage

_SHARD = re.compile("([0-9]{1,9})/([0-9]{1,9})")
_MOST_SHARDS = 1_000_000


def command(argv: Sequence[str]) -> int:
    flags, setting_flags = _parse(argv)
    # These are slow to import, so mistakes in the flags come first.
    if flags.to is None:
        return import_without_collecting_garbage("hf_clm.commands.prepare_store").fill_store(setting_flags)
    prepare_corpus = import_without_collecting_garbage("hf_clm.commands.prepare_corpus")
    return prepare_corpus.work_on_corpus(setting_flags, to=flags.to, shard=flags.shard or (0, 1))


class _Parser(Parser):
    def format_help(self) -> str:
        from hf_clm.config.reference import help_text

        _, heading, options = help_text("prepare").partition("Most runs need:")
        return f"{super().format_help()}\n{heading}{options}\n"


def _parse(argv: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """The command's own flags, and the arguments that are left for the settings."""
    parser = _Parser(
        "prepare",
        usage="[FILE] [--to FOLDER [--shard I/N]] [--key value ...]",
        description=f"{__doc__} It takes every key of `hf-clm train`, in the file or as a flag.",
    )
    parser.add_argument(
        "--to",
        metavar="FOLDER",
        help="write a corpus to this folder or URL, for train_file to name; torchrun's ranks share the work",
    )
    parser.add_argument(
        "--shard", type=_shard, metavar="I/N", help="do one of N shares of the work, with I from 0 to N-1"
    )
    flags, setting_flags = parser.parse_known_args(argv)
    if flags.to == "":  # A shell variable may be unset.
        parser.error("--to is empty. Give a folder")
    if flags.shard and flags.to is None:
        parser.error(
            "--shard needs --to FOLDER, the folder that all the workers write to and that train_file then names"
        )
    return flags, setting_flags


def _shard(text: str) -> tuple[int, int]:
    match = _SHARD.fullmatch(text)
    if match is None or not 0 < int(match[2]) <= _MOST_SHARDS:
        raise argparse.ArgumentTypeError(
            f"must be I/N, such as 0/8 for the first of 8 shards, with N from 1 to {_MOST_SHARDS:,}, not {text!r}"
        )
    number, shards = int(match[1]), int(match[2])
    if number >= shards:
        raise argparse.ArgumentTypeError(
            f"I counts from 0, so it runs from 0/{shards} to {shards - 1}/{shards}, and there is no {text}"
        )
    return number, shards
