"""The collator and the loader that a trainer gets from its arguments."""

import inspect
from collections.abc import Collection

from torch import nn
from transformers import TrainingArguments
from transformers.trainer_utils import RemoveColumnsCollator

from hf_clm.config.extensions import Extensions
from hf_clm.data.collator import ClmCollator, Collate, OrdinaryCollator
from hf_clm.data.sampling.loader import StepLoader, Workers
from hf_clm.data.sampling.workload import Rows, Workload
from hf_clm.errors import UserError
from hf_clm.model.anatomy import language_model


def collator_for(given: Collate, model: nn.Module, args: TrainingArguments, extensions: Extensions) -> Collate:
    """What makes the batches, for the trainer's `data_collator`."""
    if type(given) is ClmCollator and (extensions.training_loss or extensions.evaluation_loss):
        return OrdinaryCollator(given.pad_token_id, keeps_other_columns=not args.remove_unused_columns)
    # transformers' own collators fail on a column of text, which Trainer would have removed. A user's gets whole rows.
    if args.remove_unused_columns and getattr(given, "__module__", "").startswith("transformers."):
        return RemoveColumnsCollator(given, signature_columns=model_columns(model))
    return given


def model_columns(model: nn.Module) -> list[str]:
    """The inputs that the model's forward names."""
    return [*inspect.signature(language_model(model).forward).parameters, "position_ids", "labels"]


def step_loader(
    dataset: Rows | None,
    collate: Collate,
    *,
    args: TrainingArguments,
    workload: Workload,
    may_regroup: bool,
    omitted_steps: Collection[int],
) -> StepLoader:
    """With `may_regroup`, the result does not depend on which of a step's samples share a micro-batch."""
    if dataset is None:
        raise UserError("there is nothing to train on. Pass a train_dataset.")
    return StepLoader(
        dataset=workload.all_rows_of(dataset),
        order=workload.order,
        collate=collate,
        micro_batch=args.per_device_train_batch_size,
        accumulation=args.gradient_accumulation_steps,
        rank=args.process_index,
        ranks=args.world_size,
        total_steps=workload.steps,
        by_length=may_regroup or args.train_sampling_strategy == "batch_rebalance",
        omitted_steps=omitted_steps,
        real_fillers=type(collate) is not ClmCollator,
        workers=Workers(
            count=args.dataloader_num_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
            context=args.dataloader_multiprocessing_context,
        ),
    )
