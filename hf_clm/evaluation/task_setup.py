"""What a trainer needs in order to score tasks."""

from torch import nn
from transformers import PreTrainedTokenizerBase

from hf_clm.backends.backend import Backend
from hf_clm.config.recipe import Recipe
from hf_clm.config.training import ClmTrainingArguments
from hf_clm.evaluation import best_metric
from hf_clm.evaluation.tasks import fitting
from hf_clm.evaluation.tasks.scorer import TaskScorer
from hf_clm.evaluation.tasks.tasks import Tasks, load_tasks
from hf_clm.model.anatomy import language_model, vocabulary_size


def set_up_tasks(
    tasks: Tasks | None,
    model: nn.Module,
    args: ClmTrainingArguments,
    recipe: Recipe,
    *,
    backend: Backend,
    tokenizer: PreTrainedTokenizerBase | None,
) -> TaskScorer | None:
    """None without eval_tasks. A job has loaded and checked its `tasks`, and for a trainer alone this does."""
    if tasks is None:
        tasks = load_tasks(args, recipe)
        if tasks is None:
            return None
        fitting.check(tasks, tokenizer, language_model(model).config, vocabulary_size(model))
    best_metric.settle_for_tasks(args, tasks)
    return TaskScorer(tasks, model, args, recipe, backend=backend, tokenizer=tokenizer)
