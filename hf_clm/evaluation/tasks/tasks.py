"""A run's tasks, loaded once. The main rank holds their data, and every rank knows their requests."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from hf_clm.config import task_rules
from hf_clm.config.recipe import Recipe
from hf_clm.config.training import ClmTrainingArguments
from hf_clm.errors import UserError, raise_all
from hf_clm.evaluation.tasks.request import Response, TaskRequest
from hf_clm.system import ranks

if TYPE_CHECKING:
    from hf_clm.evaluation.tasks.grading import Grader


@dataclass(frozen=True)
class Tasks:
    requests: list[TaskRequest]
    examples: dict[str, int]  # how many each task and each group scores
    higher_is_better: dict[str, bool | None]  # for each score, as TASK/METRIC; None where the task does not say
    grader: "Grader | None"  # on the main rank alone

    def scores(self, responses: list[Response]) -> dict[str, float]:
        """By TASK/METRIC, given the response to each request. Every rank must call this."""
        grader = self.grader
        return ranks.run_and_share(lambda: grader.grade(responses) if grader else {}, here=ranks.is_main())


def load_tasks(args: ClmTrainingArguments, recipe: Recipe) -> Tasks | None:
    """None for a run without eval_tasks. Every rank must call this."""
    entries = args.eval_tasks
    if not entries:
        return None
    if recipe.evaluation_declined:
        raise UserError("eval_tasks is given, but eval_strategy or do_eval turns evaluation off. Remove one of them.")
    raise_all(task_rules.missing_harness())
    from hf_clm.evaluation.tasks.grading import Grader

    graders: list[Grader] = []  # A grader holds the tasks' own code, and cannot be sent to other ranks.

    def load() -> tuple[list[TaskRequest], dict[str, int], dict[str, bool | None]]:
        grader = Grader(entries, limit=args.eval_tasks_limit, shots=args.eval_tasks_num_fewshot)
        graders.append(grader)
        return grader.requests, grader.examples, grader.higher_is_better

    requests, examples, higher_is_better = ranks.run_and_share(load, here=ranks.is_main())
    return Tasks(requests, examples, higher_is_better, grader=graders[0] if graders else None)
