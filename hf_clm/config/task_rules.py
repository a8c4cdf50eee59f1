"""Checks of the settings for task scores and early stopping, which both need evaluations."""

import re
from collections.abc import Iterator
from pathlib import Path

from hf_clm.errors import missing_package
from hf_clm.system.types import JsonObject

_KEY_OF_A_TASK_FILE = re.compile(rb"""^\{?["']?(task|group|include)["']? *:""", re.MULTILINE)


def problems(given: JsonObject) -> Iterator[str]:
    if given.get("eval_tasks"):
        yield from missing_harness()
    if given.get("early_stopping_patience") and not given.get("do_train", not given.get("do_eval")):
        yield "early_stopping_patience ends training, and this run only evaluates. Remove it, or set do_train."


def missing_harness() -> list[str]:
    return missing_package("lm_eval", "eval_tasks", "pip install 'hf-clm[tasks]'")


def suffice(given: JsonObject, *, has_training_data: bool) -> bool:
    """Whether tasks may be all that is evaluated, since no data can be held out.

    Where some can be, it is, as in a run without tasks. Otherwise adding a task would change the training data.
    """
    can_hold_out = has_training_data and not given.get("streaming") and given.get("validation_split_percentage") != 0
    return bool(given.get("eval_tasks")) and not can_hold_out


def is_task_file(path: Path) -> bool:
    """On a command line, it may be the settings file that follows the list. Its own tags keep us from parsing it."""
    return _KEY_OF_A_TASK_FILE.search(path.read_bytes()) is not None
