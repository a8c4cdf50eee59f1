"""What a task asks of a model."""

from typing import Any, NamedTuple, TypeAlias

# The kinds of request, under the names of lm_eval's methods.
LIKELIHOOD = "loglikelihood"
ROLLING_LIKELIHOOD = "loglikelihood_rolling"
GENERATION = "generate_until"

# For those kinds in turn: a log-likelihood with whether the text is the likeliest, a log-likelihood alone, or a text.
Response: TypeAlias = tuple[float, bool] | float | str


class TaskRequest(NamedTuple):
    kind: str
    task: str
    example: int
    # For the kinds in turn: a prompt and its continuation, a text, or a prompt and the options for generating.
    arguments: tuple[Any, ...]
