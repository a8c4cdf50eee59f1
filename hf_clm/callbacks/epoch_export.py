"""An export to epoch-N after each whole epoch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_clm.callbacks.recipe import record_step, recorded_recipe
from hf_clm.checkpoints.exports import export
from hf_clm.checkpoints.run_folder import RunFolder
from hf_clm.checkpoints.state import evaluated_now, evaluations, finished_epoch, remembered, stopped_by
from hf_clm.model.card import model_card
from hf_clm.model.export import has_adapters
from hf_clm.system import ranks


def current_card(
    model: Any,
    args: TrainingArguments,
    state: TrainerState,
    ledger: Mapping[str, Any],
    adapter: bool,
) -> str:
    scores = evaluations(state)[-1] if evaluated_now(state) else {}
    tokens = remembered(state).get("tokens", state.num_input_tokens_seen)
    return model_card(
        model, args, state.global_step, state.epoch, tokens, ledger, scores, adapter, recorded_recipe(state)
    )


class EpochExportCallback(TrainerCallback):
    """Saves the model, its tokenizer and a model card, whole on any backend. `dtype` defaults to the weights' own."""

    def __init__(self, dtype: torch.dtype | None = None, ledger: Mapping[str, Any] | None = None) -> None:
        self.dtype, self.ledger = dtype, ledger or {}

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        # A kill may have come between an epoch's checkpoint and its export.
        if (folder := _folder(args, state)) and any(ranks.gather(args.should_save and not folder.exists())):
            self.on_step_end(args, state, control, **kwargs)

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        record_step(state, kwargs["optimizer"], kwargs["lr_scheduler"])  # for the card, on a stock Trainer

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if (folder := _folder(args, state)) and not stopped_by(state):
            model = kwargs["model"]
            card = current_card(model, args, state, self.ledger, has_adapters(model))
            facts = {"step": state.global_step, "epoch": finished_epoch(state)}
            export(
                RunFolder(folder.parent),
                folder.name,
                model,
                kwargs.get("processing_class"),
                here=args.should_save,
                card=card,
                facts=facts,
                dtype=self.dtype,
            )

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if (folder := _folder(args, state)) and args.should_save and not getattr(state, "ended", False):
            model, run, card = kwargs["model"], RunFolder(folder.parent), f"{folder.name}/README.md"
            if run.written().owns(card):  # once edited, it is the user's
                run.write_text(card, current_card(model, args, state, self.ledger, has_adapters(model)))

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        state.ended = True  # later evaluations may be of other data, or of the best model


def _folder(args: TrainingArguments, state: TrainerState) -> Path | None:
    epoch = finished_epoch(state)
    return Path(args.output_dir, f"epoch-{epoch}") if epoch else None
