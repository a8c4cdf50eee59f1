"""lm_eval's two ends: the requests that tasks make, and the scores that it gives to a model's responses.

It sees one process in between, so the prompts and the scores do not depend on the number of ranks.
"""

import functools
import math
import numbers
from collections.abc import Callable, Iterator, Sequence

import lm_eval
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.api.task import Task
from lm_eval.defaults import DEFAULT_OTHER_SEED
from lm_eval.tasks.manager import TaskDict

from hf_clm.errors import RunError, UserError
from hf_clm.evaluation.tasks import finding, slips
from hf_clm.evaluation.tasks.isolation import isolated
from hf_clm.evaluation.tasks.request import GENERATION, LIKELIHOOD, ROLLING_LIKELIHOOD, Response, TaskRequest
from hf_clm.system import console
from hf_clm.system.device import cpu
from hf_clm.system.metric_names import EXAMPLES
from hf_clm.system.types import JsonObject

_MADE_UP_RESPONSES: dict[str, Response] = {LIKELIHOOD: (-1.0, False), ROLLING_LIKELIHOOD: -1.0, GENERATION: "text"}
_NO_FILTER = "none"


class Grader:
    """Making one grades made-up responses. That finds a task's mistakes and its metrics before there is a model."""

    def __init__(self, entries: Sequence[str], *, limit: int | None, shots: int | None) -> None:
        self.limit = limit
        self.requests: list[TaskRequest] = []
        self.examples: dict[str, int] = {}
        self.higher_is_better: dict[str, bool | None] = {}
        with isolated(cpu()):
            self._loaded = finding.load(entries)
            for label, loaded in self._loaded.items():
                with finding.errors_named(f"cannot score {label}"):
                    self._rehearse(label, loaded, shots)

    def grade(self, responses: Sequence[Response]) -> dict[str, float]:
        """By TASK/METRIC, given the response to each of `requests`."""
        remaining = iter(responses)
        scores = dict.fromkeys(self.higher_is_better, math.nan)
        with isolated(cpu()):
            for label, loaded in self._loaded.items():
                try:
                    with finding.errors_named(f"cannot score the model's responses to {label}"):
                        results = self._evaluate(loaded, respond=lambda _request: next(remaining))
                except UserError as error:
                    raise RunError(str(error)) from error
                for name, result in results["results"].items():
                    scores |= {f"{name}/{metric}": value for metric, _, value in _metrics_in(result)}
        return scores | {f"{name}/{EXAMPLES}": float(count) for name, count in self.examples.items()}

    def _evaluate(self, loaded: TaskDict, respond: Callable[[Instance], Response]) -> JsonObject:
        return lm_eval.evaluate(_Responder(respond), loaded, limit=self.limit, bootstrap_iters=0, log_samples=False)

    def _rehearse(self, label: str, loaded: TaskDict, shots: int | None) -> None:
        unchecked = dict(loaded["tasks"])

        def record(instance: Instance) -> Response:
            if instance.task_name in unchecked:  # This comes ahead of the grading, where a slip may raise anything.
                slips.check(instance.task_name, unchecked.pop(instance.task_name))
            self.requests.append(TaskRequest(instance.request_type, instance.task_name, instance.doc_id, instance.args))
            return _MADE_UP_RESPONSES[instance.request_type]

        for name, task in loaded["tasks"].items():
            _refuse_unsafe(name, task)
            _set_shots(name, task, shots)
            # Each call would process the whole data set again.
            task.test_docs = functools.cache(task.test_docs)
            task.validation_docs = functools.cache(task.validation_docs)
        results = self._evaluate(loaded, respond=record)
        for task in loaded["tasks"].values():
            _keep_requests(task)

        for name, result in results["results"].items():
            directions = results["higher_is_better"].get(name, {})
            metrics = {metric: directions.get(unfiltered) for metric, unfiltered, _ in _metrics_in(result)}
            if EXAMPLES in metrics:
                raise UserError(f"eval_tasks: {name} has a metric named {EXAMPLES}, which is taken. Rename it.")
            if metrics:
                self.examples[name] = result["sample_len"]
                self.higher_is_better |= {f"{name}/{metric}": higher for metric, higher in metrics.items()}
            elif name in loaded["tasks"]:  # A group need not have scores of its own.
                raise UserError(f"eval_tasks: {name}, of {label}, gives no number. Check its metric_list.")


class _Responder(LM):
    """Stands where lm_eval expects a model."""

    def __init__(self, respond: Callable[[Instance], Response]) -> None:
        super().__init__()
        self.respond = respond

    def loglikelihood(self, requests: list[Instance]) -> list[Response]:
        return [self.respond(request) for request in requests]

    loglikelihood_rolling = loglikelihood
    generate_until = loglikelihood


def _refuse_unsafe(name: str, task: Task) -> None:
    if getattr(task, "UNSAFE_CODE", False):
        raise UserError(
            f"eval_tasks: {name} is marked as unsafe, since it runs code that the model writes. "
            "Remove it, and score an export with lm_eval in a sandbox."
        )


def _set_shots(name: str, task: Task, shots: int | None) -> None:
    """As lm_eval's --num_fewshot does."""
    own_shots = task.get_config("num_fewshot")
    if own_shots == 0 and shots:
        console.note(f"eval_tasks_num_fewshot has no effect on {name}, which is defined with no shots.")
    elif shots is not None or own_shots is None:
        task.set_config("num_fewshot", shots or 0)
    task.set_fewshot_seed(DEFAULT_OTHER_SEED)


def _keep_requests(task: Task) -> None:
    """lm_eval would write every prompt again at each evaluation, and draw other shots for it."""

    def forget_responses(**_options: object) -> None:
        for instance in task.instances:
            instance.resps = []
            instance.filtered_resps = {}

    task.build_all_requests = forget_responses


def _metrics_in(result: JsonObject) -> Iterator[tuple[str, str, float]]:
    """Each metric's name with its filter's, its name alone, and its value. lm_eval's keys are "METRIC,FILTER"."""
    for key, value in result.items():
        metric, comma, filter_name = key.rpartition(",")
        if comma and isinstance(value, numbers.Real):
            yield (metric if filter_name == _NO_FILTER else f"{metric}_{filter_name}"), metric, float(value)
