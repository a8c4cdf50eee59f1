"""The callbacks that a ClmTrainer gets from its arguments."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import TrainerCallback, TrainerState
from transformers.integrations import get_reporting_integration_callbacks

from hf_clm.callbacks.checkpoint_timing import CheckpointTimingCallback
from hf_clm.callbacks.closing_loss import ClosingLossCallback
from hf_clm.callbacks.epoch_export import EpochExportCallback
from hf_clm.callbacks.eval_logging import EvalLoggingCallback
from hf_clm.callbacks.eval_timing import EvalTimingCallback
from hf_clm.callbacks.metrics_file import MetricsFileCallback
from hf_clm.callbacks.plan_watch import PlanWatchCallback
from hf_clm.callbacks.profile import ProfileCallback
from hf_clm.callbacks.progress import ProgressBarCallback
from hf_clm.callbacks.recipe import RecipeCallback
from hf_clm.callbacks.samples import SampleCallback
from hf_clm.callbacks.spike_guard import SpikeGuardCallback
from hf_clm.callbacks.stop_signal import StopSignalCallback
from hf_clm.callbacks.throughput import ThroughputCallback
from hf_clm.callbacks.user_callbacks import allow_early_stopping, restore_states
from hf_clm.callbacks.wandb_logging import WandbLoggingCallback
from hf_clm.checkpoints.saver import Saver
from hf_clm.checkpoints.state import RunFacts
from hf_clm.config.training import ClmTrainingArguments
from hf_clm.data.sampling.workload import Workload
from hf_clm.speed.speed_up import Tuning


def standard_callbacks(
    args: ClmTrainingArguments,
    facts: RunFacts,
    work: Workload,
    tuning: Tuning,
    saver: Saver,
    export_dtype: torch.dtype | None,
    evaluates: bool,
    theirs: Sequence[Any],
) -> list[Any]:
    """In order: those that decide what a step is followed by, those that add to a log, those that write it, the user's.

    A user's callback of one of our classes takes the place of ours.
    """
    theirs = [callback() if isinstance(callback, type) else callback for callback in theirs]
    allow_early_stopping(theirs, args, work, evaluates)
    chat = any(source["column"] == "messages" for source in facts.ledger.get("train", {}).get("sources", []))
    wanted: list[tuple[Any, TrainerCallback]] = [
        (args.profile_steps, ProfileCallback(args.profile_steps)),
        (True, PlanWatchCallback(tuning)),
        (True, RecipeCallback()),
        (evaluates, EvalTimingCallback(args.eval_each_epoch)),
        (True, CheckpointTimingCallback(saver, args.save_minutes, args.own_checkpoints)),
        (True, StopSignalCallback(args.max_minutes, facts.started, args.own_checkpoints or args.save_strategy != "no")),
        (True, ClosingLossCallback(facts.passed_over)),
        (True, ThroughputCallback()),
        (True, SpikeGuardCallback(args.spike_guard, args.spike_factor, facts.passed_over, work.samples_of)),
        (args.export_epochs and work.order, EpochExportCallback(export_dtype, facts.ledger, origin=facts.origin)),
        (True, MetricsFileCallback()),
        (True, ProgressBarCallback()),
        (True, EvalLoggingCallback()),
        (args.sample_prompts, SampleCallback(args.sample_prompts or [], args.sample_max_new_tokens, chat)),
        ("wandb" in (args.report_to or []), WandbLoggingCallback(facts.settings, facts.tracker_id)),
    ]
    ours = [next((own for own in theirs if isinstance(own, type(default))), default) for on, default in wanted if on]
    return [*ours, *(callback for callback in theirs if callback not in ours)]


def ready_callbacks(
    callbacks: list[TrainerCallback], args: ClmTrainingArguments, state: TrainerState, work: Workload
) -> None:
    """Call this with a trainer's own list, which is whole only when training starts, and the state that it resumes."""
    evaluates = any(isinstance(callback, EvalTimingCallback) for callback in callbacks)
    allow_early_stopping(callbacks, args, work, evaluates)
    if state.global_step:
        restore_states(callbacks, state)
    _move_trackers_back(callbacks, args)


def _move_trackers_back(callbacks: list[TrainerCallback], args: ClmTrainingArguments) -> None:
    """Trainer puts the trackers of report_to first, where they would miss what our callbacks add to a log."""
    kinds = tuple(get_reporting_integration_callbacks(args.report_to))
    adders = [
        at for at, callback in enumerate(callbacks) if isinstance(callback, ThroughputCallback | SpikeGuardCallback)
    ]
    end = max(adders, default=-1) + 1
    callbacks[:end] = sorted(callbacks[:end], key=lambda callback: isinstance(callback, kinds))
