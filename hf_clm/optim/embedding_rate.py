"""The option embedding_learning_rate: parameter groups of their own for the embeddings and the head."""

from torch import nn
from torch.optim import Optimizer
from transformers import TrainingArguments

from hf_clm.config import deepspeed_file
from hf_clm.config.args_file import to_json_value
from hf_clm.config.training import ClmTrainingArguments
from hf_clm.errors import UserError
from hf_clm.model.anatomy import vocabulary_layers
from hf_clm.schedule import OWN_RATE
from hf_clm.system import console

# Optimizers that step during the backward pass, all at one rate.
_WITHOUT_GROUPS = ("layerwise", "lomo")


def trained_parameters(model: nn.Module) -> set[nn.Parameter]:
    """Those of the embeddings and the head, with any adapters on them."""
    layers = vocabulary_layers(model).values()
    return {parameter for layer in layers for parameter in layer.parameters() if parameter.requires_grad}


def check(args: ClmTrainingArguments, model: nn.Module) -> None:
    """Refuse a rate that would have no effect. The model need not have weights."""
    if args.embedding_learning_rate is None:
        return
    for block in ("optimizer", "scheduler"):
        if block in deepspeed_file.config_of(args):
            raise UserError(
                f"embedding_learning_rate needs a second rate, and the deepspeed file's {block} block gives all "
                "parameters one. Remove the block, and set its values as options."
            )
    name = to_json_value(args.optim)
    if name.endswith(_WITHOUT_GROUPS):
        raise UserError(f"embedding_learning_rate needs a second rate, and optim {name} has one. Choose another optim.")
    if not trained_parameters(model):
        raise UserError(
            "embedding_learning_rate is given, but neither the embeddings nor the head train. Remove it, or train "
            "them: beside adapters through lora_modules_to_save or add_tokens, and else by not freezing them."
        )


def give_own_groups(optimizer: Optimizer, model: nn.Module, args: ClmTrainingArguments) -> None:
    """For an optimizer that has not stepped. The other groups stay first, since logs show the first one's rate."""
    if args.embedding_learning_rate is None:
        return
    check(args, model)
    chosen = trained_parameters(model)
    main_groups = []
    own_groups = []
    for group in optimizer.param_groups:
        others = [parameter for parameter in group["params"] if parameter not in chosen]
        embeddings = [parameter for parameter in group["params"] if parameter in chosen]
        # No group may be empty: DeepSpeed would drop it, and the schedule's rates would then reach the wrong ones.
        if others:
            main_groups.append({**group, "params": others})
        if embeddings:
            own_groups.append({**group, "params": embeddings, "lr": args.embedding_learning_rate, OWN_RATE: True})
    if not main_groups:
        console.note("only the embeddings and the head train, so embedding_learning_rate is the run's only rate.")
    optimizer.param_groups[:] = [*main_groups, *own_groups]


def note_if_idle(optimizer: Optimizer, args: TrainingArguments) -> None:
    is_given = getattr(args, "embedding_learning_rate", None) is not None
    if is_given and not any(group.get(OWN_RATE) for group in optimizer.param_groups):
        console.note("embedding_learning_rate has no effect on your own optimizer. Give that a group with the rate.")
