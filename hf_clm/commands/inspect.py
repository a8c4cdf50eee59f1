"""hf-clm inspect: print the samples that a run trains on, with their targets marked. No weights are loaded."""

import argparse
import sys
from collections.abc import Sequence

from hf_clm.commands.flags import Parser, output_kept_for_json, positive_int

_DEFAULT_SAMPLES = 3


def command(argv: Sequence[str]) -> int:
    flags, setting_flags = _parse(argv)

    # These are slow to import, so --help and mistakes in the flags come first.
    from hf_clm.commands import sample_choice, sample_view
    from hf_clm.system import console, disk

    choice = sample_choice.Choice(
        count=flags.samples or (None if flags.step else _DEFAULT_SAMPLES),
        step=flags.step,
        indices=flags.index,
        evaluation=flags.eval or flags.eval_set is not None,
        eval_set=flags.eval_set,
    )
    with output_kept_for_json(flags.json):
        job = sample_choice.job_to_inspect(setting_flags)
        views = [sample_view.view_of(each, job.model.tokenizer) for each in sample_choice.chosen_samples(job, choice)]
    if flags.json:
        console.say(disk.to_json({"samples": views}))
    else:
        text = "\n\n".join([*map(sample_view.as_text, views), sample_view.LEGEND])
        encoding = sys.stdout.encoding or "utf-8"  # That of a pipe may lack some of the data's characters.
        console.say(text.encode(encoding, "backslashreplace").decode(encoding))
    return 0


def _parse(argv: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """The command's own flags, and the arguments that are left for the settings."""
    parser = Parser(
        "inspect", usage="[FILE] [--key value ...]", description=f"{__doc__} It takes every key of `hf-clm train` too."
    )
    parser.add_argument(
        "-n", "--samples", type=positive_int, metavar="N", help=f"how many to print; default: {_DEFAULT_SAMPLES}"
    )
    parser.add_argument("--step", type=positive_int, metavar="N", help="the samples of this step, counted from 1")
    parser.add_argument(
        "--index", type=_indices, metavar="I,J,…", help="these samples, counted from 0 in the data's order"
    )
    parser.add_argument("--eval", action="store_true", help="samples of each evaluation set")
    parser.add_argument("--eval_set", "--eval-set", metavar="NAME", help="samples of this evaluation set")
    parser.add_argument(
        "--json", action="store_true", help="print one JSON object, and nothing else, on standard output"
    )
    flags, setting_flags = parser.parse_known_args(argv)
    if flags.index and (flags.samples or flags.step):
        parser.error("--index names the samples, so it takes no --samples or --step")
    if flags.step and (flags.eval or flags.eval_set is not None):
        parser.error("--step is a step of training, and evaluation sets have none")
    return flags, setting_flags


def _indices(text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() for part in parts):
        raise argparse.ArgumentTypeError(f"must be whole numbers from 0, joined by commas, not {text!r}")
    return [int(part) for part in parts]
