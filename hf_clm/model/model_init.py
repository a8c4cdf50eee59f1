"""Trainer's `model_init`: a function that makes the model."""

from collections.abc import Callable

from torch import nn
from transformers import TrainingArguments, set_seed
from transformers.trainer_utils import number_of_arguments

from hf_clm.errors import UserError


def first_model(
    model: nn.Module | None,
    model_init: Callable[..., nn.Module] | None,
    args: TrainingArguments,
    *,
    optimizers: tuple[object, object] | None,
) -> nn.Module:
    """The model that a trainer is made with. From `model_init`, Trainer gets a fresh one in each call of train()."""
    if model is not None and model_init is None:
        return model
    if model is not None or model_init is None:
        raise UserError("ClmTrainer needs either a model or a model_init. Give one of them.")
    if optimizers and any(given is not None for given in optimizers):
        raise UserError(
            "optimizers belong to one model's weights, and model_init makes new ones. Use optimizer_cls_and_kwargs."
        )
    set_seed(args.seed)
    takes_trial = number_of_arguments(model_init) > 0
    return model_init(None) if takes_trial else model_init()
