"""hf-clm inspect: print a run's samples, with their targets marked and the rows that they came from."""

import argparse
from collections.abc import Sequence

from hf_clm.commands.flags import Parser, output_kept_for_json, positive_int

_DEFAULT_SAMPLES = 3


def command(argv: Sequence[str]) -> int:
    flags, setting_flags = _parse(argv)

    # These are slow to import, so --help and mistakes in the flags come first.
    from hf_clm.commands import inspection, ranking, sample_choice, sample_view
    from hf_clm.system import console, disk

    choice = sample_choice.Choice(
        count=flags.samples or (None if flags.step else _DEFAULT_SAMPLES),
        step=flags.step,
        indices=flags.index,
        evaluation=flags.eval or flags.eval_set is not None,
        eval_set=flags.eval_set,
    )
    scoring = inspection.Scoring(flags.model) if flags.score or flags.model else None
    with output_kept_for_json(flags.json):
        findings = inspection.findings(setting_flags, choice, scoring)
    if flags.json:
        console.say(disk.to_json(findings))
    else:
        # A first look at some settings is about the text alone.
        with_places = bool(flags.step or scoring or inspection.names_a_folder(setting_flags))
        sample_view.show(ranking.findings_as_text(findings, with_places=with_places))
    return 0


def _parse(argv: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """The command's own flags, and the arguments that are left for the settings."""
    parser = Parser(
        "inspect",
        usage="[RUN | RUN/checkpoint-N | FILE] [--key value ...]",
        description=f"{__doc__} Given a checkpoint or an export of the run, it scores them, worst first. "
        "Otherwise no weights are loaded. It takes every key of `hf-clm train` too.",
    )
    parser.add_argument(
        "-n",
        "--samples",
        type=positive_int,
        metavar="N",
        help=f"how many to print; default: all of a step, or else {_DEFAULT_SAMPLES}",
    )
    parser.add_argument("--step", type=positive_int, metavar="N", help="the samples of this step, counted from 1")
    parser.add_argument(
        "--index", type=_indices, metavar="I,J,…", help="these samples, counted from 0 in the data's order"
    )
    parser.add_argument(
        "--score", action="store_true", help="score them with the run's latest model from before the step"
    )
    parser.add_argument("--model", metavar="MODEL", help="score them with this model, export or adapter")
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
