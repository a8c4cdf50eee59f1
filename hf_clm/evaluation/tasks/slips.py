"""Slips in a task that lm_eval lets pass, although they make its scores meaningless."""

from lm_eval.api.task import Task

from hf_clm.errors import UserError, suggestion
from hf_clm.system import console


def check(name: str, task: Task) -> None:
    """The task has made its requests."""
    _check_columns(name, task)
    # A task's own process_results may read the answer in any way, and with multiple_input the choices are prompts.
    goes_by_answer = task.get_config("process_results") is None and not getattr(task, "multiple_input", False)
    if task.get_config("output_type") == "multiple_choice" and goes_by_answer:
        _check_answers(name, task)


def _check_columns(name: str, task: Task) -> None:
    columns = list(task.instances[0].doc)
    for key in ("doc_to_text", "doc_to_target"):
        value = task.get_config(key)
        if isinstance(value, str) and value.isidentifier() and value not in columns:
            console.warn(
                f"eval_tasks: {name} has no column {value!r}, so its {key} is that very word in every example."
                f"{suggestion(value, columns)}"
            )


def _check_answers(name: str, task: Task) -> None:
    examples = {instance.doc_id: instance.doc for instance in task.instances}
    wrong = {}
    for number, row in examples.items():
        answer = task.doc_to_target(row)
        if not _is_among(answer, task.doc_to_choice(row)):
            wrong[number] = answer
    if not wrong:
        return
    number, answer = next(iter(wrong.items()))
    problem = (
        f"eval_tasks: in {len(wrong):,} of {console.plural(len(examples), 'example')} of {name}, the answer is neither "
        f"a choice nor a choice's number, counted from 0. Example {number + 1} has {answer!r}."
    )
    if len(wrong) == len(examples):
        raise UserError(f"{problem} Correct doc_to_target or the data.")
    console.warn(f"{problem} lm_eval counts those as wrong.")


def _is_among(answer: object, choices: list[str]) -> bool:
    if isinstance(answer, list):
        return all(_is_among(each, choices) for each in answer)
    if isinstance(answer, str):
        return answer in choices
    return answer in range(len(choices))
