"""What a job tells its trainer about the run."""

import time
from dataclasses import dataclass, field

from hf_clm.checkpoints.run_folder import RunFolder
from hf_clm.data.sampling.workload import Workload
from hf_clm.model.origin import ModelOrigin
from hf_clm.speed.micro_batches import MicroBatchPlan
from hf_clm.system.types import JsonObject


@dataclass(frozen=True)
class RunFacts:
    """A trainer on its own does without all of it."""

    identity: JsonObject = field(default_factory=dict)
    settings: JsonObject = field(default_factory=dict)  # as in args.json
    ledger: JsonObject = field(default_factory=dict)
    tracker_id: str | None = None
    stored_plan: MicroBatchPlan | None = None  # how an earlier start cut its steps into micro-batches
    omitted_steps: list[int] = field(default_factory=list)
    started: float = field(default_factory=time.time)
    folder: RunFolder | None = None  # which knows what the run reads
    ended_early: bool = False  # a callback ended the run at the checkpoint, and only the export is left to do
    origin: ModelOrigin | None = None  # without it, the trainer reads what it can off the model
    workload: Workload | None = None
