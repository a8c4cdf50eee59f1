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
from hf_clm.model.card import TrainingFacts, model_card
from hf_clm.model.export import has_adapters
from hf_clm.model.origin import ModelOrigin
from hf_clm.system import ranks


def current_card(
    model: Any,
    origin: ModelOrigin,
    args: TrainingArguments,
    state: TrainerState,
    ledger: Mapping[str, Any],
    adapter: bool,
) -> str:
    scores = evaluations(state)[-1] if evaluated_now(state) else {}
    tokens = remembered(state).get("tokens", state.num_input_tokens_seen)
    if hasattr(args, "compute_dtype"):  # our arguments know what DeepSpeed and the device make of bf16 and fp16
        compute_dtype = args.compute_dtype
    else:
        compute_dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(args.mixed_precision)
    training = TrainingFacts(
        output_dir=args.output_dir,
        step=state.global_step,
        epoch=state.epoch,
        tokens_seen=tokens,
        ledger=ledger,
        scores=scores,
        optimizer_and_schedule=recorded_recipe(state) or {},
        global_batch=args.train_batch_size * args.gradient_accumulation_steps * args.world_size,
        compute_dtype=compute_dtype,
        max_grad_norm=args.max_grad_norm,
        seed=args.seed,
    )
    return model_card(model, origin, training, adapters_alone=adapter)


class EpochExportCallback(TrainerCallback):
    """Saves the model, its tokenizer and a model card, whole on any backend. `dtype` defaults to the weights' own."""

    def __init__(
        self,
        dtype: torch.dtype | None = None,
        ledger: Mapping[str, Any] | None = None,
        *,
        origin: ModelOrigin | None = None,
    ) -> None:
        self.dtype, self.ledger, self.origin = dtype, ledger or {}, origin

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
            origin = self.origin or ModelOrigin.of_model_in_trainer(model)
            card = current_card(model, origin, args, state, self.ledger, has_adapters(model))
            facts = {"step": state.global_step, "epoch": finished_epoch(state)}
            export(
                RunFolder(folder.parent),
                folder.name,
                model,
                kwargs.get("processing_class"),
                here=args.should_save,
                origin=origin,
                card=card,
                facts=facts,
                dtype=self.dtype,
            )

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if (folder := _folder(args, state)) and args.should_save and not getattr(state, "ended", False):
            model, run, card = kwargs["model"], RunFolder(folder.parent), f"{folder.name}/README.md"
            if run.written().owns(card):  # once edited, it is the user's
                origin = self.origin or ModelOrigin.of_model_in_trainer(model)
                run.write_text(card, current_card(model, origin, args, state, self.ledger, has_adapters(model)))

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        state.ended = True  # later evaluations may be of other data, or of the best model


def _folder(args: TrainingArguments, state: TrainerState) -> Path | None:
    epoch = finished_epoch(state)
    return Path(args.output_dir, f"epoch-{epoch}") if epoch else None
