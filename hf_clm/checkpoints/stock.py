"""Continuing from a checkpoint that a stock Trainer wrote."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer
from transformers import Trainer

from hf_clm.backends import BACKENDS
from hf_clm.backends.backend import Backend
from hf_clm.checkpoints import manifests
from hf_clm.errors import UserError
from hf_clm.optim.wrappers import inner_optimizer
from hf_clm.system import console
from hf_clm.system.types import Json

_WEIGHTS_ALONE = "To use its weights alone, give it as model_name_or_path."
_NOT_IN_EVERY_GROUP = {"initial_lr", "param_names", "decoupled_weight_decay"}


def is_stock(checkpoint: Path) -> bool:
    return (checkpoint / "training_args.bin").exists() and manifests.read_manifest(checkpoint) is None


def check(checkpoint: Path, backend: Backend, identity: Mapping[str, Json]) -> None:
    """What its files' names show. Its own settings are a pickle, which is never opened."""
    writers = [candidate for candidate in BACKENDS if candidate.wrote_optimizer_state(checkpoint)]
    if not writers or not (checkpoint / "trainer_state.json").exists():
        raise UserError(f"resume_from_checkpoint: {checkpoint} lacks its optimizer's state. {_WEIGHTS_ALONE}")
    family = writers[0].family
    if family != backend.family:
        raise UserError(
            f"resume_from_checkpoint: {checkpoint} holds {family}'s optimizer state, which {backend.name} cannot read. "
            f"Continue with {family}. {_WEIGHTS_ALONE}"
        )
    if (
        not backend.keeps_plain_state
        and identity["weight_decay_scope"] == "all"
        and not identity["deepspeed optimizer"]
    ):
        raise UserError(
            f"resume_from_checkpoint: {checkpoint} is a stock Trainer's, and its sharded optimizer state keeps biases "
            "and norms in a group without weight decay. Pass `--recipe trainer` to go on with Trainer's defaults."
        )


def adapt_if_stock(trainer: Trainer, checkpoint: Path) -> None:
    """Call this once the trainer has its optimizer, and before it loads the checkpoint's state into it."""
    if is_stock(checkpoint) and trainer.model is not None:
        decayed_there = Trainer.get_decay_parameter_names(trainer, trainer.model)
        adapt_on_load(inner_optimizer(trainer.optimizer), trainer.model, decayed_there, checkpoint)


def adapt_on_load(optimizer: Optimizer, model: nn.Module, decayed_there: Collection[str], checkpoint: Path) -> None:
    """Have `optimizer` take each parameter's state from the checkpoint, and keep its own groups and settings.

    Trainer has two groups: the parameters named in `decayed_there`, and the rest.
    """
    trained = [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
    their_groups = [
        [parameter for name, parameter in trained if name in decayed_there],
        [parameter for name, parameter in trained if name not in decayed_there],
    ]

    def regrouped(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any] | None:
        ours, theirs = optimizer.state_dict()["param_groups"], saved["param_groups"]
        same_kind = ours[0].keys() - _NOT_IN_EVERY_GROUP <= theirs[0].keys()
        if same_kind and _sizes(theirs) == [len(group) for group in their_groups]:
            their_order = [parameter for group in their_groups for parameter in group]
        elif same_kind and _sizes(theirs) == _sizes(ours):  # the user's own optimizer, there as here
            return None
        else:
            raise UserError(
                f"resume_from_checkpoint: {checkpoint} holds the state of another optimizer, or of other parameters. "
                f"Pass the optim that it was trained with. {_WEIGHTS_ALONE}"
            )
        their_number = {id(parameter): number for number, parameter in enumerate(their_order)}
        our_order = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        numbers = {number: their_number[id(parameter)] for number, parameter in enumerate(our_order)}
        _note_changes(theirs[0], ours[0])
        return {
            "state": {here: saved["state"][there] for here, there in numbers.items() if there in saved["state"]},
            "param_groups": [{**group, "lr": theirs[0]["lr"]} for group in ours],  # the schedule goes on from it
        }

    optimizer.register_load_state_dict_pre_hook(regrouped)


def _sizes(groups: list[dict[str, Any]]) -> list[int]:
    return [len(group["params"]) for group in groups]


def _note_changes(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> None:
    changed = [
        f"{key} was {theirs[key]} and is now {ours[key]}"
        for key in ("weight_decay", "betas", "eps")
        if key in ours and theirs[key] != ours[key]
    ]
    if changed:
        console.note(f"the optimizer goes on with this run's settings: {'; '.join(changed)}.")
