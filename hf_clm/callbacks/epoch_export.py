"""An export to epoch-N after each whole epoch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Unpack

import torch
from torch import nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_clm.callbacks.events import Event
from hf_clm.checkpoints.exports import Exporter
from hf_clm.checkpoints.optimizer_record import record_step
from hf_clm.checkpoints.run_folder import RunFolder
from hf_clm.checkpoints.state import finished_epoch, stopped_by
from hf_clm.model.anatomy import has_adapters
from hf_clm.model.origin import ModelOrigin
from hf_clm.system import ranks
from hf_clm.system.types import Json


class EpochExportCallback(TrainerCallback):
    """Saves the model, its tokenizer and a model card, whole on any backend. `dtype` defaults to the weights' own."""

    has_ended = False  # evaluations after training may be of other data, or of the best model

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

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **event: Unpack[Event]
    ) -> None:
        """A kill may have come between an epoch's checkpoint and its export."""
        self.has_ended = False
        path = _export_path(args, state)
        if path and any(ranks.gather(args.should_save and not path.exists())):
            self.on_step_end(args, state, control, **event)

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **event: Unpack[Event]
    ) -> None:
        record_step(state, event["optimizer"], event["lr_scheduler"])  # for the card, on a stock Trainer

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **event: Unpack[Event]
    ) -> None:
        path = _export_path(args, state)
        if path and not stopped_by(state):
            model = event["model"]
            self._exporter(model).export_epoch(path, model, event.get("processing_class"), args=args, state=state)

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **event: Unpack[Event]
    ) -> None:
        """The epoch's scores go into its card, unless the user has edited that."""
        path = _export_path(args, state)
        if path is None or not args.should_save or self.has_ended:
            return
        folder, name, model = RunFolder(path.parent), f"{path.name}/README.md", event["model"]
        if folder.written().owns(name):
            folder.write_text(name, self._exporter(model).card(model, args, state, adapters_alone=has_adapters(model)))

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **event: object
    ) -> None:
        self.has_ended = True

    def _exporter(self, model: nn.Module) -> Exporter:
        return Exporter(self.origin or ModelOrigin.of_model_in_trainer(model), dtype=self.dtype, ledger=self.ledger)


def _export_path(args: TrainingArguments, state: TrainerState) -> Path | None:
    """None unless the step just done ended an epoch."""
    epoch = finished_epoch(state)
    return Path(str(args.output_dir), f"epoch-{epoch}") if epoch else None
