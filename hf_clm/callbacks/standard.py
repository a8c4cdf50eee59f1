"""The callbacks that a ClmTrainer gets from its arguments."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import TrainerCallback

from ..checkpoints.saver import Saver
from ..checkpoints.state import RunFacts
from ..config.training import ClmTrainingArguments
from ..data.workload import Workload
from ..speed.speed_up import Tuning
from .checkpoint_timing import CheckpointTimingCallback
from .epoch_export import EpochExportCallback
from .eval_logging import EvalLoggingCallback
from .eval_timing import EvalTimingCallback
from .metrics_file import MetricsFileCallback
from .plan_watch import PlanWatchCallback
from .profile import ProfileCallback
from .progress import ProgressBarCallback
from .samples import SampleCallback
from .spike_guard import SpikeGuardCallback
from .stop_signal import StopSignalCallback
from .throughput import ThroughputCallback
from .wandb_logging import WandbLoggingCallback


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
    chat = any(source["column"] == "messages" for source in facts.ledger.get("train", {}).get("sources", []))
    wanted: list[tuple[Any, TrainerCallback]] = [
        (args.profile_steps, ProfileCallback(args.profile_steps)),
        (True, PlanWatchCallback(tuning)),
        (evaluates, EvalTimingCallback(args.eval_each_epoch)),
        (True, CheckpointTimingCallback(saver, args.save_minutes, args.own_checkpoints)),
        (True, StopSignalCallback(args.max_minutes, facts.started, args.own_checkpoints or args.save_strategy != "no")),
        (True, ThroughputCallback()),
        (True, SpikeGuardCallback(args.spike_guard, args.spike_factor, facts.passed_over, work.samples_of)),
        (args.export_epochs and work.order, EpochExportCallback(export_dtype, facts.ledger)),
        (True, MetricsFileCallback()),
        (True, ProgressBarCallback()),
        (True, EvalLoggingCallback()),
        (args.sample_prompts, SampleCallback(args.sample_prompts or [], args.sample_max_new_tokens, chat)),
        ("wandb" in (args.report_to or []), WandbLoggingCallback(facts.settings, facts.tracker_id)),
    ]
    theirs = [callback() if isinstance(callback, type) else callback for callback in theirs]
    ours = [next((own for own in theirs if isinstance(own, type(default))), default) for on, default in wanted if on]
    return [*ours, *(callback for callback in theirs if callback not in ours)]
