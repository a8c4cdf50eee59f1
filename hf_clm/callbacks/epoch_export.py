"""An export to epoch-N after each whole epoch."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_clm.callbacks.events import Event
from hf_clm.checkpoints.exports import Exporter
from hf_clm.checkpoints.optimizer_record import record_step
from hf_clm.checkpoints.output_dir import output_dir_of
from hf_clm.checkpoints.run_folder import RunFolder
from hf_clm.checkpoints.state import finished_epoch, steps_of_trunk, stopped_by
from hf_clm.model.anatomy import has_adapters
from hf_clm.model.origin import ModelOrigin
from hf_clm.system import ranks
from hf_clm.system.types import Json


class EpochExportCallback(TrainerCallback):
    """Saves the model, its tokenizer and a model card, whole on any backend. `dtype` defaults to the weights' own."""

    def __init__(
        self,
        dtype: torch.dtype | None = None,
        ledger: Mapping[str, Json] | None = None,
        *,
        origin: ModelOrigin | None = None,
    ) -> None:
        self.dtype = dtype
        self.ledger = ledger or {}
        self.origin = origin
        self._has_ended = False

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        """A kill may have come between an epoch's checkpoint and its export."""
        self._has_ended = False
        path = _export_path(args, state)
        if path is None or state.global_step == steps_of_trunk(state):
            return
        is_missing = args.should_save and not path.exists()
        if any(ranks.gather(is_missing)):
            self.on_step_end(args, state, control, **kwargs)

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        """The card describes the optimizer's steps, which nothing else records on a stock Trainer."""
        event = Event(kwargs)
        record_step(state, event.optimizer, event.scheduler)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        path = _export_path(args, state)
        if path is not None and not stopped_by(state):
            event = Event(kwargs)
            self._exporter(event.model).export_epoch(path, event.model, event.tokenizer, args=args, state=state)

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        """The epoch's scores go into its card, unless the user has edited that."""
        if self._has_ended:  # An evaluation after training may be of other data, or of the best model.
            return
        path = _export_path(args, state)
        if path is None or not args.should_save:
            return
        folder = RunFolder(path.parent)
        card_name = f"{path.name}/README.md"
        if folder.written().owns(card_name):
            model = Event(kwargs).model
            card = self._exporter(model).card(model, args, state, adapters_alone=has_adapters(model))
            folder.write_text(card_name, card)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self._has_ended = True

    def _exporter(self, model: nn.Module) -> Exporter:
        return Exporter(self.origin or ModelOrigin.of_model_in_trainer(model), dtype=self.dtype, ledger=self.ledger)


def _export_path(args: TrainingArguments, state: TrainerState) -> Path | None:
    """None unless the step just done ended an epoch."""
    epoch = finished_epoch(state)
    if epoch is None:
        return None
    return output_dir_of(args) / f"epoch-{epoch}"
