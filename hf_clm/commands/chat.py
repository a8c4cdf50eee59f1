"""hf-clm chat: talk to a run's model, or to any other. Each line of the input is a message, and /clear starts anew."""

import argparse
import contextlib
import json
import math
import random
import sys
from collections.abc import Sequence

from hf_clm.commands.flags import Parser, positive_int
from hf_clm.system.types import JsonObject

_MAX_NEW_TOKENS = 512
_SEEDS = 2**32


def command(argv: Sequence[str]) -> int:
    flags = _parser().parse_args(argv)
    sampling = _sampling(flags)

    # These are slow to import, so --help and mistakes in the flags come first.
    from transformers import set_seed

    from hf_clm.commands import chat_model, chat_session
    from hf_clm.system import console

    console.quiet_libraries()
    with contextlib.redirect_stdout(sys.stderr):  # standard output holds the answers, and nothing else
        loaded = chat_model.load(flags)
    set_seed(random.SystemRandom().randrange(_SEEDS) if flags.seed is None else flags.seed)  # loading has seeded
    session = chat_session.Session(loaded, system=flags.system, max_new_tokens=flags.max_new_tokens, sampling=sampling)
    session.run()
    return 0


def _parser() -> Parser:
    parser = Parser("chat", usage="RUN [--system TEXT] [--temperature T] ...", description=__doc__)
    add = parser.add_argument
    add("model", metavar="RUN", help="a run folder, an epoch-N, a checkpoint, an adapter's folder, or any model")
    add("--system", metavar="TEXT", help="the system prompt")
    add(
        "--max_new_tokens",
        type=positive_int,
        default=_MAX_NEW_TOKENS,
        metavar="N",
        help=f"the longest answer (default: {_MAX_NEW_TOKENS})",
    )
    add("--chat_template", metavar="FILE", help="a Jinja file, or chatml, in place of the model's own format")
    add("--chat_template_kwargs", type=_mapping, metavar="JSON", help="the template's variables, on top of the run's")

    add = parser.add_argument_group("sampling, which is by default the model's own").add_argument
    add("--temperature", type=_not_negative, metavar="T", help="0 always takes the likeliest token")
    add("--top_p", type=_share, metavar="P", help="draw from the likeliest tokens that add up to this probability")
    add("--top_k", type=positive_int, metavar="K", help="draw from this many of the likeliest tokens")
    add("--repetition_penalty", type=_positive, metavar="R", help="above 1, tokens that have occurred get less likely")
    add("--seed", type=_seed, metavar="N", help="gives the same answers each time")

    add = parser.add_argument_group("loading").add_argument
    add(
        "--dtype",
        choices=("auto", "float32", "bfloat16", "float16"),
        help="the weights' type (default: float32 on a CPU, else that of the files)",
    )
    add("--use_cpu", action="store_true", help="leave any GPU idle")
    add("--trust_remote_code", action="store_true", help="run the Python code that comes with the model")
    return parser


def _sampling(flags: argparse.Namespace) -> dict[str, float | bool]:
    """The keywords for generate()."""
    sampling = {key: value for key in ("temperature", "top_p", "top_k") if (value := getattr(flags, key)) is not None}
    if flags.temperature == 0:
        if len(sampling) > 1:
            _parser().error("--temperature 0 draws nothing, so --top_p and --top_k have no effect. Keep one of them")
        sampling = {"do_sample": False}
    elif sampling:
        sampling["do_sample"] = True
    if flags.repetition_penalty is not None:
        sampling["repetition_penalty"] = flags.repetition_penalty
    return sampling


# The types of the flags


def _not_negative(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise argparse.ArgumentTypeError(f"must be a number, and not a negative one, but is {text!r}")
    return number


def _positive(text: str) -> float:
    if _not_negative(text) == 0:
        raise argparse.ArgumentTypeError("must be above 0")
    return float(text)


def _share(text: str) -> float:
    if _positive(text) > 1:
        raise argparse.ArgumentTypeError(f"must be at most 1, not {text!r}")
    return float(text)


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= _SEEDS:
        raise argparse.ArgumentTypeError(f"must be a whole number from 0 to {_SEEDS - 1}, not {text!r}")
    return int(text)


def _mapping(text: str) -> JsonObject:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(
            f"""must be a JSON object, as in '{{"enable_thinking": false}}', not {text!r}"""
        )
    return value
