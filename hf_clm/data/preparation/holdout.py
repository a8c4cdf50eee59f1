"""How much of the training data is held out for evaluation."""

from hf_clm.errors import UserError
from hf_clm.system import console

_DEFAULT_PERCENTAGE = 5


def holdout_percentage(given: float | None, *, has_eval_data: bool, eval_asked: bool, eval_declined: bool) -> float:
    """`given` is the user's validation_split_percentage."""
    if has_eval_data or eval_declined:
        if given:
            why = "there is evaluation data" if has_eval_data else "evaluation is turned off"
            console.note(f"validation_split_percentage has no effect: {why}.")
        percentage: float = 0
    elif given is not None:
        percentage = given
    else:
        percentage = _DEFAULT_PERCENTAGE if eval_asked else 0
    if eval_asked and not has_eval_data and not percentage:
        raise UserError(
            "evaluation is asked for, but validation_split_percentage is 0. Raise it, or give a validation_file."
        )
    return percentage
